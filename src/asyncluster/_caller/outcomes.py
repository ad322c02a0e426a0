"""How a call has ended, from the moment that is known until somebody wants its result.

An outcome is settled under the lock, by whoever reads the reply. It is decoded later, by whoever waits
for it, because rebuilding a value runs the user's code.
"""

from collections.abc import Sequence
from typing import Any

from asyncluster._caller.pending import Loss
from asyncluster._serialization import failures, values
from asyncluster._wire import calls
from asyncluster._wire.buffers import NoRoom
from asyncluster._wire.messages import ActorRef
from asyncluster.errors import ActorDiedError

# The kind, a payload and its buffers. The kinds are PLAIN, PICKLED and RAISED from `calls`, and these:
Outcome = tuple[int, Any, Sequence[Any]]

FAILED = -1  # the payload is an exception
ABANDONED = -2  # likewise, but this process ended the actor or disconnected, so it is no news worth logging
GATHERED = -3  # the payload is a list of outcomes, from a group's members
CANCELLED = -4
IN_TURN = -5  # as PLAIN, but it came after a reply that has yet to be decoded, and so waits for that

FAILURES = (calls.RAISED, FAILED, ABANDONED)

IS_METHOD = object()  # the result of reading an attribute that is a method
EXHAUSTED = object()  # the result of asking a generator that has ended


class WithHoldings(list[Any]):
    """An outcome's buffers, which hold the values that it refers to until it has been decoded."""

    def __init__(self, buffers: Sequence[Any], held: Sequence[Any]) -> None:
        super().__init__(buffers)
        self.held = held


def with_holdings(buffers: Sequence[Any], held: Sequence[Any]) -> Sequence[Any]:
    return buffers if type(buffers) is NoRoom else WithHoldings(buffers, held)


def died(ref: ActorRef, cause: object, loss: Loss | None = None) -> ActorDiedError:
    error = ActorDiedError(f"{ref} {cause}", job_id=ref.job_id, kind=ref.kind)
    if loss:
        error._loss = loss.name
    return error


def loss_of(error: object) -> Loss | None:
    """Return what is known of a call that failed so. An error that a method has raised tells nothing."""
    if isinstance(error, ActorDiedError) and error._loss and error.__cause__ is None:
        return Loss[error._loss]
    return None


def interpret(ref: ActorRef, handle: Any, kind: int, payload: Any) -> tuple[int, Any]:
    """Turn a reply that is no value into one. A stream is made at once, so that dropping it closes it."""
    if kind == calls.STREAM:
        return calls.PLAIN, handle._asyncluster_stream(*payload)
    if kind == calls.METHOD:
        return calls.PLAIN, IS_METHOD
    if kind == calls.EXHAUSTED:
        return calls.PLAIN, EXHAUSTED
    if kind == calls.STORED:
        return kind, payload
    if payload:
        return FAILED, died(ref, payload)
    return FAILED, died(ref, "is being stopped, and did not run the call", Loss.NOT_RUN)


def decode(kind: int, payload: Any, buffers: Sequence[Any], *, awaited: bool) -> tuple[Any, Any]:
    """Return ``(result, None)`` or ``(None, exception)``."""
    try:
        if kind in (calls.PLAIN, IN_TURN):
            return payload, None
        if kind == calls.PICKLED:
            return values.loads(payload, buffers), None
        if kind == calls.RAISED:
            return None, failures.decode_failure(payload, buffers, awaited=awaited)
    except Exception as error:
        return None, error
    if kind != GATHERED:
        return None, payload
    decoded = [decode(*outcome, awaited=awaited) for outcome in payload]
    first_error = next((error for _, error in decoded if error is not None), None)
    return ([result for result, _ in decoded], None) if first_error is None else (None, first_error)
