"""Classes that the two ends of a connection both have, so that values need only name them.

A copied class travels whole in the first two values that hold it. After the second, the peer is sent its
*definition*, and keeps that for as long as it has the `SharedClasses`. One that is used once costs nothing.
"""

import weakref
from collections.abc import Callable

from asyncluster._serialization import identities

MAX_CLASSES = 256  # for each peer; further ones go on travelling whole
MAX_BYTES = 32 << 20


class _Definition:
    """It is built only if a value needs it, and this process does not have the class."""

    def __init__(self, build: Callable[[], type]) -> None:
        self.build = build
        self.cls: type | None = None


_definitions: weakref.WeakValueDictionary[bytes, _Definition] = weakref.WeakValueDictionary()


def find(class_id: bytes) -> type:
    definition = _definitions[class_id]
    if definition.cls is None:
        definition.cls = identities.find_whole(class_id) or definition.build()
    return definition.cls


class SharedClasses:
    """``send`` takes an id and a definition. The id is added to ``known`` once the peer will have it."""

    def __init__(self, send: Callable[[bytes, bytes], object]) -> None:
        self.known: set[bytes] = set()
        self._send = send
        self._seen: set[bytes] = set()
        self._settled: set[bytes] = set()  # those that have been sent, or were too large
        self._room = MAX_BYTES
        self._received: set[_Definition] = set()

    def note_copies(self, class_ids: list[bytes], define: Callable[[bytes], bytes]) -> None:
        """A value has held these. One is defined at a time, as the others may be mere parts of it."""
        again = [each for each in class_ids if each in self._seen and each not in self._settled]
        if len(self._seen) > 4 * MAX_CLASSES:
            self._seen.clear()
        self._seen.update(class_ids)
        if again and len(self._settled) < MAX_CLASSES:
            self._settled.add(again[0])
            if len(definition := define(again[0])) <= self._room:
                self._room -= len(definition)
                self._send(again[0], definition)

    def receive(self, class_id: bytes, build: Callable[[], type]) -> None:
        self._received.add(_definitions.setdefault(class_id, _Definition(build)))
