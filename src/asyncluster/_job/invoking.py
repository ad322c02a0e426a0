"""Carrying out one request on the actor, and making a reply of what that gives."""

from collections.abc import Sequence
from types import BuiltinMethodType, MethodType, ModuleType
from typing import Any

from asyncluster._job import generators
from asyncluster._job.caller import Request
from asyncluster._serialization import values
from asyncluster._wire import calls


def invoke(instance: Any, request: Request, place: str) -> object:
    """Return the result, or a coroutine for it. ``place`` is for error messages."""
    operation, name, payload, streams = (
        request.operation,
        request.name,
        request.payload,
        request.caller.streams,
    )
    if operation == calls.PING:
        return None
    if operation == calls.GET:
        return getattr(instance, name)
    if operation == calls.NEXT:
        return streams[payload[0]].next() if payload[0] in streams else generators.LOST
    if operation == calls.CLOSE:
        return streams.pop(payload[0]).close() if payload[0] in streams else None
    args, kwargs = (payload, {}) if type(payload) is tuple else values.loads(payload, request.buffers, place)
    if operation == calls.SET:
        setattr(instance, name, *args)
        return None
    return getattr(instance, name)(*args, **kwargs)


def make_reply(request: Request, result: object) -> tuple[int, object, Sequence[memoryview]]:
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
        request.caller.streams[request.call_id] = generators.Source(result)
        return calls.STREAM, (request.call_id, request.name), ()
    return calls.PICKLED, *values.dumps(result, (request.caller.classes,), _name_result)


def _name_result(result: object) -> dict[str, object]:
    return {"result": result}


def _is_bound_method(value: Any) -> bool:
    is_method = type(value) in (MethodType, BuiltinMethodType)
    return is_method and not isinstance(value.__self__, ModuleType | None)
