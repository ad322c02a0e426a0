"""Noticing that an actor is about to wait for something that only it could finish.

A blocking call carries the ids of the actors that cannot move until it is answered. So a cycle is
found by whoever would close it, without asking anybody.
"""

import asyncio
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from asyncluster._runtime import forks
from asyncluster._wire.messages import ActorRef, LeaseTerms
from asyncluster.status import Context

_CONFIRM_SECONDS = 0.25


@dataclass
class HostedActor:
    """The actor in this process. Each call in progress comes with the actors that are blocked on it."""

    job_id: str
    max_concurrency: int
    client_id: str
    lease: LeaseTerms | None = None  # if it runs functions
    context: Context | None = None
    ref: ActorRef | None = None
    checkpoint: Callable[[], None] | None = None  # `checkpoint_here`, while there is a state to save
    blocked_callers: tuple[str, ...] | None = None  # None unless a plain method is running
    tasks: dict[asyncio.Task[Any], tuple[str, ...]] = field(default_factory=dict)
    children: list[Any] | None = None  # collects links to the actors that its constructor creates
    waits_on_self: dict[asyncio.Task[Any], asyncio.Future[Any]] = field(default_factory=dict)


class StopHere(SystemExit):
    """The actor in this process asks to end for good."""


hosted: HostedActor | None = None


def check_blocking(job_id: str) -> tuple[str, ...]:
    """Before this thread blocks on the actor ``job_id``: return who is then stuck, or raise."""
    if hosted is None or threading.current_thread() is not threading.main_thread():
        return ()
    callers = hosted.blocked_callers
    if callers is None:
        task = _current_task()
        callers = hosted.tasks.get(task, ()) if task else ()
    stuck = (*callers, hosted.job_id)
    if job_id in stuck:
        raise _error(job_id)
    return stuck


def check_needs(refs: Sequence[Any]) -> None:
    """Before this thread blocks until these refs are done, and so the refs that their calls wait for."""
    loop = asyncio._get_running_loop()
    waiting, seen = list(refs) if hosted or loop else [], set()
    while waiting:
        if (ref := waiting.pop()) in seen or ref._outcome is not None:
            continue
        if loop and ref._loop is loop:
            raise RuntimeError(
                "blocking would stop the loop that an argument of the call needs; await that argument first"
            )
        for target in origin.refs if (origin := ref._origin) else ():
            check_blocking(target.job_id)
        seen.add(ref)
        waiting += ref._needs


def check_waiting(job_ids: list[str], spare: int) -> None:
    """Before this thread blocks until all but ``spare`` of the calls to these actors have ended."""
    stuck = check_blocking("")
    hopeless = [job_id for job_id in job_ids if job_id in stuck]
    if len(hopeless) > max(spare, 0):
        raise _error(hopeless[0])


def check_awaiting(job_id: str, waiter: asyncio.Future[Any], fail: Callable[[Exception], object]) -> None:
    """As a task awaits ``waiter``, a call to ``job_id``: ``fail`` it, now or soon, if it cannot finish."""
    if hosted is None or threading.current_thread() is not threading.main_thread():
        return
    task = _current_task()
    if hosted.blocked_callers is not None:  # a loop that a plain method runs
        if job_id in (*hosted.blocked_callers, hosted.job_id):
            fail(_error(job_id))
    elif task in hosted.tasks:
        if job_id in hosted.tasks[task]:
            fail(_error(job_id))
        elif job_id == hosted.job_id:
            _watch_slots(hosted, task, waiter, fail)


def check_stopping(job_id: str) -> None:
    """`stop` waits for every running call, which must not include the one that is waiting."""
    if hosted and job_id == hosted.job_id and _current_task() in hosted.tasks:
        raise RuntimeError(
            "a method cannot wait for its own actor to stop; use asyncio.create_task(stop(handle)) and return"
        )
    if hosted and hosted.blocked_callers is not None:
        check_blocking(job_id)


def _watch_slots(
    actor: HostedActor,
    task: asyncio.Task[Any],
    waiter: asyncio.Future[Any],
    fail: Callable[[Exception], object],
) -> None:
    def is_jammed() -> bool:
        return len(actor.waits_on_self) >= actor.max_concurrency and not waiter.done()

    def confirm() -> None:
        if is_jammed():
            actor.waits_on_self.pop(task, None)
            fail(
                RuntimeError(
                    f"deadlock: all of this actor's max_concurrency={actor.max_concurrency} running calls "
                    "are waiting for further calls to it; call the method on self, or raise the limit"
                )
            )

    actor.waits_on_self[task] = waiter
    asyncio.Future.add_done_callback(waiter, lambda _: actor.waits_on_self.pop(task, None))
    if is_jammed():  # unless a reply is on its way
        waiter.get_loop().call_later(_CONFIRM_SECONDS, confirm)


def _current_task() -> asyncio.Task[Any] | None:
    return asyncio.current_task() if asyncio._get_running_loop() else None


def _error(job_id: str) -> RuntimeError:
    whom = "itself" if hosted and job_id == hosted.job_id else "an actor that is blocked on this very call"
    return RuntimeError(
        f"deadlock: this actor would wait for {whom}; call the method on self, "
        "leave the call unawaited, or use `async def` methods and async handles"
    )


@forks.in_child
def _forget_in_child() -> None:
    global hosted
    hosted = None
