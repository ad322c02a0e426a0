"""Reservations, as their users hold them."""

import asyncio
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from asyncluster._caller import session as sessions
from asyncluster._caller.membership import inherited
from asyncluster._runtime.tasks import wake
from asyncluster._wire import messages as m
from asyncluster._wire.addresses import Address
from asyncluster._wire.causes import Cause, Code, because
from asyncluster.errors import NotConnectedError, ResourceError

_NO_CODE = m.LocalCode("", (), "")
_PASSING = Code.INCOMPLETE, Code.MISSING, Code.WORKER_LOST, Code.DRAINED_UNSTARTED, Code.REPLACED


@dataclass(frozen=True)
class Slot:
    """Resources on one ``worker``, for the actors and functions that are given it as ``on=``."""

    slot_id: str = field(repr=False)
    worker: str
    n_cpu: float
    n_gpu: float
    resources: Mapping[str, float] = field(hash=False)


class _Watcher:
    """Hears of one slot, on the I/O thread."""

    worker_address: Address | None = None

    def __init__(self) -> None:
        self.worker = ""
        self.end: Cause | str | None = None
        self.changed, self.is_over = (asyncio.get_running_loop().create_future() for _ in range(2))

    def placed(self, address: Address, news: m.Placed) -> None:
        self.worker = news.worker_id
        wake(self.changed)

    def ended(self, message: m.Ended) -> None:
        self.session_closed(message.cause)

    def session_closed(self, reason: Cause | str) -> None:
        self.end = reason
        wake(self.changed)
        wake(self.is_over)

    def check(self) -> int:
        return 0

    def _ignore(self, *_: Any, **__: Any) -> None:
        pass

    redirected = moving = restarting = worker_lost = _ignore


async def reserve(needs: Sequence[Any], placement: str, timeout: float | None) -> list[Slot]:
    """On the I/O thread. ``needs`` are options. It tries again after a worker or the master is lost."""
    session, began, limit = sessions.current(), time.monotonic(), timeout
    while True:
        terms = m.GangRef(secrets.token_hex(16), 0, len(needs), placement)
        first = m.ActorRef(terms.leader_id, "Slot", (), "", 0, 0, kind="slot", gang=terms)
        watchers = {terms.member_id(rank): _Watcher() for rank in range(len(needs))}
        try:
            for rank, (need, (slot_id, watcher)) in enumerate(zip(needs, watchers.items(), strict=True)):
                spec = m.JobSpec(need.n_cpu, None, 1, {}, _NO_CODE, None)
                session.watch(
                    slot_id,
                    watcher,
                    m.Create(first.member(rank), spec, need.n_gpu, need.resources, False, timeout),
                )
            for watcher in watchers.values():
                await watcher.changed
        except BaseException:
            _end(session, list(watchers))
            raise
        if (end := next((each.end for each in watchers.values() if each.end), None)) is None:
            return [
                Slot(slot_id, watcher.worker, need.n_cpu, need.n_gpu, need.resources)
                for need, (slot_id, watcher) in zip(needs, watchers.items(), strict=True)
            ]
        if isinstance(end, str):
            raise NotConnectedError(f"nothing was reserved: {end}")
        await release([slot_id for slot_id, watcher in watchers.items() if not watcher.end])
        timeout = limit and round(limit - (time.monotonic() - began), 1)
        if end.code not in _PASSING or (timeout is not None and timeout <= 0):
            raise ResourceError(f"the reservation {end}")


async def release(slot_ids: Sequence[str]) -> None:
    """On the I/O thread. Returns when the resources are free."""
    if sessions.active() or inherited():
        session = sessions.current()
        watchers = [_Watcher() for _ in slot_ids]
        for slot_id, watcher in zip(slot_ids, watchers, strict=True):
            session.watch(slot_id, watcher)
        _end(session, slot_ids)
        for watcher in watchers:
            await watcher.is_over


def _end(session: sessions.Session, slot_ids: Sequence[str]) -> None:
    for slot_id in slot_ids:
        session.order(m.End(slot_id, because(Code.RELEASED), graceful=True))
