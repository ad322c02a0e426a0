import asyncio
import concurrent.futures
import os
import signal
import sys
import threading

import numpy as np
import pytest
from actors import BlockingProbe, FutureProbe, Gate, Probe
from support import eventually, is_running, read_until, run_script, soon, started, write

import asyncluster
from asyncluster import ActorDiedError, sync
from asyncluster._runtime import lock


def test_a_blocking_handle_reads_like_the_object(blocking_cluster):
    with BlockingProbe(2) as actor:
        assert (actor.add_one(1), actor.doubled, actor(3)) == (2, 4, ("called", 3))
        actor.value = 5
        sync.set_attr(actor, "extra", 6)
        assert (actor.value, actor.extra, hasattr(actor, "absent")) == (5, 6, False)
        with pytest.raises(StopIteration):
            actor.fail(StopIteration())
        pid = sync.info(actor).pid
    assert not is_running(pid)
    with pytest.raises(ActorDiedError):
        actor.add_one(1)
    with pytest.raises(TypeError, match="positional arguments"):
        BlockingProbe(1, 2)
    assert blocking_cluster.client.status().vacant_cpus == 4


def test_methods_that_only_getattr_knows_run_in_the_actor(blocking_cluster):
    class Wrapper:
        def __init__(self):
            self.inner = asyncluster.original(Probe)()
            self.items = []
            self.append = self.items.append

        def __getattr__(self, name):
            return getattr(self.inner, name)

    actor = sync.remote_class(Wrapper)()
    assert [actor.note("a"), actor.note("b")] == [1, 2]
    actor.append(1)
    assert actor.items == [1]


def test_a_failed_blocking_call_does_not_keep_its_actor(blocking_cluster):
    for _ in range(6):
        try:
            BlockingProbe.options(placement_timeout=5)().fail(KeyError())
        except KeyError:
            continue
    eventually(lambda: blocking_cluster.client.status().vacant_cpus == 4)


def test_wait_false_gives_concurrent_futures(blocking_cluster, tmp_path):
    actor, gate = FutureProbe(), Gate(tmp_path)
    first, running, cancelled = actor.add_one(1), actor.hold(gate), actor.note("cancelled")
    assert isinstance(first, concurrent.futures.Future) and first.actor is actor
    assert sync.wait([running, first]) == ([first], [running])
    eventually(gate.is_reached)
    assert cancelled.cancel() and not first.cancel()
    assert concurrent.futures.wait([first, cancelled]).not_done == set()
    gate.open()
    assert running.result() == "released" and actor.notes == ["held"]
    assert isinstance(actor.fail(KeyError()).exception(), KeyError)


def test_the_decorator_fixes_the_face_and_it_is_kept_when_sent(blocking_cluster):
    blocking, awaited = BlockingProbe.options(name="b")(), Probe.options(name="a")()
    assert blocking.run(lambda other: other.add_one(1), BlockingProbe()) == 2
    assert sync.get_actor("b") is blocking and sync.get_actor("a") is awaited
    assert sync.unwrap(blocking) == blocking and sync.wrap(sync.unwrap(blocking)) is blocking
    assert asyncio.run(sync.unwrap(BlockingProbe)().add_one(1)) == sync.wrap(awaited).add_one(1) == 2


def test_threads_loops_and_futures_share_an_actor_and_each_keeps_its_order(blocking_cluster):
    actor = BlockingProbe()

    def caller(who):
        async def awaited(first):
            return await asyncio.gather(*(sync.unwrap(actor).note((who, n)) for n in range(first, first + 8)))

        for first in range(0, 400, 10):
            asyncio.run(awaited(first))
            sync.wrap(actor, wait=False).note((who, first + 8))
            actor.note((who, first + 9), np.zeros(20_000))
            assert actor.echo((who, first)) == (who, first)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(caller, range(8)))
    notes = actor.notes
    assert all([n for who, n in notes if who == each] == list(range(400)) for each in range(8))


def test_a_death_wakes_every_blocked_thread(blocking_cluster, tmp_path):
    actor, gate = BlockingProbe(), Gate(tmp_path)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(actor.hold, gate) for _ in range(3)]
        eventually(gate.is_reached)
        sync.kill(actor)
    assert [type(call.exception()) for call in calls] == [ActorDiedError] * 3


async def test_blocking_on_the_clusters_own_loop_is_an_error_and_not_a_deadlock(cluster):
    actor = sync.wrap(await Probe())
    for attempt in (BlockingProbe, actor.pid, lambda: sync.stop(actor), lambda: FutureProbe().pid().result()):
        with pytest.raises(RuntimeError, match=r"asyncio\.to_thread"):
            attempt()
    assert await asyncio.to_thread(actor.add_one, 1) == 2


