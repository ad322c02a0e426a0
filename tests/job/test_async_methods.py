"""An `async def` method is a task like any other, although its first step runs at once."""

import asyncio
import contextlib
import contextvars
import weakref

import pytest
from actors import Probe
from support import soon

pytestmark = pytest.mark.usefixtures("cluster")


async def test_each_call_is_a_task_of_its_own_which_ends():
    async def keep(self):
        self.notes.append(asyncio.current_task())

    async def look(self):
        await asyncio.wait(self.notes)
        return len(set(self.notes)), {task.result() for task in self.notes}

    actor = Probe()
    await asyncio.gather(*(actor.run_async(keep) for _ in range(20)))
    assert await actor.run_async(look) == (20, {None})


async def test_the_task_can_be_inspected_before_the_first_wait():
    async def look(self):
        task, tasks = asyncio.current_task(), asyncio.all_tasks()
        return isinstance(task, asyncio.Task), task in tasks, task.done(), task.cancelling()

    async def describe(self):
        return repr(asyncio.current_task())

    actor = Probe()
    assert await actor.run_async(look) == (True, True, False, 0)
    assert "pending" in await actor.run_async(describe)


async def test_a_task_that_never_waits_is_freed_and_its_callbacks_run():
    async def watch(self):
        self.value = weakref.ref(asyncio.current_task())

    async def call_back(self):
        asyncio.current_task().add_done_callback(lambda task: self.notes.append("ended"))

    actor = Probe()
    await actor.run_async(watch)
    assert await actor.run_on_self(lambda self: self.value() is None)
    await actor.run_async(call_back)
    await soon(lambda: actor.run_on_self(lambda self: self.notes == ["ended"]))


@pytest.mark.parametrize("seconds", [0, 0.01])
async def test_a_timeout_around_the_first_wait(seconds):
    async def wait(self):
        try:
            async with asyncio.timeout(seconds):
                await asyncio.Event().wait()
        except TimeoutError:
            return asyncio.current_task().cancelling()

    assert await Probe().run_async(wait) == 0


async def test_a_task_group_cancels_the_method_when_a_child_fails():
    async def fail():
        raise KeyError

    async def supervise(self):
        async with asyncio.TaskGroup() as group:
            group.create_task(fail())
            await asyncio.Event().wait()

    with pytest.raises(ExceptionGroup):
        await Probe().run_async(supervise)


async def test_a_method_that_cancels_itself_is_cancelled_at_its_first_wait():
    async def give_up(self):
        asyncio.current_task().cancel("enough")
        try:
            await asyncio.sleep(60)
        except asyncio.CancelledError as error:
            return error.args

    assert await Probe().run_async(give_up) == ("enough",)


@pytest.mark.parametrize("seconds", ["no timeout", None, 0, 60])
@pytest.mark.parametrize("turns", [1, 2])
async def test_turns_come_in_the_order_that_a_plain_task_has(seconds, turns):
    async def record(self):
        seen = []

        async def other():
            for _ in range(3):
                seen.append("other")
                await asyncio.sleep(0)

        with contextlib.suppress(TimeoutError):
            async with contextlib.nullcontext() if seconds == "no timeout" else asyncio.timeout(seconds):
                task = asyncio.create_task(other())
                for _ in range(turns):
                    await asyncio.sleep(0)
                    seen.append("own")
        await task
        return seen

    assert await Probe().run_async(record) == await asyncio.create_task(record(None))


async def test_a_task_that_a_method_starts_has_begun_before_the_next_call():
    async def start(self):
        self.value = asyncio.create_task(self.note_async("task"))

    actor = Probe()
    await asyncio.gather(*(call for _ in range(50) for call in (actor.run_async(start), actor.note("call"))))
    assert await actor.notes == ["task", "call"] * 50


async def test_calls_may_wait_for_the_same_future():
    async def wait(self):
        self.value = self.value or asyncio.get_running_loop().create_future()
        return await self.value

    async def release(self):
        self.value.set_result(7)

    actor = Probe()
    assert await asyncio.gather(*map(actor.run_async, (wait, wait, release))) == [7, 7, None]


async def test_a_calls_context_is_its_own_before_and_after_waiting():
    async def set_and_get(self, number):
        self.value = self.value or contextvars.ContextVar("variable", default=None)
        before = self.value.get()
        self.value.set(number)
        if number % 2:
            await asyncio.sleep(0)
        return before, self.value.get()

    actor = Probe()
    results = await asyncio.gather(*(actor.run_async(set_and_get, number) for number in range(6)))
    assert results == [(None, number) for number in range(6)]
