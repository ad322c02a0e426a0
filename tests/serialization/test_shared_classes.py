"""A copied class is defined once for a connection, and values then only name it."""

import asyncio
import dataclasses
import gc
import os
import signal

import pytest
from actors import Gate, Probe
from support import soon

import asyncluster
from asyncluster import ActorDiedError
from asyncluster._serialization import shared_classes

pytestmark = pytest.mark.usefixtures("cluster")


def make_class():
    class Ballast:
        """Counts how often its class is pickled in this process."""

        def __reduce__(self):
            os.environ["COPIES"] = str(int(os.environ.get("COPIES", "0")) + 1)
            return Ballast, ()

    @dataclasses.dataclass(slots=True)
    class Step:
        number: int
        ballast = Ballast()

        def doubled(self):
            return 2 * self.number

    return Step


@pytest.fixture(autouse=True)
def no_copies(monkeypatch):
    monkeypatch.setenv("COPIES", "0")


async def test_after_a_few_values_neither_end_pickles_the_class_again():
    Step, actor = make_class(), Probe()

    async def copies_after_calls():
        for number in range(10):
            assert await actor.echo(Step(number)) == Step(number)
        return os.environ["COPIES"], await actor.run(os.getenv, "COPIES")

    assert await copies_after_calls() == await copies_after_calls()


async def test_a_class_that_is_defined_again_is_another():
    first, second, actor = make_class(), make_class(), Probe()
    for cls in [first] * 5 + [second] * 5 + [first]:
        assert type(await actor.echo(cls(1))) is cls


async def test_cancelling_the_calls_that_carried_it_loses_nothing(tmp_path):
    Step, actor, gate = make_class(), Probe(), Gate(tmp_path)
    holding = actor.hold(gate)
    calls = [actor.run(Step.doubled, Step(number)) for number in range(6)]
    await soon(gate.is_reached)
    for call in calls[:5]:
        call.cancel()
    gate.open()
    assert await asyncio.gather(holding, calls[5]) == ["released", 10]


async def test_a_result_can_be_rebuilt_after_its_actor_has_gone():
    def make(self):
        self.value = self.value or make_class()
        return self.value(4)

    actor = await Probe()
    futures = asyncluster.sync.wrap(actor, wait=False)
    calls = []
    for _ in range(8):  # none is decoded, so the class is known here only by its definition
        calls.append(futures.run_on_self(make))
        await actor.pid()
    await soon(calls[-1].done)
    await asyncluster.stop(actor)
    last = calls[-1]
    del actor, futures, calls
    gc.collect()
    assert last.result().doubled() == 8


@pytest.mark.parametrize("options", [{}, {"retry_calls": True, "checkpoint_every": 1}])
async def test_a_restarted_actor_is_told_again(options):
    Step, actor = make_class(), Probe.options(max_restarts=1, **options)()
    for number in range(5):
        await actor.echo(Step(number))
    os.kill(await actor.pid(), signal.SIGKILL)
    try:
        await actor.pid()
    except ActorDiedError:
        assert not options
    assert [await actor.echo(Step(number)) for number in range(5)] == list(map(Step, range(5)))


async def test_a_group_whose_members_know_different_classes():
    Step, group = make_class(), asyncluster.Group(Probe() for _ in range(3))
    for number in range(5):
        await group[1].echo(Step(number))
    for number in range(5):
        assert (
            await group.echo.each([Step(number)] * 3) == await group.echo(Step(number)) == [Step(number)] * 3
        )
    assert await group.echo.map(map(Step, range(20))) == list(map(Step, range(20)))


async def test_classes_past_the_limit_go_on_travelling_whole(monkeypatch):
    monkeypatch.setattr(shared_classes, "MAX_CLASSES", 2)
    actor = Probe()
    for cls in [make_class() for _ in range(4)]:
        assert [await actor.echo(cls(1)) for _ in range(5)] == [cls(1)] * 5
    assert len(actor._asyncluster_link.channel.peers[0].known) == 2
