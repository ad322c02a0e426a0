import asyncio
import contextvars
import gc
import multiprocessing
import os
import resource
import signal
import sys
import threading
import time

import numpy as np
import psutil
import pytest
from actors import BlockingProbe, Gate, Probe, wait_for_file
from support import eventually, soon

import asyncluster
from asyncluster import RemoteError, ResourceError, SerializationError
from asyncluster._wire import batching

pytestmark = pytest.mark.usefixtures("cluster")


async def held(actor, folder):
    """Return a gate and a call, once the actor is inside that call."""
    gate = Gate(folder)
    call = actor.hold(gate)
    await soon(gate.is_reached)
    return gate, call


# Calls as awaitables


async def test_a_call_works_wherever_a_coroutine_does():
    actor = await Probe()
    assert await actor.add_one(1) == 2
    assert await asyncio.gather(actor.add_one(1), actor.add_one(2)) == [2, 3]
    assert await asyncio.create_task(actor.echo((1, 2))) == (1, 2)
    assert await asyncio.wait_for(actor.add_one(value=1), 20) == 2
    assert await asyncio.shield(actor.add_one(1)) == 2
    assert {await call for call in asyncio.as_completed([actor.add_one(1), actor.add_one(2)])} == {2, 3}
    async with asyncio.TaskGroup() as group:
        task = group.create_task(actor.add_one(1))
    assert task.result() == 2
    with pytest.raises(KeyError):
        await asyncio.create_task(actor.fail(KeyError()))
    call = actor(1, 2)
    assert call.actor is actor
    assert await call == await call == ("called", 1, 2)


async def test_calls_leave_when_made_even_if_the_loop_then_stands_still(tmp_path):
    actor = await Probe()
    calls = [actor.add_one(index) for index in range(20)]
    calls.append(actor.run(os.mkdir, tmp_path / "made"))
    calls.append(
        actor.run(lambda array, path: array.tofile(path), np.zeros(30 << 20, "B"), tmp_path / "large")
    )
    eventually(lambda: (tmp_path / "made").exists() and (tmp_path / "large").exists())
    await asyncio.gather(*calls)


async def test_calls_start_in_the_order_made_whatever_their_kind():
    actor = Probe()  # the first ones queue before it has a process
    for index in range(600):
        if index == 100:
            await actor
        if index % 7 == 0:
            actor.note_async(index)
        else:
            actor.note(index, np.zeros(1 << 18) if index % 50 == 1 else None)
    assert await actor.notes == list(range(600))


async def test_a_call_made_while_another_thread_sends_a_batch_comes_after_all_of_that(monkeypatch):
    monkeypatch.setattr(batching, "MAX_HOLD_SECONDS", 60)
    actor = await Probe()
    await actor.pid()
    channel, halfway, made = actor._asyncluster_link.channel, threading.Event(), threading.Event()
    channel._batching_home = asyncio.get_running_loop()  # as when the replies have come meanwhile
    calls, add = [actor.note(number) for number in range(10)], channel.pending.add

    def add_slowly(waiter, *rest):
        if waiter is calls[7]:
            halfway.set()
            made.wait(20)
        return add(waiter, *rest)

    channel.pending.add = add_slowly
    sender = threading.Thread(target=channel.flush)
    sender.start()
    assert halfway.wait(20)
    calls.append(actor.note(10))
    made.set()
    sender.join()
    await asyncio.gather(*calls)
    assert await actor.notes == list(range(11))


async def test_replies_that_arrive_together_wake_their_awaiters_in_order():
    actor, woken = await Probe(), []
    calls = [actor.echo([number] if number % 2 else number) for number in range(20)]
    for call in calls:
        call.add_done_callback(woken.append)
    await asyncio.gather(*calls)
    assert woken == calls


