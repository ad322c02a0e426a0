"""Restarts, moves and draining workers, as the monitor, the commands and the echo show them."""

import asyncio
import io
import os
import re
import signal
import subprocess
import sys

import pytest
import requests
from actors import Gate
from durable import Diary, crash, reach
from prometheus_client.parser import text_string_to_metric_families
from support import ASYNCLUSTER, read_until, run, soon, started

import asyncluster
from asyncluster._wire.addresses import parse_address
from asyncluster._wire.inquiries import Inquirer


async def view(master, route):
    return await asyncio.to_thread(requests.get, master.dashboard_url.replace("/?", f"{route}?"))


async def listed(master, **fields):
    """Wait until /cluster shows an actor with these fields, and return it."""

    async def find():
        actors = (await view(master, "/cluster")).json()["actors"]
        return next((actor for actor in actors if fields.items() <= actor.items()), None)

    return await soon(find)


async def metric_reaches(master, name, value, **labels):
    async def reached():
        families = text_string_to_metric_families((await view(master, "/metrics")).text)
        return any(
            (each.name, each.value) == (f"asyncluster_{name}", value)
            and labels.items() <= each.labels.items()
            for family in families
            for each in family.samples
        )

    await soon(reached)


async def command(master, *arguments):
    return await asyncio.to_thread(run, [*ASYNCLUSTER, *arguments, "--address", master.address])


def say(diary, text):
    print(text)


@pytest.fixture
async def master(tmp_path):
    async with asyncluster.Master(0, monitor_port=0, store=tmp_path / "store") as running:
        yield running


async def test_a_crash_a_drain_and_the_wait_for_a_worker_are_shown(master, tmp_path):
    gate, leave = Gate(tmp_path), asyncio.Event()

    async def host():
        async with asyncluster.Worker(master.address, 1):
            await leave.wait()

    hosting = asyncio.create_task(host())
    async with asyncluster.connect(master.address, echo=False):
        diary = await Diary.options(name="diary")()
        await crash(diary)
        assert "SIGKILL" in (await listed(master, state="alive", restarts=1, failed=False))["restart_cause"]
        await metric_reaches(master, "actor_restarts_total", 1, **{"class": "Diary"})
        await crash(diary, signal.SIGTERM)
        await listed(master, state="alive", restarts=2, restart_cause="was sent SIGTERM")

        await diary.run(say, "last words")
        held = diary.write_and_hold("kept", gate)
        await soon(gate.is_reached)
        leave.set()
        await metric_reaches(master, "worker_draining", 1)
        assert "draining" in (await command(master, "status")).stdout
        gate.open()
        await asyncio.gather(held, hosting)

        waiting = await listed(master, state="restarting", restarts=3, failed=False, worker=None)
        assert waiting["restart_cause"].startswith("was moved off its worker")
        await metric_reaches(master, "actors", 1, state="restarting")
        assert "3, last as it was moved off its worker" in (await command(master, "status")).stdout
        logs = await command(master, "logs", "diary")
        assert logs.stdout == "last words\n" and logs.stderr.endswith("is restarting\n")
        assert re.search(r"last lines that the master holds:\n--- Life 3 on \S+ was moved off", logs.stderr)


async def test_an_actor_that_finds_no_worker_to_restart_on_has_failed(master):
    async with asyncluster.connect(master.address):
        async with asyncluster.Worker(master.address, 1, drain_seconds=0):
            diary = await Diary.options(placement_timeout=0.5)()
        await reach(diary, state="dead")
        ended = await listed(master, state="dead")
        assert ended["cause"].startswith("was ended with its worker") and ended["failed"]


async def test_nothing_is_echoed_twice_after_a_restart_or_a_move_within_one_log_dir(
    master, tmp_path, monkeypatch
):
    monkeypatch.setattr(sys, "stdout", screen := io.StringIO())
    async with asyncluster.connect(master.address):
        async with asyncluster.Worker(master.address, 1, log_dir=tmp_path / "logs"):
            diary = await Diary()
            await diary.run(say, "one")
            await soon(lambda: "one" in screen.getvalue())
            first = await crash(diary)
            await diary.run(say, "two")
        async with asyncluster.Worker(master.address, 1, log_dir=tmp_path / "logs"):
            await diary.run(say, "three")
            await soon(lambda: "three" in screen.getvalue())
            await asyncluster.stop(diary)
    assert [line.split()[-1] for line in screen.getvalue().splitlines()] == ["one", "two", "three"]
    assert {file.name: file.read_text() for file in (tmp_path / "logs").iterdir()} == {
        f"{first.job_id}.log": "one\ntwo\n",
        f"{first.job_id}-2.log": "three\n",
    }


