"""What Ray programs count on. pytest runs this on Ray itself, and under `asyncluster run --ray`."""

import asyncio
import concurrent.futures
import dataclasses
import errno
import json
import os
import pickle
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import ray
from ray import exceptions
from ray.util import ActorPool, placement_group, placement_group_table, remove_placement_group
from ray.util.queue import Empty, Full, Queue
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])  # as a script's would be

ON_RAY = not hasattr(ray, "install")
PATIENCE = 60


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    project, elsewhere = tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("elsewhere")
    (project / "data.txt").write_text("shipped")
    (project / "in_project.py").write_text("import ray\nANSWER = 42\n")
    (elsewhere / "toolbox").mkdir()
    (elsewhere / "toolbox" / "__init__.py").write_text("ANSWER = 43\n")
    assert not ray.is_initialized()
    with ray.init(
        num_cpus=4,
        num_gpus=2,
        resources={"licence": 2},
        namespace="suite",
        include_dashboard=False,
        object_store_memory=300 << 20,
        runtime_env={
            "env_vars": {"OF_JOB": "job"},
            "working_dir": str(project),
            "py_modules": [str(elsewhere / "toolbox")],
        },
    ):
        yield
    assert not ray.is_initialized()


pytestmark = pytest.mark.usefixtures("started")


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def count_in(path):
    """Return how often this has been called with that path, this time included."""
    with open(path, "a") as file:
        file.write("x")
    return os.path.getsize(path)


def free(name):
    return ray.available_resources().get(name, 0)


@ray.remote
def run(function, *args, **kwargs):
    return function(*args, **kwargs)


@ray.remote
def add(first, second=10):
    """Add them."""
    return first + second


def fail(error):
    raise error


@ray.remote
def after(gate, value=None):
    gate.with_suffix(".entered").touch()
    eventually(gate.exists)
    return value


@pytest.fixture
def gate(tmp_path):
    yield tmp_path / "gate"
    (tmp_path / "gate").touch()


@ray.remote
class Counter:
    UNIT = 1

    def __init__(self, count=0):
        self.count = count

    def add(self, amount=1):
        self.count += amount
        return self.count

    def run(self, function, *args):
        return function(*args)

    @ray.method(num_returns=2)
    def pair(self):
        return self.count, -self.count

    def up_to(self, limit):
        while self.count < limit:
            yield self.add()

    def state_dict(self):
        return {"count": self.count}

    def _hidden(self):
        return "hidden"

    def __len__(self):
        return self.count

    def __enter__(self):
        raise AssertionError("an actor is not entered")

    def __exit__(self, *exc_info):
        pass

    @staticmethod
    def double(number):
        return 2 * number

    @classmethod
    def unit(cls):
        return cls.UNIT


# Functions and values


def test_functions_take_and_give_values():
    assert ray.get([add.remote(1), add.remote(1, 2), add.remote(first=1, second=3)]) == [11, 3, 4]
    assert ray.get([]) == []
    assert ray.get(ray.remote(lambda: 5).options(num_cpus=0.5, name="five").remote()) == 5
    assert ray.get(ray.remote(num_cpus=0)(lambda: 6).remote()) == 6


def test_wrong_uses_are_refused_at_once():
    for wrong in (lambda: add(1), add.remote, lambda: add.remote(1, 2, 3), lambda: add.remote(1, third=2)):
        with pytest.raises(TypeError):
            wrong()
    with pytest.raises(ValueError, match="num_cpu"):
        add.options(num_cpu=1)
    with pytest.raises(ValueError, match="num_cpus"):
        add.options(num_cpus=-1)
    with pytest.raises(ValueError):
        ray.get(3)
    with pytest.raises(TypeError):
        ray.get([3])
    with pytest.raises(TypeError):
        ray.put(ray.put(3))


def test_refs_arrive_as_values_unless_they_are_inside_something():
    three = add.remote(1, 2)
    assert ray.get(add.remote(three, second=ray.put(4))) == 7
    assert ray.get(run.remote(lambda refs: (type(refs[0]), ray.get(refs[0])), [three])) == (ray.ObjectRef, 3)
    inner = ray.get(run.remote(lambda: add.remote(5)))
    assert isinstance(inner, ray.ObjectRef) and ray.get(inner) == 15


def test_large_values():
    ref = ray.put(np.arange(1 << 20))
    doubled = run.remote(lambda array: 2 * array, ref)
    assert ray.get(run.remote(np.sum, doubled)) == 2 * ray.get(ref).sum()
    assert ray.get(doubled).flags.writeable is not ON_RAY