async def test_async_methods_interleave_up_to_max_concurrency_on_the_main_thread():
    async def overlap(self, peak):
        self.value += 1
        self.notes.append(self.value)
        while max(self.notes) < peak:
            await asyncio.sleep(0.001)
        await asyncio.sleep(0.01)
        self.value -= 1
        return threading.current_thread() is threading.main_thread()

    actor = Probe.options(max_concurrency=3)(0)
    assert all(await asyncio.gather(*(actor.run_async(overlap, 3) for _ in range(12))))
    assert max(await actor.notes) == 3


async def test_wait_returns_the_same_calls_and_cancels_nothing(tmp_path):
    slow_actor, quick_actor = Probe(), Probe()
    gate, slow = await held(slow_actor, tmp_path)
    quick = quick_actor.add_one(1)
    assert await asyncluster.wait([slow, quick]) == ([quick], [slow])
    assert await asyncluster.wait(iter([slow, quick]), count=2, timeout=0.05) == ([quick], [slow])
    assert await asyncluster.wait([]) == ([], [])
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(asyncluster.wait([slow]), 0.01)
    with pytest.raises(TypeError, match="wait takes calls"):
        await asyncluster.wait([slow_actor])
    with pytest.raises(TypeError):
        await asyncio.wait([slow])
    gate.open()
    assert await asyncluster.wait([slow, quick], count=5) == ([slow, quick], [])
    assert slow.result() == "released"


async def test_attributes_and_properties_go_by_value():
    actor = Probe([1])
    (await actor.value).append(2)
    assert await asyncio.gather(actor.value, actor.doubled, actor.kind) == [[1], [1, 1], "probe"]
    await asyncluster.set_attr(actor, "_private", abs)
    assert await actor._private is abs
    assert await actor._private(-3) == 3
    with pytest.raises(AttributeError, match="no attribute 'absent'"):
        await actor.absent
    with pytest.raises(AttributeError, match="no attribute 'absent'"):
        await actor.absent()
    with pytest.raises(AttributeError, match="set_attr"):
        actor.value = 1
    with pytest.raises(TypeError, match=r"await actor\.value"):
        bool(actor.value)


async def test_no_name_of_the_users_is_shadowed():
    names = ["stop", "kill", "info", "options", "send", "close", "cancel", "result", "actor", "_link"]
    cls = type("Greedy", (), {name: lambda self, name=name: name for name in names})
    actor = asyncluster.remote_class(cls)()
    assert [await getattr(actor, name)() for name in names] == names


# Values


async def test_changing_an_array_after_the_call_changes_nothing():
    actor = Probe()
    for size in (4, 1 << 23, 1 << 23, 4):  # before and after there is a connection
        array = np.ones(size)
        calls = [actor.run(np.sum, array) for _ in range(2)]
        array[:] = 0
        assert await asyncio.gather(*calls) == [size, size]


async def test_changing_a_result_in_the_next_call_changes_nothing():
    actor = await Probe(np.ones(1 << 23))
    first, _ = await asyncio.gather(
        actor.run_on_self(lambda self: self.value), actor.run_on_self(lambda self: self.value.fill(0))
    )
    assert first.all() and first.flags.writeable


async def test_a_value_that_cannot_travel_fails_that_call_alone_and_is_named():
    class Fragile:
        def __setstate__(self, state):
            raise OSError("no")

        def __getstate__(self):
            return 1

    actor = Probe()
    results = await asyncio.gather(
        actor.echo(threading.Lock()),
        actor.run(lambda: [(item for item in ())]),
        actor.echo([Fragile()]),
        actor.run(Fragile),
        actor.add_one(1),
        return_exceptions=True,
    )
    assert [type(result) for result in results] == [SerializationError] * 4 + [int]
    for result, name in zip(
        results, ["_thread.lock", "generator", "Fragile on worker", "Fragile in"], strict=False
    ):
        assert name in str(result)
    with pytest.raises(SerializationError, match=r"_thread\.lock"):
        Probe(threading.Lock())


