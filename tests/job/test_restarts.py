import asyncio
import collections
import contextlib
import datetime
import gc
import os
import pickle
import signal
import sys
import threading

import numpy as np
import pytest
from actors import Gate, Probe
from durable import Diary, ExactDiary, crash, reach
from support import run_script, soon, vacant_cpus_reach, worker_process

import asyncluster
from asyncluster import ActorDiedError, Group, ResourceError, StoreError, UnknownObjectError, sync


async def test_a_restart_reruns_the_constructor_and_handles_stay_valid_everywhere(cluster):
    diary, holder = await Diary("first", np.ones(1 << 18)), Probe()
    await asyncluster.set_attr(holder, "value", sync.wrap(diary))
    assert await holder.run_on_self(lambda self: self.value.write("lost")) == 3
    info = await crash(diary, signal.SIGSEGV)
    assert "SIGSEGV" in info.restart_cause and info.cause is None
    assert await holder.run_on_self(lambda self: self.value.write("held")) == 3
    assert (await diary.entries)[::2] == ["first", "held"]


async def test_an_actor_restarts_although_the_master_never_heard_that_it_was_constructed(monkeypatch):
    monkeypatch.setattr("asyncluster._master.scheduler.Scheduler._mark_constructed", lambda *_: None)
    async with asyncluster.Master(0) as master, asyncluster.connect(master.address):
        with contextlib.ExitStack() as stack:
            worker = await asyncio.to_thread(stack.enter_context, worker_process(master.address))
            probe = await Probe.options(max_restarts=1)()
            worker.kill()
            await soon(lambda: all(actor.restarts for actor in master._scheduler.actors.values()))
        async with asyncluster.Worker(master.address, 1), probe:
            assert await probe.add_one(1) == 2


async def test_calls_already_sent_fail_and_new_ones_wait(cluster):
    diary = await Diary()
    for call in [diary.crash(), diary.write("sent")]:
        with pytest.raises(ActorDiedError, match=r"(?s)SIGKILL.*retry_calls"):
            await call
    assert await diary.write("new") == 1


@pytest.mark.parametrize(
    ("options", "deed"),
    [
        ({}, lambda _: sys.exit(0)),
        ({"max_memory": 200}, lambda _: [np.ones(50 << 20), threading.Event().wait()]),
    ],
    ids=["sys.exit", "max_memory"],
)
async def test_restarts_end_at_max_restarts(cluster, options, deed):
    diary = Diary.options(max_restarts=1, **options)()
    with pytest.raises(ActorDiedError, match="It is restarting"):
        await diary.run(deed)
    with pytest.raises(ActorDiedError, match="used up its max_restarts=1"):
        await diary.run(deed)
    assert (await cluster.client.status()).vacant_cpus == 4


async def test_stop_kill_and_a_failed_constructor_never_restart(cluster, tmp_path):
    for end in asyncluster.stop, asyncluster.kill:
        await end(diary := await Diary())
        await reach(diary, state="dead", restarts=0)
    diary = await Diary()
    crashing = diary.crash()
    await asyncluster.stop(diary)
    await reach(diary, state="dead")
    assert isinstance(crashing.exception(), ActorDiedError)

    @asyncluster.remote_class(max_restarts=-1)
    class Fragile:
        def __init__(self, deed):
            deed()

    with pytest.raises(ZeroDivisionError):
        await Fragile(lambda: 1 / 0)
    with pytest.raises(ActorDiedError, match="code 3"):
        await Fragile(lambda: os._exit(3))
    once = await Fragile((tmp_path / "once").mkdir)
    os.kill((await asyncluster.info(once)).pid, signal.SIGKILL)
    assert "FileExistsError" in (await reach(once, state="dead", restarts=1)).cause


async def test_the_newest_checkpoint_is_loaded_and_two_are_kept_until_the_end(cluster):
    store, diary = cluster.client.store, Diary.options(checkpoint_every=2)()

    async def newest_is(entries):
        found = await store.list()
        return found and await store.get(found[0].sha1) == {"entries": entries}

    for entry in range(7):
        await diary.write(entry)
        if entry % 2:
            await soon(lambda: newest_is(list(range(entry + 1))))  # noqa: B023
    assert len(await store.list()) == 2
    await crash(diary)
    assert await diary.entries == list(range(6))
    await asyncluster.stop(diary)

    async def released():
        return not await store.list()

    await soon(released)


