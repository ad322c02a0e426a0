"""Deciding where actors run: reservations, gangs, and what an actor knows of its own place."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from asyncluster._caller import classes, deadlock, handles, slots
from asyncluster._caller.classes import RemoteClass
from asyncluster._caller.futures import CallFuture
from asyncluster._caller.options import Options
from asyncluster._caller.slots import Slot
from asyncluster._runtime import checks, io_thread
from asyncluster._runtime.type_variables import T
from asyncluster._wire.causes import Code, because
from asyncluster.actor import get_actor
from asyncluster.errors import ActorDiedError
from asyncluster.group import Group
from asyncluster.status import Context

__all__ = ["Slot", "Slots", "context", "gang", "reserve"]

MAX_MEMBERS = 2048

_PLACEMENTS = "pack", "spread", "one_machine", "one_per_machine"
_NEEDS = "n_cpu", "n_gpu", "resources"


class SlotSequence(Sequence[Slot]):
    def __init__(self, reserved: Iterable[Slot]) -> None:
        self._slots = tuple(reserved)
        self._is_released = False

    def __repr__(self) -> str:
        return f"<Slots {list(self._slots)}>"

    def __len__(self) -> int:
        return len(self._slots)

    def __getitem__(self, index: Any) -> Any:
        return self._slots[index]

    async def _release(self) -> None:
        if not self._is_released:
            await io_thread.run(slots.release([slot.slot_id for slot in self]))
            self._is_released = True


class Slots(SlotSequence):
    """What `reserve` gives: a `Slot` for each need. ``async with`` releases them on leaving."""

    async def release(self) -> None:
        """End what runs in the slots, and return when their resources are free."""
        await self._release()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.release()


async def reserve(
    needs: Iterable[Mapping[str, Any]], *, placement: str = "pack", timeout: float | None = 300
) -> Slots:
    """Hold resources for actors and functions, all or nothing, until their release or this process's end.

    Each need is a dict of ``n_cpu=1``, ``n_gpu=0`` and ``resources``. ``placement`` is ``"pack"`` (on few
    machines), ``"spread"`` (on many), ``"one_machine"`` or ``"one_per_machine"``. Raises `ResourceError` if
    there is no room within ``timeout`` seconds.
    """
    if isinstance(needs, Mapping) or not isinstance(needs, Iterable):
        raise TypeError(f"reserve takes a list of needs, as in [{{'n_gpu': 1}}] * 4, not {needs!r:.200}")
    checked = []
    for need in needs:
        if not isinstance(need, Mapping) or need.keys() - _NEEDS:
            raise TypeError(f"a need is a dict of n_cpu, n_gpu and resources, not {need!r:.200}")
        checked.append(Options().updated(need))
        _check_size("the number of needs", len(checked))
    _check_size("the number of needs", len(checked))
    seconds = checks.seconds("timeout", timeout)
    return Slots(await io_thread.run(slots.reserve(checked, _check_placement(placement), seconds)))


async def gang(
    cls: Callable[..., T],
    size: int,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    placement: str = "pack",
) -> Group[T]:
    """Return a `Group` of ``size`` actors that are placed, checkpointed, restarted and ended as one.

    Each has torchrun's environment variables. The class's ``name``, ``max_restarts``, ``checkpoint_every``,
    ``restore`` and ``retry_calls`` apply to the whole, and ``placement`` is as for `reserve`.
    """
    while (group := await existing(cls, size)) is None:
        with starting(cls, size, args, kwargs, placement) as members:
            for constructed in constructions(members):
                await constructed.signal()
            return unless_failed(members)
    return group


async def existing(cls: object, size: int) -> Group | None:
    """Return the gang that ``get_if_exists`` leads to, if any."""
    if not isinstance(cls, RemoteClass):
        raise TypeError(f"gang takes a decorated class, as in gang(remote_class(Cls), 4), not {cls!r:.200}")
    (options := cls._asyncluster_options).check_together()
    if options.counted:
        raise ValueError("a gang cannot be counted; leave that option out, and stop the gang when it is done")
    with contextlib.suppress(LookupError):
        if options.get_if_exists and options.name:
            if not isinstance(found := await get_actor(options.name), Group):
                raise TypeError(
                    f"{options.name!r} is the name of {found!r}, which is no gang; choose another"
                )
            if len(found) != size:
                raise ValueError(
                    f"the gang {options.name!r} has {len(found)} members, not {size}; stop it first"
                )
            return found
    return None


@contextlib.contextmanager
def starting(
    cls: Any, size: int, args: Sequence[Any], kwargs: Mapping[str, Any] | None, placement: str
) -> Iterator[Group]:
    """Create the members, for the block to wait for. It ends quietly if another has just taken the name."""
    if not isinstance(args, tuple | list) or not isinstance(kwargs, Mapping | None):
        raise TypeError(
            "args is a tuple and kwargs a dict of the constructor's arguments, as in args=(config,)"
        )
    shape = _check_size("a gang's size", size), _check_placement(placement)
    options, face = cls._asyncluster_options, cls._asyncluster_face
    members = classes.create(classes.plain_class(cls), options, face, args, kwargs or {}, shape)
    try:
        yield Group(members)
    except BaseException:
        death = handles.link_of(members[0]).death
        if not (options.get_if_exists and death and death.code is Code.NAME_TAKEN):
            list(handles.end(members, because(Code.INTERRUPTED), graceful=False))
            raise


def constructions(members: Group) -> list[CallFuture]:
    found = [constructed for member in members if (constructed := handles.link_of(member).constructed)]
    for constructed in found:
        constructed._mark_seen()
    return found


def unless_failed(members: Group) -> Group:
    """Raise the exception of a constructor, rather than the end that it has brought to the others."""
    if errors := [error for each in constructions(members) if (error := each.exception())]:
        raise next((error for error in errors if not isinstance(error, ActorDiedError)), errors[0])
    return members


def context() -> Context:
    """Inside an actor or a function: return where it is running."""
    if deadlock.hosted is None or deadlock.hosted.context is None:
        raise RuntimeError("context() is for code in an actor or a function; from outside, use info(actor)")
    return deadlock.hosted.context


def _check_size(what: str, size: int) -> int:
    if (count := checks.count(what, size)) > MAX_MEMBERS:
        raise ValueError(f"{what} may be at most {MAX_MEMBERS:,}")
    return count


def _check_placement(placement: str) -> str:
    if placement not in _PLACEMENTS:
        raise ValueError(f"placement must be one of {', '.join(map(repr, _PLACEMENTS))}, not {placement!r}")
    return placement
