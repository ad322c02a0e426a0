import asyncio
import concurrent.futures
import contextlib
import gc
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import time

import numpy as np
import pytest
from actors import Gate, Probe, wait_for_file
from durable import Processes
from support import eventually, read_until, run_script, soon, started, write

import asyncluster
from asyncluster import Ref, ValueLostError, put, sync
from asyncluster._caller import holdings, keeper, refs
from asyncluster._master import ledger
from asyncluster._wire.shm import forwarding
from asyncluster._worker import shelf
from asyncluster.errors import passing

LARGE = 100_000
SIZES = pytest.mark.parametrize("size", [3, LARGE])


@asyncluster.remote_function
def run(function, *args):
    return function(*args)


def ones_after(gate, size):
    gate.mark_reached()
    wait_for_file(gate.opened)
    return np.ones(size)


def total(refs):
    return sum(ref.result().sum() for ref in refs)


def kept(cluster):
    return sum(len(worker._values.shelf.items) for worker in cluster._workers)


async def all_freed(cluster):
    await soon(lambda: gc.collect() is not None and not kept(cluster) and not cluster._master._ledger.values)


@pytest.fixture(autouse=True)
def short_graces(monkeypatch):
    monkeypatch.setattr(ledger, "GRACE_SECONDS", 0.3)
    monkeypatch.setattr(ledger, "RETURN_SECONDS", 0.1)


@SIZES
async def test_put_takes_the_value_as_it_is_and_every_reader_gets_its_own(cluster, size):
    array = np.zeros(size)
    ref, actor = put(array), Probe()
    array += 1
    assert ref.done() and isinstance(ref, Ref)
    (await ref)[:] = 2
    assert (await actor.run(lambda own: own.__iadd__(3), ref))[0] == 3
    assert not (await ref).any() and not (await actor.echo(value=ref)).any()
    (back,) = await actor.echo([ref])
    assert back == ref and len({back, ref, put(array)}) == 2
    del ref, back
    await all_freed(cluster)


async def test_a_reader_maps_the_makers_memory_which_is_not_used_again_meanwhile(cluster, monkeypatch):
    maker, taken, take = Probe(), [], forwarding.Follower.take
    monkeypatch.setattr(forwarding.Follower, "take", lambda *args: taken.append(1) or take(*args))
    arrays = [await maker.run.ref(np.full, LARGE, n) for n in range(10)]
    await all_freed(cluster)
    ref = maker.run.ref(np.full, LARGE, 10)
    (await ref)[:] = 0
    monkeypatch.setattr(forwarding.Follower, "take", lambda *_: None)  # as for another user's process
    assert taken and [set(array) for array in [*arrays, await ref]] == [{n} for n in range(11)]
    await soon(lambda: not cluster._workers[0]._values._lent)


@SIZES
async def test_results_go_from_actor_to_function_to_actor(cluster, size):
    first, last = Probe(), Probe()
    made = first.run.ref(np.ones, size)
    assert await last.run(np.sum, run.ref(np.negative, made)) == -size
    await asyncluster.kill(first)
    assert (await made).sum() == size and kept(cluster) >= (size == LARGE)
    del made
    await all_freed(cluster)


async def test_calls_and_groups_are_arguments_too(cluster):
    group = asyncluster.Group([Probe(), Probe()])
    assert await group[0].add_one(group[1].add_one(run(int))) == 2
    assert await run(np.sum, group[0].run(np.ones, LARGE)) == LARGE
    assert await group.run(np.sum, put(np.ones(LARGE))) == [LARGE] * 2
    assert await run(sum, group.add_one(1)) == 4
    assert await asyncio.gather(*group.add_one.ref(put(1))) == [2, 2]
    assert await Probe(group[0].add_one(1)).value == 2


def test_the_blocking_face(blocking_cluster):
    actor, function = sync.wrap(Probe)(), sync.wrap(run, wait=False)
    chain = put(0)
    for _ in range(100):
        chain = run.ref(abs, actor.add_one.ref(chain))
    assert actor.add_one(chain) == 101 == actor.add_one(function(abs, chain)) and chain.result() == 100
    assert sync.wait([chain, put(1)], count=2)[1] == []


