import asyncio
import datetime
import gc
import os
import signal
import socket
import time

import numpy as np
import pytest
from actors import Gate, Probe, wait_for_file
from support import is_running, soon, vacant_cpus_reach

import asyncluster
from asyncluster import ActorDiedError, LocalCluster, Master, ResourceError, Worker, context, gang, sync


@asyncluster.remote_class
class Member:
    """Its `meet` is a collective: it hangs until all have come, and raises if one has died."""

    def __init__(self, failing=None):
        self.notes, self._peers = [], []
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        if context().rank == 0:
            with socket.create_server(address) as server:
                self._peers = [server.accept()[0] for _ in range(context().world_size - 1)]
        while context().rank and not self._peers:
            try:
                self._peers = [socket.create_connection(address)]
            except ConnectionRefusedError:
                time.sleep(0.005)
        if context().rank == failing:
            raise KeyError("the first cause")
        if failing is not None:
            self.meet(0)

    def meet(self, note):
        for peer in self._peers:
            peer.sendall(b".")
        if not all(peer.recv(1) for peer in self._peers):
            raise ConnectionError("a neighbour has gone")
        self.notes.append(note)
        return len(self.notes)

    def die_once(self, note, rank, when="before"):
        is_due = context().rank == rank and not context().restarts
        if is_due and when == "before":
            os.kill(os.getpid(), signal.SIGKILL)
        count = self.meet(note)
        if is_due:
            time.sleep(0.1)  # for the others' replies to arrive
            os.kill(os.getpid(), signal.SIGKILL)
        return count

    def train(self, steps, deadly):
        while len(self.notes) < steps:
            if len(self.notes) == deadly and context().rank == 1 and not context().restarts:
                time.sleep(0.3)
                os.kill(os.getpid(), signal.SIGKILL)
            self.meet((len(self.notes), context().restarts))
            asyncluster.checkpoint_here()
        return self.notes

    def run(self, function, *args):
        return function(*args)

    async def note_late(self, note):
        await asyncio.sleep(0.01 * ((note + context().rank) % 3))
        self.notes.append(note)

    def step_and_save(self, failing=None):
        if self.meet(0) and context().rank == failing:
            raise KeyError("the first cause")
        asyncluster.checkpoint_here()

    def hang_up_and_fail(self, failing):
        if context().rank != failing:
            return self.meet(0)
        self._peers.clear()
        time.sleep(0.05)
        raise KeyError("the first cause")

    def state_dict(self):
        return self.notes

    def load_state_dict(self, notes):
        self.notes = notes


def environment():
    return dict(os.environ)


async def test_members_have_torchruns_variables_and_see_their_machines_gpus():
    async with (
        Master(0) as master,
        Worker(master.address, 2, gpus=[4, 5, 6, 7]),
        Worker(master.address, 1, gpus=[0, 1], host="127.0.0.2"),
        asyncluster.connect(master.address) as client,
    ):
        members = await gang(Member.options(n_gpu=2), 3)
        names = (
            "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK CUDA_VISIBLE_DEVICES HIP_VISIBLE_DEVICES"
        )
        assert [[each[name] for name in names.split()] for each in await members.run(environment)] == [
            ["0", "3", "0", "2", "0", "4,6,5,7", "4,6,5,7"],
            ["1", "3", "1", "2", "0", "4,6,5,7", "4,6,5,7"],
            ["2", "3", "0", "1", "1", "0,1", "0,1"],
        ]
        places = await members.run(context)
        assert [(each.rank, each.world_size, each.gpus) for each in places[:2]] == [
            (0, 3, ("4", "5")),
            (1, 3, ("6", "7")),
        ]
        status = await client.status()
        assert [(each.size, each.state, each.n_gpu) for each in status.gangs] == [(3, "alive", 6)]
        assert status.gangs[0].workers == tuple(each.worker for each in places)
        assert [(each.rank, each.job_id) for each in status.actors] == [
            (each.rank, each.job_id) for each in places
        ]


async def test_the_context_of_others(cluster):
    place = await (actor := Probe()).run(context)
    assert (place.job_id, place.rank, place.world_size) == ((await asyncluster.info(actor)).job_id, 0, 1)
    assert (await asyncluster.remote_function(context)()).worker == place.worker
    with pytest.raises(RuntimeError, match="from outside"):
        context()


