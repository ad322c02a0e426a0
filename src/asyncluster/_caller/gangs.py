"""What a process's links to the members of one gang share. It changes under the lock."""

import itertools
import secrets
import weakref
from typing import Any, Protocol

from asyncluster._runtime import forks
from asyncluster._wire import messages as m


class Unfinished(Protocol):
    def restart(self) -> None: ...


class GangState:
    def __init__(self) -> None:
        self.links: weakref.WeakSet[Any] = weakref.WeakSet()
        self.calls: dict[Unfinished, None] = {}
        self.over = 0  # the last epoch that is known to have ended
        self.marks = zip(itertools.repeat(secrets.token_hex(8)), itertools.count(1))  # for `calls.GANG`


_states: weakref.WeakValueDictionary[str, GangState] = weakref.WeakValueDictionary()
forks.in_child(_states.clear)


def join(link: Any, terms: m.GangRef) -> GangState:
    state = _states.get(terms.leader_id) or _states.setdefault(terms.leader_id, GangState())
    state.links.add(link)
    return state
