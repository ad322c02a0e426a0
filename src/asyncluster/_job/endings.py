"""Why a job ends."""

from dataclasses import dataclass

from asyncluster._wire import messages as m


@dataclass(frozen=True)
class Ending:
    """``code`` is the exit code after a failure, and None at a graceful end. ``kind`` is as in `Ended`."""

    cause: str
    code: int | None = None
    kind: str = m.DIED
