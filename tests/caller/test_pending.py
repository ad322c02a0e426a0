"""The caller's core on its own. `test_call_histories` drives it together with the job's."""

from types import SimpleNamespace

import pytest

from asyncluster import ResourceError
from asyncluster._caller.pending import MAX_KILLS, MAX_UNEXPLAINED_DEATHS, Loss, PendingCalls
from asyncluster._wire import calls
from asyncluster._wire import messages as m
from asyncluster._wire.frames import Parser

CALLER_ID = "ab" * 16


def core(*, max_calls=100, max_bytes=1 << 20, **options):
    pending = PendingCalls(
        m.ActorRef("id", "A", (), "async", max_calls, max_bytes, **options), lambda: CALLER_ID
    )
    pending.look()
    return pending


def add(pending, size=0, *, operation=calls.CALL, unsent=0):
    waiter = SimpleNamespace()
    pending.add(waiter, (operation, "method", (), [memoryview(bytes(size))] * bool(size), None), unsent)
    return waiter


def connect(pending, crashes=0):
    """Returns the operations and ids that are sent."""
    assert pending.placed(m.Incarnation(crashes + 1, crashes, crashes))
    frames = []
    Parser().feed(b"".join(pending.connected("client")), frames)
    return [fields[:2] for fields, _ in frames]


def crash(pending, culprit=None):
    crashes = pending.incarnation.crashes + 1
    return pending.restart(m.Restarting("id", m.Incarnation(crashes, crashes, crashes), culprit))


def test_past_the_limit_of_calls_only_the_constructor_and_a_stop_are_admitted():
    pending = core(max_calls=2)
    _, first, _ = add(pending, operation=calls.CREATE), add(pending), add(pending)
    with pytest.raises(ResourceError, match=r"actor A \(id\) has 2 calls pending.*raise max_pending_calls"):
        add(pending)
    assert pending.answer(first._call_id) is first
    add(pending), add(pending, operation=calls.STOP)
    assert len(pending.waiters) == 4


def test_past_the_limit_of_bytes_one_call_of_any_size_is_admitted():
    pending = core(max_bytes=1000)
    huge, _ = add(pending, 5000), add(pending, 600)
    with pytest.raises(ResourceError, match="raise max_pending_bytes"):
        add(pending, 600)
    pending.answer(huge._call_id)
    add(pending, 600)


def test_the_unsent_bytes_of_cancelled_calls_count():
    pending = core(max_bytes=1000)
    add(pending, unsent=1000)
    with pytest.raises(ResourceError, match="max_pending_bytes"):
        add(pending, unsent=1001)


def test_a_kept_call_has_its_buffers_as_they_were_and_a_cancelled_one_is_never_sent():
    pending, memory, kept = core(), bytearray(b"before"), SimpleNamespace()
    assert pending.cancel(add(pending)._call_id) is None
    pending.add(kept, (calls.CALL, "method", (), [memoryview(memory)], None), 0)
    memory[:] = b"after!"
    pending.placed(m.Incarnation(1))
    Parser().feed(b"".join(pending.connected("client")), frames := [])
    assert [(fields[1], bytes(buffers[0])) for fields, buffers in frames] == [(kept._call_id, b"before")]


def test_without_retry_calls_a_restart_fails_what_was_sent_but_for_harmless_calls():
    pending = core(max_restarts=1)
    connect(pending)
    sent, _ = add(pending), add(pending, operation=calls.STOP)
    pending.cut_off()
    add(pending)
    assert crash(pending) == [(sent, Loss.MAY_HAVE_RUN)]
    assert connect(pending, 1) == [(calls.STOP, 2), (calls.CALL, 3)]


@pytest.mark.parametrize(("is_known", "deaths"), [(True, MAX_KILLS), (False, MAX_UNEXPLAINED_DEATHS)])
def test_a_call_that_keeps_killing_the_actor_is_given_up(is_known, deaths):
    pending = core(max_restarts=-1, retry_calls=True)
    deadly, other = add(pending), add(pending)
    for crashes in range(deaths):
        assert connect(pending, crashes) == [(calls.RECEIPT, 1), (calls.CALL, 1), (calls.CALL, 2)]
        lost = crash(pending, (calls.caller_number(CALLER_ID), 1) if is_known else None)
    assert lost == [(each, Loss.KILLS_THE_ACTOR) for each in ([deadly] if is_known else [deadly, other])]


def test_a_move_that_is_heard_of_while_dialling_pauses_the_new_connection():
    pending = core(max_restarts=1)
    add(pending)
    pending.placed(m.Incarnation(1))
    assert pending.pause() is None
    Parser().feed(b"".join(pending.connected("client")), frames := [])
    assert [fields[0] for fields, _ in frames] == [calls.CALL, calls.PAUSED]
    add(pending)
    assert [waiter._call_id for waiter, _ in crash(pending)] == [1]