async def test_a_failure_passes_down_a_long_chain_without_running_it(cluster):
    actor = Probe()
    chain = actor.fail.ref(KeyError("first"))
    for _ in range(1000):
        chain = actor.note.ref(chain)
    for waited in chain, chain, run(str, chain), actor.note(actor.fail(KeyError("first"))):
        with pytest.raises(KeyError, match="first"):
            await waited
    assert await actor.notes == []


async def test_a_waiting_call_holds_back_only_its_callers_later_ones(cluster, tmp_path):
    actor, other, gate = Probe(), Probe(), Gate(tmp_path)
    slow = run.ref(ones_after, gate, LARGE)
    waiting, dropped, later = actor.note("first", slow), actor.note("never", slow), actor.note("second")
    await other.run(lambda: sync.wrap(actor).note("another's"))
    assert dropped.cancel() and await asyncluster.wait([slow], timeout=0) == ([], [slow])
    gate.open()
    await asyncio.gather(waiting, later)
    assert await actor.notes == ["another's", "first", "second"]


@SIZES
async def test_another_process_waits_for_a_ref_that_is_not_done(cluster, tmp_path, size):
    gate, reader = Gate(tmp_path), Probe()
    pending = [run.ref(ones_after, gate, size)]
    assert await reader.run(lambda refs: refs[0].done(), pending) is False
    reading = reader.run(total, pending)
    del pending
    gate.open()
    assert await reading == size
    with pytest.raises(ZeroDivisionError):
        await reader.run(total, [run.ref(lambda: time.sleep(0.1) or 1 / 0)])
    await all_freed(cluster)


async def test_any_holder_can_cancel(cluster, tmp_path):
    ref = run.ref(ones_after, Gate(tmp_path), 1)
    dependent = run(str, ref)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(ref, 0.01)
    assert not ref.done() and await Probe().run(lambda refs: refs[0].cancel(), [ref])
    with pytest.raises(concurrent.futures.CancelledError):
        await dependent
    with pytest.raises(asyncio.CancelledError):
        await ref


async def test_a_value_lives_in_other_values_and_in_an_actors_state(cluster):
    maker, keeper = Probe(), Probe()
    outer = await maker.run(lambda: [put([put(np.ones(LARGE)), np.ones(LARGE)])])
    await asyncluster.kill(maker)
    await keeper.note(outer)
    del outer
    await asyncio.sleep(2 * ledger.GRACE_SECONDS)
    assert await keeper.run_on_self(lambda self: total(self.notes[0][0].result()[:1])) == LARGE
    await asyncluster.kill(keeper)
    await all_freed(cluster)


async def test_a_value_lives_in_flight_to_a_busy_actor(cluster, tmp_path):
    actor, gate = await Probe(), Gate(tmp_path)
    busy = actor.hold(gate)
    await soon(gate.is_reached)
    reading = actor.run(total, [put(np.ones(LARGE))])
    await soon(lambda: kept(cluster))
    await asyncio.sleep(ledger.GRACE_SECONDS)
    gate.open()
    assert await asyncio.gather(busy, reading) and reading.result() == LARGE
    await all_freed(cluster)


async def test_it_does_so_although_its_sender_is_killed(cluster, tmp_path):
    actor, sender, gate = await Probe(), await Probe(), Gate(tmp_path)

    def send(self):
        self.target = sync.wrap(actor, wait=False)
        self.target.add_one(0).result()
        (ref := put(np.ones(LARGE))).result()
        self.target.hold(gate)
        wait_for_file(gate.reached_path)
        self.target.note([ref])

    await sender.run_on_self(send)
    os.kill(await sender.pid(), signal.SIGKILL)
    await asyncio.sleep(4 * ledger.GRACE_SECONDS)
    gate.open()
    await soon(lambda: actor.run_on_self(lambda self: any(type(each) is list for each in self.notes)))
    assert await actor.run_on_self(lambda self: total(self.notes[-1])) == LARGE


def test_a_forked_child_holds_what_it_inherits(tmp_path):
    def read():
        wait_for_file(tmp_path / "dropped")
        gate.open()
        assert total(held) == 2 * LARGE

    with sync.LocalCluster(cpu_num=2) as running:
        gate = Gate(tmp_path)
        held = [put(np.ones(LARGE)), run.ref(ones_after, gate, LARGE)]
        held[0].result()
        child = multiprocessing.get_context("fork").Process(target=read)
        child.start()
        held.clear()
        time.sleep(2 * ledger.GRACE_SECONDS)
        (tmp_path / "dropped").touch()
        child.join()
        assert child.exitcode == 0
        child.close()
        eventually(lambda: not kept(running._service))


