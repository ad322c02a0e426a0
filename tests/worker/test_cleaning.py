"""A worker whose temporary folder is cleaned, or cannot be used."""

import asyncio
import os
import shutil
import sys
from pathlib import Path

import pytest
from actors import Probe
from durable import Diary, crash, reach
from support import soon

import asyncluster
from asyncluster._code import local
from asyncluster._runtime import cleaners


def delete_files(folder):
    for path in list(folder.rglob("*")):
        if path.is_file():
            path.unlink()


def delete_all(folder):
    shutil.rmtree(folder, ignore_errors=True)  # the worker may be writing to it


@pytest.mark.parametrize("clean", [delete_files, delete_all])
async def test_actors_start_restart_and_keep_their_logs_and_shipped_files(tmp_path, monkeypatch, clean):
    def read(_):
        print("reading")
        return Path(sys.path[0], "data").read_text()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    (tmp_path / "data").write_text("shipped")
    async with (
        asyncluster.Master(port=0) as master,
        asyncluster.Worker(master.address, 2) as worker,
        asyncluster.connect(master.address, files=["data"], echo=False),
    ):
        with local.hidden():
            running = await Diary()
            where, log = (
                await running.run(lambda _: Path.cwd()),
                Path((await asyncluster.info(running)).log_path),
            )
            await running.run(read)
            for count in (2, 3) if sys.platform == "linux" else ():
                clean(worker._scratch.path)
                await soon(
                    lambda: log.exists() and (where / "data").exists() and (where / "data").read_text()
                )
                assert await running.run(read) == "shipped" and log.read_text() == "reading\n" * count
            clean(worker._scratch.path)
            assert await Diary().run(read) == "shipped"
        await crash(running)
        assert await running.run(read) == "shipped"


async def test_a_restart_whose_shipped_files_are_deleted_under_it_is_tried_again(tmp_path, monkeypatch):
    @asyncluster.remote_class(max_restarts=1)
    class Reader:
        def __init__(self):
            if (tmp_path / "clean").exists():
                (tmp_path / "clean").unlink()
                os.remove("data")
            self.text = Path("data").read_text()

    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").write_text("shipped")
    async with (
        asyncluster.Master(port=0) as master,
        asyncluster.Worker(master.address, 1),
        asyncluster.connect(master.address, files=["data"]),
    ):
        with local.hidden():
            reader = await Reader()
        (tmp_path / "clean").touch()
        os.kill((await asyncluster.info(reader)).pid, 9)
        await reach(reader, state="alive", restarts=2)
        assert await reader.text == "shipped"


async def test_a_worker_that_cannot_use_its_folder_says_so_and_is_passed_over(caplog, monkeypatch):
    monkeypatch.setattr("asyncluster._master.scheduler.machine.UNFIT_SECONDS", 0.1)
    async with (
        asyncluster.Master(port=0) as master,
        asyncluster.Worker(master.address, 8, resources={"first": 1}) as broken,
        asyncluster.Worker(master.address, 1, resources={"second": 1}) as sound,
        asyncluster.connect(master.address),
    ):
        diary, folder = await Diary.options(max_restarts=1, resources={"first": 1})(), broken._scratch.path
        pid = (await asyncluster.info(diary)).pid
        shutil.rmtree(folder)
        folder.touch()
        assert (await asyncluster.info(await Probe())).worker == sound.worker_id
        assert "cannot start actors just now" in caplog.text and "passed over" in caplog.text
        os.kill(pid, 9)
        await reach(diary, state="restarting")
        await soon(lambda: master._scheduler.actors[(diary._asyncluster_link.ref.job_id)].last_host.unfit)
        folder.unlink()
        await reach(diary, state="alive", restarts=1)


async def test_files_are_touched_so_that_cleaners_leave_them(tmp_path, monkeypatch):
    monkeypatch.setattr(cleaners, "TOUCH_SECONDS", 0.001)
    (path := tmp_path / "code" / "old").parent.mkdir()
    path.touch()
    for each in path, path.parent:
        os.utime(each, (0, 0))
    touching = asyncio.create_task(cleaners.keep_fresh(tmp_path))
    await soon(lambda: all(each.stat().st_atime and each.stat().st_mtime for each in (path, path.parent)))
    touching.cancel()
    await asyncio.wait([touching])
