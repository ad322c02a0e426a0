"""Signals at every point of a call. tests/system/test_interruptions.py sends them from outside."""

import asyncio
import concurrent.futures
import contextlib
import ctypes
import faulthandler
import itertools
import os
import signal
import sys

import numpy as np
import pytest
from actors import BlockingProbe, Gate
from support import eventually

import asyncluster
from asyncluster import sync
from asyncluster._runtime import lock

ARRAY = np.arange(10_000)


@contextlib.contextmanager
def signal_at(position, number):
    """Raise a signal at the nth place where Python would notice one. Gives a list: was that reached?"""
    places, reached = itertools.count(), []

    def count(frame, event, _):
        is_ours = "asyncluster" in frame.f_code.co_filename.split("/")[-3:]
        if event in ("call", "c_return") and is_ours and next(places) == position:
            sys.setprofile(None)
            reached.append(True)
            signal.raise_signal(number)

    sys.setprofile(count)
    try:
        yield reached
    finally:
        sys.setprofile(None)


def at_every_point(action, number=signal.SIGINT):
    for position in itertools.count():
        with contextlib.suppress(KeyboardInterrupt), signal_at(position, number) as reached:
            action()
        if not reached:
            assert position > 10
            return
        yield


async def few_calls(actor):
    await actor.echo(1)
    await asyncio.gather(actor.echo([1]), actor.echo(2), actor.echo(3))


def on_a_loop(actor):
    with contextlib.closing(asyncio.new_event_loop()) as loop:  # asyncio.run would take the signal itself
        task = loop.create_task(few_calls(actor))
        try:
            loop.run_until_complete(task)
        finally:
            sys.setprofile(None)
            task.cancel()
            loop.run_until_complete(asyncio.gather(task, return_exceptions=True))


FACES = {
    "blocking": lambda group: group[0].echo(1),
    "array": lambda group: group[0].echo(ARRAY),
    "future": lambda group: sync.wrap(group[0], wait=False).echo([1]).result(),
    "waiting": lambda group: sync.wait([sync.wrap(group[0], wait=False).echo(1)]),
    "stdlib": lambda group: concurrent.futures.wait([sync.wrap(group[0], wait=False).echo(1)]),
    "group": lambda group: group.echo([1]),
    "map": lambda group: list(group.echo.map(range(2))),
    "stream": lambda group: list(group[0].count_to(1)),
    "loop": lambda group: on_a_loop(sync.unwrap(group[0])),
    "asyncio.run": lambda group: asyncio.run(few_calls(sync.unwrap(group[1]))),
    "info": lambda group: sync.info(group[0]),
}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # a press inside a finaliser
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("face", [face for face in FACES if face != "asyncio.run"])
def test_ctrl_c_at_any_point_leaves_the_connection_and_other_calls_whole(blocking_cluster, monkeypatch, face):
    monkeypatch.setattr("asyncluster._caller.channel.EAGER_CALLS", 1)
    monkeypatch.setattr("asyncluster._runtime.callbacks.STUCK_SECONDS", 0.01)
    group = asyncluster.Group([BlockingProbe(), BlockingProbe()])
    stream, channel = group[0].count_to(10**6), group[0]._asyncluster_link.channel
    for number, _ in enumerate(at_every_point(lambda: FACES[face](group))):
        assert not lock.is_held() and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        assert group.add_one(number) == [number + 1] * 2
        assert next(stream) == number  # which a lost connection would have ended
    stream.close()
    group.pid()
    assert not channel.pending.waiters and not channel.pending.size


@pytest.mark.parametrize("face", ["blocking", "array", "future", "group", "asyncio.run"])
def test_a_handler_may_make_a_blocking_call_at_any_point(blocking_cluster, monkeypatch, face):
    monkeypatch.setattr("asyncluster._caller.channel._RECHECK_MILLISECONDS", 1)
    group, answers = asyncluster.Group([BlockingProbe(), BlockingProbe()]), []

    def save(*_):
        answers.append(group[0].add_one(1) + pool.submit(group[0].add_one, -1).result())

    pool, previous = concurrent.futures.ThreadPoolExecutor(1), signal.signal(signal.SIGUSR1, save)
    try:
        signals = len(list(at_every_point(lambda: FACES[face](group), signal.SIGUSR1)))
    finally:
        pool.shutdown()
        assert signal.signal(signal.SIGUSR1, previous) is save
    assert answers == [2] * signals


def kernels_view(number):
    action = ctypes.create_string_buffer(256)
    ctypes.CDLL(None).sigaction(number, None, action)
    return action.raw[:16], action.raw[136:140]


def test_a_call_leaves_c_handlers_and_siginterrupt_as_it_found_them(blocking_cluster, tmp_path):
    group, numbers = asyncluster.Group([BlockingProbe(), BlockingProbe()]), (signal.SIGUSR1, signal.SIGUSR2)
    previous = [signal.signal(number, lambda *_: None) for number in numbers]
    usual = kernels_view(signal.SIGUSR1)
    with open(tmp_path / "stacks", "w") as stacks:
        faulthandler.register(signal.SIGUSR1, stacks, chain=True)
        signal.siginterrupt(signal.SIGUSR2, False)
        try:
            before = list(map(kernels_view, numbers))
            for call in FACES.values():
                call(group)
            assert list(map(kernels_view, numbers)) == before and usual not in before
        finally:
            faulthandler.unregister(signal.SIGUSR1)
            list(map(signal.signal, numbers, previous))


def test_a_child_that_another_thread_forks_during_a_call_has_the_real_handlers(blocking_cluster, tmp_path):
    def fork():
        eventually(gate.is_reached)
        if not (pid := os.fork()):
            os._exit(signal.getsignal(signal.SIGINT) is not signal.default_int_handler)
        gate.open()
        return os.waitpid(pid, 0)[1]

    gate = Gate(tmp_path)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        status = pool.submit(fork)
        BlockingProbe().hold(gate)
    assert status.result() == 0