async def test_a_timedelta_checkpoints_an_idle_actor_too(cluster):
    diary = Diary.options(name="d", checkpoint_every=datetime.timedelta(milliseconds=50))()
    await diary.write("kept")

    async def saved():
        with contextlib.suppress(UnknownObjectError):
            return await cluster.client.store.get("d") == {"entries": ["kept"]}

    await soon(saved)
    await crash(diary)
    assert await diary.entries == ["kept"]


async def test_a_named_actors_state_dict_outlives_it_and_can_be_restored(cluster):
    @asyncluster.remote_class(name="policy", max_restarts=3)
    class Policy:
        def __init__(self):
            self.weights, self.lock = np.zeros(1000), threading.Lock()

        def train(self):
            self.weights += 1
            return self.weights[0]

        def state_dict(self):
            return {"w": self.weights}

        def load_state_dict(self, state):
            self.weights = state["w"]

    store = cluster.client.store
    async with Policy() as policy:
        calls = [policy.train(), asyncio.ensure_future(asyncluster.checkpoint(policy))]
        sha1 = (await asyncio.gather(*calls))[1]
    assert (await store.stat("policy")).sha1 == sha1 and (await store.get("policy"))["w"][0] == 1
    async with Policy() as fresh:
        await crash(fresh)
        assert await fresh.train() == 1  # the checkpoint under its name is not its own
    async with Policy.options(restore="policy")() as resumed:
        assert await resumed.train() == 2
        await crash(resumed)
        assert await resumed.train() == 2
    async with Policy.options(restore=await store.add({"w": np.full(3, 7.0)}))() as seeded:
        assert await seeded.train() == 8
    with pytest.raises(UnknownObjectError, match="nothing"):
        await Policy.options(restore="nothing")()


async def test_pickled_state_keeps_shared_objects_handles_and_references_to_the_actor(cluster):
    def furnish(self, other):
        self.alias, self.callback, self.other = self.entries, self.write, other

    diary = Diary()
    await diary.run(furnish, sync.wrap(await Probe()))
    await asyncluster.checkpoint(diary)
    await crash(diary)
    use = lambda self: (self.callback(self.other.add_one(1)), self.alias, self.callback.__self__ is self)  # noqa: E731
    assert await diary.run(use) == (1, [2], True)


def test_a_scripts_own_classes_come_back_in_the_next_run(tmp_path):
    source = """
        import dataclasses, sys
        from asyncluster import sync

        @dataclasses.dataclass
        class Score:
            points: int

        @sync.remote_class(name="game", max_restarts=1, checkpoint_every=1, retry_calls=True)
        class Game:
            def __init__(self):
                self.score = Score(0)

            def play(self):
                assert isinstance(self.score, Score)
                self.score.points += 1
                return self.score

        with sync.connect(store="store") as client:
            game = Game.options(restore="game" if client.store.exists("game") else None)()
            print(game.play(), len(sync.checkpoint(game)))
    """
    assert [run_script(tmp_path, source) for _ in range(2)] == [
        "Score(points=1) 40\n",
        "Score(points=2) 40\n",
    ]


async def test_a_state_that_cannot_be_saved_is_reported_and_never_acknowledged(cluster, caplog):
    def spoil(self):
        self.lock = threading.Lock()

    plain, periodic, exact = Diary(), Diary.options(checkpoint_every=1)(), ExactDiary()
    await plain.run(spoil)
    with pytest.raises(StoreError, match="lock"):
        await asyncluster.checkpoint(plain)
    await periodic.run(spoil)
    await soon(lambda: "could not save a checkpoint" in caplog.text)
    assert await periodic.write("goes on") == 1
    await exact.write("kept")
    with pytest.raises(ActorDiedError, match=r"could not save a checkpoint.*lock"):
        await exact.run(spoil)
    assert await exact.entries == ["kept"]