def test_refs_are_hashable_and_have_futures():
    ref = add.remote(1)
    copy = ray.get(run.remote(lambda refs: refs, [ref]))[0]
    assert copy == ref and {ref: "found"}[copy] == "found" and copy != add.remote(1)
    assert copy.hex() == ref.hex() == ref.binary().hex()
    assert isinstance(future := ref.future(), concurrent.futures.Future) and future.result() == 11
    assert isinstance(run.remote(fail, KeyError()).future().exception(), KeyError)
    assert ray.get(pickle.loads(ray.cloudpickle.dumps(ref))) == 11
    assert ray.ObjectRef[int]


def test_refs_can_be_awaited():
    async def main():
        with pytest.raises(KeyError) as caught:
            await run.remote(fail, KeyError())
        assert isinstance(caught.value, exceptions.RayTaskError)
        return await asyncio.gather(add.remote(1), asyncio.wrap_future(add.remote(2).future()), ray.put(3))

    assert asyncio.run(main()) == [11, 12, 3]


def test_functions_recurse_beyond_the_number_of_cpus():
    @ray.remote(num_cpus=2)
    def depth(left):
        return ray.get(depth.remote(left - 1)) + 1 if left else 0

    assert ray.get(depth.remote(3)) == 3


def test_get_has_a_timeout(gate):
    ref = after.remote(gate, "late")
    for wanted, timeout in (ref, 0), (ref, 0.1), ([ray.put(1), ref], 0.3):
        with pytest.raises(exceptions.GetTimeoutError) as caught:
            ray.get(wanted, timeout=timeout)
        assert isinstance(caught.value, TimeoutError)
    gate.touch()
    assert ray.get(ref, timeout=PATIENCE) == "late"


def test_get_raises_one_failure_while_others_still_run(gate):
    with pytest.raises(KeyError):
        ray.get([after.remote(gate), run.remote(fail, KeyError())])


def test_wait(gate):
    slow, quick = after.remote(gate), [add.remote(number) for number in range(3)]
    ray.get(quick)
    ready, others = ray.wait([slow, *quick], num_returns=2)
    assert len(ready) == 2 and others[0] == slow and {*ready, others[1]} == set(quick)
    assert ray.wait([slow, *quick], num_returns=4, timeout=0.1) == (quick, [slow])
    assert ray.wait([slow], timeout=0) == ([], [slow])
    assert ray.wait([]) == ([], [])
    for wrong in (lambda: ray.wait([slow, slow]), lambda: ray.wait([slow], num_returns=2)):
        with pytest.raises(ValueError):
            wrong()
    with pytest.raises(TypeError):
        ray.wait(slow)
    gate.touch()
    assert ray.wait([slow]) == ([slow], [])


# Several results


def test_num_returns():
    small, large = run.options(num_returns=2).remote(lambda: (1, np.ones(1 << 18)))
    assert ray.get([add.remote(small), run.remote(np.sum, large)]) == [11, 1 << 18]
    assert ray.get(run.remote(lambda refs: ray.get(refs[0]).sum(), [large])) == 1 << 18
    assert run.options(num_returns=0).remote(int) is None

    @ray.remote(num_returns=3)
    def three():
        yield from "abc"

    assert ray.get(three.remote()) == ["a", "b", "c"]


def test_each_of_several_results_has_the_failure():
    for ref in run.options(num_returns=2).remote(fail, KeyError()):
        with pytest.raises(KeyError):
            ray.get(ref)
    with pytest.raises(ValueError):
        ray.get(run.options(num_returns=2).remote(lambda: (1, 2, 3)))


@ray.remote
def numbers(count, gate=None, error=None):
    for number in range(count):
        yield number
        if gate:
            eventually(gate.exists)
    if error:
        raise error


def test_a_generator_gives_refs_as_it_goes(gate):
    generator = numbers.remote(3, gate)
    assert isinstance(generator, ray.ObjectRefGenerator)
    assert ray.wait([generator]) == ([generator], [])
    assert ray.get(next(generator)) == 0
    assert ray.wait([generator], timeout=0.1) == ([], [generator])
    gate.touch()
    assert ray.get(list(generator)) == [1, 2]
    assert generator.is_finished()


def test_a_generator_runs_without_a_reader():
    generator = numbers.remote(300)
    ray.get(generator.completed())
    assert ray.get(list(generator)) == list(range(300))


def test_a_generators_failure_is_its_last_ref():
    first, last = numbers.remote(1, error=KeyError())
    assert ray.get(first) == 0
    with pytest.raises(KeyError):
        ray.get(last)


def test_a_generator_that_is_retried_repeats_nothing(tmp_path):
    @ray.remote
    def crashing():
        yield 0
        if count_in(tmp_path / "runs") == 1:
            os._exit(1)
        yield 1

    assert ray.get(list(crashing.remote())) == [0, 1]


