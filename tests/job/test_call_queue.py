"""The job's core on its own. `test_call_histories` drives it together with the caller's."""

import pytest

from asyncluster._job.call_queue import Action, Caller, CallQueue
from asyncluster._wire.calls import CALL, CANCEL, CREATE, PAUSED, PING, RECEIPT, STOP
from asyncluster._wire.frames import ProtocolError
from asyncluster._wire.messages import Incarnation


@pytest.fixture
def queue():
    queue = CallQueue(2, Incarnation(1))
    queue.callers = {name: Caller(name) for name in "ab"}
    return queue


def send(queue, name, *requests):
    queue.receive(queue.callers[name], [((*request, "", (), None), ()) for request in requests])


def run(queue):
    started = []
    while request := queue.take():
        if queue.start(request):
            started.append((request.operation, request.call_id))
            if request.operation == STOP:
                queue.finish(request)
    return started


def actions(queue):
    return [(action, request.call_id) for action, request in queue.actions]


def test_nothing_starts_before_the_constructor_and_a_second_constructor_only_waits_for_it(queue):
    send(queue, "a", (CREATE, 1), (CALL, 2), (CREATE, 3))
    assert (actions(queue), run(queue)) == ([(Action.CONSTRUCT, 1)], [])
    queue.open()
    assert run(queue) == [(CALL, 2), (PING, 3)]


def test_a_stop_runs_what_has_arrived_and_refuses_what_comes_later(queue):
    queue.open()
    send(queue, "a", (STOP, 1))
    send(queue, "b", (CALL, 1))
    assert run(queue) == [(STOP, 1), (CALL, 1)] and queue.has_finished
    send(queue, "b", (CALL, 2), (STOP, 3))
    assert (actions(queue), run(queue)) == ([(Action.REFUSE, 2)], [])


def test_a_move_waits_for_every_caller_to_pause_and_for_parked_and_running_calls(queue):
    queue.open()
    queue.is_moving = True
    send(queue, "a", (CALL, 1), (PAUSED, 0))
    assert not (queue.is_ready_to_move or queue.takes_callers)
    queue.lose(queue.callers["b"], ())
    assert queue.is_ready_to_move
    queue.finish()
    queue.park(queue.take())
    assert not queue.has_finished
    queue.unpark(queue.callers["a"])
    assert run(queue) == [(CALL, 1)]
    queue.running = 1
    assert not queue.has_finished
    queue.running = 0
    send(queue, "a", (CALL, 2))
    assert queue.has_finished and not actions(queue)


def test_cancelled_calls_are_freed_while_the_actor_is_at_its_limit(queue):
    queue.open()
    queue.running = 2
    send(queue, "a", (CALL, 1), (CALL, 2), (CANCEL, 1))
    assert (actions(queue), run(queue)) == ([(Action.PURGE_SOON, 1)], [])
    queue.purge()
    assert [request.call_id for request in queue.queue] == [2] and not queue.callers["a"].cancelled


def test_a_caller_that_means_an_earlier_incarnation_gets_no_call_run(queue):
    queue.open()
    with pytest.raises(ProtocolError, match="another incarnation"):
        queue.receive(
            queue.callers["a"], [((RECEIPT, 1, "id", (), {"epoch": 0}), ()), ((CALL, 1, "", (), None), ())]
        )
    assert not (queue.queue or queue.actions)


def test_extras_that_are_not_known_are_ignored(queue):
    queue.open()
    queue.receive(queue.callers["a"], [((CALL, 1, "", (), {"later": 1, "blocked": ("x",)}), ())])
    assert queue.take().blocked == ("x",)


@pytest.mark.parametrize(
    "fields",
    [(CALL, 1), ((), 1, "", (), None), (CALL, 1, 2, (), None), (CALL, 1, "", (), 0), (99, 1, "", (), None)],
)
def test_a_malformed_request_is_a_protocol_error(queue, fields):
    with pytest.raises(ProtocolError):
        queue.receive(queue.callers["a"], [(fields, ())])