async def test_two_large_gangs_run_in_turn_and_the_waiting_one_holds_nothing(cluster):
    first = await gang(Member, 3)
    second = asyncio.ensure_future(gang(Member, 3))
    while len((status := await cluster.client.status()).gangs) < 2:
        await asyncio.sleep(0)
    assert status.vacant_cpus == 1 and len(status.actors) == 3
    assert "it needs 3 x (1 CPU), held by 3 x Member" in status.gangs[1].waiting_for
    assert await Probe().add_one(1) == 2
    await asyncluster.stop(first[1])
    assert await (await second).meet(0) == [1] * 3


async def test_functions_make_way_for_a_gang(cluster):
    endless = asyncio.ensure_future(asyncluster.remote_function(time.sleep).map(iter(lambda: 0.01, None)))
    await vacant_cpus_reach(cluster.client, 0)
    assert await (await gang(Member, 3)).meet(0) == [1] * 3
    endless.cancel()
    await asyncio.wait([endless])


async def test_a_waiting_gang_lets_the_function_in_its_way_finish(tmp_path):
    @asyncluster.remote_function(n_gpu=1)
    def outer(gate):
        gate.mark_reached()
        wait_for_file(gate.opened)
        return sync.remote_function(abs)(-1)

    async with LocalCluster(cpu_num=4, gpus=[0]) as cluster:
        call = outer(gate := Gate(tmp_path))
        await soon(gate.is_reached)
        waiting = asyncio.ensure_future(gang(Member.options(n_gpu=1), 1))
        while not (await cluster.client.status()).gangs:
            await asyncio.sleep(0)
        gate.open()
        assert await call == 1 and await (await waiting).meet(0) == [1]


async def test_a_restarting_gang_keeps_what_is_left_of_its_place():
    async with Master(0) as master, Worker(master.address, 1), asyncluster.connect(master.address):
        async with Worker(master.address, 1):
            members, other = await gang(Member.options(max_restarts=1), 2), Probe()
        async with Worker(master.address, 1):
            assert await members.meet(0) == [1, 1] and (await asyncluster.info(other)).state == "pending"
            await asyncluster.kill(members)
            await other


async def test_a_constructors_exception_ends_all_and_is_what_the_caller_sees(cluster):
    with pytest.raises(KeyError, match="the first cause"):
        await gang(Member.options(max_restarts=3), 3, kwargs={"failing": 2})
    assert (await cluster.client.status()).vacant_cpus == 4


async def test_a_death_ends_all_and_is_what_the_caller_sees(cluster):
    members = await gang(Member, 3)
    pids = await members.run(os.getpid)
    with pytest.raises(ActorDiedError, match=r"Member\[2\].* was killed by SIGKILL"):
        await members.die_once("", 2)
    await soon(lambda: not any(map(is_running, pids)))
    with pytest.raises(ActorDiedError, match="went with its gang, whose rank 2 was killed by SIGKILL"):
        await members[0].meet("")


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("every", [1, 2])
async def test_a_call_is_sent_again_to_all_which_resume_from_one_step(cluster, when, rank, every):
    members = await gang(Member.options(max_restarts=1, retry_calls=True, checkpoint_every=every), 3)
    port = (await members.run(os.getenv, "MASTER_PORT"))[0]
    assert await members.meet("a") == [1] * 3
    await asyncluster.checkpoint(members)
    assert await asyncio.gather(members.die_once("b", rank, when), members.meet("c")) == [[2] * 3, [3] * 3]
    assert await members.notes == [["a", "b", "c"]] * 3
    assert [each.restarts for each in await members.run(context)] == [1] * 3
    assert port not in await members.run(os.getenv, "MASTER_PORT")


async def test_without_retries_the_call_fails_for_all_and_the_next_goes_to_all(cluster):
    members = await gang(Member.options(max_restarts=1, checkpoint_every=1), 3)
    await members.meet("a")
    await asyncluster.checkpoint(members[1])
    with pytest.raises(ActorDiedError, match=r"Member\[1\].*SIGKILL"):
        await members.die_once("b", 1, "after")
    assert await members.meet("c") == [2] * 3
    with pytest.raises(ActorDiedError, match="used up its max_restarts=1"):
        await members.run(lambda: context().rank or os._exit(1))
    await vacant_cpus_reach(cluster.client, 4)


async def test_a_long_method_goes_on_from_its_own_checkpoint(cluster):
    members = await gang(Member.options(max_restarts=1, retry_calls=True), 2)
    first, second = [await ref for ref in members.train.ref(6, 3)]
    assert first == second and [step for step, _ in first] == list(range(6))
    assert (first[0][1], first[3][1]) == (0, 1)


