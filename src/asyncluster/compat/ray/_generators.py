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
from asyncluster import Ref
from asyncluster.compat.ray import _job
from asyncluster.compat.ray._refs import ObjectRef, has_failed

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
        stream = self._streams[key]
        if index == stream.count and not stream.is_discarded:  # a retry yields the first ones again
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


_Mailbox = asyncluster.remote_class(RayGenerators, n_cpu=0, counted=True, max_concurrency=1 << 30)
_mailboxes: "weakref.WeakValueDictionary[tuple[int, _job.Job], Any]" = weakref.WeakValueDictionary()
_scripts_mailbox: list[Any] = []  # a function's process could not end while it kept one


def _own_mailbox() -> Any:
    key = os.getpid(), _job.current()
    if (mailbox := _mailboxes.get(key)) is None:
        mailbox = _mailboxes[key] = _Mailbox()
        _scripts_mailbox[:] = [] if _job.context() else [mailbox]
    return mailbox


def _tell(method: Any, key: str) -> None:
    if asyncluster.is_connected():
        method.ref(key).add_done_callback(has_failed)  # which marks a failure as seen


class ObjectRefGenerator:
    """Gives a ref for each item as soon as that is there. If the task fails, one more ref has the failure."""

    def __init__(self, send: Callable[[tuple[Any, str]], ObjectRef]) -> None:
        self._mailbox, self._key = mailbox, key = _own_mailbox(), secrets.token_hex(16)
        self._task = send((mailbox, key))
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
        if not (self._items or self._has_ended):
            self._receive(ObjectRef(self._ask()).result())
        if not self._items:
            raise StopIteration
        return ObjectRef(self._items.popleft(), self._task._name, self._task._is_method)

    async def __anext__(self) -> ObjectRef:
        while not (self._items or self._has_ended):
            items = await ObjectRef(asked := self._ask())
            if self._asked is asked:  # else another task has received them
                self._receive(items)
        if not self._items:
            raise StopAsyncIteration
        return next(self)

    def completed(self) -> ObjectRef:
        """Return a ref that is ready when the task has ended."""
        return self._task

    def next_ready(self) -> bool:
        return self._ask().done()

    def is_finished(self) -> bool:
        if self._task.ref.done() and not (self._items or self._has_ended):
            self._receive(ObjectRef(self._ask()).result())
        return self._has_ended and not self._items

    def _ask(self) -> Ref:
        """Return a ref that is done when `next` would not wait."""
        if self._items or self._has_ended:
            return asyncluster.put(None)
        asked = self._asked = self._asked or self._mailbox.take.ref(self._key)
        return asked

    def _receive(self, items: list[Ref]) -> None:
        self._asked, self._has_ended = None, not items
        self._items += items or ([self._task.ref] if has_failed(self._task.ref) else [])


def deliver(items: Iterator[Any], mailbox: Any, key: str) -> None:
    """Where the task runs. All its items are in the mailbox before it ends."""
    sent: deque[Ref] = deque()
    try:
        for index, item in enumerate(items):
            sent.append(mailbox.add.ref(key, index, [asyncluster.put(item)]))
            if len(sent) > _MAX_UNCONFIRMED:
                sent.popleft().result()
    finally:
        if sent:
            sent[-1].result()


async def deliver_async(items: AsyncIterator[Any], mailbox: Any, key: str) -> None:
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
