"""Going on where an earlier run stopped: retention, restore=True, get_if_exists and checkpoint_here."""

import asyncio
import contextlib
import datetime
import os
import pickle
import shutil
import signal
import sys
import threading
from pathlib import Path

import pytest
from actors import Gate, Probe, wait_for_file
from durable import Diary, crash, reach
from support import descendants, eventually, is_running, read_until, run, soon, sql, started, write

import asyncluster
from asyncluster import ActorDiedError, Group, sync


async def history(cluster, name):
    store = cluster.client.store
    return [(await store.get(each.sha1))["entries"][-1] for each in await store.history(name)]


async def write_and_save(diary, *entries):
    for entry in entries:
        await diary.write(entry)
        await asyncluster.checkpoint(diary)


# What is kept


async def test_a_run_drops_only_its_own_checkpoints_and_those_of_the_run_that_it_continues(cluster):
    named = Diary.options(name="d", max_restarts=0)
    async with named.options(restore=True, keep_checkpoints=3)() as week:
        await write_and_save(week, "mon", "tue", "wed", "thu")
    thursday = (await cluster.client.store.stat("d")).sha1
    async with named() as smoke:
        await write_and_save(smoke, 1, 2, 3)
    assert await history(cluster, "d") == [3, 2, "thu", "wed", "tue"]
    async with named.options(restore=thursday)() as resumed:
        await write_and_save(resumed, "fri")
    assert await history(cluster, "d") == ["fri", 3, 2, "thu"]
    await cluster.client.store.add({"entries": ["no checkpoint"]}, name="d")
    assert (await named.options(restore=True)().entries)[-1] == "fri"


async def test_prune_spares_a_living_actors_last_checkpoint_from_any_process(cluster):
    store, diary = cluster.client.store, Diary.options(name="d")()
    await write_and_save(diary, 1, 2)
    async with asyncluster.SHA1Store(cluster._master._store._folder) as beside:
        assert (await beside.prune("d", 0), await store.prune("d", 0)) == (1, 0)
    await crash(diary)
    assert await diary.entries == [1, 2]
    await asyncluster.kill(diary)
    assert await store.prune("d", 0) == 1


@pytest.mark.parametrize("max_restarts", [0, 1])
async def test_a_run_that_goes_on_makes_no_new_version_and_keeps_the_one_that_it_began_with(
    cluster, max_restarts
):
    named = Diary.options(name="d", restore=True, keep_checkpoints=3, max_restarts=max_restarts)
    async with named() as first:
        await write_and_save(first, 1, 2, 3)
    await asyncluster.stop(await named())
    assert await history(cluster, "d") == [3, 2, 1]
    earlier = await named.options(
        restore=(await cluster.client.store.history("d"))[1].sha1, checkpoint_every=9
    )()
    assert await cluster.client.store.prune("d", 0) == 2 and await history(cluster, "d") == [2]
    if max_restarts:
        await crash(earlier)
    assert await earlier.entries == [1, 2]


async def test_a_failed_actors_checkpoints_stay_until_its_creator_ends_and_no_fence_is_left(cluster):
    async def create(self):
        self.diary = Diary.options(max_restarts=0)()
        await write_and_save(self.diary, "kept")
        with pytest.raises(ActorDiedError) as failure:
            await self.diary.crash()
        return f"asyncluster/actors/{failure.value.job_id}"

    creator, restarted = Probe(), Diary()
    name, folder = await creator.run_async(create), cluster._master._store._folder
    await crash(restarted)  # which raises a fence, and saves nothing
    await asyncluster.stop(restarted)
    await soon(lambda: sql(folder, "SELECT key, closed FROM fences") == [(name, 1)])
    assert await Diary.options(restore=name, max_restarts=0)().entries == ["kept"]
    await asyncluster.kill(creator)
    await soon(lambda: sql(folder, "SELECT key FROM fences UNION SELECT name FROM refs") == [])


async def test_options_that_need_a_name_say_so_and_a_temporary_store_is_warned_of(cluster, caplog):
    for option in "restore", "get_if_exists":
        with pytest.raises(ValueError, match=f"{option}=True.*name="):
            Diary.options(**{option: True})()
    for name, value in ("keep_checkpoints", 0), ("keep_checkpoints", None), ("get_if_exists", 1):
        with pytest.raises((TypeError, ValueError), match=name):
            Diary.options(**{name: value})
    assert await Diary.options(restore=False)("fresh").entries == ["fresh"] and not caplog.text
    await Diary.options(name="d", restore=True)()
    assert "store is temporary" in caplog.text