def test_nothing_is_left_of_many_refs(blocking_cluster):
    actor = sync.wrap(Probe)()
    for _ in range(5):
        assert len(actor.echo([actor.run.ref(np.ones, size) for size in (1, 5000) * 50])) == 100
    eventually(
        lambda: gc.collect() is not None and not (kept(blocking_cluster._service) or holdings.listed())
    )
    eventually(lambda: not (refs.making or blocking_cluster._service._master._ledger.values))


async def test_a_value_crosses_to_a_worker_once_and_outlives_its_first(tmp_path):
    async with (
        asyncluster.Master(0) as master,
        asyncluster.connect(master.address),
        contextlib.AsyncExitStack() as stack,
    ):
        async with asyncluster.Worker(master.address, 1, drain_seconds=0) as first:
            copied, lonely = put(np.ones(LARGE)), put(np.ones(LARGE))
            await copied, await lonely
            second = await stack.enter_async_context(
                asyncluster.Worker(master.address, 2, resources={"b": 2})
            )
            readers = asyncluster.Group(Probe.options(resources={"b": 1})() for _ in range(2))
            assert await readers.run(np.sum, copied) == [LARGE] * 2
            assert list(master._ledger.values[copied._held[0].tag.value_id].copies.values()) == [0, 0]
            assert len(second._values.shelf.items) == 1
        assert (await copied).sum() == LARGE
        for waited in lonely, readers[0].echo(lonely):
            with pytest.raises(ValueLostError, match=first.worker_id):
                await waited
        assert await readers[0].add_one(1) == 2


async def test_a_worker_that_drains_hands_its_values_on():
    async with (
        asyncluster.Master(0) as master,
        asyncluster.connect(master.address),
        contextlib.AsyncExitStack() as stack,
    ):
        async with asyncluster.Worker(master.address, 1):
            await (ref := put(np.ones(LARGE)))
            await stack.enter_async_context(asyncluster.Worker(master.address, 1))
        assert (await ref).sum() == LARGE


async def test_so_it_does_with_those_that_keep_coming():
    async with asyncluster.Master(0) as master, asyncluster.connect(master.address):
        first = await asyncluster.Worker(master.address, 1).__aenter__()
        await (held := [put(np.full(5000, 0))])[0]
        async with asyncluster.Worker(master.address, 1):
            leaving = asyncio.ensure_future(first.__aexit__(None, None, None))
            while not leaving.done():
                held.append(put(np.full(5000, len(held))))
                await asyncio.sleep(0)
            assert [(await ref)[0] for ref in held] == list(range(len(held)))


async def test_a_ref_whose_maker_dies_is_lost_and_does_not_hang(cluster, tmp_path):
    maker, gate = await Probe(), Gate(tmp_path)
    (ref,) = await maker.run(lambda: [run.ref(ones_after, gate, 1)])
    os.kill(await maker.pid(), signal.SIGKILL)
    with pytest.raises(ValueLostError, match="has ended"):
        await ref


async def test_values_go_to_disk_and_past_that_are_refused(monkeypatch):
    async with asyncluster.LocalCluster(cpu_num=1, value_memory="2MiB") as cluster:
        own = cluster._workers[0]._values.shelf
        held = [put(np.full(size, size)) for size in (LARGE, LARGE + 1, LARGE + 2, 10 * LARGE)]
        assert [(await ref)[-1] for ref in held] == [LARGE, LARGE + 1, LARGE + 2, 10 * LARGE]
        assert own.memory_bytes <= 2 << 20 < own.disk_bytes
        monkeypatch.setattr(shelf, "SPARE_DISK_BYTES", shutil.disk_usage("/tmp").total)
        for refused in put(np.ones(10 * LARGE)), run.ref(np.ones, 10 * LARGE):
            with pytest.raises(
                asyncluster.ResourceError, match=r"no room for a value of 7.6 MiB.*--value-memory"
            ):
                await refused
        assert (await held[0])[0] == LARGE
        del held, refused
        await all_freed(cluster)
        assert own.memory_bytes == own.disk_bytes == 0 and not list(own._scratch.path.glob("*.value"))


