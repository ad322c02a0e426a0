"""What a lease's process has in place of an actor."""

import asyncio
from collections.abc import Callable
from typing import Any, NoReturn

from asyncluster._caller import lending, preamble
from asyncluster._serialization import values


class Functions:
    """The caller defines a function by assigning its pickle to an attribute, and calls it as a method."""

    def __init__(self, place: str) -> None:
        vars(self)["<place>"] = place

    def __setattr__(self, name: str, definition: tuple[bytes, object]) -> None:
        """The second part of a ``definition`` has what the first refers to."""
        try:
            function = values.loads(*values.unpack(definition[0]), vars(self)["<place>"])
        except Exception as error:
            function = _failing_with(error)
        else:
            preamble.share_globals(function)
        vars(self)[name] = function


def _failing_with(error: Exception) -> Callable[..., NoReturn]:
    def fail(*args: Any, **kwargs: Any) -> NoReturn:
        raise error.with_traceback(None)

    return fail


async def linger(is_told_to_end: Callable[[], bool]) -> None:
    """A lease that is given back stays for the calls and the actors that its functions have left running."""
    while lending.has_unfinished_work() and not is_told_to_end():
        await asyncio.sleep(lending.CHECK_SECONDS / 4)