async def test_stop_tries_a_named_actors_checkpoint_again_and_raises_if_that_fails(cluster, caplog):
    mended, spoilt = (Diary.options(name=name, checkpoint_every=2)() for name in ("mended", "spoilt"))
    for actor in mended, spoilt:
        await actor.run(lambda self: setattr(self, "lock", threading.Lock()))
        await actor.write("unsaved")
    await soon(lambda: caplog.text.count("It goes on") == 2)
    await mended.run(lambda self: delattr(self, "lock"))
    await asyncluster.stop(mended)
    assert await Diary.options(restore="mended")().entries == ["unsaved"]
    with pytest.raises(StoreError, match=r"has ended, but could not save a checkpoint.*lock"):
        await asyncluster.stop(spoilt)
    assert "It is ending" in caplog.text and (await asyncluster.info(spoilt)).state == "dead"


async def test_stop_saves_what_a_failed_checkpoint_on_request_did_not(cluster):
    @asyncluster.remote_class(name="once", checkpoint_every=100)
    class FailsOnce:
        attempts = 0

        def state_dict(self):
            self.attempts += 1
            return {"attempts": 1 // (self.attempts - 1) + 1}

        def load_state_dict(self, state):
            self.attempts = state["attempts"]

    actor = FailsOnce()
    with pytest.raises(ZeroDivisionError):
        await asyncluster.checkpoint(actor)
    await asyncluster.stop(actor)
    assert await FailsOnce.options(name=None, restore="once")().attempts == 2


async def test_a_call_cancelled_while_the_state_is_being_copied_never_starts(cluster, tmp_path):
    first, copying = Gate(tmp_path, "first"), Gate(tmp_path, "copying")

    @asyncluster.remote_class(checkpoint_every=2)
    class SlowToCopy(Probe):
        def state_dict(self):
            self.hold(copying)
            return {}

        def load_state_dict(self, state):
            pass

    actor = await SlowToCopy()
    actor.hold(first)
    await soon(first.is_reached)
    actor.add_one(1)
    cancelled = actor.note("cancelled")
    first.open()
    await soon(copying.is_reached)
    cancelled.cancel()
    copying.open()
    assert await actor.notes == ["held", "held"]


def test_a_handle_opens_as_checkpoints_have_it():
    saved = (
        b"casyncluster._caller.handles\nhandle_for\n(casyncluster._wire.messages\nActorRef\n"
        b"(V0123abcd\nVDiary\n(Vwrite\ntVasync\nI10\nI20\nI1\nI-1\nI01\ntRVasync\ntR."
    )
    handle = pickle.loads(saved)
    assert repr(handle) == "<actor Diary (0123abcd)>" and callable(type(handle).write)


async def test_without_a_store_checkpoints_are_an_error_but_restarts_work():
    async with asyncluster.Master(0) as master, asyncluster.Worker(master.address, 1):
        async with asyncluster.connect(master.address) as client:
            assert client.store is None
            for options in {"checkpoint_every": 5}, {"restore": "x"}:
                with pytest.raises(StoreError, match="--store DIR"):
                    await Diary.options(**options)()
            diary = Diary("a")
            with pytest.raises(StoreError, match="--store DIR"):
                await asyncluster.checkpoint(diary)
            await crash(diary)
            assert await diary.entries == ["a"]


async def test_bad_options_and_huge_constructors_are_refused(cluster):
    for name, value in [
        ("max_restarts", -2),
        ("max_restarts", 1.5),
        ("checkpoint_every", 0),
        ("checkpoint_every", 2.5),
        ("checkpoint_every", datetime.timedelta()),
        ("restore", {"w": 1}),
        ("retry_calls", 1),
        ("prefetch", -1),
    ]:
        with pytest.raises((TypeError, ValueError), match=name):
            Diary.options(**{name: value})
    with pytest.raises(ResourceError, match=r"32 MiB.*client\.store"):
        Diary(np.zeros(33 << 20, np.uint8))


async def test_a_restarted_parents_state_refers_to_the_children_of_its_new_constructor(cluster):
    @asyncluster.remote_class(max_restarts=1, checkpoint_every=1, retry_calls=True)
    class Parent:
        def __init__(self):
            self.named = Diary.options(name="child", n_cpu=0)()
            self.team = {"all": Group(Probe.options(n_cpu=0)(n) for n in range(2))}

        async def ask(self):
            self.temporary = Probe()
            return await self.named.write("x"), await self.team["all"].value, await self.temporary.add_one(1)

        def drop(self):
            del self.temporary

    parent = Parent()
    assert await parent.ask() == (1, [0, 1], 2)
    await parent.drop()
    await vacant_cpus_reach(cluster.client, 3)  # being in a checkpoint does not keep an actor
    busy = (await asyncluster.get_actor("child")).run(lambda _: threading.Event().wait())
    await crash(parent)
    assert await parent.ask() == (1, [0, 1], 2)
    with pytest.raises(ActorDiedError):
        await busy


async def test_the_context_is_entered_after_the_restore_and_a_named_actor_saves_as_it_stops(cluster):
    @asyncluster.remote_class(name="n", max_restarts=1, checkpoint_every=100)
    class Session:
        entered = 0

        def __enter__(self):
            self.pid, self.entered = os.getpid(), self.entered + 1

        def __exit__(self, *exc_info):
            pass

    async with Session() as session:
        await asyncluster.checkpoint(session)
        assert (await crash(session)).pid == await session.pid and await session.entered == 2
        await asyncluster.set_attr(session, "entered", 7)
    assert (await cluster.client.store.get("n"))["entered"] == 7


async def test_what_an_actor_was_restored_from_may_be_deleted(cluster):
    sha1 = await cluster.client.store.add({"entries": ["seed"]})
    diary = await Diary.options(restore=sha1)()
    await cluster.client.store.delete(sha1)
    await crash(diary)
    assert await diary.entries == ["seed"]


async def test_a_state_that_would_come_back_wrong_is_refused(cluster):
    class Lazy:
        async def state_dict(self): ...
        async def load_state_dict(self, state): ...

    for cls, text in (type("Queue", (collections.deque,), {}), "itself a container"), (Lazy, "async def"):
        with pytest.raises(TypeError, match=text):
            await asyncluster.checkpoint(asyncluster.remote_class(cls)())
    with pytest.raises(ValueError, match="SHA-1"):
        ExactDiary.options(name="a" * 40)()


async def test_sigterm_moves_an_actor_and_a_stop_meanwhile_still_runs_the_calls_before_it(cluster, tmp_path):
    diary, gate = await Diary(), Gate(tmp_path)
    held = diary.write_and_hold("kept", gate)
    await soon(gate.is_reached)
    os.kill((await asyncluster.info(diary)).pid, signal.SIGTERM)
    await soon(lambda: diary._asyncluster_link.channel.pending.phase.name == "PAUSED")
    last, stopping = diary.write("last"), asyncio.ensure_future(asyncluster.stop(diary))
    await asyncluster.info(diary)
    gate.open()
    assert await asyncio.gather(held, last, stopping) == [1, 2, None]
    assert (await asyncluster.info(diary)).restart_cause == "was sent SIGTERM"


# Calls that are sent again


async def test_results_that_have_arrived_leave_the_checkpoints_and_a_huge_one_fails_alone(cluster):
    def kept_bytes(self):
        from asyncluster._job.saved_replies import CallerReplies

        books = [each for each in gc.get_objects() if type(each) is CallerReplies]
        return sum(len(frame) for book in books for frame in book.frames.values())

    diary, idle = await ExactDiary(), Probe()
    assert await idle.run_on_self(
        lambda self, d: setattr(self, "d", d) or len(d.run(lambda _: bytes(1 << 20))), sync.wrap(diary)
    )

    async def forgotten():
        return await diary.run(kept_bytes) < 1000

    await soon(forgotten)
    with pytest.raises(ResourceError, match="64 MiB"):
        await diary.run(lambda _: np.zeros(65 << 20, np.uint8))
    assert (await asyncluster.info(diary)).restarts == 0


async def test_with_one_call_at_a_time_async_methods_take_effect_once_too(cluster, tmp_path):
    async def write_and_crash_once(self):
        self.write("once")
        await asyncio.sleep(0.2)  # long enough for a checkpoint, if one were taken
        if not (tmp_path / "crashed").exists():
            (tmp_path / "crashed").touch()
            self.crash()

    diary = ExactDiary.options(max_concurrency=1, checkpoint_every=datetime.timedelta(milliseconds=20))()
    await diary.run(write_and_crash_once)
    assert await diary.entries == ["once"]


async def test_an_interrupted_call_and_those_behind_it_take_effect_once_and_in_order(cluster, tmp_path):
    diary, gate = await ExactDiary(), Gate(tmp_path)
    calls = [diary.write(0), diary.write_and_hold(1, gate), diary.write(np.ones(1 << 18)), diary.write(3)]
    assert await calls[0] == 1  # although the next method is still running
    await soon(gate.is_reached)
    await crash(diary)
    gate.open()
    assert await asyncio.gather(*calls) == [1, 2, 3, 4]
    await crash(diary)
    assert len(await diary.entries) == 4


async def test_a_call_whose_reply_was_lost_is_answered_from_the_checkpoint(cluster):
    def write_and_lose_the_reply(self):
        from asyncluster._wire.connection import Connection

        send = Connection.send
        Connection.send = lambda line, data, *rest: (
            os._exit(1) if data.startswith(b"\x94\0") and b"the reply" in data else send(line, data, *rest)
        )
        self.entries.append("once")
        return "the reply"

    diary = ExactDiary()
    assert await diary.run(write_and_lose_the_reply) == "the reply"
    assert await diary.entries == ["once"] and (await asyncluster.info(diary)).restarts == 1


async def test_a_call_that_kills_every_time_ends_in_an_error_and_takes_no_other_with_it(cluster):
    diary = await ExactDiary()
    before, deadly, after = diary.write("before"), diary.crash(), diary.write("after")
    with pytest.raises(ActorDiedError, match="died too often"):
        await deadly
    assert (await before, await after) == (1, 2) and (await asyncluster.info(diary)).restarts == 3


async def test_a_stream_does_not_survive_a_restart(cluster):
    diary = ExactDiary.options(prefetch=0)("a", "b")
    with pytest.raises(ActorDiedError, match="ended the stream"):
        async for _ in diary.read():
            await crash(diary)


def test_a_blocking_call_is_sent_again_too(blocking_cluster, tmp_path):
    def crash_once(self):
        if not (tmp_path / "crashed").exists():
            (tmp_path / "crashed").touch()
            self.crash()
        return self.write("once")

    assert sync.wrap(ExactDiary)().run(crash_once) == 1


@pytest.mark.parametrize("max_restarts", [0, -1])
async def test_map_carries_on_over_the_surviving_actors(cluster, max_restarts, tmp_path):
    @asyncluster.remote_class(max_restarts=max_restarts, retry_calls=True)
    class Squarer:
        def __init__(self, is_doomed):
            self.is_doomed = is_doomed
            if is_doomed and (tmp_path / "crashed").exists():
                threading.Event().wait()  # it never gets back

        def square(self, number):
            if self.is_doomed:
                (tmp_path / "crashed").touch()
                os._exit(1)
            return number * number

    group = await Group(Squarer(index == 0) for index in range(3))
    assert await group.square.map(range(300)) == [number * number for number in range(300)]
    assert (await asyncluster.info(group[0])).state == ("restarting" if max_restarts else "dead")
    await asyncluster.kill(group)


@pytest.mark.parametrize("max_restarts", [0, -1])
async def test_map_gives_up_an_item_that_kills_whoever_gets_it(cluster, max_restarts, monkeypatch):
    monkeypatch.setattr("asyncluster._caller.link.LONG_AWAY_SECONDS", 0)  # as with a slow constructor
    monkeypatch.setattr("asyncluster._caller.mapping._CHECK_SECONDS", 0.001)
    group = await Group(Diary.options(max_restarts=max_restarts, retry_calls=True)() for _ in range(4))
    results = await group.run.map(
        [lambda self, n: self.crash() if n == 3 else n] * 9, range(9), in_flight=1, return_exceptions=True
    )
    assert isinstance(results.pop(3), ActorDiedError) and results == [0, 1, 2, 4, 5, 6, 7, 8]


# The cluster's store


async def test_clients_and_actors_share_the_clusters_store(cluster):
    async def through_the_actor(self, sha1):
        store = (await asyncluster.connect()).store
        return await store.add({"twice": await store.get(sha1) * 2}, name="answer")

    sha1 = await cluster.client.store.add(np.arange(1 << 20))
    assert (
        await Probe().run_async(through_the_actor, sha1) == (await cluster.client.store.stat("answer")).sha1
    )
    assert (await cluster.client.store.get("answer"))["twice"][-1] == 2 * ((1 << 20) - 1)
