"""Scenarios for test_store_crashes.py: `python store_crashes.py NAME ARGUMENTS`, in an empty folder.

Each victim is a fork of this process, which saves starting Python a thousand times.
"""

import collections
import ctypes
import itertools
import json
import os
import random
import shutil
import signal
import sys
import time
import traceback
from pathlib import Path

sys.path.extend([str(Path(__file__).parent.parent), str(Path(__file__).parent.parent / "store")])

from stores import assert_books_balance, assert_same, nudged, pack_files, weights

from asyncluster import StoreError, UnknownObjectError, sync
from asyncluster.store import copying, database, exports, packs  # noqa: F401  (imported once, before the forks)
from asyncluster.store.records import Checkpoint
from asyncluster.store.repair import repair
from asyncluster.store.storage import Storage

LOG, KILL, FULL = 1, 2, 3
WATCHED = Path("watched").absolute()
SHARED, BULK, SLIVER, FRESH = weights(0, 200_000), weights(1, 200_000), weights(2, 20_000), weights(3, 90_000)
VALUES = {
    "old": [SHARED, BULK, SLIVER],
    "kept": [SHARED],
    "new": [SHARED, FRESH],
    "small": [1],
    "most": [SHARED, BULK],
    "next": [nudged(SHARED, 1)],
    "last": [nudged(SHARED, 2)],
}
packs.PACK_BYTES = 1  # a pack for each batch


def fork(work):
    if pid := os.fork():
        return pid
    try:
        os._exit(work() or 0)
    except BaseException:
        traceback.print_exc()
        os._exit(99)


