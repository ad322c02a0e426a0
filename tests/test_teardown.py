"""Cancelling a task does not stop its thread, so whoever clears up must wait for that."""

import asyncio
import os
import threading

import psutil
import pytest
from actors import Probe
from support import soon

import asyncluster
from asyncluster import ActorDiedError, SHA1Store
from asyncluster._code import bundle, local
from asyncluster._hosting import logs
from asyncluster.store.desk import Desk


class Stall:
    """Holds up the thread that next calls ``owner.name``, as a slow disk would."""

    def __init__(self, monkeypatch, owner, name):
        self.reached, self._released, self._ended = (threading.Event() for _ in range(3))
        original = getattr(owner, name)

        def stalled(*args):
            monkeypatch.setattr(owner, name, original)
            self.reached.set()
            assert self._released.wait(30)
            try:
                return original(*args)
            finally:
                self._ended.set()

        monkeypatch.setattr(owner, name, stalled)

    async def race(self, closing):
        """Give ``closing`` every chance to overtake the thread, and return when both have ended."""
        closing = asyncio.ensure_future(closing)
        await asyncio.wait([closing], timeout=0.5)
        self._released.set()
        await closing
        await soon(self._ended.is_set)


async def test_a_cancelled_call_does_not_reopen_a_closed_store(tmp_path, monkeypatch):
    store = await SHA1Store(tmp_path).__aenter__()
    stall = Stall(monkeypatch, Desk, "do_usage")
    call = asyncio.ensure_future(store.usage())
    await soon(stall.reached.is_set)
    call.cancel()
    await stall.race(store.__aexit__())
    assert not [file for file in psutil.Process().open_files() if file.path.startswith(str(tmp_path))]


async def test_a_forked_child_closes_a_store_without_waiting_for_its_parents_calls(tmp_path, monkeypatch):
    async with SHA1Store(tmp_path) as store:
        stall = Stall(monkeypatch, Desk, "do_usage")
        call = asyncio.ensure_future(store.usage())
        await soon(stall.reached.is_set)
        if not (pid := os.fork()):
            code = 1
            try:
                code = asyncio.run(asyncio.wait_for(store.__aexit__(), 10)) or 0
            finally:
                os._exit(code)
        assert os.waitpid(pid, 0)[1] == 0
        await stall.race(call)


async def test_a_cluster_that_stops_during_a_sweep_leaves_no_store_behind(monkeypatch):
    cluster = await asyncluster.LocalCluster(cpu_num=1).__aenter__()
    await cluster.client.store.usage()
    stall = Stall(monkeypatch, Desk, "do_open_fences")
    await soon(stall.reached.is_set)
    await stall.race(cluster.__aexit__())
    assert not [name for name in os.listdir(os.environ["TMPDIR"]) if name.startswith("asyncluster-store-")]


async def test_a_worker_that_stops_while_it_unpacks_code_leaves_no_folder_behind(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").write_text("shipped")
    stall = Stall(monkeypatch, bundle, "unpack")
    async with asyncluster.Master(port=0) as master, asyncluster.connect(master.address, files=["data"]):
        worker = await asyncluster.Worker(master.address, 1).__aenter__()
        with local.hidden():
            creation = asyncio.ensure_future(Probe())
        await soon(stall.reached.is_set)
        await stall.race(worker.__aexit__())
        assert not worker._scratch.exists()
        with pytest.raises(ActorDiedError, match="ended with its worker"):
            await creation


async def test_a_cancelled_rotation_leaves_the_log_whole_and_no_draft(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "punch_hole", lambda *_: False)
    stall = Stall(monkeypatch, logs, "_copy")
    (path := tmp_path / "actor.log").write_bytes(b"line\n" * 1000)
    log = logs.Log(str(path))
    log.refresh()
    trimming = asyncio.ensure_future(log.trim(100))
    await soon(stall.reached.is_set)
    for _ in range(2):
        trimming.cancel()
        await asyncio.sleep(0)
    await stall.race(asyncio.wait([trimming]))
    assert trimming.cancelled() and list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"line\n" * 1000
