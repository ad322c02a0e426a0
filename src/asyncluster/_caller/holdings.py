"""Which of the values that workers keep this process holds, and telling the master so.

A process has one `Holding` for a value, and holds the value for as long as that object lives. Whoever
sends a holding keeps it until the master has noted that the receiver has its own.
"""

import contextlib
import functools
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from asyncluster._caller import session as sessions
from asyncluster._runtime import forks, io_thread
from asyncluster._runtime.interrupts import deferred
from asyncluster._runtime.lock import locked
from asyncluster._serialization.parcels import Carried
from asyncluster._wire import keeping as k
from asyncluster._wire import messages as m
from asyncluster._wire.causes import Code, because
from asyncluster.errors import NotConnectedError

BRIEFLY_SECONDS = 2.0  # for a receiver that has hung up to report

_holdings: "weakref.WeakValueDictionary[bytes, Holding]" = weakref.WeakValueDictionary()
_changed: deque[bytes] = deque()  # since the last report
_is_report_due = False
_last_report = 0
on_first_holding: list[Callable[[sessions.Session], object]] = []  # called on the I/O thread
on_foreign_pickle: list[Callable[["Holding"], object]] = []
_closed_once_noted: list[int] = []  # in a child: its parent holds all until these close


class Holding(Carried):
    """``tag`` has a maker until the value is made, and then a place; or else there is a ``loss``.

    ``awaited`` is what the master is told, for as long as it has yet to say `k.Made`.
    """

    __slots__ = ("__weakref__", "awaited", "cancel", "loss", "tag", "watchers")

    def __init__(self, tag: k.Tag) -> None:
        self.tag, self.awaited, self.loss = tag, tag if tag.maker else None, ""
        self.watchers: list[Callable[[Holding], object]] = []  # called under the lock, once it is not awaited
        self.cancel: Callable[[], object] | None = None  # in the maker

    def __del__(self) -> None:
        with contextlib.suppress(Exception):  # the process may be ending
            _note_change(self.tag.value_id)

    def reduce_in_parcel(self) -> tuple[Any, ...]:
        value_id, place, *making = self.tag
        return find, (value_id, place and tuple(place), *making)

    def __reduce__(self) -> tuple[Any, ...]:
        for hook in on_foreign_pickle:
            hook(self)
        return self.reduce_in_parcel()

    def settle(self, place: k.Place | None, is_outcome: bool = False, loss: str = "") -> None:
        """Under the lock: it has been made, or never will be."""
        if self.awaited:
            self.tag, self.awaited, self.loss = (
                k.Tag(self.tag.value_id, place, is_outcome=is_outcome),
                None,
                loss,
            )
            self.cancel, watchers, self.watchers = None, self.watchers, []
            _note_change(self.tag.value_id)
            for watcher in watchers:
                watcher(self)


def find(*fields: Any) -> Holding:
    """Return this process's holding of the value with that tag."""
    return deferred(_find, k.Tag.parse(fields))


def for_actor(job_id: str) -> Holding:
    """Return this process's claim on a counted actor. It is a value that no worker has."""
    return find(bytes.fromhex(job_id), None)


def find_all(tags: Iterable[Any]) -> list[Holding]:
    return [find(*tag) for tag in tags]


@locked
def _find(tag: k.Tag) -> Holding:
    if (holding := _holdings.get(tag.value_id)) is None:
        holding = _holdings[tag.value_id] = Holding(tag)
        _note_change(tag.value_id)
        try:
            sessions.current().part(Reports)
        except NotConnectedError as error:
            holding.settle(None, loss=str(error))
    return holding


@locked
def promise() -> Holding:
    """Return a holding of a new value, which this process is to make."""
    return _find(k.Tag(os.urandom(16), None, sessions.current().client_id, _last_report + 1))


def listed() -> list[Holding]:
    return deferred(locked(lambda: list(_holdings.values())))


def keep_briefly(held: object, seconds: float = BRIEFLY_SECONDS) -> None:
    if held:
        io_thread.call_soon(io_thread.loop().call_later, seconds, bool, held)


def once_noted(callback: Callable[[], object]) -> None:
    """Call back, under the lock, when the master knows of all that this process holds now."""

    @locked
    def add() -> None:
        if reports := sessions.existing(Reports):
            reports.callbacks.append(callback)
            _note_change(b"")
        else:
            callback()

    deferred(add)


def is_reporting() -> bool:
    """Whether something waits for the master's word on this process's holdings."""
    return bool((reports := sessions.existing(Reports)) and reports.has_work())


def _note_change(value_id: bytes) -> None:
    global _is_report_due
    _changed.append(value_id)
    if not _is_report_due:
        _is_report_due = True
        io_thread.call_soon(_report)


@locked
def _report() -> None:
    global _is_report_due
    _is_report_due = False
    changed = {_changed.popleft() for _ in range(len(_changed))} - {b""}
    if reports := sessions.existing(Reports):
        reports.send(changed)


