"""Which actors the words of a search fit."""

import re
from collections.abc import Iterable

from asyncluster._master.scheduler.records import ActorRecord

_WHOLE_ID_DIGITS = 8  # fewer would be found somewhere in many ids, so they count only at the start


class Search:
    """Every word must fit. One that is a worker's id means that worker; any other may be part of a text."""

    def __init__(self, text: str, worker_ids: Iterable[str]) -> None:
        known = {worker_id.lower() for worker_id in worker_ids}
        whole = text.strip().lower()
        words = [whole] if whole in known else whole.split()
        self._workers = [word for word in words if word in known]
        self._words = [word for word in words if word not in known]

    def __bool__(self) -> bool:
        return bool(self._workers or self._words)

    def fits(self, actor: ActorRecord, state: str, method: str | None) -> bool:
        worker, name = (actor.last_worker_id or "").lower(), (actor.request.name or "").lower()
        if any(word not in (worker, name) for word in self._workers):
            return False
        texts = [actor.request.ref.title, name, state, method or "", *(life.cause for life in actor.lives)]
        causes = actor.restart_cause, actor.ended and actor.ended.cause
        text = " ".join([*texts, *(str(cause.without_output()) for cause in causes if cause)]).lower()
        ids = actor.job_id, actor.creator.info.client_id, actor.gang.terms.leader_id if actor.gang else ""
        return all(
            word in text or _is_in_worker_id(word, worker) or any(_is_in_id(word, each) for each in ids)
            for word in self._words
        )


def _is_in_worker_id(word: str, whole: str) -> bool:
    """A number is not the beginning of a longer one."""
    return word in whole and bool(re.search(re.escape(word) + r"(?!(?<=\d)\d)", whole))


def _is_in_id(word: str, whole: str) -> bool:
    return word in whole if len(word) >= _WHOLE_ID_DIGITS else whole.startswith(word)
