"""Timing the calls that are part of a timeline. See `_caller.tracing`."""

from collections.abc import Callable, Coroutine
from time import monotonic
from types import CoroutineType
from typing import Any

from asyncluster._caller import tracing
from asyncluster._job.caller import Request
from asyncluster._wire import calls


def timed(
    request: Request, free: float, function: Callable[..., object], /, *args: Any, **kwargs: Any
) -> object:
    """Call ``function``, and leave with the caller what the reply is to bring it."""
    assert request.extras
    tracing.begin(timeline_id := request.extras[calls.TRACE][0])
    token, began = tracing.serving.set(timeline_id), monotonic()
    try:
        result = function(*args, **kwargs)
    except BaseException:
        _end(request, free, began, True)
        raise
    finally:
        tracing.serving.reset(token)
    if type(result) is CoroutineType:
        return _timed_await(request, free, began, timeline_id, result)
    _end(request, free, began, False)
    return result


async def _timed_await(
    request: Request, free: float, began: float, timeline_id: int, coroutine: Coroutine[Any, Any, object]
) -> object:
    tracing.serving.set(timeline_id)  # in the task's own context
    has_failed = True
    try:
        result, has_failed = await coroutine, False
        return result
    finally:
        _end(request, free, began, has_failed)


def _end(request: Request, free: float, began: float, has_failed: bool) -> None:
    assert request.extras
    timeline_id, made = request.extras[calls.TRACE]
    inner = []
    if kept := tracing.records.get(timeline_id):
        inner = kept[:]
        del kept[: len(inner)]  # another thread may be adding
    times = tracing.process, request.name, made, free, began, monotonic(), has_failed
    request.caller.reply_extras[request.call_id] = {calls.TRACE: (timeline_id, times, inner)}