async def test_handles_are_values_that_hash_and_compare_by_actor():
    async def relay(self, other):
        return await other.add_one(1)

    first, second = Probe(), Probe()
    assert await first.run_async(relay, second) == 2
    assert await first.echo({second: 1}) == {second: 1}
    assert first != second and len({first, await second.echo(first)}) == 1


# Errors


async def test_an_exception_arrives_as_itself_with_the_remote_traceback():
    actor = Probe()
    with pytest.raises(TypeError, match="can only concatenate") as raised:
        await actor.add_one("x")
    cause = raised.value.__cause__
    assert isinstance(cause, RemoteError) and cause.type_name == "TypeError"
    assert "in Probe.add_one on worker" in str(cause) and "return value + 1" in cause.remote_traceback
    assert "host.py" not in cause.remote_traceback
    assert await actor.add_one(1) == 2


@pytest.mark.parametrize("through", ["plain", "async"])
async def test_awkward_exceptions_arrive_with_name_message_and_traceback(through, tmp_path):
    class Odd(Exception):
        def __init__(self, left, right):
            super().__init__(f"the {left} {right}")

    def unpicklable():
        error = ValueError("the message")
        error.lock = threading.Lock()
        return error

    def unknown_here():
        import sys

        (tmp_path / "only_there.py").write_text("class Foreign(Exception): pass")
        sys.path.append(str(tmp_path))
        return __import__("only_there").Foreign("the message")

    def plain(self, make):
        raise make()

    async def coroutine(self, make):
        raise make()

    actor = Probe()
    cases = [
        (lambda: Odd("message", ""), "Odd", Odd),
        (lambda: TimeoutError("the message"), "TimeoutError", TimeoutError),
        (lambda: StopAsyncIteration("the message \ud800"), "StopAsyncIteration", StopAsyncIteration),
        (unpicklable, "ValueError", RemoteError),
        (unknown_here, "Foreign", RemoteError),
        (lambda: asyncio.CancelledError("the message"), "CancelledError", RemoteError),
        (lambda: KeyboardInterrupt("the message"), "KeyboardInterrupt", RemoteError),
        (lambda: GeneratorExit("the message"), "GeneratorExit", RemoteError),
        (
            lambda: StopIteration("the message"),
            "StopIteration",
            RemoteError if through == "plain" else RuntimeError,
        ),
    ]
    for make, name, kind in cases:
        with pytest.raises(kind) as raised:
            await (actor.run_on_self(plain, make) if through == "plain" else actor.run_async(coroutine, make))
        text = str(raised.value if kind is RemoteError else raised.value.__cause__)
        assert f"{name}: the message" in text and "raise make()" in text
    assert await actor.add_one(1) == 2


async def test_a_failure_that_nobody_awaits_is_logged(logged_errors):
    class Broken:
        def __init__(self):
            raise ValueError("in the constructor")

    actor = Probe()
    actor.fail(ValueError("in a call"))
    asyncluster.sync.wrap(actor, wait=False).fail(ValueError("in a future"))
    asyncluster.remote_class(Broken)()
    await soon(lambda: len(logged_errors) == 3)
    assert all(
        f"ValueError: in {place}" in "".join(logged_errors) for place in ("a call", "a future", "the con")
    )
    logged_errors.clear()


# Cancellation


@pytest.mark.parametrize("ballast", [0, 40 << 20], ids=["small", "behind large calls"])
async def test_a_call_cancelled_behind_a_running_method_never_starts(tmp_path, ballast):
    actor = Probe()
    gate, running = await held(actor, tmp_path)
    cancelled, task = actor.note("cancelled"), asyncio.create_task(actor.note("task"))
    timed_out, kept = actor.note_async("timed out"), actor.note("kept", np.zeros(ballast, "B"))
    cancelled.cancel()
    task.cancel()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(timed_out, 0.2)
    await asyncluster.info(actor)
    gate.open()
    await asyncio.gather(running, kept)
    assert await actor.notes == ["held", "kept"]


