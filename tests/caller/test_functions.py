import asyncio
import ctypes
import itertools
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from actors import Gate, Probe, wait_for_file
from support import eventually, is_running, run_script, soon, started, vacant_cpus_reach, write

import asyncluster
from asyncluster import ActorDiedError, CallTimeoutError, remote_function, sync


@remote_function
def add(a, b=1):
    return a + b


@remote_function
def run(function, *args):
    return function(*args)


@remote_function
def hold(gate):
    gate.mark_reached()
    wait_for_file(gate.opened)
    return os.getpid()


@remote_function
async def fib(n):
    return n if n < 2 else sum(await asyncio.gather(fib(n - 1), fib(n - 2)))


@sync.remote_function
def depth(n):
    return depth(n - 1) + 1 if n else 0


def misbehave(item, journal):
    with open(journal, "a") as file:
        print(item, file=file)
    if item == "hang":
        sum(range(10**15))
    if item == "segfault":
        ctypes.string_at(0)
    if item == "exit":
        sys.exit(3)
    if item == "bloat":
        held = np.ones(150 << 20, "B")  # for as long as it takes the worker to look
        time.sleep(60 * int(held[0]))
    return item


async def functions_of(client):
    return [each for each in (await client.status()).actors if each.kind == "function"]


async def test_a_call_gives_the_result_or_the_exception(cluster):
    assert await add(1) == 2 and await add(1, b=5) == 6 and isinstance(add(0), asyncluster.Call)
    assert (await add(np.ones(1 << 18))).sum() == 2 << 18
    with pytest.raises(TypeError, match="unsupported operand") as caught:
        await add(None)
    assert "in add on worker" in str(caught.value.__cause__)
    assert asyncluster.original(add)(1) == 2 and await remote_function(abs)(-1) == 1


def test_the_blocking_faces(blocking_cluster):
    assert sync.wrap(add)(1) == 2 and sync.wrap(add, wait=False)(1).result() == 2
    assert list(sync.wrap(add).map([1, 2], [10, 20])) == [11, 22]
    assert sync.remote_function(wait=False, n_cpu=0.5)(pow)(2, 3).result() == 8


async def test_a_process_is_reused_shown_by_name_and_given_back(cluster):
    assert await run(os.getpid) == await run(os.getpid) != os.getpid()
    await add(1)

    async def titles():
        return [each.class_name for each in await functions_of(cluster.client)] == ["run, add"]

    await soon(titles)
    await vacant_cpus_reach(cluster.client, 4)


async def test_arguments_are_taken_when_the_call_is_made(cluster):
    array = np.zeros(1 << 16)
    call = run(np.sum, array)
    array += 1
    assert await call == 0


def test_globals_are_those_of_the_first_call_and_persist(tmp_path):
    script = """
        import dataclasses
        from asyncluster import sync

        cache, scale, mode = [], 1, None

        @dataclasses.dataclass
        class Point:
            x: int

        def setup():
            global mode
            mode = "set up"

        @sync.remote_function
        def count(point):
            cache.append(point)
            return len(cache) * scale, mode, Point(point.x + 1)

        with sync.connect(setup=setup):
            scale = 10
            count(Point(0))
            scale = 100
            print([count(Point(n)) for n in range(4)][-1])
    """
    assert run_script(tmp_path, script) == "(50, 'set up', Point(x=4))\n"


@pytest.mark.parametrize("bad", ["hang", "segfault", "exit", "bloat"])
async def test_a_bad_item_fails_alone_and_nothing_runs_twice(cluster, tmp_path, bad):
    items = [*range(300), bad, *range(300, 600)]
    function = remote_function(misbehave, timeout=0.5 if bad == "hang" else None, max_memory=120, n_cpu=2)
    results = await function.map(items, itertools.repeat(tmp_path / "runs"), return_exceptions=True)
    assert isinstance(results.pop(300), CallTimeoutError if bad == "hang" else ActorDiedError)
    assert results == list(range(600)) and sorted((tmp_path / "runs").read_text().split()) == sorted(
        map(str, items)
    )


@pytest.mark.parametrize("max_restarts", [0, 1])
@pytest.mark.parametrize("bad", ["hang", "segfault"])
async def test_so_it_does_in_a_group(cluster, tmp_path, bad, max_restarts):
    group, items = (
        asyncluster.Group(Probe.options(max_restarts=max_restarts)() for _ in range(2)),
        [*range(50), bad, *range(50, 99)],
    )
    columns = itertools.repeat(misbehave), items, itertools.repeat(tmp_path / "runs")
    results = await group.run.map(*columns, timeout=0.3, in_flight=4, return_exceptions=True)
    assert isinstance(results.pop(50), CallTimeoutError if bad == "hang" else ActorDiedError)
    assert results == list(range(99)) and sorted((tmp_path / "runs").read_text().split()) == sorted(
        map(str, items)
    )


