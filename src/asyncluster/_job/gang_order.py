"""The shell around `Turns`: passing the turn on, and what becomes of calls when a member has finished."""

import asyncio
import math
from collections.abc import Awaitable, Callable

from asyncluster._job.circle import Circle
from asyncluster._job.turns import Turns
from asyncluster._runtime import io_thread
from asyncluster._runtime.lock import locked
from asyncluster._wire import ganging as g
from asyncluster._wire import messages as m
from asyncluster._wire.causes import Code, because

LEFT_BEHIND_SECONDS = 5.0  # for a member to end a call that another, which has finished, failed or never ran

_SAVE = ""  # in place of a caller who wants the turn


class Order:
    """``wake``, from any thread, has the main thread try its waiting calls again."""

    def __init__(self, circle: Circle, wake: Callable[[], object]) -> None:
        self.count = 0  # of the calls that have started in this incarnation
        self._limit: float = math.inf  # the count at which another member has finished
        self._circle, self._wake, self._turns = circle, wake, Turns()
        self._has_finished = False
        # The leader's
        self._wanted: dict[str, None] = {}
        self._holder = _SAVE
        self._is_passing = False  # until the new holder has had a call, so that each gets one
        circle.listen(self._hear, g.Freeze, g.Turn, g.Finished)

    @property
    def is_over(self) -> bool:
        return self.count >= self._limit

    @locked
    def take_save(self) -> bool:
        """Return whether it is time for a timed checkpoint, which is then to be taken."""
        if is_due := self._turns.is_save_due:
            self._turns.saved()
        return is_due

    @locked
    def start(self, caller: str, number: int) -> bool:
        may_start = self._turns.start(caller, number)
        self.count += may_start
        if not self._circle.rank:
            if may_start:  # it may have asked, and then been let go on in its old turn
                self._wanted.pop(caller, None)
            if may_start and caller == self._holder and self._is_passing:
                self._is_passing = False
                self._pass_on_soon()
            elif not (may_start or (caller == self._holder and self._is_passing)):
                self._want(caller)
        return may_start

    def ask_for_save(self) -> None:
        """On the leader."""
        self._want(_SAVE)

    def finish(self, *, has_failed: bool) -> None:
        self._has_finished = True
        self._circle.tell(0, g.Finished(self._circle.rank, self.count, has_failed))

    @locked
    def _want(self, caller: str) -> None:
        self._wanted[caller] = None
        self._pass_on_soon()

    def _pass_on_soon(self) -> None:
        if self._wanted and not self._is_passing:
            self._is_passing, self._holder = True, _SAVE
            io_thread.call_soon(lambda: self._circle.tasks.spawn(self._pass_on()))

    async def _pass_on(self) -> None:
        circle = self._circle
        reached = await asyncio.gather(
            *(circle.ask(rank, g.Freeze(), g.Reached) for rank in range(circle.size))
        )
        self._announce(max(each.number for each in reached if each))

    @locked
    def _announce(self, through: int) -> None:
        saves = self._wanted.pop(_SAVE, False) is None
        self._holder = next(iter(self._wanted), _SAVE)
        self._wanted.pop(self._holder, None)
        self._is_passing = self._holder != _SAVE
        self._circle.tell_all(g.Turn(through, self._holder, saves))

    @locked
    def _hear(self, rank: int, message: m.Message) -> Awaitable[m.Answer] | None:
        match message:
            case g.Freeze():
                return _answer(g.Reached(self._turns.freeze()))
            case g.Turn(through, caller, saves):
                self._turns.pass_on(through, caller, saves=saves)
            case g.Finished(_, count, has_failed):
                for other in () if self._circle.rank else range(1, self._circle.size):
                    self._circle.tell(other, message)
                self._limit = min(self._limit, count)
                if has_failed or self.count > count:
                    io_thread.loop().call_later(LEFT_BEHIND_SECONDS, self._give_up, message.rank)
        self._wake()
        return None

    def _give_up(self, rank: int) -> None:
        if not self._has_finished:
            self._circle.give_up(because(Code.LEFT_BEHIND, rank))


async def _answer(answer: m.Answer) -> m.Answer:
    return answer
