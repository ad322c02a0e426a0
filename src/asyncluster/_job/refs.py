"""Refs in a job's calls: holding what callers send, fetching arguments, and storing results."""

import asyncio
import functools
from collections.abc import Callable, Sequence
from typing import Any

from asyncluster._caller import holdings, keeper, refs
from asyncluster._caller.outcomes import FAILED, Outcome, decode
from asyncluster._job.caller import Request
from asyncluster._runtime import io_thread
from asyncluster._serialization import values
from asyncluster._serialization.parcels import Parcel, unwrap
from asyncluster._wire import calls
from asyncluster._wire.frames import encode
from asyncluster._wire.keeping import MAX_INLINE_BYTES
from asyncluster.errors import ClusterError


def hold(request: Request) -> None:
    """The request holds the values for as long as it lasts."""
    assert request.extras
    request.held = holdings.find_all(request.extras[calls.TAGS])
    frame = encode((calls.HELD, 0, request.call_id, None))
    holdings.once_noted(functools.partial(request.caller.connection.send, frame))


def fetch(request: Request, loop: asyncio.AbstractEventLoop, on_fetched: Callable[[Request], object]) -> None:
    """Get the arguments that workers keep, on the I/O thread, and call back on ``loop``."""
    extras = request.extras
    assert extras

    async def fetch_one(
        key: int | str, outcome: int, payload: Any, buffers: Sequence[Any]
    ) -> tuple[Any, ...]:
        if outcome != calls.STORED:
            return key, outcome, payload, buffers
        try:
            return key, *await keeper.fetch(holdings.find(*payload))
        except ClusterError as error:
            return key, FAILED, error, ()

    async def fetch_all() -> None:
        extras[calls.VALUES] = [await fetch_one(*each) for each in extras[calls.VALUES]]
        loop.call_soon_threadsafe(on_fetched, request)

    io_thread.call_soon(lambda: keeper.fetches.spawn(fetch_all()))


def fill_in(given: Sequence[Any], args: Sequence[Any], kwargs: dict[str, Any], place: str) -> list[Any]:
    """Put the values of the arguments that were refs in their places. Returns the positional ones."""
    positional = list(args)
    for key, outcome, payload, buffers in given:
        if outcome == calls.PICKLED:
            own = [bytearray(each) if type(each) is bytes else each for each in buffers]
            payload = values.loads(payload, own or buffers, place)
        elif outcome != calls.PLAIN:
            raise decode(outcome, payload, buffers, awaited=False)[1]
        if type(key) is int:
            positional[key] = payload
        else:
            kwargs[key] = payload
    return positional


def constructor_arguments(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Wait for those that are refs. A constructor may run again, and so is given the refs themselves."""

    def value(argument: Any) -> Any:
        return argument.result() if type(argument) is refs.Ref else argument

    return [value(each) for each in args], {key: value(each) for key, each in kwargs.items()}


def prepare_reply(request: Request, outcome: int, payload: Any, buffers: Sequence[memoryview]) -> Outcome:
    """Return the reply as it is to be sent. What it refers to is safe with a worker by then."""
    is_by_ref = outcome == calls.PICKLED and request.extras and calls.BY_REF in request.extras
    if is_by_ref and values.size_of((payload, buffers)) > MAX_INLINE_BYTES:
        holding = keeper.keep_and_wait(payload, buffers)
        outcome, payload, buffers = calls.STORED, Parcel(holding.tag, [holding]), ()
    payload, held = unwrap(payload)
    if held:
        keeper.wait_until_kept(held)
        request.caller.pass_on(request.call_id, held)
    return outcome, payload, buffers
