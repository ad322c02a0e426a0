"""The frames on a connection between a caller and a job.

::

    request  [operation, call id, name, payload, extras]
    reply    [outcome, call id, payload, extras]

These are arrays rather than `messages` because a small call spends most of its time being encoded
and decoded. Call ids rise along a connection, and calls start in that order.

``extras`` is nil, or a map of what only some calls have. A reader ignores the keys that it does not know.
"""

from collections.abc import Sequence
from typing import Any

Extras = dict[str, Any] | None
# A request before it has an id: the operation, name, payload, buffers and extras.
Outgoing = tuple[int, str, Any, Sequence[memoryview], Extras]

BLOCKED = "blocked"  # in a request's extras: the ids of the actors that cannot move until it is answered
TIMEOUT = "timeout"  # the seconds for which it may run, in place of the actor's own; 0 for no limit
GANG = "gang"  # for a call to a whole gang: its caller's id, and its number among that caller's
ALONE = "alone"  # should the job die, the caller has to learn whether this call had started
BY_REF = "by ref"  # a large result stays with the worker, and the reply is `STORED`
ONLY_BY_REF = {BY_REF: True}
TAGS = "tags"  # of the values that the arguments refer to, which the job holds and then says `HELD`
VALUES = "values"  # for arguments that were refs: [position or keyword, outcome, payload, buffers]
TRACE = "trace"  # [a timeline's id, when it was made]; in its reply's, [that id, its times, inner records]
# In those of a connection's first receipt:
CLIENT = "client"  # the id by which the master knows the caller
EPOCH = "epoch"  # of the incarnation that it means to call

# Operations. The payload holds arguments, as `values.encode_arguments` makes them.
CALL = 0  # call the method `name`
GET = 1  # read the attribute `name`
SET = 2  # assign the one argument to it
CREATE = 3  # construct the actor: the first argument is its class
PING = 4  # reply once the constructor has returned
STOP = 5  # finish what is queued, then exit; has a reply only if leaving the context fails
CANCEL = 6  # give up the call that has this id; has no reply
NEXT = 7  # give the next item of the generator that the call with this id (the one argument) returned
CLOSE = 8  # close that generator
RELAYED = 9  # the payload is [operation, payload], and the buffers come through the worker
CHECKPOINT = 10  # save the state, and reply with its SHA-1
RECEIPT = 11  # from a caller that resends: the id is its lowest pending one, the name is its own
#               id, and the payload lists the calls that have ended since the last receipt
PAUSED = 12  # the caller has heard that the actor is moving, and sends no more calls
DEFINE = 13  # the payload is [class id, its definition], and later values may name it by that id
DEFINED = 14  # the payload is the id of a class whose `DEFINITION` the caller has received
RECALL = 15  # the payload lists calls that are to be refused, unless they have started
TAKEN = 16  # the master knows that the caller holds what was `PASSED` with the reply to this call

# Outcomes
PLAIN = 0  # the payload is the result itself
PICKLED = 1  # the payload is from `values.dumps`
RAISED = 2  # the payload is from `failures.encode_failure`
METHOD = 3  # the attribute is a method, to be called and not copied
REFUSED = 4  # the actor is stopping, and the call did not run; or the payload says why else
STREAM = 5  # the method returned a generator; the payload is [call id, the method's name]
EXHAUSTED = 6  # the generator has no more items
DEFINITION = 7  # it answers no call, and the payload is as for `DEFINE`
STORED = 8  # a worker keeps the result, and the payload is its tag
PASSED = 9  # it answers no call; the payload is [call id, tags of the values that its reply refers to]
HELD = 10  # it answers no call; the payload is the id of one whose `TAGS` the master knows the job to hold


def caller_number(caller_id: str) -> int:
    """Return as much of a caller's id as a float holds exactly."""
    return int(caller_id[:12], 16)
