"""Why an actor has no process yet, in words."""

import math

from asyncluster._master.scheduler import Scheduler
from asyncluster._master.scheduler.records import ActorRecord


def why_waiting(scheduler: Scheduler, actor: ActorRecord, now: float) -> str | None:
    if actor.ended or actor.started:
        return None
    if actor.worker:
        return "its worker is getting its code, its environment and a process ready"
    return why_held(scheduler, actor, now) or scheduler.explain(actor)


def why_held(scheduler: Scheduler, actor: ActorRecord, now: float) -> str | None:
    """Return what keeps it from a worker, unless that is a lack of room."""
    if (until := scheduler.held.get(actor)) is None:
        return None
    if actor.is_missing:
        return "the master has lost touch with its worker, which may yet bring it back"
    if actor.request.lacks_arguments and not (actor.has_arguments or actor.epoch):
        return "the calls that make its arguments have not finished"
    if now < until < math.inf:
        return "it has crashed again soon after a start, so there is a pause before the next"
    if actor.gang and actor.gang not in scheduler.waiting.gangs:
        return "the rest of its gang is not ready to start"
    return None