# Handles in a state


@asyncluster.remote_class(name="learner", n_cpu=0, checkpoint_every=100, restore=True, max_restarts=1)
class Learner:
    def __init__(self, *given):
        self.given = list(given)


async def test_restored_handles_lead_to_todays_actors(cluster):
    light = Probe.options(n_cpu=0)
    for day in (1, 2):
        early = await light.options(name="early")(day)
        given = [light((day, 0)), Group(light((day, n)) for n in (1, 2)), Diary.options(n_cpu=0)(day)]
        learner = await Learner(*given)
        if day == 1:
            late = await light.options(name="late")(day)
            await asyncluster.set_attr(learner, "others", {early: "early", late: "late", learner: "itself"})
            for actor in learner, early, late, *given:
                await asyncluster.stop(actor)
    late = await light.options(name="late")(2)
    for _ in range(2):
        first, group, diary = await learner.given
        assert (await first.value, await group.value, await diary.entries) == ((2, 0), [(2, 1), (2, 2)], [2])
        others = await learner.others
        assert others == {early: "early", late: "late", learner: "itself"}
        assert [await each.value for each in list(others)[:2]] == [2, 2]
        if not (await asyncluster.info(learner)).restarts:
            await crash(learner)


async def test_names_count_before_places(cluster):
    light = Probe.options(n_cpu=0)

    @asyncluster.remote_class(name="parent", checkpoint_every=100, restore=True)
    class Parent:
        def __init__(self, order, *given):
            self.given, self.children = given, {name: light.options(name=name)(name) for name in order}

        async def ask(self):
            return [await each.value for each in (*self.given, self.children["x"], self.children["y"])]

    a, b, c = [await light.options(name=name)(name) for name in "abc"]
    async with Parent("xy", a, b) as first:
        assert await first.ask() == [*"abxy"]
    assert await Parent("yx", b, c).ask() == [*"cbxy"]


async def test_a_restored_handle_finds_its_name_whenever_that_comes(cluster):
    async def ask(self):
        return await self.other.add_one(1)

    holder = Diary.options(name="holder", restore=True, max_restarts=0)
    async with holder() as first, Probe.options(name="other")() as other:
        await asyncluster.set_attr(first, "other", other)
        await asyncluster.checkpoint(first)
    second = holder()
    with pytest.raises(ActorDiedError, match="No actor has its name, 'other'"):
        await second.run(ask)
    await Probe.options(name="other")()
    assert await second.run(ask) == 2


# get_if_exists

Shared = Probe.options(name="shared", get_if_exists=True, n_cpu=0)


async def test_of_many_that_ask_at_once_one_creates_the_actor_and_all_get_it(cluster):
    async def ask(self):
        shared = Shared(self.value)
        noted, early_copy = shared.note(self.value), pickle.dumps(shared)  # before it is known which it is
        await noted
        return shared, early_copy, (await asyncluster.info(shared)).job_id

    askers = await Group(Probe(number) for number in range(4))
    answers = await askers.run_async(ask)
    copies = [pickle.loads(copy) for _, copy, _ in answers]
    assert len({job_id for *_, job_id in answers}) == len({handle for handle, *_ in answers}) == 1
    assert [sorted(await copy.notes) for copy in copies] == [[0, 1, 2, 3]] * 4
    assert len((await cluster.client.status()).actors) == 5


async def test_the_actor_that_is_found_keeps_its_own_options_and_its_own_creator(cluster):
    async def use(self):
        unused = await asyncluster.get_actor("d")
        found = await Diary.options(name="d", get_if_exists=True, max_restarts=0)("ignored")
        assert found == unused and await unused.write(1) == 2
        with pytest.raises(ActorDiedError, match="It is restarting"):
            await found.crash()
        return await found.entries, await unused.entries

    diary, user = await Diary.options(name="d")("first"), Probe()
    assert await user.run_async(use) == (["first"], ["first"])
    await asyncluster.stop(user)
    assert Diary.options(name="d", get_if_exists=True)() is diary and await diary.write(2) == 2


async def test_one_that_is_found_can_be_ended_at_once_and_then_a_new_one_is_made(cluster):
    first = await Shared("first")
    await Probe().run_on_self(lambda _: sync.kill(Shared()))
    await reach(first, state="dead")
    assert await Probe().run_on_self(lambda _: sync.wrap(Shared)("second").value) == "second"


