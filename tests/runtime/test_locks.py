"""The rule for concurrency in docs/design.md."""

import gc
import json
import re
from pathlib import Path

from actors import BlockingProbe
from support import eventually, run_script

import asyncluster
from asyncluster import sync
from asyncluster._runtime import lock

PACKAGE = Path(asyncluster.__file__).parent
# The files that make locks. A thread that holds one takes only those further down.
ORDER = [
    "compat/ray/_job.py",
    "compat/parl/_hosted.py",
    "compat/parl/_proxies.py",
    "_caller/futures.py",
    "paramserver/_parameters.py",
    "store/storage.py",
    "store/database.py",
    "_caller/echo.py",
    "_runtime/lock.py",
]

RECORDING = """
    import gc, json, os, sys, threading

    held, nestings = threading.local(), set()

    class Recorded:
        def __init__(self, real, maker):
            self.real, self.maker = real, maker
        def acquire(self, *args, **options):
            locks = vars(held).setdefault("locks", [])
            nestings.update((each.maker, self.maker) for each in locks if self not in locks)
            if acquired := self.real.acquire(*args, **options):
                locks.append(self)
            return acquired
        def release(self):
            self.real.release()
            if self in (locks := vars(held).get("locks", [])):
                locks.remove(self)
        def _at_fork_reinit(self):
            self.real._at_fork_reinit()
            held.locks = []
        def __getattr__(self, name):
            return getattr(self.real, name)
        __enter__ = acquire
        def __exit__(self, *exc_info):
            self.release()

    def recording(make):
        return lambda: Recorded(make(), sys._getframe(1).f_code.co_filename.rpartition("asyncluster/")[2])

    threading.RLock = recording(threading.RLock)
    gc.disable()  # a finaliser is no part of the order

    import concurrent.futures, numpy as np
    from asyncluster import sync
    from asyncluster.compat import parl
    from asyncluster.sync import paramserver

    class Work:
        def echo(self, value):
            print("echoed")
            return value
        def items(self):
            yield 1

    class Optimizer:
        def __init__(self, parameters): ...
        def step(self): ...

    with sync.connect(store="store") as client, sync.SHA1Store("local") as local:
        group = sync.Group(sync.remote_class(Work, n_cpu=0, max_restarts=1)() for _ in range(2))
        futures = sync.wrap(group[0], wait=False)
        for _ in range(3):
            group.echo(np.ones(1 << 18)), list(group.echo.map(range(4))), list(group[0].items())
        futures.echo(1).add_done_callback(lambda _: group.echo(1))
        [each.result() for each in concurrent.futures.as_completed([futures.echo([group]), futures.echo(1)])]
        sync.checkpoint(group[0]), client.store.add(np.ones(1 << 18))
        local.get(local.add(np.arange(1 << 18)))
        with paramserver.listen_and_serve(":0", params={"w": np.ones(9)}, optimizer=Optimizer) as server:
            paramserver.send(server.address, {"w": np.ones(9)})
        parl.connect(client.address)
        legacy = parl.remote_class(wait=False)(Work)()
        legacy.echo([1]).get(), legacy.echo([2]).get()
        usual = set(nestings)
        if not os.fork():
            os._exit(0)
        nestings -= {each for each in nestings - usual if "logging" in each[1]}  # its own hook for forks
        os.wait()
        sync.stop(group)
    json.dump(sorted(nestings), open("nestings.json", "w"))
"""


def files_with(pattern):
    sources = {str(path.relative_to(PACKAGE)): path.read_text() for path in PACKAGE.rglob("*.py")}
    return {name for name, source in sources.items() if re.search(pattern, source)}


def test_there_are_no_other_locks_fork_hooks_or_signal_handlers():
    assert files_with(r"threading\.(R?Lock|Condition|Semaphore|Event)\(") == set(ORDER)
    assert files_with(r"register_at_fork") == {"_runtime/forks.py"}
    assert files_with(r"signal\.signal\(") == {
        "_runtime/interrupts.py",
        *(f"_job/{name}.py" for name in ("forkserver", "inspection", "signals", "watch")),
    }


def test_locks_are_taken_in_their_order_and_none_under_the_processs_lock(tmp_path):
    run_script(tmp_path, RECORDING)
    nestings = json.loads((tmp_path / "nestings.json").read_text())
    assert {outer for outer, inner in nestings if inner == "_runtime/lock.py"} >= set(ORDER[2:3] + ORDER[6:8])
    for outer, inner in nestings:
        assert outer != "_runtime/lock.py", inner
        assert not (outer in ORDER and inner in ORDER) or ORDER.index(outer) <= ORDER.index(inner)


def test_calls_from_a_finaliser_under_the_lock_are_made_in_order_once_it_is_free(blocking_cluster):
    actor = BlockingProbe()
    stream, futures = actor.count_to(9), sync.wrap(actor, wait=False)
    with lock.LOCK:
        del stream
        futures.note("first"), futures.pid().cancel()
        created = sync.wrap(BlockingProbe, wait=False)("made under the lock")
    actor.note("second")
    assert actor.notes == ["first", "second"] and created.value == "made under the lock"


def test_no_finaliser_runs_under_the_lock_and_collection_is_left_as_it_was(blocking_cluster):
    """One could wait there for a logging handler's lock, say, whose holder is calling an actor."""

    class Garbage:
        def __init__(self):
            self.me = self

        def __del__(self):
            found_held.append(lock.is_held())
            if len(found_held) < 2000:
                Garbage()

    actor, found_held, threshold = BlockingProbe(), [], gc.get_threshold()
    gc.set_threshold(1, 1, 10**6)
    try:
        Garbage()
        while len(found_held) < 2000:
            actor.echo([1]), gc.collect(1)
    finally:
        gc.set_threshold(*threshold)
    assert not any(found_held) and lock.locked(gc.isenabled)() is False
    eventually(gc.isenabled)
