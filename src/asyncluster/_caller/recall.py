"""Taking back calls that an actor has not started, so that they can go elsewhere.

The job refuses them when it next reads. A busy job reads nothing, so its worker is asked what it is
running: if that is still an earlier call although the recall has arrived, the job is sure to obey.
"""

import asyncio
from collections.abc import Sequence

from asyncluster._caller.channel import Channel
from asyncluster._caller.outcomes import FAILED, died
from asyncluster._caller.pending import Loss
from asyncluster._caller.session import Session
from asyncluster._caller.waiters import Waiter
from asyncluster._runtime import io_thread
from asyncluster._runtime.lock import locked
from asyncluster._wire import calls
from asyncluster._wire.addresses import Address
from asyncluster._wire.messages import ActorRef

_FIRST_PAUSE_SECONDS = 0.02  # far longer than a call after which a job would not look for news
_MAX_PAUSE_SECONDS = 1.0


class Recall:
    def __init__(self, channel: Channel) -> None:
        self._channel, self._pending = channel, channel.pending
        self._told: set[int] = set()  # the calls about which the worker is being asked

    @property
    def is_under_way(self) -> bool:
        return bool(self._told) and not self._pending.waiters.keys().isdisjoint(self._told)

    def begin(
        self, waiters: Sequence[Waiter], ref: ActorRef, session: Session | None, worker: Address | None
    ) -> None:
        pending, self._ref = self._pending, ref
        call_ids = [each._call_id for each in waiters if pending.waiters.get(each._call_id) is each]
        if sent := [each for each in call_ids if pending.was_sent(each) and each not in self._told]:
            if session and worker and not self._told:
                io_thread.call_soon(
                    lambda: session.failure or session.tasks.spawn(self._confirm(session, worker))
                )
            self._told.update(sent)
            self._channel.tell(calls.RECALL, 0, sent)
        self._take_back([each for each in call_ids if not pending.was_sent(each)])

    async def _confirm(self, session: Session, worker: Address) -> None:
        pause, connection = _FIRST_PAUSE_SECONDS, self._channel.connection
        while told := self._still_pending(connection):
            await asyncio.sleep(pause)
            pause = min(2 * pause, _MAX_PAUSE_SECONDS)
            if connection and connection.is_delivered():
                running = await session.workers.running(worker, self._ref.job_id)
                if (
                    running
                    and running.seconds >= _FIRST_PAUSE_SECONDS
                    and self._channel.connection is connection
                ):
                    self._take_back(
                        [each for each in told if self._pending.loss_of(each, running.call) is Loss.NOT_RUN]
                    )

    @locked
    def _still_pending(self, connection: object) -> list[int]:
        is_same = self._channel.connection is connection
        self._told = {each for each in self._told if is_same and each in self._pending.waiters}
        return sorted(self._told)

    @locked
    def _take_back(self, call_ids: Sequence[int]) -> None:
        for waiter in [self._pending.waiters[each] for each in call_ids if each in self._pending.waiters]:
            self._pending.cancel(waiter._call_id)
            waiter._settle(
                FAILED, died(self._ref, "did not run the call, which was taken back", Loss.NOT_RUN), (), None
            )
        self._channel.passing.advance()
