"""Tasks that yield refs.

Such a task runs to its end whether or not anybody reads, and so needs somewhere to leave its items. That is
the caller's *mailbox*, a small actor which holds their refs until they are taken.
"""

import asyncio
import os
import secrets
import weakref
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self

import asyncluster
from asyncluster import Ref, sync
from asyncluster.compat.ray import _job
from asyncluster.compat.ray._refs import ObjectRef, has_failed

_ROUND_TRIP_SECONDS = 0.05  # for the mailbox to answer at once
_MAX_UNCONFIRMED = 256  # items on their way to the mailbox


@dataclass
class _Stream:
    items: list[Ref] = field(default_factory=list)
    count: int = 0
    is_finished: bool = False
    is_discarded: bool = False
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class RayGenerators:
    """The mailbox. The caller says `finish` and `discard` once for each stream, in either order."""

    def __init__(self) -> None:
        self._streams: dict[str, _Stream] = defaultdict(_Stream)

    def add(self, key: str, index: int, wrapped: list[Ref]) -> None:
        stream = self._streams.get(key) if index else self._streams[key]
        if (
            stream and index == stream.count and not stream.is_discarded
        ):  # a retry yields the first ones again
            stream.count += 1
            stream.items += wrapped
            stream.changed.set()

    async def take(self, key: str) -> list[Ref]:
        """Return the items that have come, or none at the end."""
        stream = self._streams[key]
        while not (stream.items or stream.is_finished):
            stream.changed.clear()
            await stream.changed.wait()
        items, stream.items = stream.items, []
        return items

    def finish(self, key: str) -> None:
        stream = self._streams[key]
        stream.is_finished = True
        stream.changed.set()
        if stream.is_discarded:
            del self._streams[key]

    def discard(self, key: str) -> None:
        stream = self._streams[key]
        stream.is_discarded, stream.items = True, []
        if stream.is_finished:
            del self._streams[key]


_Mailbox = asyncluster.remote_class(RayGenerators, n_cpu=0, max_concurrency=1 << 30)
_mailboxes: "weakref.WeakValueDictionary[tuple[int, _job.Job], Any]" = weakref.WeakValueDictionary()
# Keeping a handle keeps its connection. Not a function's mailbox, though: its process waits for that to end.
_own: list[Any] = []
_kept: deque[Any] = deque(maxlen=8)


def _new_address() -> tuple[Any, str, bool]:
    """Return this process's mailbox, a key, and whether that mailbox lasts as long as this process."""
    owner, lasts = (os.getpid(), _job.current()), bool(_job.actor_id() or not _job.context())
    if (mailbox := _mailboxes.get(owner)) is None:
        mailbox = _mailboxes[owner] = _Mailbox.options(counted=not lasts)()
        _own[:] = [mailbox] if lasts else []
    return mailbox, secrets.token_hex(16), lasts


def _stay_in_touch(mailbox: Any, lasts: bool) -> None:
    if lasts and mailbox not in _kept:
        _kept.append(mailbox)


def _tell(method: Any, key: str) -> None:
    if asyncluster.is_connected():
        method.ref(key).add_done_callback(has_failed)  # which marks a failure as seen


class ObjectRefGenerator:
    """Gives a ref for each item as soon as that is there. If the task fails, one more ref has the failure."""

    def __init__(self, send: Callable[[object], ObjectRef]) -> None:
        mailbox, key, _ = address = _new_address()
        self._mailbox, self._key, self._task = mailbox, key, send(address)
        self._items: deque[Ref] = deque()
        self._asked: Ref | None = None
        self._has_ended = False
        self._task.ref.add_done_callback(lambda _: _tell(mailbox.finish, key))
        weakref.finalize(self, _tell, mailbox.discard, key).atexit = False

    def __reduce__(self) -> NoReturn:
        raise TypeError("a generator is read by the process that made the call; send its refs instead")

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> ObjectRef:
        while not (self._items or self._has_ended):
            self._receive(asked := self._ask(), ObjectRef(asked).result())
        if not self._items:
            raise StopIteration
        return ObjectRef(self._items.popleft(), self._task._name, self._task._is_method)

    async def __anext__(self) -> ObjectRef:
        while not (self._items or self._has_ended):
            self._receive(asked := self._ask(), await ObjectRef(asked))
        if not self._items:
            raise StopAsyncIteration
        return next(self)

    def completed(self) -> ObjectRef:
        """Return a ref that is ready when the task has ended."""
        return self._task

    def next_ready(self) -> bool:
        seconds = 0 if self._asked else _ROUND_TRIP_SECONDS
        return bool(sync.wait([self._ask()], timeout=seconds)[0])

    def is_finished(self) -> bool:
        if self._task.ref.done() and not (self._items or self._has_ended):
            self._receive(asked := self._ask(), ObjectRef(asked).result())
        return self._has_ended and not self._items

    def _ask(self) -> Ref:
        """Return a ref that is done when `next` would not wait."""
        if self._items or self._has_ended:
            return asyncluster.put(None)
        asked = self._asked = self._asked or self._mailbox.take.ref(self._key)
        return asked

    def _receive(self, asked: Ref, items: list[Ref]) -> None:
        if self._asked is not asked:  # another reader has received them
            return
        self._asked, self._has_ended = None, not items
        self._items += items or ([self._task.ref] if has_failed(self._task.ref) else [])


def deliver(items: Iterator[Any], mailbox: Any, key: str, lasts: bool) -> None:
    """Where the task runs. All its items are in the mailbox before it ends."""
    _stay_in_touch(mailbox, lasts)
    sent: deque[Ref] = deque()
    try:
        for index, item in enumerate(items):
            sent.append(mailbox.add.ref(key, index, [asyncluster.put(item)]))
            if len(sent) > _MAX_UNCONFIRMED:
                sent.popleft().result()
    finally:
        if sent:
            sent[-1].result()


async def deliver_async(items: AsyncIterator[Any], mailbox: Any, key: str, lasts: bool) -> None:
    _stay_in_touch(mailbox, lasts)
    sent: deque[Ref] = deque()
    index = 0
    try:
        async for item in items:
            sent.append(mailbox.add.ref(key, index, [asyncluster.put(item)]))
            index += 1
            if len(sent) > _MAX_UNCONFIRMED:
                await sent.popleft()
    finally:
        if sent:
            await sent[-1]
