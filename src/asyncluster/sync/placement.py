"""The blocking face of reservations and gangs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from asyncluster import placement as _placement
from asyncluster._runtime import io_thread
from asyncluster._runtime.type_variables import T
from asyncluster.group import Group


class Slots(_placement.SlotSequence):
    """See `asyncluster.Slots`. ``with`` releases them on leaving."""

    def release(self) -> None:
        io_thread.block(self._release())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.release()


def reserve(
    needs: Iterable[Mapping[str, Any]], *, placement: str = "pack", timeout: float | None = 300
) -> Slots:
    """See `asyncluster.reserve`."""
    listed = list(needs) if isinstance(needs, Iterator) else needs  # here, as that may run the user's code
    return Slots(io_thread.block(_placement.reserve(listed, placement=placement, timeout=timeout)))


def gang(
    cls: Callable[..., T],
    size: int,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    placement: str = "pack",
) -> Group[T]:
    """See `asyncluster.gang`. The group has the face that the class's decorator gave it."""
    while (group := io_thread.block(_placement.existing(cls, size))) is None:
        with _placement.starting(cls, size, args, kwargs, placement) as members:
            for constructed in _placement.constructions(members):
                constructed._wait()
            return _placement.unless_failed(members)
    return group
