import asyncio
import ctypes
import os
import threading
import time
from pathlib import Path

import pytest
from actors import Gate, Probe
from support import soon

import asyncluster
from asyncluster import ActorDiedError, CallTimeoutError, sync


@asyncluster.remote_class
class Slow:
    def __init__(self):
        self.notes = []

    def note(self, entry):
        self.notes.append(entry)
        return self.notes

    def nap(self, seconds):
        try:
            time.sleep(seconds)
        except Exception:
            self.notes.append("caught")
        finally:
            self.notes.append("finally")
        return os.getpid()

    def spin(self):
        while True:
            pass

    def wait_for_lock(self):
        threading.Event().wait()

    def swallow(self):
        try:
            time.sleep(60)
        except BaseException:
            return "fine"

    def hang_in_c(self):
        return sum(range(10**15))

    def call(self, other):
        return sync.wrap(other).nap(60)

    async def doze(self, seconds):
        try:
            await asyncio.sleep(seconds)
        finally:
            self.notes.append("woken")

    async def resist(self):
        while True:
            try:
                await asyncio.sleep(60)
            except asyncio.CancelledError:
                self.notes.append("resisted")

    def segfault(self):
        ctypes.string_at(0)

    def items(self):
        yield 1
        time.sleep(60)


@pytest.mark.parametrize("method", ["spin", "wait_for_lock", "swallow"])
async def test_a_plain_method_is_interrupted_and_its_actor_lives(cluster, method):
    actor = await Slow.options(timeout=0.05)()
    with pytest.raises(
        CallTimeoutError, match=rf"(?s)`{method}` ran past its timeout of 0.05 s.*in {method}"
    ) as caught:
        await getattr(actor, method)()
    assert isinstance(caught.value, TimeoutError) and isinstance(caught.value, asyncluster.ClusterError)
    assert await actor.note(1) == [1]


async def test_except_exception_does_not_catch_it_and_finally_runs(cluster):
    actor = await Slow()
    with pytest.raises(CallTimeoutError, match=r"time\.sleep"):
        await actor.nap.options(timeout=0.05)(60)
    assert await actor.notes == ["finally"]


async def test_queueing_does_not_count_and_a_method_can_lift_the_limit(cluster):
    actor = await Slow.options(timeout=0.3)()
    assert len(set(await asyncio.gather(actor.nap.options(timeout=None)(0.5), actor.nap(0)))) == 1


async def test_an_async_method_is_cancelled_alone(cluster):
    actor = await Slow()
    patient, hurried = actor.doze(0.3), actor.doze.options(timeout=0.05)(60)
    with pytest.raises(CallTimeoutError, match="in doze"):
        await hurried
    await patient
    assert await actor.notes == ["woken", "woken"]


async def test_a_task_is_not_killed_for_the_time_that_a_plain_method_keeps_the_loop(cluster):
    actor = await Slow()
    hurried, plain = actor.doze.options(timeout=0.05)(60), actor.nap(1.3)
    with pytest.raises(CallTimeoutError):
        await hurried
    assert await plain == await actor.nap(0)


@pytest.mark.parametrize("method", ["hang_in_c", "resist"])
async def test_one_that_does_not_end_costs_the_process_and_is_not_sent_again(cluster, method):
    actor = await Slow.options(max_restarts=1, retry_calls=True)()
    stuck = getattr(actor, method).options(timeout=0.05)()
    with pytest.raises(CallTimeoutError, match=rf"(?s)was killed because a call ran past.*in {method}"):
        await stuck
    assert await actor.note(1) == [1] and (await asyncluster.info(actor)).restarts == 1


async def test_the_calls_behind_a_killed_one_are_told_apart(cluster):
    actor = await Slow.options(timeout=0.05)()
    errors = await asyncio.gather(actor.hang_in_c(), actor.note(1), return_exceptions=True)
    assert [type(error) for error in errors] == [CallTimeoutError, ActorDiedError]


async def test_a_method_that_is_blocked_on_another_actor_is_interrupted(cluster):
    actor, other = await Slow(), await Slow()
    with pytest.raises(CallTimeoutError, match="in call"):
        await actor.call.options(timeout=0.2)(other)
    assert await actor.note(1) == [1]
    await asyncluster.kill(other)


async def test_each_item_of_a_stream_has_the_actors_timeout(cluster):
    stream = await Slow.options(timeout=0.05)().items()
    assert await anext(stream) == 1
    with pytest.raises(CallTimeoutError):
        await anext(stream)


def test_groups_and_blocking_handles_take_it_too(blocking_cluster):
    group = sync.Group(sync.wrap(Slow)() for _ in range(2))
    with pytest.raises(CallTimeoutError):
        group.nap.options(timeout=0.05)(60)
    with pytest.raises(CallTimeoutError):
        group[0].nap.options(timeout=0.05)(60)
    results = list(group.nap.map([0, 60, 0], timeout=0.2, return_exceptions=True))
    assert [type(each) for each in results] == [int, CallTimeoutError, int]


@pytest.mark.parametrize(("given", "kind"), [(0, ValueError), (-1, ValueError), ("1", TypeError)])
def test_a_bad_timeout_is_refused(given, kind):
    with pytest.raises(kind, match="timeout must be"):
        Slow.options(timeout=given)


async def test_restart_replaces_the_process_from_its_checkpoint_without_counting(cluster, tmp_path):
    actor, gate = await Probe.options(max_restarts=1)(), Gate(tmp_path)
    await actor.note("saved")
    await asyncluster.checkpoint(actor)
    pids = {await actor.pid()}
    stuck = actor.hold(gate)
    await soon(gate.is_reached)
    for _ in range(3):
        await asyncluster.restart(actor)
        pids.add(await actor.pid())
    with pytest.raises(ActorDiedError, match=r"was replaced by restart\(\)"):
        await stuck
    assert len(pids) == 4 and await actor.notes == ["saved"]
    with pytest.raises(ValueError, match="max_restarts"):
        await asyncluster.restart(await Probe())


@pytest.mark.parametrize("pause", [None, 0, 60])
async def test_an_async_def_is_late_whether_it_blocks_or_waits_and_nothing_is_logged(cluster, pause):
    async def late():
        if pause is not None:
            await asyncio.sleep(pause)
        time.sleep(0.2)

    with pytest.raises(CallTimeoutError):
        await (actor := Probe()).run.options(timeout=0.1)(late)
    assert Path((await asyncluster.info(actor)).log_path).read_text() == ""
