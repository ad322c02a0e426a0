"""A store that is full, gone or exchanged, and callers that die, cost an actor nothing."""

import asyncio
import contextlib
import errno
import os
import signal
from pathlib import Path

import pytest
from actors import Gate, Probe
from durable import Diary, ExactDiary, crash, reach
from support import soon, sql

import asyncluster
from asyncluster import ActorDiedError, StoreError, sync
from asyncluster._job.saved_replies import FORGET_SECONDS, Replies
from asyncluster.store.database import Database


@pytest.fixture
async def cluster(tmp_path):
    async with asyncluster.LocalCluster(cpu_num=4, store=tmp_path / "store") as running:
        yield running


@contextlib.contextmanager
def full(folder):
    """The chaos run fills a real disk."""

    def refuse(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Database, "writing", refuse)
        yield


@contextlib.contextmanager
def gone(folder):
    away = folder.rename(folder.with_name("away"))
    try:
        yield
    finally:
        assert not folder.exists()
        away.rename(folder)


async def kill_process(actor):
    os.kill((await reach(actor, state="alive")).pid, signal.SIGKILL)


@pytest.mark.parametrize("outage", [full, gone])
async def test_replies_restarts_and_automatic_checkpoints_wait_for_the_store(
    cluster, tmp_path, caplog, outage
):
    exact, periodic = ExactDiary.options(max_restarts=1)(), Diary.options(name="p", checkpoint_every=1)()
    killed = Diary.options(max_restarts=1)("saved")
    await asyncio.gather(exact.write(1), periodic.write(1), asyncluster.checkpoint(killed))
    await asyncluster.checkpoint(periodic)
    with outage(tmp_path / "store"):
        held = exact.write(2)
        assert await periodic.write(2) == 2
        with pytest.raises(StoreError, match="cannot use the store"):
            await asyncluster.checkpoint(killed)
        await kill_process(killed)
        await soon(lambda: caplog.text.count("It keeps trying") == 3)
        assert "its replies wait" in caplog.text and "cannot restart yet" in caplog.text and not held.done()
    assert (await held, await killed.entries, (await asyncluster.info(exact)).restarts) == (2, ["saved"], 0)

    async def is_saved():
        return await cluster.client.store.get("p") == {"entries": [1, 2]}

    await soon(is_saved)


async def test_a_last_checkpoint_waits_for_the_store(cluster, tmp_path, caplog):
    diary = Diary.options(name="d", checkpoint_every=100)()
    await diary.write("last")
    with full(tmp_path):
        stopping = asyncio.ensure_future(asyncluster.stop(diary))
        await soon(lambda: "It keeps trying" in caplog.text)
    await stopping
    assert await cluster.client.store.get("d") == {"entries": ["last"]}


async def test_a_checkpoint_on_request_fails_at_once_and_is_still_saved_later(cluster, tmp_path):
    diary = Diary.options(name="d")()
    with full(tmp_path):
        await diary.run(lambda _: asyncluster.checkpoint_here())
        await diary.write("later")
        with pytest.raises(StoreError, match="free some space"):
            await asyncluster.checkpoint(diary)
    await asyncluster.stop(diary)
    assert await cluster.client.store.get("d") == {"entries": ["later"]}


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_a_failure_whose_reply_waits_is_logged_if_its_caller_does_not(
    cluster, tmp_path, caplog, is_cancelled
):
    diary, caller = await ExactDiary(), await Probe()
    await diary.write(0)
    log, failing = Path((await asyncluster.info(diary)).log_path), sync.wrap(diary, wait=False)
    with full(tmp_path):
        await caller.run_on_self(lambda self, d: setattr(self, "call", d.run(lambda _: 1 / 0)), failing)
        await soon(lambda: "its replies wait" in caplog.text)
        await (
            caller.run_on_self(lambda self: self.call.cancel()) if is_cancelled else asyncluster.stop(caller)
        )
        await soon(lambda: "ZeroDivisionError" in log.read_text())


async def test_a_restart_does_not_begin_afresh_from_a_store_that_is_not_its_own(cluster, tmp_path, caplog):
    diary, folder = ExactDiary(), tmp_path / "store"
    await diary.write("kept")
    async with asyncluster.SHA1Store(tmp_path / "empty"):
        pass
    with gone(folder):
        (tmp_path / "empty").rename(folder)
        await kill_process(diary)
        await soon(lambda: "is not the one that it saved" in caplog.text)
        folder.rename(tmp_path / "empty")
    assert await diary.entries == ["kept"]


async def test_a_constructor_that_needs_the_store_is_tried_again_at_a_restart(cluster, tmp_path):
    @asyncluster.remote_class(max_restarts=1)
    class Reader:
        def __init__(self, sha1):
            self.value = sync.connect().store.get(sha1)

    reader = await Reader(await cluster.client.store.add(["stored"]))
    with gone(tmp_path / "store"):
        await kill_process(reader)

        async def has_tried_twice():
            return (await asyncluster.info(reader)).restarts >= 3

        await soon(has_tried_twice)
    await reach(reader, state="alive")
    assert await reader.value == ["stored"]


async def test_a_constructor_whose_own_store_fails_is_not(cluster, tmp_path):
    @asyncluster.remote_class(max_restarts=-1)
    class Keeper:
        def __init__(self):
            sync.SHA1Store(tmp_path / "own").add([1])

    keeper = await Keeper()
    (tmp_path / "own").rename(tmp_path / "moved")
    (tmp_path / "own").touch()
    await kill_process(keeper)
    assert "failed in its constructor" in (await reach(keeper, state="dead", restarts=1)).cause


async def test_the_results_of_a_dead_caller_leave_the_checkpoints(cluster, tmp_path):
    def large(self, gate):
        self.write_and_hold("large", gate)
        return bytes(1 << 20)

    diary, caller, gate = await ExactDiary(), await Probe(), Gate(tmp_path)
    calling = caller.run_on_self(lambda _, diary: diary.run(large, gate), sync.wrap(diary))
    await soon(gate.is_reached)
    await kill_process(caller)
    with pytest.raises(ActorDiedError):
        await calling
    gate.open()

    async def is_small():
        await diary.write("small")
        return sql(tmp_path / "store", "SELECT length(note) < 500 FROM fences") == [(1,)]

    await soon(is_small)
    await crash(diary)
    assert (await diary.entries).count("large") == 1


def test_only_the_replies_of_callers_that_have_hung_up_and_gone_are_dropped_and_that_is_remembered():
    replies = Replies(1, retry_calls=True)
    for number in range(100):
        saved = replies.open(f"caller {number}", f"client {number}")
        saved.frames.update({3: b"reply", 5: b"reply"})
        saved.gone_since = 0.0 if number else None
    replies.drop({f"client {number}" for number in range(100) if number != 1}, 1.0)
    assert replies.awaited_clients() == {"client 1"}
    (restarted := Replies(1, retry_calls=True)).load(replies.dump(FORGET_SECONDS - 1), 0.0)
    found = [restarted.open(f"caller {number}", "") for number in (0, 1, 2)]
    assert [(list(each.frames), each.dropped_through) for each in found] == [
        ([3, 5], 0),
        ([3, 5], 0),
        ([], 5),
    ]
    restarted.drop((), 2.0)
    assert len(restarted.dump(2.0)) == 3