async def test_one_that_is_being_stopped_is_not_found(cluster, tmp_path):
    first, asker, gate = await Shared("first"), await Probe(), Gate(tmp_path)
    held, stopping = first.hold(gate), asyncio.ensure_future(asyncluster.stop(first))
    await soon(gate.is_reached)
    await asyncluster.info(first)
    second = asker.run_on_self(lambda _: sync.wrap(Shared)("second").value)

    async def is_waiting():
        return "pending" in [each.state for each in (await cluster.client.status()).actors]

    await soon(is_waiting)
    gate.open()
    assert await asyncio.gather(held, stopping, second) == ["released", None, "second"]


# checkpoint_here

TRAINING = """
    import sys, time
    import asyncluster
    from asyncluster import sync

    @sync.remote_class(name="trainer", restore=True)
    class Trainer:
        def __init__(self):
            self.steps = []

        def train(self, count):
            first = len(self.steps)
            while len(self.steps) < count:
                self.steps.append(len(self.steps))
                asyncluster.checkpoint_here()
                time.sleep(0.001)
            return first, self.steps == list(range(count))

    with sync.connect(store="store"):
        print("connected")
        print(*Trainer().train(int(sys.argv[1])))
"""


def test_a_script_that_is_killed_in_its_training_loop_goes_on_when_it_is_run_again(tmp_path):
    command = [sys.executable, write(tmp_path / "train.py", TRAINING)]
    with started([*command, 10**9], cwd=tmp_path) as script:
        read_until(script, "connected")
        with sync.SHA1Store(tmp_path / "store") as store:
            eventually(lambda: store.exists("trainer") and len(store.get("trainer")["steps"]) > 5)
            below = descendants(script.pid)
            for pid in script.pid, *(each.pid for each in below):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            eventually(lambda: not any(map(is_running, below)))
            saved = len(store.get("trainer")["steps"])
    for folder in Path(os.environ["TMPDIR"]).glob("asyncluster-*"):  # nobody was left to remove it
        shutil.rmtree(folder)
    outputs = [run([*command, saved + 500], cwd=tmp_path).stdout.split()[1:] for _ in range(2)]
    assert int(outputs[0][0]) >= saved and outputs[0][1] == "True"  # a commit may have been in the log
    assert outputs[1] == [str(saved + 500), "True"]


def save_and_die(self, is_progress, last):
    """Dies only once the checkpoint is in the store, and the master has been told."""
    if len(self.entries) == last:
        return last
    if is_progress:
        self.entries.append(None)
    asyncluster.checkpoint_here()
    asyncluster._caller.deadlock.hosted.checkpoint.__self__.durability.checkpoints.latest.result()
    sync.io_thread.block(asyncio.sleep(0))
    self.crash()


async def test_only_progress_resets_the_deaths_that_are_held_against_a_call(cluster, monkeypatch):
    monkeypatch.setattr("asyncluster._master.scheduler.registry.FIRST_PAUSE_SECONDS", 0)
    diary = Diary.options(retry_calls=True)()
    assert await diary.run(save_and_die, True, 5) == 5
    with pytest.raises(ActorDiedError, match="died too often"):
        await diary.run(save_and_die, False, 6)


async def test_checkpoint_here_says_where_it_cannot_work(cluster):
    @asyncluster.remote_class
    class Eager:
        def __init__(self):
            asyncluster.checkpoint_here()

    async def on_a_thread(self):
        await asyncio.to_thread(asyncluster.checkpoint_here)

    def spoil(self):
        self.lock = threading.Lock()
        asyncluster.checkpoint_here()

    with pytest.raises(RuntimeError, match=r"use checkpoint\(actor\)"):
        sync.checkpoint_here()
    with pytest.raises(RuntimeError, match="into a method"):
        await Eager()
    with pytest.raises(RuntimeError, match="another thread"):
        await Diary().run(on_a_thread)
    with pytest.raises(asyncluster.StoreError, match="lock"):
        await Diary().run(spoil)


async def test_a_timed_checkpoint_that_a_method_holds_up_is_warned_of_and_so_is_a_last_one(
    cluster, tmp_path, caplog
):
    gate = Gate(tmp_path)
    diary = await Diary.options(name="d", checkpoint_every=datetime.timedelta(milliseconds=20))()
    with pytest.raises(ZeroDivisionError):
        async with diary:
            held = diary.run(lambda _: wait_for_file(gate.opened))
            await soon(lambda: "checkpoint_here()" in caplog.text)
            raise ZeroDivisionError
    assert isinstance(held.exception(), ActorDiedError) and caplog.text.count("checkpoint_here") == 1
    assert "was killed in `run`" in caplog.text
