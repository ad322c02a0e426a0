"""The order of calls to a gang, as one member follows it. It has no I/O, lock or clock.

Each caller's own calls reach all members in one order. So it is enough that one caller at a time has the
*turn*, and one that keeps it costs no message. To pass it on, the leader freezes every member, takes the
furthest call that any has started, and has all go exactly that far.

Invariant: of the sequences of calls and saves that two members have started, one begins with the other.
"""

import math
from collections import deque
from dataclasses import dataclass


@dataclass
class _Turn:
    caller: str
    saves_first: bool = False
    last: int = 0  # the number of the last call that has started
    through: float = math.inf
    is_passed_on: bool = False


class Turns:
    def __init__(self) -> None:
        self._turns = deque([_Turn("")])

    @property
    def is_save_due(self) -> bool:
        return self._current.saves_first

    @property
    def _current(self) -> _Turn:
        turns = self._turns
        while turns[0].is_passed_on and turns[0].last >= turns[0].through and not turns[0].saves_first:
            turns.popleft()
        return turns[0]

    def saved(self) -> None:
        self._current.saves_first = False

    def start(self, caller: str, number: int) -> bool:
        """Return whether that call may start now. If so, it counts as started."""
        turn = self._current
        if may_start := turn.caller == caller and number <= turn.through and not turn.saves_first:
            turn.last = number
        return may_start

    def freeze(self) -> int:
        turn = self._turns[-1]
        turn.through = turn.last
        return turn.last

    def pass_on(self, through: int, caller: str, *, saves: bool) -> None:
        self._turns[-1].through, self._turns[-1].is_passed_on = through, True
        self._turns.append(_Turn(caller, saves))