async def test_a_call_cancelled_behind_a_brief_method_never_starts(tmp_path):
    """Both ends spin, so that the method ends moments after the cancellation has arrived."""

    def spin_until(condition):
        deadline = time.monotonic() + 20
        while not condition():
            assert time.monotonic() < deadline
            os.sched_yield()

    def hold_briefly(gate):
        gate.mark_reached()
        spin_until(lambda: os.path.exists(gate.opened))

    actor = Probe()
    for number in range(50):
        before, gate = Gate(tmp_path, f"before-{number}"), Gate(tmp_path, number)
        actor.hold(before)  # so that the job reads the next two together
        await soon(before.is_reached)
        running, cancelled = actor.run(hold_briefly, gate), actor.note("cancelled")
        before.open()
        spin_until(gate.is_reached)
        cancelled.cancel()
        gate.open()
        await running
    assert await actor.notes == ["held"] * 50


async def test_a_call_cancelled_before_the_actor_has_a_process_never_starts():
    actor = Probe()
    actor.note("cancelled").cancel()
    assert await actor.notes == []


async def test_cancelling_stops_an_async_method_and_lets_a_plain_one_finish(tmp_path):
    async def forever(self):
        self.notes.append("began")
        try:
            await asyncio.Event().wait()
        finally:
            self.notes.append("cancelled")

    actor = Probe()
    call = actor.run_async(forever)
    assert await actor.notes == ["began"]
    call.cancel()
    gate, plain = await held(actor, tmp_path)
    plain.cancel()
    gate.open()
    await actor.add_one(1)
    assert sorted(await actor.notes) == ["began", "cancelled", "held"]


async def test_dropping_a_call_does_not_cancel_it(tmp_path):
    actor = Probe()
    gate, _ = await held(actor, tmp_path)
    actor.note("dropped")
    gc.collect()
    gate.open()
    assert await actor.notes == ["held", "dropped"]


# Flow


async def test_a_reply_does_not_wait_for_the_next_method(tmp_path):
    def maybe_wait(path):
        return path and wait_for_file(path)

    actor = await Probe()
    gate, first = await held(actor, tmp_path)
    large = actor.run(np.ones, 1 << 24)
    small = [actor.add_one(index) for index in range(30)]
    small += [actor.run(maybe_wait, None) for _ in range(30)]  # so `run` looks quick, and replies are held
    last = actor.run(maybe_wait, tmp_path / "never before the replies")
    gate.open()
    await asyncio.gather(first, large, *small)
    assert not last.done()
    (tmp_path / "never before the replies").touch()
    await last


async def test_past_the_limit_of_pending_calls_a_call_is_refused(tmp_path):
    actor = Probe.options(max_pending_calls=3)()
    gate = Gate(tmp_path)
    calls = [actor.hold(gate), actor.add_one(1), actor.add_one(2)]
    with pytest.raises(ResourceError, match=r"3 calls pending.*raise max_pending_calls"):
        actor.add_one(3)
    gate.open()
    assert await asyncio.gather(*calls) == ["released", 2, 3]
    assert await actor.add_one(3) == 4


async def test_cancelled_calls_cannot_pile_up_unsent(tmp_path):
    actor = Probe.options(max_pending_bytes="8MiB")()
    gate, running = await held(actor, tmp_path)
    with pytest.raises(ResourceError, match="max_pending_bytes"):
        for _ in range(100):
            actor.echo(np.zeros(1 << 20, "B")).cancel()
    gate.open()
    await running


async def test_a_caller_that_does_not_read_its_replies_holds_up_only_itself():
    def large(self):
        self.notes.append("large")
        return np.zeros(100 << 20, "B")

    def watch(self, actor):
        import time

        actor = asyncluster.sync.wrap(actor)
        while len(actor.notes) < 3:
            time.sleep(0.01)
        return len(actor.notes)

    actor, other = await Probe(), await Probe()
    await other.run_on_self(lambda self, actor: setattr(self, "value", asyncluster.sync.wrap(actor)), actor)
    await other.run_on_self(lambda self: self.value.pid())
    calls = [actor.run_on_self(large) for _ in range(6)]
    count = asyncluster.sync.wrap(other, wait=False).run_on_self(watch, actor)
    assert count.result(timeout=40) == 3  # this loop reads nothing meanwhile
    assert [len(await call) for call in calls] == [100 << 20] * 6


