"""The two things that a server can do with requests: run a function, or train in rounds.

A request is in a handler's hands until it is answered, and is answered once.
"""

import asyncio
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from asyncluster._runtime.tasks import FairTimer, Tasks, logger
from asyncluster._serialization.failures import encode_failure
from asyncluster._serialization.parcels import unwrap
from asyncluster._serialization.values import Encoded
from asyncluster._wire.buffers import Broadcast, check_received
from asyncluster._wire.peer import Peer
from asyncluster.paramserver import _named
from asyncluster.paramserver._parameters import Parameters
from asyncluster.paramserver._protocol import PACKED, SendDropped, SendEnded, SendFailed, SendResult

WARNING_SECONDS = 10.0


@dataclass(eq=False)
class Request:
    peer: Peer
    number: int
    get: tuple[str, ...] | None
    who: str
    values: Any = None  # a dict, the bytes of packed gradients, or None to only read
    task: asyncio.Task[None] | None = None


class Handler(ABC):
    origin = "the tensor server"  # with its address, once it has one

    def __init__(self) -> None:
        self._in_hand: dict[tuple[Peer, int], Request] = {}  # oldest first

    @abstractmethod
    def _begin(self, request: Request) -> None: ...

    @abstractmethod
    async def finish(self) -> None:
        """Answer every request in hand that can still be answered."""

    def _drop(self, request: Request) -> None:
        self._answer(request, SendDropped, ("", ()))

    def take(self, request: Request, payload: Any, buffers: Sequence[Any]) -> None:
        self._in_hand[request.peer, request.number] = request
        try:
            check_received(buffers, f"in {self.origin}")
            if payload == PACKED:
                (request.values,) = buffers
            elif payload is not None or buffers:
                request.values = _named.decode(payload, buffers, f"in {self.origin}")
            self._begin(request)
        except Exception as error:
            self._fail(request, error)

    def withdraw(self, peer: Peer, number: int) -> None:
        if request := self._in_hand.get((peer, number)):
            self._drop(request)

    def withdraw_all(self, peer: Peer) -> None:
        for key in [key for key in self._in_hand if key[0] is peer]:
            self.withdraw(*key)

    def _holds(self, request: Request) -> bool:
        return (request.peer, request.number) in self._in_hand

    def _answer(self, request: Request, kind: type[SendEnded], content: Encoded) -> None:
        if self._in_hand.pop((request.peer, request.number), None):
            request.peer.send(kind(content[0]), content[1], number=-request.number)
            request.values = None

    def _fail(self, request: Request, error: BaseException) -> None:
        failure, buffers = encode_failure(error, self.origin)
        self._answer(request, SendFailed, (unwrap(failure)[0], buffers))


class Function(Handler):
    """Plain functions run to their end, one at a time; async ones interleave at their awaits."""

    def __init__(self, function: Callable[[dict[str, Any]], Any]) -> None:
        super().__init__()
        self._function = function
        self._tasks = Tasks()

    def _begin(self, request: Request) -> None:
        request.task = self._tasks.spawn(self._run(request))

    def _drop(self, request: Request) -> None:
        super()._drop(request)
        if request.task:
            request.task.cancel()

    async def _run(self, request: Request) -> None:
        request.peer.read()  # its sender may have given up while an earlier request ran
        if not self._holds(request):
            return
        try:
            result = self._function({} if request.values is None else request.values)
            if inspect.isawaitable(result):
                result = await result
            named = {} if result is None else _named.as_dict("the function's result", result)
            if request.get is not None:
                _named.check_names(request.get, named, "the function's result")
                named = {name: named[name] for name in request.get}
            self._answer(request, SendResult, _named.encode(named))
        except BaseException as error:
            if self._holds(request):
                self._fail(request, error)
            if isinstance(error, KeyboardInterrupt | GeneratorExit | asyncio.CancelledError):
                raise

    async def finish(self) -> None:
        try:
            if tasks := [request.task for request in self._in_hand.values() if request.task]:
                await asyncio.wait(tasks)
        finally:
            await self._tasks.close()


class Rounds(Handler):
    """Between turns of the loop, the requests in hand are the gradients that wait for a step."""

    def __init__(self, parameters: Parameters, fan_in: int, timeout: float | None) -> None:
        super().__init__()
        self._parameters = parameters
        self._fan_in = fan_in
        self._timeout = timeout
        self._timers: list[FairTimer] = []

    @property
    def waiting(self) -> list[str]:
        return [request.who for request in list(self._in_hand.values()) if request.values is not None]

    def _begin(self, request: Request) -> None:
        specs = self._parameters.specs
        _named.check_names(request.get or (), specs, self.origin)
        if request.values is None:
            self._reply([request])
            return
        if isinstance(request.values, dict):
            _named.check_names(request.values, specs, self.origin)
            for name, gradient in request.values.items():
                _named.fit_gradient(name, gradient, specs[name])
        elif len(request.values) != self._parameters.packing.size:
            raise ValueError(f"packed gradients of {len(request.values)} bytes do not fit {self.origin}")
        asyncio.get_running_loop().call_soon(self._advance)

    def _drop(self, request: Request) -> None:
        self._answer(request, SendDropped, (self._describe(), ()))
        if not self._in_hand:
            self._stop_timers()

    def _advance(self) -> None:
        """Step if the round is full. It is called once for each send, so no full round is left over."""
        if len(self._in_hand) >= self._fan_in:
            # Whoever has left by now must not be counted, though the loop may not have told us yet.
            asked: set[Peer] = set()
            while unasked := {request.peer for request in self._round()} - asked:
                asked |= unasked
                for peer in unasked:
                    peer.read()
        if len(self._in_hand) >= self._fan_in:
            self._stop_timers()
            self._step(list(self._round()))
        if self._in_hand and not self._timers:
            self._timers.append(FairTimer(WARNING_SECONDS, self._warn))
            if self._timeout is not None:
                self._timers.append(FairTimer(self._timeout, self._time_out))

    def _round(self) -> Iterator[Request]:
        return islice(self._in_hand.values(), self._fan_in)

    def _step(self, requests: list[Request]) -> None:
        try:
            self._parameters.step([request.values for request in requests])
            for request in requests:
                request.values = None  # lets the sender's shared memory go before the sender goes on
            self._reply(requests)
        except BaseException as error:
            for request in requests:
                self._fail(request, error)
            if isinstance(error, KeyboardInterrupt):
                raise

    def _reply(self, requests: list[Request]) -> None:
        values = self._parameters.values
        with self._parameters.lock:
            for get in dict.fromkeys(request.get for request in requests):
                payload, buffers = _named.encode(
                    values if get is None else {name: values[name] for name in get}
                )
                content = payload, Broadcast(buffers)
                for request in requests:
                    if request.get == get:
                        self._answer(request, SendResult, content)

    def _describe(self) -> str:
        waiting = self.waiting
        return (
            f"step {self._parameters.steps + 1} has {len(waiting)} of the {self._fan_in} sends "
            f"that it needs, from {', '.join(waiting)}"
        )

    def _warn(self) -> None:
        logger.warning("%s is still waiting after %g s: %s", self.origin, WARNING_SECONDS, self._describe())

    def _time_out(self) -> None:
        self._stop_timers()
        if len(self._in_hand) < self._fan_in:
            why = self._describe()
            for request in list(self._in_hand.values()):
                self._answer(request, SendDropped, (why, ()))

    def _stop_timers(self) -> None:
        while self._timers:
            self._timers.pop().cancel()

    async def finish(self) -> None:
        while len(self._in_hand) >= self._fan_in:
            self._advance()
        self._stop_timers()
