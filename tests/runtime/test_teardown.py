"""Cancellation at an unlucky moment leaves nothing behind, although it stops no thread."""

import asyncio
import gc
import os
import socket
import threading
from pathlib import Path

import psutil
import pytest
from actors import Probe
from support import descendants, eventually, soon

import asyncluster
from asyncluster import ActorDiedError, NotConnectedError, SHA1Store, _private_cluster, paramserver
from asyncluster._code import bundle, local
from asyncluster._worker import logs
from asyncluster.store import packs
from asyncluster.store.operations import Operations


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


async def cancel_twice(task):
    for _ in range(2):
        task.cancel()
        await asyncio.sleep(0)


def open_files(folder):
    return [file for file in psutil.Process().open_files() if file.path.startswith(str(folder))]


async def test_a_cancelled_call_does_not_reopen_a_closed_store(tmp_path, monkeypatch):
    store = await SHA1Store(tmp_path).__aenter__()
    stall = Stall(monkeypatch, Operations, "do_usage")
    call = asyncio.ensure_future(store.usage())
    await soon(stall.reached.is_set)
    call.cancel()
    await stall.race(store.__aexit__())
    assert not open_files(tmp_path)


async def test_a_cancelled_opening_leaves_the_store_closed(tmp_path, monkeypatch):
    store, stall = SHA1Store(tmp_path), Stall(monkeypatch, Operations, "do_open")
    opening = asyncio.ensure_future(store.__aenter__())
    await soon(stall.reached.is_set)
    await cancel_twice(opening)
    await stall.race(asyncio.wait([opening]))
    assert opening.cancelled() and not open_files(tmp_path)


async def test_an_export_that_is_cancelled_twice_has_left_no_draft_when_it_ends(tmp_path, monkeypatch):
    (out := tmp_path / "out").mkdir()
    (source := tmp_path / "source").write_text("content")
    async with SHA1Store(tmp_path / "store") as store:
        sha1, stall, left = await store.add(source), Stall(monkeypatch, packs, "sync"), []
        export = asyncio.ensure_future(store.export(sha1, out / "copy"))
        export.add_done_callback(lambda _: left.extend(os.listdir(out)))
        await soon(stall.reached.is_set)
        await cancel_twice(export)
        await stall.race(asyncio.wait([export]))
    assert export.cancelled() and left == ["copy"]


async def test_a_forked_child_closes_a_store_without_waiting_for_its_parents_calls(tmp_path, monkeypatch):
    async with SHA1Store(tmp_path) as store:
        stall = Stall(monkeypatch, Operations, "do_usage")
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
    stall = Stall(monkeypatch, Operations, "do_open_fences")
    await asyncluster.kill(await Probe())
    await soon(stall.reached.is_set)
    await stall.race(cluster.__aexit__())
    assert not os.path.exists(cluster._master._store._folder)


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
        assert not worker._scratch.path.exists()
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
    await cancel_twice(trimming)
    await stall.race(asyncio.wait([trimming]))
    assert trimming.cancelled() and list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"line\n" * 1000


async def test_ended_logs_are_trimmed_although_the_first_attempt_was_cancelled(tmp_path, monkeypatch):
    kept, stall = logs.Logs(tmp_path, 64 << 10, 1 << 30), Stall(monkeypatch, logs, "punch_hole")
    for job_id in "ab":
        Path(kept.open(job_id, 1).path).write_bytes(b"line\n" * 100_000)
        kept.close(job_id)
    enforcing = asyncio.ensure_future(kept.enforce())
    await soon(stall.reached.is_set)
    enforcing.cancel()
    await stall.race(asyncio.wait([enforcing]))
    await kept.enforce()
    assert 0 < kept.get("b").size <= 64 << 10


async def test_a_master_whose_teardown_is_cancelled_still_closes_all(tmp_path):
    before = psutil.Process().net_connections()
    master = await asyncluster.Master(port=0, monitor_port=0, store=tmp_path).__aenter__()
    teardown = master._end()
    await asyncio.sleep(0)
    teardown.cancel()  # as asyncio.run does after Ctrl-C
    await asyncio.wait([teardown])
    assert not open_files(tmp_path) and set(psutil.Process().net_connections()) <= set(before)


async def test_a_connect_that_is_cancelled_as_it_succeeds_disconnects(monkeypatch):
    monkeypatch.setattr(asyncluster.cluster, "_client", None)
    connecting = asyncio.ensure_future(asyncluster.connect(cpu_num=1).__aenter__())
    await asyncio.sleep(0)
    eventually(lambda: asyncluster.cluster._client)  # this loop stands still, and so does not hear of it
    connecting.cancel()
    await asyncio.wait([connecting])
    assert connecting.cancelled() and not descendants()
    with pytest.raises(NotConnectedError):
        Probe()


async def test_a_cancelled_disconnect_still_reaps_the_clusters_process(monkeypatch):
    stop, stopped = _private_cluster.PrivateCluster.stop, []

    async def cancelled_stop(private):
        stopped.append(private._process)
        asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)
        await stop(private)

    monkeypatch.setattr(_private_cluster.PrivateCluster, "stop", cancelled_stop)
    await asyncluster.connect(cpu_num=1)
    await asyncio.wait([asyncio.ensure_future(asyncluster.disconnect())])
    assert [process.returncode for process in stopped] == [0]


async def test_a_tensor_server_that_is_cancelled_while_it_fails_to_listen_logs_nothing(logged_errors):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        server = paramserver.listen_and_serve(f"127.0.0.1:{busy.getsockname()[1]}", dict)
        starting = asyncio.ensure_future(server.__aenter__())
        await asyncio.sleep(0)
        starting.cancel()
        await asyncio.wait([starting])
    assert starting.cancelled()
    del server, starting
    await asyncio.sleep(0)
    gc.collect()
    assert not logged_errors
