"""A step in a pickle."""

from typing import Any


class Later:
    """Is pickled as a call, which is made when the unpickler comes to it."""

    def __init__(self, function: Any, *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call