def test_generators_in_actors_and_tasks():
    @ray.remote
    class Streaming:
        async def letters(self):
            for letter in "ab":
                await asyncio.sleep(0)
                yield letter

    async def read():
        actor = Streaming.remote()
        return [await ref async for ref in actor.letters.remote()]

    counter = Counter.remote()
    generator, later = counter.up_to.remote(3), counter.add.remote(10)
    assert ray.get([later, *generator]) == [13, 1, 2, 3]
    assert asyncio.run(read()) == ["a", "b"]
    assert ray.get(run.remote(lambda: ray.get(list(numbers.remote(2))))) == [0, 1]


# Failures


class Picky(Exception):
    def __init__(self, code):
        super().__init__(code)
        self.code = code


def test_a_tasks_error_is_also_its_own_type():
    with pytest.raises(Picky) as caught:
        ray.get(run.remote(fail, Picky(7)))
    error = caught.value
    assert isinstance(error, exceptions.RayTaskError) and isinstance(error, exceptions.RayError)
    assert (error.code, type(error.cause)) == (7, Picky)
    assert "in fail" in str(error) and "Picky: 7" in str(error)
    with pytest.raises(FileNotFoundError) as caught:
        ray.get(run.remote(open, "/no/such/file"))
    assert caught.value.cause.errno == errno.ENOENT
    with pytest.raises(TimeoutError) as caught:
        ray.get(run.remote(fail, TimeoutError()), timeout=PATIENCE)
    assert not isinstance(caught.value, exceptions.GetTimeoutError)


def test_errors_pass_through_dependent_and_enclosing_tasks():
    failed = run.remote(fail, Picky(7))
    for ref in add.remote(failed), run.remote(ray.get, [failed]), Counter.remote().add.remote(failed):
        with pytest.raises(Picky) as caught:
            ray.get(ref)
        assert isinstance(caught.value, exceptions.RayTaskError) and type(caught.value.cause) is Picky


def test_an_error_that_cannot_be_pickled():
    with pytest.raises(exceptions.RayTaskError, match="KeyError"):
        ray.get(run.remote(lambda: fail(KeyError(threading.Lock()))))


def test_a_function_that_crashes_is_retried_three_times(tmp_path):
    def crash(path, times):
        return os._exit(1) if count_in(path) <= times else "done"

    assert ray.get(run.remote(crash, tmp_path / "three", 3)) == "done"
    for function, name, runs in (run, "four", 4), (run.options(max_retries=0), "once", 1):
        with pytest.raises(exceptions.WorkerCrashedError):
            ray.get(function.remote(crash, tmp_path / name, 9))
        assert os.path.getsize(tmp_path / name) == runs


@pytest.mark.parametrize(("kinds", "runs"), [(False, 1), (True, 3), ([KeyError], 3), ([OSError], 1)])
def test_retry_exceptions(tmp_path, kinds, runs):
    def flaky(path):
        raise KeyError(count_in(path))

    counter = Counter.remote()
    for ref in (
        run.options(max_retries=2, retry_exceptions=kinds).remote(flaky, tmp_path / "function"),
        counter.run.options(max_task_retries=2, retry_exceptions=kinds).remote(flaky, tmp_path / "method"),
    ):
        with pytest.raises(KeyError) as caught:
            ray.get(ref)
        assert caught.value.cause.args == (runs,)


def test_max_calls():
    once = ray.remote(max_calls=1)(lambda: os.getpid())
    assert ray.get(once.remote()) != ray.get(once.remote())


@pytest.mark.parametrize("force", [False, True])
def test_cancelling_a_function(gate, force):
    running = after.remote(gate)
    dependent = add.remote(running)
    eventually(gate.with_suffix(".entered").exists)
    ray.cancel(running, force=force)
    for ref in running, dependent:
        with pytest.raises(exceptions.TaskCancelledError):
            ray.get(ref)
    ray.get(done := add.remote(1))
    ray.get(add.remote(done))  # Ray aborts its driver if a task is cancelled just as it ends
    ray.cancel(done)
    assert ray.get(done) == 11


def test_cancelling_methods(gate):
    @ray.remote
    class Sleeper:
        async def sleep(self):
            try:
                gate.with_suffix(".entered").touch()
                await asyncio.sleep(PATIENCE)
            finally:
                gate.touch()

    counter, sleeper = Counter.remote(), Sleeper.remote()
    sleeping = sleeper.sleep.remote()
    eventually(gate.with_suffix(".entered").exists)
    with pytest.raises(ValueError):
        ray.cancel(sleeping, force=True)
    queued = counter.add.remote(after.remote(gate.with_name("never")))
    for ref in queued, sleeping:
        ray.cancel(ref)
        with pytest.raises(exceptions.TaskCancelledError):
            ray.get(ref)
    eventually(gate.exists)
    gate.with_name("never").touch()
    assert ray.get(counter.add.remote()) == 1


