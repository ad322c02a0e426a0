import asyncio
import contextlib
import contextvars
import os
import signal

import numpy as np
import pytest
from actors import Probe
from support import soon, vacant_cpus_reach

import asyncluster
from asyncluster import ActorDiedError, RemoteError, SerializationError, sync


@asyncluster.remote_class
class Counter:
    def __init__(self):
        self.made = 0
        self.closed = 0

    def plain(self, count, fail_at=None):
        try:
            for number in range(count):
                if number == fail_at:
                    raise KeyError(number)
                self.made += 1
                yield number
        finally:
            self.closed += 1

    async def waiting(self, count, fail_at=None):
        for number in self.plain(count, fail_at):
            await asyncio.sleep(0)
            yield number

    async def stuck(self):
        try:
            yield "first"
            await asyncio.Event().wait()
        finally:
            self.closed += 1

    def returned(self, function):
        return (function(number) for number in range(3))

    def state(self):
        return self.made, self.closed


either_kind = pytest.mark.parametrize("method", ["plain", "waiting"])


async def closed_once(actor):
    async def closed():
        return await actor.closed == 1

    await soon(closed)


@either_kind
@pytest.mark.parametrize("prefetch", [0, 1, 8])
async def test_a_generator_streams_its_items(cluster, method, prefetch):
    actor = Counter.options(prefetch=prefetch)()
    assert [x async for x in getattr(actor, method)(50)] == list(range(50))
    assert [x async for x in getattr(actor, method)(0)] == []
    assert await actor.state() == (50, 2)


@pytest.mark.parametrize("prefetch", [0, 1, 5])
async def test_it_runs_at_most_prefetch_ahead_and_other_calls_run_between_items(cluster, prefetch):
    actor = Counter.options(prefetch=prefetch)()
    async for number in actor.plain(20):
        assert await actor.made == min(20, number + 1 + prefetch)


@either_kind
async def test_leaving_the_loop_closes_it_even_if_the_call_is_kept(cluster, method):
    actor = Counter()
    call = getattr(actor, method)(1000)
    async for _ in call:
        break
    await closed_once(actor)
    assert await actor.made <= 2


async def test_a_timeout_cancels_a_generator_that_is_waiting(cluster):
    actor, seen = Counter(), []
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as deadline:
            async for item in actor.stuck():
                seen.append(item)
                deadline.reschedule(0)
    await closed_once(actor)
    assert seen == ["first"]


@either_kind
async def test_an_error_in_mid_stream_comes_after_the_items_before_it(cluster, method):
    actor, seen = Counter.options(prefetch=4)(), []
    with pytest.raises(KeyError) as caught:
        async for number in getattr(actor, method)(10, fail_at=3):
            seen.append(number)
    assert seen == [0, 1, 2] and isinstance(caught.value.__cause__, RemoteError)
    assert await actor.state() == (3, 1)


async def test_an_awaited_call_gives_a_stream_that_can_be_read_by_hand(cluster):
    actor = Counter()
    async with contextlib.aclosing(await actor.stuck()) as stream:
        assert await anext(stream) == "first"
        with pytest.raises(SerializationError, match="only by the process"):
            await actor.returned(stream)
    assert await actor.closed == 1 and await anext(stream, None) is None


async def test_items_are_values_like_any_other(cluster):
    actor, buffer = Counter.options(prefetch=3)(), np.zeros(1 << 18)
    refilled = actor.returned(lambda number: buffer.fill(number) or buffer)
    assert [np.unique(array).tolist() async for array in refilled] == [[0], [1], [2]]
    with pytest.raises(SerializationError, match="generator"):
        async for _ in actor.returned(lambda number: (x for x in ())):
            pass
    with pytest.raises(TypeError, match="is no generator"):
        async for _ in actor.state():
            pass


async def test_a_stream_keeps_a_temporary_actor_until_it_ends(cluster):
    assert [x async for x in Counter().waiting(30)] == list(range(30))
    await vacant_cpus_reach(cluster.client, 4)


async def test_an_async_generator_keeps_its_context_between_items(cluster):
    async def items(self):
        variable = contextvars.ContextVar("variable")
        token = variable.set("set")
        yield variable.get()
        yield variable.get()
        variable.reset(token)

    assert [x async for x in Probe().run_on_self(items)] == ["set", "set"]


async def test_a_death_in_mid_stream_is_raised(cluster):
    with pytest.raises(ActorDiedError, match="SIGKILL"):
        async for _ in Counter().returned(lambda n: n and os.kill(os.getpid(), signal.SIGKILL)):
            pass


async def test_the_streams_of_a_reader_that_dies_are_closed(cluster):
    counter, reader = Counter(), Probe()

    async def begin(self, counter):
        self.value = await counter.plain(100)
        return await anext(self.value)

    assert await reader.run_async(begin, counter) == 0
    await asyncluster.kill(reader)
    await closed_once(counter)


@either_kind
def test_the_blocking_faces(blocking_cluster, method):
    actor = sync.wrap(Counter)()
    assert list(getattr(actor, method)(5)) == list(range(5))
    assert list(getattr(sync.wrap(actor, wait=False), method)(3).result()) == [0, 1, 2]
    with pytest.raises(KeyError):
        list(getattr(actor, method)(5, fail_at=2))
    with contextlib.closing(actor.plain(100)) as stream:
        assert next(stream) == 0
    for _ in actor.plain(100):
        break
    assert actor.closed == 5
