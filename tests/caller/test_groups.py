import asyncio
import contextlib
import itertools
import os
import pickle
import signal

import numpy as np
import pytest
from actors import BlockingProbe, FutureProbe, Gate, Probe, wait_for_file
from relays import relayed
from support import soon, vacant_cpus_reach

import asyncluster
from asyncluster import ActorDiedError, Group, SerializationError, sync
from asyncluster._caller.handles import link_of
from asyncluster._wire.shm import files, sender

WEIGHTS = 3 << 20


@pytest.fixture
async def group(cluster):
    return await Group(Probe(index) for index in range(3))


async def test_a_group_is_a_sequence_with_no_public_names(group):
    assert len(group) == 3 and group[0] in group and list(group[1:]) == [group[1], group[2]]
    assert await group[1:].value == [1, 2] and await group[:0].add_one(1) == []
    assert not [name for name in dir(Group) if not name.startswith("_")]
    assert await group[0].run_async(lambda _, others: others.add_one(1), group[1:]) == [2, 2]


async def test_a_call_reaches_every_member_and_works_as_a_single_call_does(group):
    call = group.add_one(1)
    assert call.actor is group and await call == [2, 2, 2]
    assert await asyncio.gather(group.echo(value="a"), asyncio.create_task(group(1))) == [
        ["a"] * 3,
        [("called", 1)] * 3,
    ]
    await asyncluster.set_attr(group, "value", 4)
    assert await group.doubled == [8, 8, 8]
    with pytest.raises(AttributeError, match="set_attr"):
        group.value = 5


async def test_arguments_are_serialised_once(group):
    class Counted:
        def __reduce__(self):
            pickled.append(self)
            return int, ("7",)

    pickled = []
    assert await group.echo(Counted()) == [7, 7, 7] and len(pickled) == 1
    call = group.echo(each for each in ())
    with pytest.raises(SerializationError, match="generator"):
        await call


async def test_each_gives_every_member_its_own_item(group):
    assert await group.run.each([max] * 3, np.arange(3), (n * n for n in (3, 0, 2))) == [9, 1, 4]
    assert await group.echo.each(value="abc") == ["a", "b", "c"]
    for column in [1, 2], itertools.count():
        with pytest.raises(ValueError, match="has 3 actors"):
            group.note.each(column)
    with pytest.raises(TypeError, match="one value for each"):
        group.note.each(1)
    assert await group.notes == [[], [], []]