async def test_a_value_that_is_all_pickle_goes_to_disk_too():
    async with asyncluster.LocalCluster(cpu_num=1, value_memory="1MiB") as cluster:
        held = [put(bytes([n]) * 20_000) for n in range(100)]
        assert [(await ref)[-1] for ref in held] == list(range(100))
        own = cluster._workers[0]._values.shelf
        assert own.memory_bytes <= 1 << 20 and own.memory_bytes + own.disk_bytes > 2_000_000 > own.disk_bytes


async def test_a_full_worker_passes_on_what_it_cannot_keep(monkeypatch):
    monkeypatch.setattr(shelf, "SPARE_DISK_BYTES", shutil.disk_usage("/tmp").total)
    async with (
        asyncluster.Master(0) as master,
        asyncluster.Worker(master.address, 1, resources={"roomy": 1}),
        asyncluster.Worker(master.address, 1, resources={"full": 1}, value_memory=1000),
        asyncluster.connect(master.address),
    ):
        ref = run.options(resources={"roomy": 1}).ref(np.ones, LARGE)
        assert await run.options(resources={"full": 1})(np.sum, ref) == LARGE


async def test_a_burst_waits_in_its_sender_and_holds_up_a_thread(cluster, monkeypatch):
    monkeypatch.setattr(keeper, "MAX_SENT_BYTES", 10 * LARGE)
    await put(np.ones(LARGE))
    worker = cluster._workers[0]._values
    async with worker.shelf._turn:  # as while it writes to its disk
        held = [put(np.full(LARGE, n)) for n in range(10)]
        blocked = asyncio.ensure_future(asyncio.to_thread(put, np.full(LARGE, 10)))
        await soon(lambda: worker._arriving == 2)
        await asyncio.wait([blocked], timeout=0.1)
        assert worker._arriving == 2 and not blocked.done()
    assert [(await ref)[0] for ref in [*held, await blocked]] == list(range(11))


def test_a_ref_outlives_the_child_that_pickled_it(tmp_path):
    script = """
    import multiprocessing, time, numpy as np
    from asyncluster import sync
    from asyncluster._master import ledger

    ledger.GRACE_SECONDS = 0
    with sync.connect():
        context = multiprocessing.get_context("fork")
        queue = context.Queue()
        (child := context.Process(target=lambda: queue.put(sync.put(np.ones(1 << 20))))).start()
        child.join()
        time.sleep(0.5)  # for the master to let go of what the child held
        print(queue.get().result().sum())
    """
    assert run_script(tmp_path, script) == "1048576.0\n"


async def test_constructors_leave_room_for_the_calls_that_make_their_arguments(tmp_path):
    async with asyncluster.LocalCluster(cpu_num=1):
        weights = run.ref(np.sum, run.options(n_cpu=0).ref(ones_after, gate := Gate(tmp_path), 3))
        actor = Probe.options(name="waiting")(weights)
        assert (await asyncluster.info(await asyncluster.get_actor("waiting"))).state == "pending"
        gate.open()
        assert await actor.value == 3