async def test_a_call_that_is_given_up_still_reaches_all_but_is_not_sent_again(cluster, tmp_path):
    members, gate = await gang(Member.options(max_restarts=1, retry_calls=True), 2), Gate(tmp_path)
    members[1].run(wait_for_file, gate.opened)
    members.meet("cancelled").cancel()
    gate.open()
    assert await members.meet("next") == [2, 2]
    with pytest.raises(ZeroDivisionError):
        await members.run(lambda: time.sleep(60 / context().rank))
    await asyncluster.restart(members[1])
    assert await members.meet("fresh") == [1, 1]


async def test_several_callers_calls_and_checkpoints_have_one_order(cluster):
    members = await gang(Member.options(checkpoint_every=7, keep_checkpoints=100, name="shared", n_cpu=0), 3)

    def call(name):
        for number in range(60):
            sync.wrap(sync.get_actor("shared")).meet((name, number))

    calling = asyncio.gather(*(Probe().run(call, name) for name in "abc"))
    while not calling.done():
        await asyncluster.checkpoint(members)
    await calling
    assert len((await members.notes)[0]) == 180
    for version in await cluster.client.store.history("shared"):
        first, *others = await cluster.client.store.get(version.sha1)
        assert others == [first] * 2


async def test_a_checkpoint_waits_for_async_calls_and_a_timed_one_needs_no_further_call(cluster):
    store, every = cluster.client.store, datetime.timedelta(seconds=0.05)
    counted = await gang(Member.options(checkpoint_every=4, keep_checkpoints=9, name="counted"), 2)
    timed = await gang(Member.options(checkpoint_every=every, name="timed"), 2)
    await asyncio.gather(*map(counted.note_late, range(10)), timed.meet("only"))
    await asyncluster.checkpoint(counted)
    for version in await store.history("counted"):
        first, second = map(sorted, await store.get(version.sha1))
        assert first == second and len(first) in (4, 8, 10)
    while not await store.exists("timed"):
        await asyncio.sleep(0.01)
    assert await store.get("timed") == [["only"]] * 2


async def test_a_checkpoint_that_one_misses_leaves_the_later_ones_even(cluster):
    async with await gang(Member.options(name="even"), 2) as members:
        with pytest.raises(KeyError):
            await members.step_and_save(failing=1)
        for _ in range(2):
            await members.step_and_save()
    assert await cluster.client.store.get("even") == [[0] * 3] * 2


@pytest.mark.parametrize("failing", [0, 1])
async def test_a_neighbour_that_hangs_up_first_is_still_the_cause(cluster, failing):
    with pytest.raises(KeyError, match="the first cause"):
        await (await gang(Member, 2)).hang_up_and_fail(failing)


@pytest.mark.system
async def test_stopping_ends_those_that_wait_for_a_member_that_has_failed(cluster):
    async with await gang(Member.options(name="stuck", checkpoint_every=9), 2) as members:
        with pytest.raises(ZeroDivisionError):
            await members.run(lambda: time.sleep(600 / context().rank))
    assert (await cluster.client.status()).vacant_cpus == 4


async def test_one_members_failed_argument_keeps_the_call_from_all(cluster):
    members, function = await gang(Member, 2), asyncluster.remote_function(abs)
    with pytest.raises(TypeError):
        await members.meet.each([function.ref(1), function.ref("")])
    assert await members.meet.each([function.ref(-1), 2]) == [1, 1] and await members.notes == [[1], [2]]


async def test_a_named_gang_is_found_saved_at_its_end_and_restored(tmp_path):
    named = Member.options(
        name="run", restore=True, checkpoint_every=datetime.timedelta(days=1), get_if_exists=True
    )
    async with LocalCluster(cpu_num=3, store=tmp_path) as cluster:
        async with await gang(named, 2) as members:
            await members.meet.each(["x", "y"])
            assert list(await asyncluster.get_actor("run")) == list(members) == list(await gang(named, 2))
            with pytest.raises(ValueError, match="has 2 members, not 3"):
                await gang(named, 3)
            with pytest.raises(ValueError, match="which is taken"):
                await Probe.options(name="run", get_if_exists=True)()
        assert await cluster.client.store.get("run") == [["x"], ["y"]]
    async with LocalCluster(cpu_num=3, store=tmp_path) as cluster:
        store = cluster.client.store
        assert [each.names for each in await store.list()] == [("run",)]
        with pytest.raises(asyncluster.StoreError, match=r"has 3 members, but \w+ has the states of 2"):
            await gang(named, 3)
        async with await gang(named, 2) as members:
            assert await members.notes == [["x"], ["y"]]
            await members.meet("z")
        first, second = await store.history("run")
        assert await store.diff(first.sha1, second.sha1) == {"0": "changed", "1": "changed"}
        made = await store.add([[1], [2], [3]])
        assert await (await gang(Member.options(restore=made, max_restarts=1), 3)).notes == [[1], [2], [3]]