# What a plain method may do


async def test_a_plain_method_may_run_a_loop_handle_signals_and_use_multiprocessing():
    def signalled():
        caught = []
        signal.signal(signal.SIGUSR1, lambda *_: caught.append(1))
        signal.raise_signal(signal.SIGUSR1)
        return caught

    def pooled(method):
        with multiprocessing.get_context(method).Pool(2) as pool:
            return pool.map(abs, [-1, -2])

    actor = Probe()
    assert await actor.run(lambda: asyncio.run(asyncio.sleep(0, "stock"))) == "stock"
    assert await actor.run(lambda: asyncluster.run(asyncio.sleep(0, "uvloop"))) == "uvloop"
    assert await actor.run(signalled) == [1]
    assert [await actor.run(pooled, method) for method in ("fork", "spawn")] == [[1, 2]] * 2
    assert await actor.note_async("still has its own loop") is None


async def test_a_method_may_create_actors_and_call_them():
    async def ask(actor):
        return await actor.add_one(1)

    async def ask_kept(self):
        async with asyncluster.connect():
            return await self.value.add_one(1), await self.early

    def keep(self):
        self.value = Probe()
        self.early = self.value.add_one(5)

    actor = Probe()
    assert await actor.run(lambda: BlockingProbe().add_one(1)) == 2
    assert await actor.run(lambda: asyncio.run(ask(Probe()))) == 2
    assert await actor.run(lambda: asyncio.run(Probe().add_one(1))) == 2
    assert await actor.run(lambda: Probe().add_one(1)) == 2  # a call that is returned is awaited
    await actor.run_on_self(keep)
    assert await actor.run_async(ask_kept) == (2, 6)


async def test_context_variables_last_from_call_to_call():
    def first(self):
        self.value = contextvars.ContextVar("v")
        self.value.set("kept")

    async def read(self):
        return self.value.get()

    actor, other = Probe(), Probe()
    await actor.run_on_self(first)
    assert await actor.run_async(read) == "kept"
    assert await other.run(lambda a: a.run_on_self(lambda self: self.value.get()), actor) == "kept"


async def test_an_actor_that_waits_on_itself_gets_an_error():
    wrap = asyncluster.sync.wrap

    async def await_call(self, me):
        return await me.add_one(1)

    async def block(self, me):
        return wrap(me).add_one(1)

    async def stop(self, me):
        await asyncluster.stop(me)

    async def gather(self, other):
        await asyncio.gather(other.pid())

    async def notify(self, other):
        other.note("not awaited").add_done_callback(print)

    class Child:
        def __init__(self, parent):
            wrap(parent).pid()

    actor, other, narrow = Probe(), Probe(), Probe.options(max_concurrency=1)()
    for attempt in (
        lambda: actor.run(lambda me: wrap(me).add_one(1), actor),
        lambda: actor.run(lambda me: wrap(me, wait=False).add_one(1).result(), actor),
        lambda: actor.run(lambda me: asyncio.run(await_call(None, me)), actor),
        lambda: actor.run(lambda me: asyncio.run(me.add_one(1)), actor),
        lambda: actor.run(asyncluster.sync.stop, actor),
        lambda: actor.run_async(block, actor),
        lambda: actor.run(lambda a, b: wrap(b).run(lambda: wrap(a).add_one(1)), actor, other),
        lambda: actor.run(lambda a, b: wrap(b).run_async(await_call, a), actor, other),
        lambda: actor.run(lambda a: asyncluster.sync.remote_class(Child)(a), actor),
        lambda: actor.run(lambda me: asyncluster.sync.wait([wrap(me, wait=False).pid()]), actor),
        lambda: actor.run(lambda a, b: wrap(b).run_async(gather, a), actor, other),
        lambda: narrow.run_async(await_call, narrow),
    ):
        with pytest.raises(RuntimeError, match="deadlock"):
            await attempt()
    with pytest.raises(RuntimeError, match="its own actor to stop"):
        await actor.run_async(stop, actor)
    assert await actor.run_async(await_call, actor) == 2
    await actor.run(lambda a, b: wrap(b).run_async(notify, a), actor, other)
    assert await soon(lambda: read_notes(actor)) == ["not awaited"]