async def test_blocking_works_inside_a_loop_that_the_cluster_does_not_need():
    async with asyncluster.connect(cpu_num=2):
        actor = Probe()
        early = actor.note("async")
        assert sync.wrap(actor).note("blocking") == 2 and await early == 1


def test_connecting_again_gives_the_same_client_and_only_the_first_block_disconnects():
    with sync.Master(0) as master, sync.Worker(master.address, 1), sync.connect(master.address) as client:
        with (
            sync.connect() as again,
            sync.connect(master.address.replace("127.0.0.1", "localhost")) as by_name,
        ):
            assert again is by_name is client
        with pytest.raises(ValueError, match=r"call disconnect\(\) first"):
            sync.connect("127.0.0.1:1")
        assert [each.client_id for each in client.status().clients] == [client.client_id]
    with pytest.raises(asyncluster.NotConnectedError):
        client.status()


def test_ctrl_c_interrupts_a_blocking_call_and_the_cluster_survives(tmp_path):
    source = """
        import os, time
        from asyncluster import sync

        @sync.remote_class
        class Actor:
            def hold(self):
                open("reached", "w").close()
                while not os.path.exists("opened"):
                    time.sleep(0.01)
            def add_one(self, value):
                return value + 1

        sync.connect()
        actor = Actor()
        try:
            actor.hold()
        except KeyboardInterrupt:
            print("interrupted")
        print("then", actor.add_one(1), Actor().add_one(2))
    """
    with started(
        [sys.executable, write(tmp_path / "repl.py", source)], cwd=tmp_path, process_group=0
    ) as script:
        eventually((tmp_path / "reached").exists)
        os.killpg(script.pid, signal.SIGINT)  # as a terminal does
        read_until(script, "interrupted")
        (tmp_path / "opened").touch()
        assert read_until(script, "then (.*)")[1] == "2 3"


FAMILY = """
    import multiprocessing, os, sys
    from asyncluster import sync

    @sync.remote_class
    class Counter:
        count = 0
        def add(self):
            self.count += 1
            return self.count

    def child(inherited):
        first, second = Counter(), Counter()
        assert (first.add(), second.add()) == (1, 1)
        assert len(sync.connect().status().clients) > 1
        inherited.add()

    if __name__ == "__main__":
        with sync.connect(cpu_num=5) if sys.argv[2] == "connect" else sync.LocalCluster(5):
            old = Counter()
            if sys.argv[1] == "os.fork":
                for _ in range(2):
                    if not os.fork():
                        child(old)
                        sys.exit()  # through the `with` block, and the interpreter's whole shutdown
                codes = [os.wait()[1] for _ in range(2)]
            else:
                context = multiprocessing.get_context(sys.argv[1])
                children = [context.Process(target=child, args=[old]) for _ in range(2)]
                [each.start() for each in children]
                codes = [each.join() or each.exitcode for each in children]
            print(codes, old.add(), Counter().add())
"""


@pytest.mark.parametrize("start", ["connect", pytest.param("LocalCluster", marks=pytest.mark.system)])
@pytest.mark.parametrize("method", ["fork", "os.fork", "spawn", "forkserver"])
def test_children_use_the_cluster_without_set_up_and_harm_nothing(tmp_path, method, start):
    assert run_script(tmp_path, FAMILY, method, start) == "[0, 0] 3 1\n"


def test_a_forked_child_keeps_no_port_busy(tmp_path):
    source = """
        import os
        from asyncluster import sync

        reader, writer = os.pipe()
        with sync.Master(0) as master:
            if not os.fork():
                os.close(writer)
                print("forked", flush=True)
                os.read(reader, 1)
                os._exit(0)
            import psutil
            (child,) = psutil.Process().children()
            while child.net_connections():
                pass
        with sync.Master(int(master.address.split(":")[1])):
            os.close(writer)
            print(os.wait()[1])
    """
    assert run_script(tmp_path, source).split() == ["forked", "0"]


def test_forking_while_other_threads_call_is_safe(tmp_path):
    source = """
        import os, threading
        from asyncluster import sync

        sync.connect(cpu_num=1)
        actor = sync.remote_class(dict)(a=1)
        finished = threading.Event()

        def call():
            while not finished.is_set():
                assert actor.get("a") == 1

        threads = [threading.Thread(target=call) for _ in range(3)]
        [thread.start() for thread in threads]
        codes = set()
        for _ in range(30):
            if not (pid := os.fork()):
                os._exit(actor.get("a"))
            codes.add(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        finished.set()
        print(codes)
    """
    assert run_script(tmp_path, source) == "{1}\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGWINCH])
