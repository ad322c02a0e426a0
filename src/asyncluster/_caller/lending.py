"""In a lease's process: letting others use its CPUs while its function waits for their work."""

import asyncio
import itertools

from asyncluster._caller import deadlock, link, refs
from asyncluster._caller import session as sessions
from asyncluster._runtime import io_thread
from asyncluster._runtime.lock import locked
from asyncluster._wire import messages as m

CHECK_SECONDS = 0.02
_CHECKS_PER_REMINDER = 50


class Lending(sessions.Part):
    """A function counts as waiting while it has calls out, as there are too many ways to wait to see all."""

    def __init__(self, session: sessions.Session) -> None:
        super().__init__(session)
        self.is_lingering = False
        self._is_lending = False
        io_thread.call_soon(lambda: session.failure or session.tasks.spawn(self._check_forever()))

    @locked
    def lend(self, is_lending: bool = True) -> None:
        if is_lending != self._is_lending:
            self._is_lending = is_lending
            self.introduce()

    def introduce(self) -> None:
        if deadlock.hosted:
            self.session.send(m.Lend(deadlock.hosted.job_id, self._is_lending))

    async def _check_forever(self) -> None:
        before: set[tuple[str, int]] = set()
        for checks in itertools.count(1):
            await asyncio.sleep(CHECK_SECONDS)
            oldest = _oldest_calls()
            has_calls_out = any(part.is_waiting() for part in list(self.session.parts.values()))
            self.lend(bool(self.is_lingering or has_calls_out or refs.waits or oldest & before))
            before = oldest
            if self._is_lending and checks % _CHECKS_PER_REMINDER == 0:
                self.introduce()  # a new master may have heard it before it knew of the lease


@locked
def _oldest_calls() -> set[tuple[str, int]]:
    return {
        (each.ref.job_id, pending.oldest_id)
        for each in link.listed()
        if (pending := each.channel.pending).waiters
    }


@locked
def has_undelivered_calls() -> bool:
    """Whether ending this process now would keep any call that it has made from running."""
    parts = list(session.parts.values()) if (session := sessions.active()) else []
    channels = [each.channel for each in link.listed() if each.channel.pending.waiters]
    return any(part.is_waiting() for part in parts) or any(
        each.pending.held_back or not (each.connection and each.connection.is_delivered())
        for each in channels
    )


@locked
def has_unfinished_work() -> bool:
    """For a lease that has been given back. An actor whose handle has never left it does not count."""
    if (session := sessions.active()) is None:
        return False
    unsent = {each.ref.job_id for each in link.listed() if not (each.kept or each.channel.pending.waiters)}
    has_work = [part.has_work() for part in list(session.parts.values())]  # each, as asking also tells it
    session.part(Lending).is_lingering = True
    return bool(any(has_work) or refs.making or set(session.owned_ids()) - unsent)


sessions.on_start.append(lambda session: deadlock.hosted and deadlock.hosted.lease and session.part(Lending))
