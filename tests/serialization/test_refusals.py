"""A value that cannot be sent is named with its place, and with a remedy that fits."""

import dataclasses
import threading

import pytest
from actors import BlockingProbe, Probe

import asyncluster
from asyncluster import SerializationError
from asyncluster._serialization import values


@dataclasses.dataclass(slots=True)
class Config:
    items: list


def uses(lock):
    return lambda: lock


@pytest.mark.parametrize(
    ("args", "kwargs", "expected"),
    [
        ([1, {"a": [threading.Lock()]}], {}, r"lock at args\[1\]\['a'\]\[0\]:.*what it is made from"),
        ([], {"config": Config([threading.Lock()])}, r"at config.items\[0\]:.*__getstate__"),
        ([uses(threading.Lock())], {}, r"the variable lock, which <lambda> uses.*make it in the actor"),
        ([KeyError(threading.Lock())], {}, r"at args\[0\].args\[0\]:"),
        ([(x for x in ())], {}, r"generator at args\[0\]:.*a list of its items"),
    ],
)
def test_the_place_among_the_arguments(args, kwargs, expected):
    with pytest.raises(SerializationError, match=expected):
        values.encode_arguments(args, kwargs)


async def test_the_place_in_a_result_and_in_a_constructors_arguments(cluster):
    with pytest.raises(SerializationError, match=r"at result\['lock'\]"):
        await Probe().run(lambda: {"lock": threading.Lock()})
    with pytest.raises(SerializationError, match=r"at value\[0\]"):
        Probe(value=[threading.Lock()])


def test_rays_ways_are_answered_with_ours(blocking_cluster):
    with pytest.raises(AttributeError, match=r"create the actor with Probe\(\.\.\.\)"):
        Probe.remote()
    for actor in (Probe(), BlockingProbe()):
        with pytest.raises(AttributeError, match=r"with actor.add_one\(\.\.\.\)"):
            actor.add_one.remote(1)
    with pytest.raises(AttributeError, match=r"use group.add_one\(\.\.\.\)"):
        asyncluster.Group([Probe()]).add_one.remote(1)
    with pytest.raises(TypeError, match="retry_calls=True"):
        asyncluster.remote_class(max_task_retries=3)