@pytest.mark.parametrize("target", ["function", "group"])
async def test_items_behind_one_that_never_ends_run_elsewhere(cluster, tmp_path, target):
    def step(number):
        if number == 500:
            wait_for_file(tmp_path / "gate")
        return number

    mapped = run.options(n_cpu=2) if target == "function" else asyncluster.Group([Probe(), Probe()]).run
    results = aiter(mapped.map(itertools.repeat(step), range(600), ordered=False))
    assert sorted([await anext(results) for _ in range(599)]) == [*range(500), *range(501, 600)]
    (tmp_path / "gate").touch()
    assert [each async for each in results] == [500]


async def test_retries_are_for_lost_processes_and_the_named_exceptions(cluster, tmp_path):
    def crash():
        os.kill(os.getpid(), signal.SIGKILL)

    def attempts(name, failure):
        (tmp_path / f"{name}{len(list(tmp_path.glob(name + '*')))}").touch()
        return failure() if len(list(tmp_path.glob(name + "*"))) <= 2 else "done"

    assert await run.options(retries=2)(attempts, "a", crash) == "done"
    with pytest.raises(ActorDiedError, match=r"function run .*SIGKILL"):
        await run.options(retries=1)(attempts, "b", crash)
    assert await run.options(retries=2, retry_on=ArithmeticError)(attempts, "c", lambda: 1 / 0) == "done"
    with pytest.raises(KeyError):
        await run.options(retries=2, retry_on=ArithmeticError)(attempts, "d", lambda: {}[0])
    with pytest.raises(CallTimeoutError):
        await run.options(retries=2, retry_on=Exception, timeout=0.05)(attempts, "e", lambda: time.sleep(9))
    assert len(list(tmp_path.glob("[de]*"))) == 2


async def test_max_calls_replaces_the_process(cluster):
    pids = await run.options(max_calls=2, n_cpu=4).map([os.getpid] * 6)
    assert sorted(map(pids.count, set(pids))) == [2, 2, 2]


async def test_recursion_finishes_on_one_cpu():
    async with asyncluster.LocalCluster(cpu_num=1):
        assert await fib(5) == 5 and await sync.unwrap(depth)(4) == 4


async def test_a_function_can_wait_for_an_actor_that_needs_its_cpu():
    async with asyncluster.LocalCluster(cpu_num=1):
        assert await run(lambda: sync.wrap(Probe)().add_one(1)) == 2


async def test_what_a_function_leaves_running_outlives_its_lease(cluster, tmp_path):
    gate = Gate(tmp_path)
    ref, actor, pid = await run(lambda: (hold.ref(gate), Probe(), os.getpid()))
    await soon(lambda: not any(pool._open for pool in pools()))
    gate.open()
    assert await ref != pid and await actor.add_one(1) == 2
    await asyncluster.kill(actor)
    await vacant_cpus_reach(cluster.client, 4)


def pools():
    from asyncluster._caller import pools, session

    return list(session.current().part(pools.Pools).active.values())


async def test_an_actor_is_placed_during_an_endless_map(cluster):
    async def consume():
        async for _ in add.map(itertools.count()):
            pass

    mapping = asyncio.create_task(consume())
    await vacant_cpus_reach(cluster.client, 0)
    actor = await Probe.options(n_cpu=3)()
    assert await actor.add_one(1) == 2 and not mapping.done()
    mapping.cancel()
    await asyncio.wait([mapping])


ENDLESS = """
    import itertools, sys, time
    from asyncluster import sync

    sync.connect(sys.argv[1])
    for _ in sync.remote_function(time.sleep).map(itertools.repeat(0.02)):
        pass
"""


def test_two_clients_share_evenly_and_one_that_dies_frees_its_part(blocking_cluster, tmp_path):
    def shares():
        owners = [each.client_id for each in blocking_cluster.client.status().actors if each.state == "alive"]
        return sorted(map(owners.count, set(owners)))

    command = [sys.executable, write(tmp_path / "endless.py", ENDLESS), blocking_cluster.address]
    with started(command) as first:
        eventually(lambda: shares() == [4])
        with started(command):
            eventually(lambda: shares() == [2, 2], otherwise=shares)
            first.kill()
            eventually(lambda: shares() == [4])


def test_an_unrationed_cluster_runs_as_many_as_it_has_cores_beside_its_actors():
    with sync.connect() as client:
        cores = int(client.status().total_cpus)
        actors = [sync.wrap(Probe)() for _ in range(cores)]
        pids = set(sync.remote_function(lambda _: time.sleep(0.05) or os.getpid()).map(range(8 * cores)))
        assert len(pids) == cores == len(actors) and sync.wrap(add.options(n_cpu=4 * cores))(1) == 2


async def test_cancelling_a_running_call_frees_its_process(cluster, tmp_path):
    whole = hold.options(n_cpu=4)
    running, queued = whole(gate := Gate(tmp_path)), whole(other := Gate(tmp_path, "other"))
    await soon(gate.is_reached)
    pid = (await functions_of(cluster.client))[0].pid
    assert queued.cancel() and running.cancel()
    await soon(lambda: not is_running(pid))
    assert await add(1) == 2 and not other.is_reached()