async def test_the_first_failure_is_raised_and_cancels_the_rest(group, tmp_path):
    gate = Gate(tmp_path)
    held = group[2].hold(gate)
    await soon(gate.is_reached)
    with pytest.raises(ZeroDivisionError):
        await group.run_on_self(lambda self: self.notes.append(1 / (self.value // 2)))
    assert list(link_of(group[2]).channel.pending.waiters.values()) == [held]
    gate.open()
    await held
    assert await group.notes == [[], [], ["held"]]


async def test_cancelling_a_group_call_cancels_its_members_calls(group, tmp_path):
    gates = [Gate(tmp_path, str(index)) for index in range(3)]
    held = group.hold.each(gates)
    await soon(lambda: all(gate.is_reached() for gate in gates))
    assert group.note("never").cancel()
    for gate in gates:
        gate.open()
    await held
    assert await group.notes == [["held"]] * 3


async def test_leaving_the_block_and_stop_and_kill_end_all_members(cluster):
    async with Group([Probe(), Probe()]) as group:
        queued = group.add_one(1)
    assert await queued == [2, 2] and (await cluster.client.status()).vacant_cpus == 4
    for end in asyncluster.stop, asyncluster.kill:
        await end(await Group([Probe(), Probe()]))
        assert (await cluster.client.status()).vacant_cpus == 4
    assert await Group([Probe(), Probe()]).add_one(1) == [2, 2]
    del group, queued
    await vacant_cpus_reach(cluster.client, 4)


async def test_a_failed_constructor_is_raised_once_and_ends_the_others(cluster):
    with pytest.raises(TypeError, match="positional"):
        async with Group([Probe(), Probe(1, 2), Probe(1, 2)]):
            raise AssertionError
    assert (await cluster.client.status()).vacant_cpus == 4


async def test_bad_members_are_refused(group):
    for given in group[0], 3, [Probe], [group[0], sync.wrap(group[1])]:
        with pytest.raises(TypeError):
            Group(given)


# Broadcast


@pytest.mark.parametrize("limit", ["1024", "0"])
async def test_an_actor_that_writes_to_broadcast_weights_changes_nobody_elses(cluster, monkeypatch, limit):
    monkeypatch.setenv(files.LIMIT_VARIABLE, limit)
    group = await Group(Probe() for _ in range(3))
    for value in range(1, 5):  # the first go through the worker, and the later ones straight
        weights = {"w": np.full(WEIGHTS, value, np.uint8)}
        call = asyncluster.set_attr(group, "value", weights)
        weights["w"][:] = 99
        await call
        await group[1].run_on_self(lambda self: self.value["w"].fill(0))
        seen = await group.run_on_self(lambda self: np.unique(self.value["w"]).tolist())
        assert seen == [[value], [0], [value]]


async def test_on_one_machine_a_broadcast_is_one_copy(group):
    for _ in range(3):
        await group.run(len, np.ones(WEIGHTS, np.uint8))
    (arena,) = sender._arenas
    slots = len(arena._slots)
    await group.note(np.ones(4 * WEIGHTS, np.uint8))
    assert len(arena._slots) == slots + 1


@contextlib.asynccontextmanager
async def counted_worker(address):
    """Start a worker, and yield the relay through which callers reach it."""
    async with relayed(None) as relay:
        port = relay.address.port
        relay.target = "127.0.0.2", port
        async with asyncluster.Worker(address, 3, host="127.0.0.2", port=port, advertise="127.0.0.1"):
            yield relay


async def test_a_broadcast_crosses_the_network_once_for_each_worker_and_keeps_its_order(monkeypatch):
    monkeypatch.setenv(files.LIMIT_VARIABLE, "0")  # as if each worker were another machine
    weights = np.arange(WEIGHTS, dtype=np.uint8)
    async with (
        asyncluster.Master(0) as master,
        counted_worker(master.address) as first,
        counted_worker(master.address) as second,
        asyncluster.connect(master.address),
        Group(Probe() for _ in range(6)) as group,
    ):
        first.up = second.up = 0
        calls = [group.note("before"), group.note("weights", weights), group.note("after")]
        assert await asyncio.gather(*calls) == [[1] * 6, [2] * 6, [3] * 6]
        counts = first.up, second.up
        assert all(WEIGHTS < count < WEIGHTS * 1.01 for count in counts), counts
        assert await group.run(np.sum, weights) == [weights.sum()] * 6
        await asyncluster.kill(group[0])
        with pytest.raises(ActorDiedError):
            await group.run(len, weights)
        assert await group[1:].run(len, weights) == [WEIGHTS] * 5


# Map


async def test_map_gives_results_in_order_as_a_list_or_one_by_one(group):
    assert await group.add_one.map(range(200)) == list(range(1, 201))
    assert [x async for x in group.run.map(itertools.repeat(pow), range(5), [2] * 9)] == [0, 1, 4, 9, 16]
    assert await group.add_one.map([]) == []
    results = group.add_one.map([1])
    await results
    with pytest.raises(RuntimeError, match="only once"):
        await results
    with pytest.raises(TypeError, match="async for"):
        list(group.add_one.map([1]))


async def test_map_works_round_a_slow_actor(group, tmp_path):
    gate = Gate(tmp_path)
    held = group[0].hold(gate)
    await soon(gate.is_reached)
    seen = []
    async for result in group.echo.map(range(50), ordered=False, in_flight=1):
        seen.append(result)
        if len(seen) == 49:
            gate.open()
    assert sorted(seen) == list(range(50)) and seen[-1] == 0 and await held


async def test_map_reads_lazily_and_leaving_it_cancels_what_is_queued(group, tmp_path):
    numbers, gate = itertools.count(), Gate(tmp_path)

    def work(self, number):
        if number:
            wait_for_file(gate.opened)
        self.notes.append(number)

    async for _ in group[:1].run_on_self.map(itertools.repeat(work), numbers, in_flight=5):
        break
    assert next(numbers) == 6
    gate.open()
    assert await group[0].notes in ([0], [0, 1])


async def test_map_stays_a_bounded_way_ahead_of_a_slow_item(group, tmp_path, monkeypatch):
    monkeypatch.setattr("asyncluster._caller.dealers.LEAD", 2)
    gate, read = Gate(tmp_path), []
    held = group[0].hold(gate)
    first = asyncio.ensure_future(anext(aiter(group.note.map(map(read.append, itertools.count())))))

    async def others_are_done():
        return sum(map(len, await group[1:].notes)) == 10

    await soon(others_are_done)
    assert len(read) == 12
    gate.open()
    await asyncio.gather(first, held)


async def test_map_raises_the_first_failure_or_returns_them(group):
    with pytest.raises(TypeError):
        await group.add_one.map(itertools.chain(["text"], itertools.count()))
    results = await group.add_one.map([1, "text", 3], return_exceptions=True)
    assert results[::2] == [2, 4] and isinstance(results[1], TypeError)
    with pytest.raises(ZeroDivisionError):
        await group.add_one.map(1 / n for n in (2, 1, 0))


async def test_a_dead_actor_is_dealt_no_more_items(group):
    os.kill(await group[0].pid(), signal.SIGKILL)
    results = await group.add_one.map(range(100), return_exceptions=True)
    assert [type(each) for each in results if type(each) is not int] == [ActorDiedError] * 2
    await asyncluster.kill(group)
    with pytest.raises(ActorDiedError, match="no actor of the group is left"):
        await group.add_one.map(range(100), return_exceptions=True)


async def test_map_can_show_a_progress_bar(group, capsys):
    await group.add_one.map(range(20), progress="[red]scores")
    shown = capsys.readouterr().err
    assert "[red]scores" in shown and "20/20" in shown


def test_the_blocking_faces(blocking_cluster):
    with sync.Group(BlockingProbe(index) for index in range(2)) as group:
        assert group.add_one(1) == [2, 2] and group.add_one.each([1, 2]) == [2, 3]
        assert list(group.add_one.map(range(30))) == list(range(1, 31))
        assert group.value == [0, 1]
        group.value = 3
        assert pickle.loads(pickle.dumps(group)).doubled == [6, 6]
        with pytest.raises(TypeError):
            group.add_one("text")
        assert sync.wrap(group, wait=False).add_one(1).result() == [2, 2]

        async def through_the_async_face():
            return await sync.unwrap(group).add_one(2)

        assert asyncio.run(through_the_async_face()) == [3, 3]
    futures = sync.Group([FutureProbe(), FutureProbe()])
    assert sync.wait([futures.add_one(1)])[0][0].result() == [2, 2]
    sync.stop(futures)
    assert blocking_cluster.client.status().vacant_cpus == 4


async def test_an_actor_that_waits_for_a_group_with_itself_in_it_gets_an_error(group):
    with pytest.raises(RuntimeError, match="deadlock"):
        await group[1].run(lambda members: sync.wrap(members).add_one(1), group)
    with pytest.raises(RuntimeError, match="deadlock"):
        await group[1].run(lambda members: list(sync.wrap(members).add_one.map([1, 2])), group)