def wait(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def contents(store):
    """Return the names of the objects, having checked each of them."""
    assert store.verify() == []
    for each in store.list():
        assert_same(store.get(each.sha1), VALUES[each.names[0]])
    return sorted(name for each in store.list() for name in each.names * each.ref_count)


def export(store):
    store.export(store.add(Path("file"), name="file"), WATCHED / "exported")


# What is added first, what is then deleted, the operation, and the names after it.
OPERATIONS = {
    "create": ([], [], lambda store: store.add(VALUES["small"], name="small"), ["small"]),
    "add": (["kept"], [], lambda store: store.add(VALUES["new"], name="new"), ["kept", "new"]),
    "delete": (["old", "kept"], [], lambda store: store.delete("old"), ["kept"]),
    "difference": (
        ["kept"],
        [],
        lambda store: store.add(VALUES["next"], name="next", base="kept"),
        ["kept", "next"],
    ),
    "rebase": (["kept", "next", "last"], [], lambda store: store.delete("kept"), ["last", "next"]),
    "pull": (["small"], [], lambda store: store.pull("source", ["next"]), ["next", "small"]),
    "gc": (["old", "most"], ["old"], lambda store: store.gc(), ["most"]),
}


def prepare(operation, file_system):
    database.file_system = lambda folder: file_system
    added, deleted, act, after = OPERATIONS[operation]
    Path("template").mkdir()
    with sync.SHA1Store("source") as source:
        source.add(VALUES["next"], name="next", base=source.add(VALUES["kept"]))
    if added:
        with sync.SHA1Store("template") as store:
            for name in added:
                store.add(VALUES[name], name=name, base="kept" if name in ("next", "last") else None)
            for name in deleted:
                store.delete(name)
    return act, sorted(set(added) - set(deleted)), after


def without_index(folder):
    """Return a copy that has been repaired after the loss of its index."""
    shutil.rmtree("repaired", ignore_errors=True)
    shutil.copytree(folder / "store.packs", "repaired/store.packs")
    repair(storage := Storage(Path("repaired").absolute()))
    storage.database.close()
    return "repaired"


def every_step_from_format_1(operation):
    """Kill at each change that the first write to an old store makes, or that a repair makes."""
    shim, original = ctypes.CDLL(os.environ["LD_PRELOAD"]), Path(__file__).parent.parent / "store/version-1"
    with sync.SHA1Store(shutil.copytree(original, "template")) as store:
        before = store.list()
        if operation == "repair":
            store.gc()
    if operation == "repair":
        os.truncate("template/store.sqlite", 9000)

    def victim():
        shim.arm(KILL, step, -1)
        repair(Storage(WATCHED))  # of a sound index, this only upgrades it

    for step in itertools.count(1):
        shutil.copytree("template", WATCHED)
        status = wait(fork(victim))
        assert status in (0, -signal.SIGKILL), (step, status)
        if operation == "repair":
            assert wait(fork(lambda: repair(Storage(WATCHED)) and 0)) == 0
        with sync.SHA1Store(WATCHED) as store:
            assert store.list() == before and store.verify() == [], step
            store.gc()
        with sync.SHA1Store(without_index(WATCHED)) as store:
            assert store.list() == before and store.verify() == [], step
        shutil.rmtree(WATCHED)
        if not status:
            return step - 1


def every_step(operation, fault, file_system):
    """Fail at the first change to a file, then at the second, and so on until the operation gets through."""
    act, before, after = prepare(operation, file_system)
    shim = ctypes.CDLL(os.environ["LD_PRELOAD"])

    def victim():
        shim.arm({"kill": KILL, "full": FULL}[fault], step, -1)
        try:
            with sync.SHA1Store(WATCHED) as store:
                act(store)
                os.mkdir("acknowledged")
        except StoreError:
            assert shim.has_fired()
        return shim.has_fired()

    for step in itertools.count(1):
        shutil.copytree("template", WATCHED)
        status = wait(fork(victim))
        assert status in (0, -signal.SIGKILL if fault == "kill" else 1), (step, status)
        if before:
            with sync.SHA1Store(without_index(WATCHED)) as store:
                assert contents(store) in ([after] if os.path.exists("acknowledged") else [before, after]), (
                    step
                )
        with sync.SHA1Store(WATCHED) as store:
            assert contents(store) in ([after] if os.path.exists("acknowledged") else [before, after]), step
            store.add(VALUES["new"], name="new")
            store.gc()
            assert "new" in contents(store)
        assert_books_balance(WATCHED)
        shutil.rmtree(WATCHED)
        shutil.rmtree("acknowledged", ignore_errors=True)
        if not status:
            return step - 1


def order_of_writes():
    """List the changes that each operation makes."""
    shim, logs = ctypes.CDLL(os.environ["LD_PRELOAD"]), {}
    Path("file").write_bytes(b"content")
    with sync.SHA1Store(WATCHED) as store:
        for name, act in {
            "add": lambda: store.add(VALUES["old"], name="old"),
            "small": lambda: sync.io_thread.block(
                store._inner._commit(VALUES["kept"], "a", Checkpoint(owner=2, epoch=1, keep=1))
            ),
            "delete": lambda: store.delete("old"),
            "export": lambda: export(store),
        }.items():
            with open("log", "w+") as log:
                shim.arm(LOG, 0, log.fileno())
                act()
                shim.arm(0, 0, -1)
                log.seek(0)
                logs[name] = log.read().replace(str(WATCHED), "")
    return logs


def random_kills(count):
    """Writers note each step in a journal before they take it, and again once it is acknowledged."""
    chance, numbers = random.Random(0), itertools.count()
    journal = os.open("journal", os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def value(number, turn):
        return [SHARED, nudged(FRESH, number % 5 + turn % 3), weights(100 + number, 2000 * (turn % 50 + 1))]

    def writer(number):
        store = sync.SHA1Store(WATCHED)
        for turn in itertools.count():
            try:  # a base that any writer may be deleting
                store.add(value(number, turn), name=f"{number} {turn}", base=store.list()[0].sha1)
            except (IndexError, UnknownObjectError):
                store.add(value(number, turn), name=f"{number} {turn}")
            os.write(journal, f"added {number} {turn}\n".encode())
            if (number + turn) % 2:
                os.write(journal, f"deleting {number} {turn}\n".encode())
                store.delete(f"{number} {turn}")
                os.write(journal, f"deleted {number} {turn}\n".encode())
            if (number + turn) % 5 == 0:
                store.gc()

    def start():
        number = next(numbers)
        return fork(lambda: writer(number))

    writers = [start() for _ in range(3)]
    try:
        for _ in range(int(count)):
            size = os.fstat(journal).st_size
            while os.fstat(journal).st_size == size:  # so that a slow machine makes progress too
                assert not os.waitpid(-1, os.WNOHANG)[0]
                time.sleep(0.002)
            time.sleep(chance.random() * 0.03)
            os.kill(pid := writers.pop(chance.randrange(3)), signal.SIGKILL)
            assert wait(pid) == -signal.SIGKILL
            writers.append(start())
    finally:
        for pid in writers:
            os.kill(pid, signal.SIGKILL)
            wait(pid)
    latest = {
        name: step for step, name in (line.split(" ", 1) for line in Path("journal").read_text().splitlines())
    }
    with sync.SHA1Store(WATCHED) as store:
        assert store.verify() == []
        for name, step in latest.items():
            assert len(store.history(name)) in {"added": [1], "deleting": [0, 1], "deleted": [0]}[step], name
        for each in store.list():
            assert each.ref_count == len(each.names)
            assert_same(store.get(each.sha1), value(*map(int, each.names[0].split())))
        store.gc()
        with sync.SHA1Store(without_index(WATCHED)) as repaired:
            assert repaired.list() == store.list()
    assert_books_balance(WATCHED)
    return collections.Counter(latest.values())


def small_disk(file_system):
    """The working folder is a file system of a few megabytes, which really fills up."""
    database.file_system = lambda folder: file_system
    with sync.SHA1Store(WATCHED) as store:
        for name in ("old", "kept"):
            store.add(VALUES[name], name=name)
        before = pack_files(WATCHED)
        try:
            store.add(weights(9, 20 << 20))
        except StoreError as error:
            message = str(error)
        assert pack_files(WATCHED) == before
    with open("ballast", "wb", buffering=0) as ballast:
        try:
            while True:
                ballast.write(bytes(4096))
        except OSError:
            pass
    with sync.SHA1Store(WATCHED) as store:
        assert contents(store) == ["kept", "old"]
        store.delete("old")
        store.delete("kept")
        store.add(VALUES["new"], name="new")
        assert contents(store) == ["new"]
    assert_books_balance(WATCHED)
    os.remove("ballast")
    assert not os.system(f"mount -o remount,ro {os.getcwd()}")
    with sync.SHA1Store(WATCHED) as store:
        assert contents(store) == ["new"]
        try:
            store.delete("new")
        except StoreError as error:
            return message, str(error)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