# Actors


def test_actors_keep_state_and_order():
    counter = Counter.remote(ray.put(5))
    assert ray.get([counter.add.remote() for _ in range(3)]) == [6, 7, 8]
    assert ray.get(counter.pair.remote()) == [8, -8]
    assert ray.get(counter.pair.options(num_returns=1).remote()) == (8, -8)
    assert isinstance(counter, ray.actor.ActorHandle) and isinstance(Counter, ray.actor.ActorClass)


def test_all_kinds_of_methods():
    counter = Counter.remote(3)
    calls = counter._hidden, counter.__len__, counter.unit, counter.state_dict, counter.__ray_ready__
    assert ray.get([each.remote() for each in calls]) == ["hidden", 3, 1, {"count": 3}, True]
    assert ray.get(counter.double.remote(4)) == Counter.double(4) == 8
    assert ray.get(counter.__ray_call__.remote(lambda self, more: self.count + more, 1)) == 4


def test_a_method_that_was_assigned_to_an_imported_class(monkeypatch):
    monkeypatch.setattr(json.JSONEncoder, "describe", describe, raising=False)
    assert ray.get(ray.remote(json.JSONEncoder).remote(indent=3).describe.remote()) == 3


def describe(self):
    return self.indent


def test_wrong_uses_of_actors_are_refused_at_once():
    counter = Counter.remote()
    for wrong in (Counter, counter.add, lambda: Counter.remote(1, 2), lambda: counter.add.remote(1, 2)):
        with pytest.raises(TypeError):
            wrong()
    assert not hasattr(counter, "count") and not hasattr(counter, "subtract")
    with pytest.raises(TypeError):

        class Derived(Counter):
            pass


def test_handles_travel():
    counter = Counter.remote()
    assert ray.get(run.remote(lambda handle: ray.get(handle.pair.remote()), counter)) == [0, 0]
    back = ray.get(run.remote(lambda handle: handle, counter))
    assert back == counter and hash(back) == hash(counter) and back._actor_id.hex() == counter._actor_id.hex()
    made = ray.get(counter.run.remote(lambda: Counter.remote(7)))
    assert ray.get(made.add.remote()) == 8


def test_an_actor_holds_no_cpu_unless_it_asks_for_something():
    def held(**options):
        actor = Counter.options(**options).remote()
        return ray.get(actor.run.remote(lambda: ray.get_runtime_context().get_assigned_resources()))

    assert held() == {}
    assert held(num_cpus=2) == {"CPU": 2}
    assert held(resources={"licence": 1}) == {"CPU": 1, "licence": 1}
    crowd = [Counter.remote() for _ in range(5)]
    assert ray.get([each.add.remote() for each in crowd]) == [1] * 5


def test_a_failing_constructor():
    @ray.remote
    class Broken:
        def __init__(self):
            raise KeyError("no such thing")

        def ping(self):
            pass

    with pytest.raises(exceptions.ActorDiedError, match="no such thing"):
        ray.get(Broken.remote().ping.remote())


@pytest.mark.parametrize("options", [{}, {"name": "passing"}])
def test_an_actor_ends_with_its_last_handle(options):
    counter, keeper = Counter.options(**options).remote(), Counter.remote()
    pid = ray.get(counter.run.remote(os.getpid))
    ray.get(keeper.__ray_call__.remote(lambda self, handle: setattr(self, "kept", handle), counter))
    del counter
    for count in range(1, 6):
        assert ray.get(keeper.__ray_call__.remote(lambda self: ray.get(self.kept.add.remote()))) == count
        time.sleep(0.1)
    keeper.__ray_call__.remote(lambda self: delattr(self, "kept"))
    eventually(lambda: not is_running(pid))


def test_an_actor_outlives_its_handle_for_a_pending_call():
    pid = ray.get(Counter.remote().run.remote(lambda: time.sleep(0.3) or os.getpid()))
    eventually(lambda: not is_running(pid))


def test_calls_outlive_the_actor_that_has_made_them(gate):
    log, worker = Counter.remote(), Counter.remote()
    log.run.remote(lambda: gate.with_suffix(".entered").touch() or eventually(gate.exists))
    eventually(gate.with_suffix(".entered").exists)
    ray.get(worker.run.remote(lambda log: len([log.add.remote() for _ in range(50)]), log))
    del worker
    time.sleep(0.5)  # for it to begin to end
    gate.touch()
    eventually(lambda: ray.get(log.add.remote(0)) == 50)