class Reports(sessions.Part):
    hears = (k.Made, k.CancelMaking, k.Unheld)

    def __init__(self, session: sessions.Session) -> None:
        super().__init__(session)
        self.callbacks: list[Callable[[], object]] = []  # for the next report
        self._unnoted: list[Callable[[], object]] = []  # for those that are on their way, oldest first
        self._receivers: set[str] = set()
        _changed.extend(_holdings.keys())  # from before a fork, or a new connect
        _note_change(b"")
        while _closed_once_noted:
            self.callbacks.append(functools.partial(os.close, _closed_once_noted.pop()))
        for hook in on_first_holding:
            io_thread.call_soon(hook, session)

    def has_work(self) -> bool:
        return bool(self.callbacks or self._unnoted)

    def passing_to(self, job_id: str) -> None:
        if job_id not in self._receivers:
            self._receivers = {each for each in self._receivers if self.session.is_watching(each)}
            self._receivers.add(job_id)
            self.session.send(k.Passing(job_id))

    def introduce(self) -> None:
        self.callbacks, self._unnoted = self._unnoted + self.callbacks, []
        for job_id in self._receivers:
            self.session.send(k.Passing(job_id))
        self.send(list(_holdings.keys()))

    def send(self, value_ids: Iterable[bytes]) -> None:
        global _last_report
        if (master := self.session.master) is None:
            return  # the next is told all
        found = [(value_id, _holdings.get(value_id)) for value_id in value_ids]
        changes: Sequence[k.Tag | bytes] = [
            *(
                holding.awaited or holding.tag for _, holding in found if holding
            ),  # first, as they may be inside the others
            *(value_id for value_id, holding in found if not holding),
        ]
        *parts, last = [
            changes[start : start + k.MAX_LISTED] for start in range(0, len(changes) + 1, k.MAX_LISTED)
        ]
        for part in parts:
            master.send(_holds(0, part))
        _last_report += 1
        if callbacks := self.callbacks:
            self.callbacks, self._unnoted = [], self._unnoted + callbacks
            number, answered = master.expect(k.Noted)
            answered.add_done_callback(lambda _: self._noted(answered.result().message, callbacks))
            master.send(_holds(_last_report, last, wants_answer=True), number=number)
        else:
            master.send(_holds(_last_report, last))

    @locked
    def _noted(self, answer: m.Message, callbacks: list[Callable[[], object]]) -> None:
        if isinstance(answer, k.Noted):
            del self._unnoted[: len(callbacks)]
            for callback in callbacks:
                callback()

    @locked
    def hear(self, message: m.Message) -> None:
        if isinstance(message, k.Made) and (holding := _holdings.get(message.value_id)):
            holding.settle(message.place, message.is_outcome, message.loss)
        elif (
            isinstance(message, k.CancelMaking)
            and (holding := _holdings.get(message.value_id))
            and holding.cancel
        ):
            io_thread.call_soon(holding.cancel)
        elif isinstance(message, k.Unheld) and bytes.fromhex(message.job_id) not in _holdings:
            self.session.order(m.End(message.job_id, because(Code.UNHELD), graceful=True))

    async def finish(self) -> None:
        _report()

    def close(self, reason: str) -> None:
        for holding in list(_holdings.values()):
            holding.settle(None, loss=reason)
        for callback in self._unnoted + self.callbacks:
            callback()
        self.callbacks, self._unnoted = [], []


def _holds(number: int, changes: Sequence[k.Tag | bytes], *, wants_answer: bool = False) -> k.Holds:
    held = tuple(each for each in changes if isinstance(each, k.Tag))
    return k.Holds(number, held, tuple(each for each in changes if isinstance(each, bytes)), wants_answer)


# A forked child holds what it has inherited through its parent, until it has joined the cluster or ended.

_pipes: list[tuple[int, int]] = []


def _open_pipe() -> None:
    if _holdings:
        with contextlib.suppress(OSError):
            _pipes.append(os.pipe())


def _hold_for_child() -> None:
    def release(descriptor: int, held: object) -> None:
        io_thread.loop().remove_reader(descriptor)
        _watched.remove(descriptor)
        os.close(descriptor)

    while _pipes:
        reading, writing = _pipes.pop()
        os.close(writing)
        _watched.add(reading)
        io_thread.call_soon(io_thread.loop().add_reader, reading, release, reading, list(_holdings.values()))


def _start_child() -> None:
    global _is_report_due
    _is_report_due = True  # it needs no I/O thread until it joins
    while _pipes:
        reading, writing = _pipes.pop()
        _watched.add(reading)
        _closed_once_noted.append(writing)
    while _watched:
        os.close(_watched.pop())
    for holding in _holdings.values():
        holding.cancel = None


def _join_with_holdings(session: sessions.Session) -> None:
    global _is_report_due
    _is_report_due = False
    if _holdings or _closed_once_noted:
        session.part(Reports)


_watched: set[int] = set()
forks.around(_open_pipe, in_parent=_hold_for_child)
forks.in_child(_start_child)
sessions.on_start.append(_join_with_holdings)
