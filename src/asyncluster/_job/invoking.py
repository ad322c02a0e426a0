"""Carrying out one request on the actor, and making a reply of what that gives."""

from collections.abc import Callable, Sequence
from types import BuiltinMethodType, MethodType, ModuleType
from typing import Any

from asyncluster._job import generators, refs
from asyncluster._job.caller import Request
from asyncluster._serialization import values
from asyncluster._serialization.parcels import Parcel
from asyncluster._wire import calls


def prepare(instance: Any, request: Request, place: str) -> tuple[Callable[..., object], Any, dict[str, Any]]:
    """Return what to call, and its arguments. That gives the result, or a coroutine for it."""
    operation, name, payload = request.operation, request.name, request.payload
    if operation in (calls.CALL, calls.SET):
        args, kwargs = (
            (payload, {}) if type(payload) is tuple else values.loads(payload, request.buffers, place)
        )
        if request.extras and calls.VALUES in request.extras:
            args = refs.fill_in(request.extras.pop(calls.VALUES), args, kwargs, place)
        return (
            (getattr(instance, name), args, kwargs)
            if operation == calls.CALL
            else (setattr, (instance, name, *args), {})
        )
    return _perform, (instance, request), {}


def _perform(instance: Any, request: Request) -> object:
    operation, payload, streams = request.operation, request.payload, request.caller.streams
    if operation == calls.GET:
        return getattr(instance, request.name)
    if operation == calls.NEXT:
        return streams[payload[0]].next() if payload[0] in streams else generators.LOST
    if operation == calls.CLOSE:
        return streams.pop(payload[0]).close() if payload[0] in streams else None
    return None


def make_reply(
    request: Request, result: object, may_stream: bool
) -> tuple[int, object, Sequence[memoryview]]:
    """Return the outcome, the payload and the buffers. A generator is kept for its caller to read from."""
    if values.is_plain(result):
        return calls.PLAIN, result, ()
    if result is generators.EXHAUSTED:
        return calls.EXHAUSTED, None, ()
    if result is generators.LOST:
        return calls.REFUSED, f"was restarted or cut off, which ended the stream from {request.name}", ()
    if request.operation == calls.GET and _is_bound_method(result):
        return calls.METHOD, None, ()
    if request.operation == calls.CALL and isinstance(result, generators.KINDS):
        if not may_stream or (request.extras and calls.BY_REF in request.extras):
            raise TypeError(
                f"`{request.name}` gave a generator, which only a plain call to an actor reads; return a list"
            )
        request.caller.streams[request.call_id] = generators.Source(result)
        return calls.STREAM, (request.call_id, request.name), ()
    # What a ref gives may be read by anybody, and so has to name no class by its id.
    is_by_ref = request.extras and calls.BY_REF in request.extras
    payload, buffers = values.dumps(result, () if is_by_ref else (request.caller.classes,), _name_result)
    if is_by_ref or type(payload) is Parcel:
        return refs.prepare_reply(request, calls.PICKLED, payload, buffers)
    return calls.PICKLED, payload, buffers


def _name_result(result: object) -> dict[str, object]:
    return {"result": result}


def _is_bound_method(value: Any) -> bool:
    is_method = type(value) in (MethodType, BuiltinMethodType)
    return is_method and not isinstance(value.__self__, ModuleType | None)
