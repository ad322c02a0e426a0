"""The replies of an actor that checkpoints: which are saved, and which wait. It has no I/O, lock or clock.

Invariants, for an actor with ``retry_calls``:

- The reply to a call that may change the state is saved until its caller's receipt says that it has
  arrived. A checkpoint holds the saved replies with the state, so after a restart a call that is sent
  again either finds its reply, or has left no trace.
- With ``checkpoint_every=1`` too, no reply that shows a change leaves before a checkpoint holds that.
- A receipt can overtake a call that was sent again and is still queued, as the last one of a caller that
  gives up does. That call does not run again either.
- The replies of a caller that has gone are dropped. Should it come back after all, those calls fail
  rather than run twice. A closed connection is no proof: a caller also hangs up before it sends again.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from asyncluster._wire import calls

FORGET_SECONDS = 3600.0  # after a caller has hung up; none waits that long to send again

CHANGING = frozenset({calls.CALL, calls.SET, calls.NEXT})

C = TypeVar("C")
Dumped = tuple[str, str, int, float, Iterable[tuple[int, bytes]]]


@dataclass
class CallerReplies:
    """One caller's saved replies, as whole frames by call id."""

    caller_id: str
    client_id: str = ""
    dropped_through: int = 0  # the last call whose reply was dropped without a receipt
    frames: OrderedDict[int, bytes] = field(default_factory=OrderedDict)  # a dict is slow to find its oldest
    gone_since: float | None = None
    ended_through: int = 0  # the last call whose reply a receipt has freed; no earlier one is pending

    def has_lost(self, call_id: int) -> bool:
        """Whether a call that has no reply here may have run all the same."""
        return call_id <= self.dropped_through or call_id <= self.ended_through

    def acknowledge(self, oldest_pending: int, ended: Iterable[int]) -> None:
        for call_id in ended:
            self.frames.pop(call_id, None)
        while self.frames and next(iter(self.frames)) < oldest_pending:
            self.ended_through = max(self.ended_through, self.frames.popitem(last=False)[0])

    def dump(self, now: float) -> Dumped:
        gone_for = 0.0 if self.gone_since is None else now - self.gone_since
        client_id = self.client_id if self.frames else ""
        return self.caller_id, client_id, self.dropped_through, gone_for, list(self.frames.items())


class Replies(Generic[C]):
    """``held`` has the frames that wait for the next checkpoint, by caller and call id."""

    def __init__(self, checkpoint_calls: int | None, *, retry_calls: bool) -> None:
        self.holds_replies = retry_calls and checkpoint_calls == 1
        self.changes = 0  # calls since the state was last copied
        self.is_due = False
        self.held: dict[C, dict[int, bytes]] = defaultdict(dict)
        self._checkpoint_calls = checkpoint_calls
        self._saved: dict[str, CallerReplies] = {}

    def open(self, caller_id: str, client_id: str) -> CallerReplies:
        saved = self._saved.setdefault(caller_id, CallerReplies(caller_id))
        saved.client_id, saved.gone_since = client_id, None
        return saved

    def awaited_clients(self) -> set[str]:
        """Return the clients that have hung up, and for which replies are kept."""
        return {
            each.client_id for each in self._saved.values() if each.frames and each.gone_since is not None
        }

    def drop(self, gone_clients: Container[str], now: float) -> None:
        """Drop the replies of those clients, and forget the callers that hung up long ago."""
        for each in list(self._saved.values()):
            if each.gone_since is None:
                continue
            if each.frames and each.client_id in gone_clients:
                each.dropped_through = max(each.dropped_through, *each.frames)
                each.frames.clear()
            if now - each.gone_since > FORGET_SECONDS:
                del self._saved[each.caller_id]

    def count(self, operation: int, *, is_committing: bool) -> bool:
        """A call has run. Returns whether its reply has to be held."""
        if operation in CHANGING:
            self.changes += 1
            self.is_due |= self.changes == self._checkpoint_calls
        elif operation != calls.GET:  # even a read would show what a crash may yet undo
            return False
        must_wait = self.holds_replies and bool(self.changes or is_committing)
        self.is_due |= must_wait
        return must_wait

    def copied(self) -> dict[C, dict[int, bytes]]:
        """The state and `dump` have been copied. Returns the frames that leave once that is committed."""
        held, self.held, self.changes, self.is_due = self.held, defaultdict(dict), 0, False
        return held

    def dump(self, now: float) -> list[Dumped]:
        return [each.dump(now) for each in self._saved.values() if each.frames or each.dropped_through]

    def load(self, dumped: Iterable[Dumped], now: float) -> None:
        for caller_id, client_id, dropped_through, gone_for, frames in dumped:
            # The caller may be here already, if the job had to wait for the constructor.
            saved = self._saved.setdefault(
                caller_id, CallerReplies(caller_id, client_id, gone_since=now - gone_for)
            )
            saved.dropped_through = dropped_through
            saved.frames.update(frames)
