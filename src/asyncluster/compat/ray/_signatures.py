"""Refusing wrong arguments as the call is made, at the cost of a set lookup."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any


class Signature:
    """``counts`` has the numbers of positional arguments that have been found right by themselves."""

    def __init__(self, function: Callable[..., Any] | None, *, skips_self: bool = False) -> None:
        self.counts: set[int] = set()
        self._shapes: set[tuple[Any, ...]] = set()
        self._signature: inspect.Signature | None = None
        self._before = (None,) if skips_self else ()
        if function:
            with contextlib.suppress(ValueError):  # it is written in C
                self._signature = inspect.signature(function)

    def check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (shape := (len(args), *kwargs)) not in self._shapes:
            if self._signature:
                self._signature.bind(*self._before, *args, **kwargs)
            self._shapes.add(shape)
        if not kwargs:
            self.counts.add(len(args))