async def read_notes(actor):
    return await actor.notes


async def test_an_actor_may_use_the_default_loop_and_cancel_every_task():
    async def cancel_all(self):
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        await asyncio.sleep(0)

    actor = Probe()
    if sys.version_info < (3, 14):  # which has no default loop
        assert await actor.run(lambda: asyncio.get_event_loop().run_until_complete(asyncio.sleep(0, 1))) == 1
    await actor.run_async(cancel_all)
    assert await actor.add_one(1) == 2


async def test_common_slips_say_what_to_do():
    lock = threading.Lock()

    class UsesGlobal:
        def method(self):
            return lock

    actor = Probe()
    for unawaited in ([actor.add_one(1)], actor.value):
        with pytest.raises(SerializationError, match="await it, and send the result"):
            await actor.echo(unawaited)
    with pytest.raises(SerializationError, match=r"variable lock, which UsesGlobal.method uses.*the actor"):
        asyncluster.remote_class(UsesGlobal)()
    with pytest.raises(TypeError, match="takes a list of calls"):
        await asyncluster.wait(actor.add_one(1))
    with pytest.raises(TypeError, match="timeout must be a number"):
        await asyncluster.wait([], timeout="1")
    await asyncluster.stop(actor)


async def test_cancelled_calls_do_not_pile_up_in_an_actor_at_its_limit():
    actor = await Probe.options(max_concurrency=1)()
    job = psutil.Process(await actor.pid())
    before, occupying = job.memory_info().rss, actor.run_async(lambda self: asyncio.sleep(300))
    call = actor.echo(np.ones(200 << 20, "B"))
    await soon(lambda: job.memory_info().rss > before + (190 << 20))
    call.cancel()
    await soon(lambda: job.memory_info().rss < before + (50 << 20))
    occupying.cancel()


# Shortages


def limit_memory(self):
    size = psutil.Process().memory_info().vms + (100 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (size, resource.RLIM_INFINITY))


@pytest.mark.parametrize("shared_memory", ["0", "1024"])
async def test_a_receiver_without_memory_for_a_value_fails_that_call_alone(shared_memory):
    actor = Probe.options(env={"ASYNCLUSTER_SHARED_MEMORY": shared_memory})()
    await actor.note("opens shared memory", np.zeros(1 << 20, "B"))
    await actor.run_on_self(limit_memory)
    large, small = actor.note("large", np.zeros(150 << 20, "B")), actor.note("small", np.zeros(1 << 20, "B"))
    with pytest.raises(ResourceError, match=r"no memory for a value of 150 MiB on worker.*ulimit -v"):
        await large
    assert await small == 2


async def test_a_job_that_can_start_no_thread_still_answers():
    def refuse_threads():
        threading.stack_size(1 << 46)

    actor = Probe.options(env={"ASYNCLUSTER_SHARED_MEMORY": "0"})()
    await actor.run(refuse_threads)
    calls = [actor.run(np.ones, 30 << 20, "B"), *(actor.add_one(number) for number in range(50))]
    large, *small = await asyncio.gather(*calls)
    assert large.all() and small == list(range(1, 51))
    with pytest.raises(ResourceError, match=r"thread.*ulimit -u"):
        await actor.run(lambda other: other.pid(), asyncluster.sync.wrap(Probe()))
