"""The futures of `wait=False`, and which threads run the user's code."""

import asyncio
import concurrent.futures
import sys
import threading

import pytest
from actors import BlockingProbe, FutureProbe, Gate
from support import eventually, run_script

from asyncluster import sync
from asyncluster._runtime import callbacks

pytestmark = pytest.mark.usefixtures("blocking_cluster")

rebuilt_on = []


def note_thread():
    rebuilt_on.append(threading.current_thread())
    return ValueError("rebuilt")


class Telltale(Exception):
    def __reduce__(self):
        return note_thread, ()


def test_values_and_exceptions_are_rebuilt_once_by_the_thread_that_asks_for_them():
    class Failing:
        def __init__(self, fails):
            if fails:
                raise Telltale

        def __enter__(self): ...
        def __exit__(self, *exc_info):
            raise Telltale

    rebuilt_on.clear()
    actor, failing = FutureProbe(), sync.remote_class(Failing)
    futures = [actor.run(Telltale), sync.Group([actor]).run(Telltale)]
    assert actor.add_one(1).result() == 2 and all(future.done() for future in futures) and not rebuilt_on
    assert all(future.result() is future.result() for future in futures)
    for attempt in (lambda: failing(True), lambda: sync.stop(failing(False))):
        with pytest.raises(ValueError, match="rebuilt"):
            attempt()
    assert rebuilt_on == [threading.main_thread()] * 4


def test_a_callback_may_block_or_exit_and_holds_up_no_call(tmp_path, logged_errors, monkeypatch):
    monkeypatch.setattr(callbacks, "STUCK_SECONDS", 0.05)
    actor, gate, seen, release = FutureProbe(), Gate(tmp_path), [], threading.Event()
    exiting, stuck, calling, cancelled = actor.hold(gate), actor.pid(), actor.pid(), actor.pid()
    exiting.add_done_callback(sys.exit)
    stuck.add_done_callback(lambda _: release.wait(20))
    calling.add_done_callback(lambda _: seen.append(sync.wrap(actor).add_one(1)))
    cancelled.add_done_callback(lambda _: seen.append(sync.wait([cancelled])))
    assert cancelled.cancel() and cancelled.cancel() and seen == [([cancelled], [])]
    gate.open()
    assert actor.add_one(1).result() == 2
    eventually(lambda: seen[1:] == [2])
    release.set()
    assert "SystemExit" in logged_errors.pop()


def test_callbacks_run_in_order_and_before_disconnecting_ends():
    actor, seen = FutureProbe(), []
    futures = [actor.echo(number) for number in range(300)]
    for future in futures:
        future.add_done_callback(lambda done: seen.append((threading.get_ident(), done.result())))
    futures[-1].result()
    sync.disconnect()
    later = [number for thread, number in seen if thread != threading.get_ident()]
    assert len(seen) == 300 and later == sorted(later)


def test_the_standard_librarys_waiting_works(tmp_path):
    actor, gate = FutureProbe(), Gate(tmp_path)
    held, failing = actor.hold(gate), FutureProbe().fail(KeyError())
    waited = concurrent.futures.wait([held, failing], return_when=concurrent.futures.FIRST_EXCEPTION)
    assert waited == ({failing}, {held}) and isinstance(failing.exception(), KeyError)
    with pytest.raises(TimeoutError):
        held.result(timeout=0.01)
    futures = [actor.echo(number) for number in range(200)]
    futures.pop().cancel()
    gate.open()
    assert sorted(each.result() for each in concurrent.futures.as_completed(futures)) == list(range(199))
    assert not concurrent.futures.wait([held, *futures], timeout=0).not_done


def test_making_calls_costs_the_same_however_many_are_pending_from_whichever_threads(tmp_path):
    async def steps_for_a_hundred(actor, pending):
        calls = [actor.pid() for _ in range(pending)]
        calls.append(await asyncio.to_thread(lambda: sync.wrap(actor, wait=False).pid()))
        steps = []
        sys.setprofile(lambda *_: steps.append(1))
        calls += [actor.pid() for _ in range(100)]
        sys.setprofile(None)
        for call in calls:
            call.cancel()
        return len(steps)

    actor, gate = sync.unwrap(BlockingProbe.options(max_restarts=1, retry_calls=True)()), Gate(tmp_path)
    held = actor.hold(gate)
    few, many = (asyncio.run(steps_for_a_hundred(actor, pending)) for pending in (100, 3000))
    gate.open()
    assert held.result() == "released" and many < 1.2 * few


def test_the_standard_librarys_waiting_does_not_wait_for_callbacks(tmp_path, monkeypatch):
    monkeypatch.setattr(callbacks, "STUCK_SECONDS", 5)
    gate, waited = Gate(tmp_path), threading.Event()
    future = FutureProbe().hold(gate)
    future.add_done_callback(lambda _: waited.wait(20))
    threading.Timer(0.01, gate.open).start()
    assert concurrent.futures.wait([future], timeout=4).done == {future}
    waited.set()


def test_a_future_can_be_given_its_outcome_by_hand(tmp_path):
    gate = Gate(tmp_path)
    future = FutureProbe().hold(gate)
    future.set_exception(TimeoutError("given up"))
    gate.open()
    with pytest.raises(concurrent.futures.InvalidStateError):
        future.set_result(1)
    assert str(future.exception()) == "given up"


def test_a_script_ends_only_after_its_callbacks(tmp_path):
    source = """
        import time
        from asyncluster import sync
        from asyncluster._runtime import callbacks

        callbacks.STUCK_SECONDS = 0.01
        with sync.connect():
            future = sync.remote_class(dict, wait=False)().get(1)
            future.add_done_callback(lambda _: time.sleep(0.5) or print("saved"))
            future.result()
    """
    assert run_script(tmp_path, source) == "saved\n"


def test_a_blocking_calls_result_is_not_kept(blocking_cluster):
    BlockingProbe().count_to(9)  # a stream, which holds the handle
    eventually(lambda: blocking_cluster.client.status().vacant_cpus == 4)
