"""Which of a caller's calls are sent again to a restarted actor, and when one is given up."""

import secrets
from collections.abc import Sequence

from asyncluster._wire import calls
from asyncluster._wire.frames import encode
from asyncluster._wire.messages import ActorRef

MAX_KILLS = 3  # deaths of the actor while this very call was running
MAX_UNEXPLAINED_DEATHS = 12  # while it was pending, and no single call is known to have been running

_HARMLESS = frozenset({calls.CREATE, calls.PING, calls.STOP})
_KILL = MAX_UNEXPLAINED_DEATHS // MAX_KILLS


class Resends:
    def __init__(self, ref: ActorRef) -> None:
        self.takes_all = ref.resends
        self._caller_id = secrets.token_hex(16)
        self._suspicion: dict[int, int | None] = {}  # by call id; None for a call that is above it
        self._ended: list[int] = []

    def adopt(self, operation: int, call_id: int) -> bool:
        """Return whether this new call is to be sent again."""
        if self.takes_all or operation in _HARMLESS:
            self._suspicion[call_id] = None if operation in _HARMLESS else 0
            return True
        return False

    def has(self, call_id: int) -> bool:
        return call_id in self._suspicion

    def suspicion_of(self, call_id: int) -> float:
        return (self._suspicion.get(call_id) or 0) / MAX_UNEXPLAINED_DEATHS

    def settle(self, call_id: int) -> bool:
        """The call has ended. Returns whether it was one of these."""
        if call_id not in self._suspicion:
            return False
        del self._suspicion[call_id]
        if self.takes_all:
            self._ended.append(call_id)
        return True

    def receipt(self, lowest_pending: int) -> bytes:
        """Return the frame that names this caller, and says which replies the actor may forget."""
        if not self.takes_all:
            return b""
        ended, self._ended = [each for each in self._ended if each > lowest_pending], []
        return encode((calls.RECEIPT, lowest_pending, self._caller_id, ended, ()))

    def blame(self, culprit: Sequence[int] | None) -> list[int]:
        """Count a death, in ``(caller's number, call id)`` if that is known. Returns the calls given up."""
        own_number, hopeless = calls.caller_number(self._caller_id), []
        for call_id, suspicion in list(self._suspicion.items()):
            if suspicion is not None:
                suspicion += 1 if culprit is None else _KILL * (tuple(culprit) == (own_number, call_id))
                self._suspicion[call_id] = suspicion
                if suspicion >= MAX_UNEXPLAINED_DEATHS:
                    hopeless.append(call_id)
                    self.settle(call_id)
        return hopeless
