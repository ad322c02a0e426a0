"""``num_returns``: how a task's result is shaped where it runs, and what its caller gets at once."""

import concurrent.futures
import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import asyncluster
from asyncluster import Ref
from asyncluster.compat.ray import _generators
from asyncluster.compat.ray._refs import ObjectRef

Returns = int | str
STREAMING, DYNAMIC = "streaming", "dynamic"


def check(returns: object) -> None:
    if not (returns in (None, STREAMING, DYNAMIC) or (isinstance(returns, int) and returns >= 0)):
        raise ValueError(f"num_returns must be a number from 0 on, 'streaming' or 'dynamic', not {returns!r}")


def default_for(function: Callable[..., Any]) -> Returns:
    plain = inspect.unwrap(function)
    return STREAMING if inspect.isgeneratorfunction(plain) or inspect.isasyncgenfunction(plain) else 1


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)


def shaped(function: Callable[..., Any], returns: Returns) -> Callable[..., Any]:
    """Return what is to run in its place. For a stream, that takes its address first."""
    if returns in (0, 1) and default_for(function) == 1:
        return function
    if returns == STREAMING:
        stand_in: Any = _stream_async if is_async(function) else _stream
    else:
        stand_in = _split_async if is_async(function) else _split
    partial: Any = functools.partial(stand_in, function, returns)
    partial.__name__ = getattr(function, "__name__", "task")
    return partial  # type: ignore[no-any-return]


def _stream(function: Any, _: Returns, address: Any, /, *args: Any, **kwargs: Any) -> None:
    _generators.deliver(function(*args, **kwargs), *address)


async def _stream_async(function: Any, _: Returns, address: Any, /, *args: Any, **kwargs: Any) -> None:
    await _generators.deliver_async(function(*args, **kwargs), *address)


def _split(function: Any, returns: Returns, /, *args: Any, **kwargs: Any) -> Any:
    return _parts(function(*args, **kwargs), returns)


async def _split_async(function: Any, returns: Returns, /, *args: Any, **kwargs: Any) -> Any:
    result = function(*args, **kwargs)
    return _parts([each async for each in result] if inspect.isasyncgen(result) else await result, returns)


def _parts(result: Any, returns: Returns) -> Any:
    """Each part is a value of its own, so that whoever wants one fetches only that."""
    refs = [asyncluster.put(each) for each in result]
    if returns == DYNAMIC:
        return [ObjectRef(ref) for ref in refs]
    if returns and len(refs) != returns:
        raise ValueError(f"the task gave {len(refs)} values, and num_returns is {returns}")
    return refs[0].result() if returns == 1 else refs


def call(
    send: Callable[..., ObjectRef], returns: Returns, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Make a call to something `shaped`, and return what ``.remote`` gives."""
    if returns == STREAMING:
        return _generators.ObjectRefGenerator(lambda address: send(address, *args, **kwargs))
    whole = send(*args, **kwargs)
    if isinstance(returns, str) or returns < 2:
        return whole if returns else None
    futures: list[concurrent.futures.Future[Ref]] = [concurrent.futures.Future() for _ in range(returns)]
    parts = [
        ObjectRef(asyncluster.as_ref(each), whole._name, whole._is_method, whole.ref) for each in futures
    ]

    def share_out(ref: Ref) -> None:
        try:
            outcomes = ref.result()
        except Exception:
            outcomes = [ref] * len(futures)
        for future, outcome in zip(futures, outcomes, strict=True):
            if future.set_running_or_notify_cancel():
                future.set_result(outcome)

    whole.ref.add_done_callback(share_out)
    return parts


def with_retries(send: Callable[[], Ref], retries: int, is_worth_it: Callable[[BaseException], bool]) -> Ref:
    """Return a ref to the last attempt's outcome. ``retries`` is -1 for no limit."""
    outcome: concurrent.futures.Future[Ref] = concurrent.futures.Future()

    def attempt(left: int) -> None:
        (ref := send()).add_done_callback(lambda _: judge(ref, left))
        outcome.add_done_callback(lambda _: outcome.cancelled() and ref.cancel())

    def judge(ref: Ref, left: int) -> None:
        if outcome.cancelled():
            return
        with contextlib.suppress(asyncluster.ResourceError, concurrent.futures.CancelledError):
            if left and (error := ref.exception()) and is_worth_it(error):
                return attempt(left - 1)
        if outcome.set_running_or_notify_cancel():
            outcome.set_result(ref)

    attempt(retries)
    return asyncluster.as_ref(outcome)
