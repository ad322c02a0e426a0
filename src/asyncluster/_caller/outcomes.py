"""How a call has ended, from the moment that is known until somebody wants its result.

An outcome is settled under the lock, by whoever reads the reply. It is decoded later, by whoever waits
for it, because rebuilding a value runs the user's code.
"""

from collections.abc import Sequence
from typing import Any

from asyncluster._serialization import failures, values
from asyncluster._wire import calls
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


def died(ref: ActorRef, cause: object) -> ActorDiedError:
    return ActorDiedError(f"{ref} {cause}", job_id=ref.job_id)


def interpret(ref: ActorRef, handle: Any, kind: int, payload: Any) -> tuple[int, Any]:
    """Turn a reply that is no value into one. A stream is made at once, so that dropping it closes it."""
    if kind == calls.STREAM:
        return calls.PLAIN, handle._asyncluster_stream(*payload)
    if kind == calls.METHOD:
        return calls.PLAIN, IS_METHOD
    if kind == calls.EXHAUSTED:
        return calls.PLAIN, EXHAUSTED
    return FAILED, died(ref, payload or "is being stopped, and did not run the call")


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