async def test_a_follower_that_falls_behind_is_told_what_it_missed(master):
    async with (
        asyncluster.Worker(master.address, 1, max_log_bytes="64KiB"),
        asyncluster.connect(master.address, echo=False),
    ):
        diary = await Diary.options(name="diary")()
        await diary.run(say, "first")
        follow = [*ASYNCLUSTER, "logs", "diary", "-f", "--address", master.address]
        with subprocess.Popen(follow, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as follower:
            try:
                assert await asyncio.to_thread(follower.stdout.readline) == b"first\n"
                # It can pass on no more than its pipe holds, and one piece, until that is read.
                await diary.run(lambda _: os.write(1, b"line\n" * 2_000_000))
                url = (await asyncluster.info(diary)).download_url

                async def is_cut():
                    return len((await asyncio.to_thread(requests.get, url)).content) <= 64 << 10

                await soon(is_cut)
                await asyncluster.stop(diary)
                shown, said = await asyncio.to_thread(follower.communicate)
            finally:
                follower.kill()
    gaps = [int(line.split()[0].replace(b",", b"")) for line in said.splitlines() if b"were dropped" in line]
    assert gaps and sum(gaps) + len(shown) == 10_000_000


async def test_logs_follows_every_life_and_has_the_last_lines_of_a_worker_that_was_killed(master):
    async def master_holds(words):
        history = await Inquirer(parse_address(master.address), master._credentials).history(job_id)
        return words in history.lives[-1].last_lines

    async with asyncluster.connect(master.address, echo=False):
        with started([*ASYNCLUSTER, "worker", "--address", master.address]) as worker:
            diary = await Diary.options(name="diary")()
            await diary.run(say, "one\ntwo")
            job_id = (await crash(diary)).job_id
            await diary.run(say, "three")
            assert (await command(master, "logs", "diary", "-n", 2)).stdout == "two\nthree\n"
            with started([*ASYNCLUSTER, "logs", "-f", "diary", "--address", master.address]) as follower:
                await asyncio.to_thread(read_until, follower, "three")
                await diary.run(say, "filler\n" * 1000 + "last words")
                await soon(lambda: master_holds(b"last words"))
                worker.kill()
                async with asyncluster.Worker(master.address, 1):
                    await diary.run(say, "four")
                    for words in (
                        "last words",
                        "--- Life 2 .* was lost with its worker",
                        "--- Life 3",
                        "four",
                    ):
                        await asyncio.to_thread(read_until, follower, words)
                    logs = await command(master, "logs", "diary")
    assert re.fullmatch(r"one\ntwo\n(filler\n){200,300}last words\nfour\n", logs.stdout)
    assert logs.stderr.count("These are the last lines that the master holds") == 2


async def test_a_log_that_breaks_off_with_its_worker_is_not_passed_off_as_whole(master):
    async with asyncluster.connect(master.address, echo=False):
        with started([*ASYNCLUSTER, "worker", "--address", master.address]) as worker:
            diary = await Diary.options(name="diary")()
            await diary.run(lambda _: os.write(1, b"line\n" * 10_000_000))  # more than pipes and sockets hold
            job_id = (await asyncluster.info(diary)).job_id
            url = f"{master.monitor_url}/ui/download-log?job_id={job_id}"
            logs = [*ASYNCLUSTER, "logs", "diary", "--address", master.address]
            with (
                await asyncio.to_thread(requests.get, url, stream=True) as download,
                subprocess.Popen(logs, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as printer,
            ):
                try:
                    assert await asyncio.to_thread(printer.stdout.readline) == b"line\n"
                    worker.kill()
                    await asyncio.to_thread(worker.wait)
                    _, said = await asyncio.to_thread(printer.communicate)
                finally:
                    printer.kill()
                with pytest.raises(requests.exceptions.ChunkedEncodingError):
                    await asyncio.to_thread(lambda: download.content)
    assert printer.returncode == 1 and b"lost the worker" in said
