"""Refs that end as a future does: for a call that is an argument, and for `as_ref`."""

import asyncio
import concurrent.futures
import functools
from typing import Any

from asyncluster._caller.futures import CallFuture
from asyncluster._caller.outcomes import CANCELLED, FAILED, WithHoldings
from asyncluster._caller.refs import Ref, fail, for_call, making, new
from asyncluster._caller.waiters import Call, CallFromActor
from asyncluster._runtime import callbacks, steps
from asyncluster._serialization.parcels import ref_makers
from asyncluster._wire.calls import STORED
from asyncluster.errors import ClusterError


def for_future(call: Call | CallFuture) -> Ref:
    """Return a ref that ends as ``call`` does, whose result passes through this process."""

    ref = new()
    making[id(ref)], end = ref, functools.partial(_end_like, ref)
    if call.done():
        end(call)
    elif isinstance(call, CallFuture):
        call.add_done_callback(end)
    elif (loop := call._home) is asyncio._get_running_loop():
        ref._loop = loop
        call._watch(end)
    else:
        loop.call_soon_threadsafe(call._watch, end)
    return ref


def _end_like(ref: Ref, future: Call | concurrent.futures.Future[Any]) -> None:
    try:
        if future.cancelled():
            steps.run(ref._settle, CANCELLED, None, (), None)
        elif error := future.exception():
            fail(ref, error)
        else:
            ref._fill(future.result())
    except ClusterError as error:
        steps.run(ref._settle, FAILED, error, (), None)


class FromFuture:
    """The origin of a ref that `as_ref` has made."""

    refs = ()

    def __init__(self, future: concurrent.futures.Future[Any]) -> None:
        self._cancel, self.ref = future.cancel, for_call(self, None)
        future.add_done_callback(self._end)

    def _end(self, future: concurrent.futures.Future[Any]) -> None:
        if future.cancelled() or future.exception() or not isinstance(inner := future.result(), Ref):
            _end_like(self.ref, future)
        else:
            self._cancel = inner.cancel
            inner._watch(self._copy_outcome)

    def _copy_outcome(self, inner: Ref) -> None:
        assert inner._outcome
        inner._mark_seen()
        kind, payload, buffers = inner._outcome
        payload = inner._held[0].tag if kind == STORED else payload
        steps.run(self.ref._settle, kind, payload, WithHoldings(buffers, inner._held), None)

    def cancel(self, waiter: object) -> None:
        callbacks.users.run(self._cancel)

    def _ignore(self, *_: Any, **__: Any) -> None:
        pass

    handle = heed = read_for = _ignore


ref_makers.update(dict.fromkeys((Call, CallFromActor, CallFuture), for_future))
