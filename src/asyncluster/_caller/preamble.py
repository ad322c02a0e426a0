"""What an actor's process does before its class arrives: take over its creator's logging, and run ``setup``.

The preamble is the first thing in the constructor's pickle, and acts as it is unpickled. So ``setup``
shares the script's globals with the class, and runs before anything that the class needs is imported.
"""

import inspect
from collections.abc import Callable

from asyncluster._caller.membership import Membership, inherited
from asyncluster._runtime import log_settings
from asyncluster._serialization import values
from asyncluster._serialization.later import Later

Setup = Callable[[], object]

library_setups: dict[str, bytes] = {}  # from `add_setup`, packed
_setup_globals: dict[str, object] = {}


def pack_setup(setup: object) -> bytes:
    """Return it as the processes that this one starts will get it, or raise."""
    if not callable(setup):
        raise TypeError(f"setup must be a function, not {setup!r}; pass it without calling it")
    if inspect.iscoroutinefunction(setup):
        raise TypeError("setup runs before there is a loop, and cannot be `async def`")
    return values.pack(values.dumps(setup, (), lambda value: {"setup": value}))


def make(membership: Membership) -> list[Later]:
    steps = [Later(log_settings.apply, log_settings.capture())]
    if membership.post_mortem:
        steps.append(Later(_stop_at_failures))
    steps += [Later(_run_library_setup, name, packed) for name, packed in library_setups.items()]
    if packed := membership.packed_setup:
        steps.append(Later(_run_setup, membership.setup, packed))
    return steps


def _stop_at_failures() -> None:
    if membership := inherited():
        membership.post_mortem = True


def _run_library_setup(name: str, packed: bytes) -> None:
    library_setups[name] = packed
    _call(values.loads(*values.unpack(packed)))


def _call(setup: Setup) -> None:
    try:
        setup()
    except Exception as error:
        raise values.Verbatim(error) from None


def _run_setup(setup: Setup | None, packed: bytes) -> None:
    """Its own actors get the packed one: by then, the other's globals may hold what cannot be sent."""
    membership = inherited()
    assert membership
    membership.packed_setup = packed
    setup = setup or values.loads(*values.unpack(packed))
    _call(setup)
    if getattr(setup, "__module__", None) == "__main__":
        _setup_globals.update(getattr(setup, "__globals__", {}))


def share_globals(function: object) -> None:
    """A script's function comes in a pickle of its own, and so is given what ``setup`` has set."""
    if getattr(function, "__module__", None) == "__main__" and (
        space := getattr(function, "__globals__", None)
    ):
        space.update({name: _setup_globals[name] for name in space.keys() & _setup_globals.keys()})
