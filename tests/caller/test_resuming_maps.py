import dataclasses
import functools
import itertools
import sys

import numpy as np
import pytest
from actors import Probe
from support import run, write

import asyncluster
from asyncluster import StoreError, sync
from asyncluster._caller.argument_keys import ArgumentKeys


@dataclasses.dataclass
class Config:
    rate: float


def noted(item, journal):
    with open(journal, "a") as file:
        print(item, file=file)
    return np.full(3, 1 / item)


@pytest.mark.parametrize("target", ["function", "group"])
async def test_a_later_run_computes_only_the_rest(tmp_path, target):
    async def sweep(items):
        (journal := tmp_path / "runs").write_text("")
        async with asyncluster.LocalCluster(cpu_num=2, store=tmp_path / "store"):
            mapped, columns = asyncluster.remote_function(noted), (items, itertools.repeat(journal))
            if target == "group":
                mapped, columns = (
                    asyncluster.Group([Probe(), Probe()]).run,
                    (itertools.repeat(noted), *columns),
                )
            results = await mapped.map(*columns, resume="sweep", return_exceptions=True)
        assert [each[0] for each in results if isinstance(each, np.ndarray)] == [1 / n for n in items if n]
        return sorted(map(int, journal.read_text().split()))

    assert await sweep([0, 1, 2, 2]) == [0, 1, 2, 2]
    assert await sweep([3, 2, 2, 2, 1, 0]) == [0, 2, 3]


def test_what_has_been_given_is_kept_although_the_loop_is_left(tmp_path):
    function, journal = sync.remote_function(noted), tmp_path / "runs"
    with sync.LocalCluster(cpu_num=2, store=tmp_path / "store"):
        list(itertools.islice(function.map(itertools.count(1), itertools.repeat(journal), resume="a"), 50))
    journal.write_text("")
    with sync.LocalCluster(cpu_num=2, store=tmp_path / "store"):
        assert len(list(function.map(range(1, 51), itertools.repeat(journal), resume="a"))) == 50
    assert journal.read_text() == ""


async def test_it_needs_a_lasting_store_and_a_name_of_its_own(tmp_path):
    function = asyncluster.remote_function(abs)
    async with asyncluster.LocalCluster(cpu_num=1):
        with pytest.raises(
            StoreError, match=r"store is temporary; give it a folder with connect\(store=DIR\)"
        ):
            await function.map([1], resume="a")
    async with asyncluster.Master(0) as master, asyncluster.connect(master.address):
        with pytest.raises(StoreError, match="has no store"):
            await function.map([1], resume="a")
    async with asyncluster.LocalCluster(cpu_num=1, store=tmp_path) as cluster:
        await cluster.client.store.add({"weights": 1}, name="model")
        with pytest.raises(StoreError, match="something else under the name 'model'"):
            await function.map([1], resume="model")
        assert await function.map([-1], resume="a") == [1]
        assert await asyncluster.remote_function(repr).map([-1], resume="a") == ["-1"]
    with pytest.raises(TypeError, match="a name"):
        function.map([1], resume=True)


async def test_results_are_only_for_the_same_function_with_the_same_values(tmp_path):
    def scaled(factor):
        def scale(x):
            return factor * x

        return scale

    functions = [
        functools.partial(max, 2),
        functools.partial(max, 3),
        lambda x: 4,
        lambda x: 5,
        scaled(6),
        scaled(7),
    ]
    async with asyncluster.LocalCluster(cpu_num=2, store=tmp_path):
        for expected, function in enumerate(functions, 2):
            assert await asyncluster.remote_function(function).map([1], resume="a") == [expected]
        echo = asyncluster.remote_function(repr)
        with pytest.raises(asyncluster.SerializationError, match="has no name"):
            await echo.map([Probe()], resume="a")
        await asyncluster.wait([failed := asyncluster.remote_function(abs).ref("")])
        assert isinstance((await echo.map([failed], resume="a", return_exceptions=True))[0], TypeError)


async def test_a_write_that_the_master_drops_is_made_again(tmp_path, monkeypatch):
    async def fail_once(*_):
        monkeypatch.undo()
        raise asyncluster.NotConnectedError("lost the cluster's store")

    async with asyncluster.LocalCluster(cpu_num=1, store=tmp_path) as cluster:
        monkeypatch.setattr(asyncluster.SHA1Store, "_add_snapshot", fail_once)
        assert await asyncluster.remote_function(abs).map([-1], resume="a") == [1]
        assert len(await cluster.client.store.history("a")) == 1


def test_keys_tell_different_arguments_apart():
    def scaled(factor):
        return lambda x: factor * x

    different = [
        1,
        1.0,
        True,
        "1",
        [1],
        (1,),
        {1},
        {1: 2},
        Config(1),
        Config(2),
        np.ones(2),
        np.ones(2, "f4"),
    ]
    different += [
        np.zeros(1 << 16),
        np.ones(1 << 16),
        lambda: 1,
        lambda: 2,
        scaled(1),
        scaled(2),
        abs,
        asyncluster.put(7),
    ]
    assert len({ArgumentKeys("f").digest((each,)) for each in different}) == len(different)


def test_keys_are_the_same_in_every_run(tmp_path):
    script = """
        import dataclasses, numpy, asyncluster
        from asyncluster._caller.argument_keys import ArgumentKeys

        @dataclasses.dataclass
        class Config:
            tags: set

        args = Config({"a", "b", "c", "d"}), lambda x: x in {"p", "q"}, numpy.arange(3), asyncluster.put([1])
        print(ArgumentKeys("f").digest(args))
    """
    command = [sys.executable, write(tmp_path / "keys.py", script)]
    assert len({run(command, env={"PYTHONHASHSEED": seed}).stdout for seed in "12"}) == 1