async def test_a_process_that_comes_after_its_call_was_cancelled_is_given_back(tmp_path):
    gate = Gate(tmp_path)
    async with asyncluster.connect(cpu_num=1, setup=lambda: asyncluster.original(hold)(gate)) as client:
        call = add(1)
        await soon(gate.is_reached)
        call.cancel()
        await soon(lambda: not pools())
        gate.open()
        await vacant_cpus_reach(client, 1)


async def test_a_timeout_ends_what_the_call_has_started(cluster, tmp_path):
    def simulate():
        (tmp_path / "pid").write_text(str((child := subprocess.Popen(["sleep", "60"])).pid))
        child.wait()

    with pytest.raises(CallTimeoutError):
        await run.options(timeout=0.5)(simulate)
    while is_running(int((tmp_path / "pid").read_text())):
        await add(1)  # which would keep the process


async def test_a_map_that_finds_no_process_ends_as_a_whole():
    async with asyncluster.Master(0) as master, asyncluster.connect(master.address):
        with pytest.raises(asyncluster.ResourceError, match="no worker has joined"):
            await add.options(placement_timeout=0.1).map(itertools.count(), return_exceptions=True)


async def test_a_loop_over_a_map_reads_only_so_far_ahead(cluster, tmp_path):
    gate, numbers = Gate(tmp_path), itertools.count()
    function = remote_function(lambda n: n or asyncluster.original(hold)(gate), n_cpu=2)
    first = asyncio.ensure_future(anext(results := aiter(function.map(numbers, in_flight=1))))
    await soon(lambda: gate.is_reached() and repr(numbers) == "count(128)")
    await asyncio.wait([first], timeout=0.3)
    assert next(numbers) == 128
    gate.open()
    await first
    await results.aclose()


async def test_queued_calls_go_on_while_their_loop_stands_still(tmp_path):
    async with asyncluster.connect(cpu_num=1):
        await add(0), await add(0)
        calls = [run((tmp_path / str(number)).touch) for number in range(20)]
        eventually((tmp_path / "19").exists)
        await asyncio.gather(*calls)


async def test_calls_move_off_a_worker_that_drains(tmp_path):
    async with asyncluster.Master(0) as master, asyncluster.connect(master.address):
        async with asyncluster.Worker(master.address, 1):
            mapping = asyncio.ensure_future(run.map([time.sleep] * 40, [0.02] * 40))
            await soon(lambda: any(pool._open for pool in pools()))
        async with asyncluster.Worker(master.address, 1):
            assert await mapping == [None] * 40


async def test_bad_input_fails_clearly_and_other_calls_go_on(cluster):
    lock = threading.Lock()
    with pytest.raises(asyncluster.SerializationError, match="the variable lock"):
        await remote_function(lambda: lock)()
    with pytest.raises(asyncluster.SerializationError, match=r"args\[0\]"):
        await add(lock)
    for calls in [add.options(n_gpu=3)(n) for n in range(5)], [add.options(resources={"x": 1})(1)]:
        for error in await asyncio.gather(*calls, return_exceptions=True):
            assert isinstance(error, asyncluster.ResourceError) and "function add" in str(error)
    with pytest.raises(TypeError, match="return a list"):
        await run(lambda: (n for n in range(3)))
    assert await add(1) == 2


async def test_a_failing_setup_fails_the_calls(cluster):
    await asyncluster.connect(setup=lambda: 1 / 0)
    errors = await asyncio.gather(add(1), add(2), return_exceptions=True)
    assert [type(error) for error in errors] == [ZeroDivisionError] * 2


async def test_without_a_cluster_a_call_says_so():
    with pytest.raises(asyncluster.NotConnectedError):
        await add(1)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: remote_function(Probe), "use remote_class"),
        (lambda: remote_function(2), "options go by keyword"),
        (lambda: remote_function(lambda: (yield)), "is a generator"),
        (lambda: add.options(max_retries=2), "use retries"),
        (lambda: add.options(num_cpus=2), "use n_cpu"),
        (lambda: add.options(retry_on="OSError"), "types of exceptions"),
        (lambda: add.map(range(3), b=2), "itertools.repeat"),
        (lambda: add.map(3), "an iterable for each"),
    ],
)
def test_mistakes_get_advice(attempt, message):
    with pytest.raises(TypeError, match=message):
        attempt()


async def test_the_history_keeps_its_actors(cluster):
    actor = await Probe()
    await asyncluster.kill(actor)
    await run.options(max_calls=1).map([int] * 30)
    await vacant_cpus_reach(cluster.client, 4)
    assert (
        sum(bool(each.epoch) for each in cluster._master._scheduler.ended.values()) <= 21
        and (await asyncluster.info(actor)).state == "dead"
    )
