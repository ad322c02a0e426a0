"""What a class can say to type checkers. It changes nothing at run time; markers.pyi has what it means."""


class Actor:
    """A base that makes a class the type of its async handles. Mark its plain methods with `method`."""

    __slots__ = ()


class BlockingActor:
    """A base that adds ``options`` and ``with`` to the type of a class whose handles block."""

    __slots__ = ()


def method(function, /):
    """Tell type checkers that this is called through a handle. It returns the function itself."""
    if isinstance(function, type) or not callable(function):
        raise TypeError(f"method is a bare decorator that goes directly above a def, and not on {function!r}")
    return function