def test_an_ending_actor_cleans_up_and_waits_for_no_thread(tmp_path):
    @ray.remote
    class Busy:
        def start(self):
            threading.Thread(target=time.sleep, args=(600,), daemon=ON_RAY).start()
            return os.getpid()

        def __ray_shutdown__(self):
            (tmp_path / "closed").touch()

    pid = ray.get(Busy.remote().start.remote())
    eventually(lambda: (tmp_path / "closed").exists() and not is_running(pid))


def test_a_name_is_free_once_its_handle_is_dropped():
    for count in range(3):
        assert ray.get(Counter.options(name="again").remote(count).add.remote()) == count + 1


def test_an_actor_from_a_module_has_the_globals_that_the_script_has_set(tmp_path, monkeypatch):
    source = "import ray\nRATE = 0\n@ray.remote\nclass Reader:\n    def read(self): return RATE"
    (tmp_path / "with_rate.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    import with_rate

    with_rate.RATE = 0.1
    assert ray.get(with_rate.Reader.remote().read.remote()) == 0.1


def test_what_cannot_be_pickled_is_refused_at_once():
    for send in add.remote, ray.put, Counter.remote, Counter.remote().add.remote:
        with pytest.raises(TypeError, match="lock"):
            send(threading.Lock())


def test_an_arguments_failure_is_not_retried():
    retried = Counter.remote().add.options(max_task_retries=-1, retry_exceptions=True)
    with pytest.raises(KeyError):
        ray.get(retried.remote(run.remote(fail, KeyError())))


def test_kill(gate):
    counter = Counter.options(max_restarts=-1).remote()
    pending = counter.run.remote(eventually, gate.exists)
    ray.kill(counter)
    with pytest.raises(exceptions.RayActorError):
        ray.get(pending)
    with pytest.raises(exceptions.RayActorError):
        ray.get(counter.add.remote())


@pytest.mark.parametrize("concurrency", [1, 2])
def test_exit_actor_is_graceful_and_final(tmp_path, concurrency):
    def leave():
        import atexit

        atexit.register((tmp_path / "left").touch)
        ray.actor.exit_actor()

    counter = Counter.options(max_restarts=-1, max_concurrency=concurrency).remote()
    with pytest.raises(exceptions.RayActorError):
        ray.get(counter.run.remote(leave))
    eventually((tmp_path / "left").exists)
    with pytest.raises(exceptions.RayActorError):
        ray.get(counter.add.remote())
    with pytest.raises(TypeError):
        ray.actor.exit_actor()


def test_terminate_comes_after_the_queued_calls():
    counter = Counter.remote()
    before, _, later = counter.add.remote(), counter.__ray_terminate__.remote(), counter.add.remote()
    assert ray.get(before) == 1
    with pytest.raises(exceptions.RayActorError):
        ray.get(later)


def answer_once_back(method, *args):
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            return ray.get(method.remote(*args))
        except exceptions.ActorUnavailableError:
            assert time.monotonic() < deadline


def test_max_restarts():
    counter = Counter.options(max_restarts=1).remote(10)
    assert ray.get(counter.add.remote()) == 11
    with pytest.raises(exceptions.RayActorError):
        ray.get(counter.run.remote(os._exit, 1))
    assert answer_once_back(counter.add) == 11
    assert ray.get(counter.run.remote(lambda: ray.get_runtime_context().was_current_actor_reconstructed))
    with pytest.raises(exceptions.RayActorError):
        ray.get(counter.run.remote(os._exit, 1))
    with pytest.raises(exceptions.ActorDiedError):
        answer_once_back(counter.add)


def test_max_task_retries(tmp_path):
    def crash_once(path):
        return os._exit(1) if count_in(path) == 1 else "done"

    counter = Counter.options(max_restarts=1, max_task_retries=-1).remote()
    assert ray.get([counter.run.remote(crash_once, tmp_path / "class"), counter.add.remote()]) == ["done", 1]
    counter = Counter.options(max_restarts=1).remote()
    assert ray.get(counter.run.options(max_task_retries=-1).remote(crash_once, tmp_path / "call")) == "done"


def test_kill_with_a_restart():
    counter = Counter.options(max_restarts=1, max_task_retries=-1).remote()
    pid = ray.get(counter.run.remote(os.getpid))
    ray.kill(counter, no_restart=False)
    eventually(lambda: not is_running(pid))
    assert ray.get(counter.add.remote()) == 1


def test_async_actors():
    @ray.remote
    class Meeting:
        def __init__(self):
            self.event, self.inside, self.most = asyncio.Event(), 0, 0
            self.started = asyncio.get_running_loop().create_task(asyncio.sleep(0, "started"))

        async def wait(self):
            await self.event.wait()
            return await self.started, await add.remote(1)

        def open(self):
            asyncio.get_running_loop().call_soon(self.event.set)

        async def crowd(self):
            self.inside += 1
            await asyncio.sleep(0.1)
            self.most, self.inside = max(self.most, self.inside), self.inside - 1
            return self.most

    meeting = Meeting.remote()
    waiting = meeting.wait.remote()
    meeting.open.remote()
    assert ray.get(waiting) == ("started", 11)
    narrow = Meeting.options(max_concurrency=2).remote()
    assert max(ray.get([narrow.crowd.remote() for _ in range(6)])) == 2


def test_threaded_actors():
    @ray.remote(max_concurrency=3)
    class Meeting:
        def __init__(self):
            self.barrier = threading.Barrier(3)

        def meet(self):
            self.barrier.wait(PATIENCE)
            return threading.get_ident(), ray.get(add.remote(1))

    meeting = Meeting.remote()
    results = ray.get([meeting.meet.remote() for _ in range(6)])
    assert len(set(results)) == 3


def test_concurrency_groups(gate):
    @ray.remote(concurrency_groups={"aside": 1})
    class Busy:
        def work(self):
            eventually(gate.exists)

        @ray.method(concurrency_group="aside")
        def interrupt(self):
            gate.touch()

    busy = Busy.remote()
    assert ray.get([busy.work.remote(), busy.interrupt.remote()]) == [None, None]


def test_max_pending_calls(gate):
    counter = Counter.options(max_pending_calls=2).remote()
    ray.get(counter.add.remote())
    with pytest.raises(exceptions.PendingCallsLimitExceeded):
        for _ in range(3):
            counter.run.remote(eventually, gate.exists)


def test_names():
    counter = Counter.options(name="named").remote(5)
    assert ray.get(run.remote(lambda: ray.get(ray.get_actor("named").pair.remote()))) == [5, -5]
    assert ray.get(list(ray.get_actor("named", namespace="suite").up_to.remote(6))) == [6]
    assert Counter.options(name="named", get_if_exists=True).remote(0) == counter
    assert "named" in ray.util.list_named_actors()
    with pytest.raises(ValueError, match="taken"):
        Counter.options(name="named").remote()
    for name, namespace in ("unknown", None), ("named", "other"):
        with pytest.raises(ValueError, match=name):
            ray.get_actor(name, namespace=namespace)
    other = Counter.options(name="named", namespace="other").remote()
    assert ray.get_actor("named", namespace="other") == other != counter
    ray.kill(counter)
    eventually(lambda: "named" not in ray.util.list_named_actors())


def test_a_detached_actor_outlives_its_creator():
    def create():
        actors = Counter.options(name="stays", lifetime="detached").remote(), Counter.remote()
        ray.get([each.add.remote() for each in actors])
        return actors[1]

    parent = Counter.remote()
    child = ray.get(parent.run.remote(create))
    pid = ray.get(child.run.remote(os.getpid))
    ray.kill(parent)
    eventually(lambda: not is_running(pid))
    assert ray.get(ray.get_actor("stays").add.remote()) == 2
    ray.kill(ray.get_actor("stays"))


# Environments, resources and placement


def test_env_vars_are_inherited():
    def read():
        return [os.environ.get(name) for name in ("OF_JOB", "OF_TASK")]

    given = {"env_vars": {"OF_TASK": "task"}}
    assert ray.get(run.remote(read)) == ["job", None]
    assert ray.get(run.options(runtime_env=given).remote(lambda: ray.get(run.remote(read)))) == [
        "job",
        "task",
    ]
    actor = Counter.options(runtime_env=ray.runtime_env.RuntimeEnv(env_vars={"OF_JOB": "own"})).remote()
    assert ray.get(actor.run.remote(read)) == ["own", None]


def test_working_dir_and_py_modules():
    def look():
        import in_project
        import toolbox

        with open("data.txt") as file:
            return file.read(), in_project.ANSWER, toolbox.ANSWER

    assert (
        ray.get([run.remote(look), run.remote(lambda: ray.get(run.remote(look)))])
        == [("shipped", 42, 43)] * 2
    )


def test_py_executable(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    site = next(tmp_path.glob("lib/*/site-packages"))
    (site / "outer.pth").write_text("\n".join(sys.path))
    other = run.options(runtime_env={"py_executable": str(tmp_path / "bin" / "python")})
    assert ray.get(other.remote(lambda: sys.prefix)) == str(tmp_path)


def test_nodes_and_resources():
    (node,) = ray.nodes()
    address = ray.util.get_node_ip_address()
    assert (
        node["Alive"] and node["NodeManagerAddress"] == address == ray._private.services.get_node_ip_address()
    )
    assert (
        ray.get(run.options(resources={f"node:{address}": 0.01}).remote(ray.util.get_node_ip_address))
        == address
    )
    total = ray.cluster_resources()
    assert total == node["Resources"]
    assert total.items() >= {"CPU": 4, "GPU": 2, "licence": 2, f"node:{address}": 1}.items()
    assert total["memory"] > 0 < total["object_store_memory"]
    eventually(lambda: (free("CPU"), free("licence")) == (4, 2))
    holder = Counter.options(num_cpus=3, resources={"licence": 2}).remote()
    eventually(lambda: free("CPU") == 1 and "licence" not in ray.available_resources())
    del holder
    eventually(lambda: (free("CPU"), free("licence")) == (4, 2))


def test_functions_give_their_resources_back():
    ray.get(run.options(resources={"licence": 2}, num_gpus=2).remote(int))
    ray.get(run.options(resources={"licence": 2}).remote(int))
    eventually(lambda: (free("GPU"), free("licence")) == (2, 2))


def test_gpus():
    def look():
        return [int(each) for each in ray.get_gpu_ids()], os.environ["CUDA_VISIBLE_DEVICES"]

    actors = [Counter.options(num_gpus=1).remote() for _ in range(2)]
    assert sorted(ray.get([each.run.remote(look) for each in actors])) == [([0], "0"), ([1], "1")]
    assert ray.get(run.remote(ray.get_gpu_ids)) == []


def test_runtime_context():
    def look():
        context = ray.get_runtime_context()
        return context.get_job_id(), context.get_node_id(), context.namespace, context.get_actor_id()

    job, node, namespace, no_actor = look()
    assert (node, namespace, no_actor) == (ray.nodes()[0]["NodeID"], "suite", None)
    assert ray.get(run.remote(look)) == (job, node, "suite", None)
    counter = Counter.options(name="curious").remote()
    assert ray.get(counter.run.remote(look)) == (job, node, "suite", counter._actor_id.hex())
    assert ray.get(counter.run.remote(lambda: ray.get_runtime_context().get_actor_name())) == "curious"
    assert ray.get(counter.run.remote(lambda: ray.get_runtime_context().current_actor)) == counter
    assert ray.get(run.remote(ray.is_initialized))
    assert ray.get(run.remote(lambda: ray.get_runtime_context().runtime_env["env_vars"]["OF_JOB"])) == "job"


def test_init_twice():
    with pytest.raises(RuntimeError, match="twice"):
        ray.init()
    ray.init(ignore_reinit_error=True)
    assert ray.get(add.remote(1)) == 11


def test_timeline(tmp_path):
    def names():
        ray.get(add.remote(1))
        ray.timeline(str(tmp_path / "trace.json"))
        return " ".join(
            f"{each.get('name')} {each.get('cat')}"
            for each in json.loads((tmp_path / "trace.json").read_text())
        )

    eventually(lambda: "add" in names())


def inside(group, index=-1, **options):
    return PlacementGroupSchedulingStrategy(group, index, **options)


def test_placement_groups():
    group = placement_group([{"CPU": 1, "GPU": 1}, {"CPU": 2}], strategy="STRICT_PACK", name="pair")
    assert ray.get(group.ready()).id == group.id and group.wait(PATIENCE)
    assert (group.bundle_count, group.bundle_specs) == (2, [{"CPU": 1, "GPU": 1}, {"CPU": 2}])
    table = placement_group_table(group)
    assert (table["state"], table["bundles_to_node_id"][1]) == ("CREATED", ray.nodes()[0]["NodeID"])
    assert ray.util.get_placement_group("pair").id == group.id
    eventually(lambda: free("CPU") == 1)
    assert ray.get(run.options(num_gpus=1, scheduling_strategy=inside(group, 0)).remote(ray.get_gpu_ids))
    actors = [Counter.options(num_cpus=1, scheduling_strategy=inside(group)).remote() for _ in range(3)]
    found = ray.get([each.run.remote(ray.util.get_current_placement_group) for each in actors])
    assert [each.id for each in found] == [group.id] * 3
    for options in (
        {"num_cpus": 3, "scheduling_strategy": inside(group)},
        {"scheduling_strategy": inside(group, 2)},
    ):
        with pytest.raises(ValueError):
            run.options(**options).remote(int)
    remove_placement_group(group)
    eventually(lambda: free("CPU") == 4 and placement_group_table(group)["state"] == "REMOVED")
    with pytest.raises(exceptions.RayActorError):
        ray.get(actors[0].add.remote())


def test_any_bundle_is_whichever_has_room():
    group = placement_group([{"CPU": 1}] * 2)
    member, function = (
        each.options(num_cpus=1, scheduling_strategy=inside(group)) for each in (Counter, add)
    )
    ray.get([function.remote(1) for _ in range(4)])
    ray.get((first := member.remote()).add.remote())
    assert ray.get([function.remote(1) for _ in range(4)]) == [11] * 4
    ray.get((second := member.remote()).add.remote())
    waiting = member.remote().add.remote()
    assert not ray.wait([waiting], timeout=0.3)[0]
    second.__ray_terminate__.remote()
    assert ray.get([waiting, first.add.remote()]) == [1, 2]
    remove_placement_group(group)


def test_a_placement_group_waits_for_room():
    first, second = placement_group([{"CPU": 3}]), None
    assert first.wait(PATIENCE)
    second, third = placement_group([{"CPU": 3}]), placement_group([{"licence": 2, "CPU": 2}])
    assert not second.wait(0.2) and placement_group_table(second)["state"] == "PENDING"
    remove_placement_group(third)
    remove_placement_group(first)
    assert second.wait(PATIENCE)
    remove_placement_group(second)
    eventually(lambda: (free("CPU"), free("licence")) == (4, 2))


@pytest.mark.parametrize("captures", [False, True])
def test_children_in_a_placement_group(captures):
    def child_is_inside():
        return ray.get(run.remote(ray.util.get_current_placement_group)) is not None

    group = placement_group([{"CPU": 1}] * 2)
    strategy = inside(group, placement_group_capture_child_tasks=captures)
    assert ray.get(run.options(scheduling_strategy=strategy).remote(child_is_inside)) is captures
    remove_placement_group(group)


def test_wrong_placement_groups():
    for bundles, strategy in ([], "PACK"), ([{}], "PACK"), ([{"CPU": 1}], "TIGHT"):
        with pytest.raises(ValueError):
            placement_group(bundles, strategy)


def test_node_affinity():
    def where(node, soft):
        strategy = NodeAffinitySchedulingStrategy(node, soft=soft)
        return ray.get(
            run.options(scheduling_strategy=strategy).remote(lambda: ray.get_runtime_context().get_node_id())
        )

    here, gone = ray.nodes()[0]["NodeID"], "ab" * 28
    assert where(here, False) == where(gone, True) == here
    with pytest.raises(exceptions.TaskUnschedulableError):
        where(gone, False)


def test_options_that_only_tune_are_accepted():
    tuned = add.options(scheduling_strategy="SPREAD", memory=1 << 20, enable_task_events=False)
    assert ray.get(tuned.remote(1)) == 11


# Utilities


def test_actor_pool(gate):
    def double(actor, value):
        return actor.double.remote(value)

    pool = ActorPool([Counter.remote(), Counter.remote()])
    assert list(pool.map(double, range(5))) == [0, 2, 4, 6, 8]
    assert sorted(pool.map_unordered(double, range(5))) == [0, 2, 4, 6, 8]
    pool.submit(lambda actor, _: actor.run.remote(eventually, gate.exists), None)
    pool.submit(double, 4)
    assert pool.has_next() and not pool.has_free() and pool.pop_idle() is None
    with pytest.raises(TimeoutError):
        pool.get_next(timeout=0.1)
    assert pool.get_next_unordered() == 8
    pool.push(idle := pool.pop_idle())
    with pytest.raises(ValueError):
        pool.push(idle)
    gate.touch()
    assert pool.get_next_unordered() is None and not pool.has_next()
    with pytest.raises(StopIteration):
        pool.get_next()


@dataclasses.dataclass
class Item:
    number: int


def test_queue():
    queue = Queue(maxsize=2)
    assert queue.empty()
    reader = run.remote(lambda queue: queue.get(), queue)
    queue.put(Item(1))
    assert ray.get(reader) == Item(1)
    for wrong in (queue.get_nowait, lambda: queue.get(timeout=0.05), lambda: queue.get_nowait_batch(1)):
        with pytest.raises(Empty):
            wrong()
    queue.put_nowait_batch([1, 2])
    assert queue.full() and queue.size() == queue.qsize() == len(queue) == 2
    for wrong in (queue.put_nowait, lambda item: queue.put(item, timeout=0.05), queue.put_nowait_batch):
        with pytest.raises(Full):
            wrong([3])

    async def use():
        first = await queue.get_async()
        await queue.put_async(None)
        return first

    assert asyncio.run(use()) == 1
    assert (queue.get_nowait(), queue.get_nowait_batch(1)) == (2, [None])
    queue.shutdown()
