"""Pickles that refer to values which workers keep, and so need more care on their way than bytes do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

# The types that arrive as their value when they are a whole argument, with what makes a ref of each.
ref_makers: dict[type, Callable[[Any], Any]] = {}


class Carried:
    """A pickle that has one of these becomes a `Parcel`."""

    __slots__ = ()

    def reduce_in_parcel(self) -> tuple[Any, ...]:
        raise NotImplementedError


@dataclass(slots=True)
class Parcel:
    """Stands in for ``payload``. ``needs`` has the arguments that were refs, by position or keyword.

    One with neither is only waited for.
    """

    payload: Any
    held: Sequence[Any]
    needs: Sequence[tuple[int | str | None, Any]] = ()


def unwrap(payload: Any) -> tuple[Any, Sequence[Any]]:
    """Return the payload itself, and what has to be held for as long as that is."""
    return (payload.payload, payload.held) if type(payload) is Parcel else (payload, ())
