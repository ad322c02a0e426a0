"""What a process's links to the members of one gang share. It changes under the lock."""

import secrets
import time
import weakref
from typing import Any, Protocol

from asyncluster._runtime import forks
from asyncluster._wire import messages as m


class Unfinished(Protocol):
    def restart(self) -> None: ...


class GangState:
    def __init__(self, terms: m.GangRef) -> None:
        self.links: weakref.WeakSet[Any] = weakref.WeakSet()
        self.calls: dict[Unfinished, None] = {}
        self.over = 0  # the last epoch that is known to have ended
        self._terms, self._caller_id = terms, secrets.token_hex(8)
        self._made = self._unsaved = 0
        self._saved_at = time.monotonic()

    def mark_call(self, *, is_changing: bool) -> tuple[str, bool]:
        """Return the next call's `calls.GANG`. The caller says when to save, so all members agree."""
        terms, now = self._terms, time.monotonic()
        self._made += 1
        self._unsaved += is_changing
        is_due = self._unsaved == terms.checkpoint_calls or bool(
            self._unsaved and terms.checkpoint_seconds and now - self._saved_at >= terms.checkpoint_seconds
        )
        if is_due:
            self._unsaved, self._saved_at = 0, now
        return f"{self._caller_id} {self._made}", is_due


_states: weakref.WeakValueDictionary[str, GangState] = weakref.WeakValueDictionary()
forks.in_child(_states.clear)


def join(link: Any, terms: m.GangRef) -> GangState:
    state = _states.get(terms.leader_id) or _states.setdefault(terms.leader_id, GangState(terms))
    state.links.add(link)
    return state
