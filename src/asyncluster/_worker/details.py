"""The figures for each method, and the latest exception, of incarnations that have ended."""

from asyncluster._wire.activity import Details

MAX_KEPT = 1000  # with an exception, and as many without


class EndedDetails:
    def __init__(self) -> None:
        self._kept: dict[bool, dict[tuple[str, int], Details]] = {False: {}, True: {}}

    def keep(self, job_id: str, epoch: int, details: Details) -> None:
        alike = self._kept[bool(details.failure)]
        alike[job_id, epoch] = details
        if len(alike) > MAX_KEPT:
            del alike[next(iter(alike))]

    def get(self, job_id: str, epoch: int) -> Details | None:
        return self._kept[True].get((job_id, epoch)) or self._kept[False].get((job_id, epoch))