async def test_saving_waits_once_for_unfinished_refs_and_says_so(cluster, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(refs, "SAVING_SECONDS", 0.2)
    actor, gate = Probe(), Gate(tmp_path)
    held = [actor.run.ref(ones_after, gate, 3) for _ in range(1000)]
    sha1 = await cluster.client.store.add(held, allow_pickle=True)
    assert caplog.text.count("are saved as lost") == 1
    with pytest.raises(ValueLostError, match="had not ended"):
        await (await cluster.client.store.get(sha1, allow_pickle=True))[0]
    gate.open()
    await asyncluster.wait(held, count=1000)


async def test_a_value_that_cannot_be_reached_is_not_saved_as_lost(cluster, monkeypatch):
    async def unreachable(holding):
        raise passing(keeper.lost("its worker does not answer"))

    await (ref := put(np.ones(LARGE)))
    monkeypatch.setattr(refs, "REACHING_SECONDS", 0)
    monkeypatch.setattr(keeper, "fetch", unreachable)
    with pytest.raises(asyncluster.StoreError, match="does not answer"):
        await cluster.client.store.add([ref], allow_pickle=True)


async def test_a_checkpoint_saves_the_values(tmp_path):
    async with asyncluster.LocalCluster(cpu_num=2, store=tmp_path):
        actor, failed = Probe.options(name="buffer")(), run.ref(lambda: 1 / 0)
        held = [put(np.ones(3)), run.ref(np.ones, LARGE), failed]
        await actor.note(held)
        await asyncluster.checkpoint(actor)
    async with asyncluster.SHA1Store(tmp_path) as store:
        offline = (await store.get("buffer", allow_pickle=True))["notes"][0][1]
    assert offline.result().sum() == LARGE
    async with asyncluster.LocalCluster(cpu_num=2, store=tmp_path):
        assert await run(np.sum, offline) == LARGE
        (restored,) = await Probe.options(name="buffer", restore=True)().notes
        assert restored == held and [(await ref).sum() for ref in restored[:2]] == [3, LARGE]
        with pytest.raises(ZeroDivisionError):
            await restored[2]
        with pytest.raises(ValueLostError):
            await held[1]


async def test_a_constructor_has_its_ref_again_at_a_restart(cluster):
    actor = await Probe.options(max_restarts=1)(put(np.ones(LARGE)))
    await asyncluster.restart(actor)
    assert (await actor.value).sum() == LARGE


async def test_a_blocking_call_refuses_an_argument_that_needs_its_loop():
    async with asyncluster.connect():
        actor = await Probe()
        with pytest.raises(RuntimeError, match="await that argument first"):
            sync.wrap(actor).echo(pending := actor.add_one(1))
        with pytest.raises(RuntimeError, match="await that argument first"):
            run.ref(abs, actor.echo.ref(later := actor.add_one(1))).result()
        assert [await pending, await later] == [2, 2]


async def test_a_method_cannot_wait_for_a_call_that_needs_its_own_actor(cluster):
    def wait_for_self(me, other):
        return other.echo(me.add_one.ref(1)).result()

    actor = Probe()
    with pytest.raises(RuntimeError, match="deadlock"):
        await actor.run(wait_for_self, actor, Probe())


async def test_a_failure_that_nobody_asks_for_is_logged(cluster, logged_errors):
    actor = Probe()
    actor.fail.ref(KeyError("unseen"))
    await soon(lambda: logged_errors)
    assert "unseen" in logged_errors.pop()


def test_plain_pickle_and_bad_input():
    assert pickle.loads(pickle.dumps(ref := put({"a": 1}))) == ref and ref.result() == {"a": 1}
    with pytest.raises(asyncluster.SerializationError):
        put(n for n in ())
    with pytest.raises(asyncluster.NotConnectedError):
        put(np.ones(LARGE))
    with pytest.raises(TypeError, match="put"):
        Ref(1)
    with pytest.raises(TypeError, match="base"):
        put(1, base=1)


HOLDER = """
    import sys, numpy
    from asyncluster import sync

    sync.connect(sys.argv[1])
    ref = sync.put(numpy.ones(1 << 20))
    while True:
        input(f"sum {ref.result().sum():.0f}\\n")
"""


@pytest.mark.system
def test_values_outlive_the_master_and_go_with_their_last_holder(tmp_path):
    with Processes(tmp_path) as running:
        running.start_master()
        worker = running.start_worker("--value-memory", "1MiB", env={"TMPDIR": str(tmp_path)})
        with started([sys.executable, write(tmp_path / "holder.py", HOLDER), running.address]) as holder:
            read_until(holder, "sum 1048576")
            running.kill_master()
            print(file=holder.stdin, flush=True)
            read_until(holder, "sum 1048576")
            running.start_master()
            read_until(holder, "joined the master")
            # A kill can look like a broken network, and a master without workers then waits for minutes.
            read_until(worker, "joined the master .* again")
            print(file=holder.stdin, flush=True)
            read_until(holder, "sum 1048576")
            assert list(tmp_path.glob("*/*.value"))
            holder.kill()
        eventually(lambda: not list(tmp_path.glob("*/*.value")), seconds=30)


async def test_a_copy_that_is_freed_as_soon_as_it_has_come_is_pulled_again(monkeypatch):
    async with (
        asyncluster.Master(0) as master,
        asyncluster.connect(master.address),
        asyncluster.Worker(master.address, 1),
    ):
        await (ref := put(np.ones(LARGE)))
        async with asyncluster.Worker(master.address, 1, resources={"b": 1}) as second:
            add = second._values.shelf.add

            async def add_and_lose(value, buffers):
                monkeypatch.setattr(second._values.shelf, "add", add)

            monkeypatch.setattr(second._values.shelf, "add", add_and_lose)
            assert await Probe.options(resources={"b": 1})().run(np.sum, ref) == LARGE
