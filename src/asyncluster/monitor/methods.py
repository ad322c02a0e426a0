"""An actor's figures for each method and its latest exception, which only its workers have."""

import contextlib
from typing import Any

from asyncluster._wire import observing as o
from asyncluster._wire.activity import MethodFigures
from asyncluster._wire.inquiries import Inquirer, WorkerConnections
from asyncluster.errors import NotConnectedError

_MAX_LIVES = 8  # that are asked for an exception


async def describe(inquirer: Inquirer, job_id: str) -> dict[str, Any]:
    """The figures are those of its latest life. The exception may be from one before."""
    history = await inquirer.history(job_id)
    lives = [life for life in history.lives if life.worker_id][-_MAX_LIVES:]
    found: dict[str, Any] = {"methods": [], "exception": None, "trouble": None}
    with contextlib.closing(WorkerConnections(inquirer)) as workers:
        for life in reversed(lives):
            question, trouble = o.DetailsQuery(job_id, life.epoch), "its worker no longer keeps them"
            try:
                report = await workers.ask(life.worker_id, history.addresses, question, o.DetailsReport)
            except NotConnectedError as error:
                report, trouble = o.DetailsReport(known=False), str(error)
            if life is lives[-1]:
                found["methods"] = [MethodFigures(*each)._asdict() for each in report.methods]
                found["trouble"] = None if report.known else trouble
            if report.failure:
                earlier_life = None if life is lives[-1] else life.number
                found["exception"] = {
                    "text": report.failure,
                    "age": report.failure_seconds,
                    "life": earlier_life,
                }
                break
    return found