def test_a_signal_handler_may_call_the_actor_that_is_being_called(blocking_cluster, tmp_path, number):
    actor, gate, saved = BlockingProbe(), Gate(tmp_path), []

    def save(*_):
        gate.open()
        saved.append(actor.add_one(1))

    def interrupt():
        eventually(gate.is_reached)
        main = threading.main_thread().ident
        eventually(lambda: sys._current_frames()[main].f_code.co_name == "wait")  # and no longer sending
        signal.pthread_kill(main, number)

    previous = signal.signal(number, save)
    try:
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(interrupt)
            assert (actor.hold(gate), saved) == ("released", [2])
    finally:
        signal.signal(number, previous)


@pytest.mark.parametrize("outer", ["blocking", "async"])
def test_a_call_nested_at_any_point_of_another_corrupts_neither(blocking_cluster, outer):
    """A tracer stands in for the finalisers and signal handlers that can run between any two lines."""
    actor, large, nested, refused = BlockingProbe(), np.full(1 << 20, 7), [], []

    def nest(frame, event, _):
        if "asyncluster" in frame.f_code.co_filename:
            nested.append(sync.wrap(actor, wait=False).run(np.sum, np.ones(2000)))
            try:
                assert actor.add_one(1) == 2
            except RuntimeError as error:
                refused.append(str(error))

    async def awaited():
        return await sync.unwrap(actor).echo(large)

    sys.settrace(nest)
    try:
        arrived = actor.echo(large) if outer == "blocking" else asyncio.run(awaited())
    finally:
        sys.settrace(None)
    assert np.array_equal(arrived, large) and {call.result() for call in nested} == {2000}
    assert refused and all("in the middle of another call" in text for text in refused)


def test_a_call_whose_loop_has_ended_does_not_keep_its_actor(blocking_cluster, tmp_path):
    gate = Gate(tmp_path)

    async def fire_and_forget():
        (await Probe()).hold(gate)

    asyncio.run(fire_and_forget())
    gate.open()
    eventually(lambda: blocking_cluster.client.status().vacant_cpus == 4)


def test_a_thread_may_connect_after_the_main_thread_has_returned(blocking_cluster, tmp_path):
    source = """
        import sys, threading
        from asyncluster import sync

        def work():
            threading.main_thread().join()
            with sync.connect(sys.argv[1]):
                print(sync.remote_class(dict)(a=1).get("a"))

        threading.Thread(target=work).start()
    """
    assert run_script(tmp_path, source, blocking_cluster.address) == "1\n"


def test_a_handle_given_to_a_forked_process_outlives_the_parents_copy(tmp_path):
    source = """
        import multiprocessing
        from asyncluster import sync

        def child(go, actors):
            go.wait()
            print(actors["only"].get("a"))

        with sync.connect():
            context, cls = multiprocessing.get_context("fork"), sync.remote_class(dict, n_cpu=0)
            process = context.Process(target=child, args=(go := context.Event(), {"only": cls(a=1)}))
            process.start()
            sync.stop(cls())  # time enough for a drop to have been acted on
            go.set()
            process.join()
    """
    assert run_script(tmp_path, source) == "1\n"


def test_a_reply_that_nobody_is_left_to_read_does_not_hold_up_stop(blocking_cluster, tmp_path):
    async def give_up(actor, gate):
        call = actor.run_on_self(lambda self: self.hold(gate) and np.ones(50 << 20, "B"))
        await soon(gate.is_reached)
        call.cancel()

    source, reader, gate = BlockingProbe(), BlockingProbe(), Gate(tmp_path)
    reader.value = sync.unwrap(source)
    reader.run_on_self(lambda self: sync.wrap(self.value).pid() and asyncio.run(give_up(self.value, gate)))
    gate.open()
    sync.stop(source)
    assert sync.info(source).cause == "was stopped"


def test_a_call_nested_in_the_use_of_another_actor_is_an_error_and_not_a_deadlock(blocking_cluster):
    first, second = BlockingProbe(), BlockingProbe()
    with lock.LOCK:  # as when a finaliser runs in the middle of a call to it
        sync.wrap(first, wait=False).pid()  # which gives the I/O thread a reason to wait for that lock
        for attempt in (lambda: sync.info(second), lambda: FutureProbe().pid().result(), BlockingProbe):
            with pytest.raises(RuntimeError, match="in the middle of another call"):
                attempt()
    assert first.add_one(1) == second.add_one(1) == 2
