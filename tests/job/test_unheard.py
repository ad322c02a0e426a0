"""Failures that no caller hears of are in the actor's log and its error count."""

import asyncio
import os
import signal
import threading
from pathlib import Path

import pytest
from actors import Gate, Probe
from support import soon

import asyncluster
from asyncluster import ActorDiedError, sync


async def log_of(actor):
    return Path((await asyncluster.info(actor)).log_path)


def errors_of(cluster):
    meter = cluster._workers[0]._inspector._meter
    return sum(gauge.usage.errors for gauge in meter.gauges.values())


def fail_after(self, gate):
    self.hold(gate)
    raise RuntimeError("loss is NaN")


@pytest.mark.parametrize("fate", ["killed", "killed with the reply unread", "cancels"])
async def test_the_failure_of_a_call_that_nobody_waits_for(cluster, tmp_path, fate):
    actor, caller, gate = await Probe(), await Probe(), Gate(tmp_path)
    log, pid = await log_of(actor), await caller.pid()
    if fate == "cancels":
        call = actor.run_on_self(fail_after, gate)
    else:
        call = caller.run_on_self(lambda _, actor: actor.run_on_self(fail_after, gate), sync.wrap(actor))
    await soon(gate.is_reached)
    if fate == "cancels":
        call.cancel()
    else:
        if fate != "killed":
            os.kill(pid, signal.SIGSTOP)
            gate.open()
            await actor.add_one(1)
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(ActorDiedError):
            await call
    gate.open()
    await soon(lambda: "RuntimeError: loss is NaN" in log.read_text() and errors_of(cluster) == 1)
    assert "Probe.run_on_self" in log.read_text() and log.read_text().count("Traceback") == 1


async def test_failures_of_its_own_tasks_callbacks_and_threads_but_none_that_was_heard(cluster):
    def fail(text):
        raise RuntimeError(text)

    async def start(self):
        self.release = asyncio.Event()

        async def background(text):
            fail(text)

        with pytest.raises(RuntimeError):
            await asyncio.create_task(background("awaited"))
        self.kept = asyncio.create_task(background("kept"))
        self.loops = asyncio.gather(background("gathered"), asyncio.Event().wait())
        self.collecting = asyncio.gather(background("collected"), self.release.wait(), return_exceptions=True)
        asyncio.create_task(background("dropped"))  # noqa: RUF006
        asyncio.get_running_loop().call_soon(fail, "callback")
        threading.Thread(target=fail, args=["thread"]).start()
        fail("heard")

    async def collect(self):
        self.release.set()
        await self.collecting

    actor = await Probe()
    log = await log_of(actor)
    with pytest.raises(RuntimeError, match="heard"):
        await actor.run_async(start)
    await soon(lambda: errors_of(cluster) == 6)
    await actor.run_on_self(collect)
    await asyncluster.stop(actor)
    found = [line.split()[-1] for line in log.read_text().splitlines() if line.startswith("RuntimeError")]
    assert sorted(found) == ["callback", "dropped", "gathered", "kept", "thread"]


async def test_a_task_that_fails_just_before_the_end(cluster):
    async def start(self):
        async def background():
            raise RuntimeError("at the end")

        self.kept = asyncio.create_task(background())

    async with Probe() as actor:
        await actor.run_async(start)
    assert "RuntimeError: at the end" in (await asyncluster.info(actor)).cause