async def test_identical_replicas_cost_the_store_one_copy(tmp_path):
    async with LocalCluster(cpu_num=4, store=tmp_path):
        members = await gang(Member, 4)
        await members.meet(np.random.default_rng(0).bytes(8 << 20))
        await asyncluster.checkpoint(members)
        assert 8 << 20 < sum(path.stat().st_size for path in tmp_path.rglob("*.pack")) < 9 << 20


async def test_a_state_that_one_cannot_copy_fails_the_checkpoint_and_the_next_works(cluster):
    members = await gang(Member, 2)
    await members[1].run(lambda: None)
    await asyncluster.set_attr(members[1], "notes", Unstorable())
    with pytest.raises(asyncluster.StoreError, match="not now"):
        await asyncluster.checkpoint(members)
    await asyncluster.set_attr(members, "notes", [1])
    assert await cluster.client.store.get(await asyncluster.checkpoint(members)) == [[1], [1]]


class Unstorable:
    def __init__(self, may_travel=True):
        self.may_travel = may_travel

    def __reduce__(self):
        if not self.may_travel:
            raise ValueError("not now")
        return Unstorable, (False,)


async def test_checkpoints_that_only_one_takes_get_a_warning(cluster, caplog):
    async with await gang(Member, 2) as members:
        await members[0].run(lambda: [asyncluster.checkpoint_here() for _ in range(20)] and None)
        await soon(lambda: "every member must call checkpoint_here" in caplog.text)


async def test_draining_one_worker_moves_the_whole_gang_and_loses_no_call(tmp_path):
    async with (
        Master(0, store=tmp_path) as master,
        Worker(master.address, 1),
        asyncluster.connect(master.address),
    ):
        async with Worker(master.address, 1):
            members = await gang(Member.options(max_restarts=1), 2)
            calls = [members.meet(n) for n in range(200)]
        calls += [members.meet(n) for n in range(200, 300)]
        async with Worker(master.address, 1):
            assert await asyncio.gather(*calls) == [[n + 1] * 2 for n in range(300)]
            assert [each.restarts for each in await members.run(context)] == [1, 1]
            await asyncluster.kill(members)


async def test_any_members_handle_keeps_the_gang(cluster):
    last = (await gang(Member, 2))[1]
    gc.collect()
    await Probe().add_one(1)
    assert (await last.run(context)).rank == 1 and (await cluster.client.status()).gangs[0].state == "alive"
    del last
    await vacant_cpus_reach(cluster.client, 4)


async def test_an_actor_can_call_a_gang_and_constructors_take_refs(cluster):
    members = await gang(Member, 2, args=(asyncluster.remote_function(time.sleep).ref(0.1),))
    assert await Probe().run(lambda group: sync.wrap(group).meet(0), members) == [1, 1]


def test_the_blocking_face(blocking_cluster):
    with sync.gang(sync.wrap(Member), 2) as members:
        assert members.meet("a") == [1, 1]
        assert blocking_cluster.client.store.get(sync.checkpoint(members)) == [["a"], ["a"]]
    assert blocking_cluster.client.status().vacant_cpus == 4
    assert sync.gang(sync.wrap(Member), 1).meet("alone") == [1]


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (
            lambda: gang(Member, 5),
            ResourceError,
            r"5 x \(1 CPU\), which the cluster could not hold.* 4 CPU on 1 machine",
        ),
        (lambda: gang(Member, 2, placement="one_per_machine"), ResourceError, "placement='one_per_machine'"),
        (lambda: gang(Member, 2, placement="STRICT_PACK"), ValueError, "'one_machine'"),
        (lambda: gang(Member, 0), ValueError, "size"),
        (lambda: gang(Member, 10**9), ValueError, "at most 2,048"),
        (lambda: gang(dict, 2), TypeError, "a decorated class"),
        (lambda: gang(Member, 2, args={"a": 1}), TypeError, "args is a tuple"),
        (lambda: asyncluster.checkpoint(asyncluster.Group([])), TypeError, "only a gang"),
    ],
)
async def test_bad_input(cluster, attempt, error, message):
    with pytest.raises(error, match=message):
        await attempt()
    assert not (await cluster.client.status()).gangs
