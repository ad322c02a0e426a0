"""Letting a third process map the slot in which a value came, so that passing it on takes no copy.

The one in the middle holds the slot, and an opening of its arena, until the third says that it has its own.
"""

import asyncio
import io
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from asyncluster._wire.frames import ProtocolError
from asyncluster._wire.shm.files import OFFER, PLACE, track
from asyncluster._wire.shm.receiver import InSlot, ShmReceiver

_NO_TICKET = 1 << 61  # between the slots and the tickets, where no sender looks
_IDLE_SECONDS = 2.0


class Directions(NamedTuple):
    offer: bytes
    place: bytes
    sizes: tuple[int, ...]


def direct_to(buffers: InSlot) -> tuple[Directions, io.FileIO] | None:
    """Return the way to the slot, and the opening that it leads through; None if the sender has gone."""
    try:
        file = track(os.open(f"/proc/self/fd/{buffers.file.fileno()}", os.O_RDONLY))
    except (OSError, ValueError):
        return None
    offer = OFFER.pack(os.getpid(), file.fileno(), _NO_TICKET, buffers.arena)
    place = PLACE.pack(_NO_TICKET, buffers.offset, buffers.capacity)
    return Directions(offer, place, tuple(map(len, buffers))), file


class Follower:
    """The third's side. It keeps an arena open for a moment, as its mappings are worth using again."""

    def __init__(self) -> None:
        self._receivers: dict[bytes, ShmReceiver] = {}

    def take(self, directions: Directions) -> Sequence[Any] | None:
        """Return the buffers, private and writable; or None if they are out of reach."""
        if (arena := OFFER.unpack(directions.offer)[3]) not in self._receivers:
            self._receivers[arena] = ShmReceiver()
            asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._receivers.pop, arena, None)
        self._receivers[arena].accept(directions.offer)
        try:
            return self._receivers[arena].take(directions.place, directions.sizes)
        except (ProtocolError, OSError, MemoryError):
            return None

    def close(self) -> None:
        self._receivers.clear()
