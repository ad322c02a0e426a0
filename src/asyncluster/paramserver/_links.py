"""This process's connections to tensor servers: one to each, shared by every thread and loop.

All of this runs on the I/O thread, which outlives the senders' loops and sees a server go even
while nobody is sending.
"""

import asyncio
import itertools
import os
import socket
from collections.abc import Sequence
from typing import Any

from asyncluster._runtime import forks
from asyncluster._runtime.tasks import patiently, wake
from asyncluster._wire import sockets
from asyncluster._wire.addresses import Address
from asyncluster._wire.frames import ProtocolError
from asyncluster._wire.tokens import tls_of
from asyncluster.errors import AuthenticationError, NotConnectedError
from asyncluster.paramserver._named import Spec
from asyncluster.paramserver._packing import Packing
from asyncluster.paramserver._protocol import DROPPED, FAILURE, GOODBYE, HELLO, RESULT, ROUTE, Line

GREETING_SECONDS = 60.0  # generous, since the server's function may hold the GIL
IDLE_SECONDS = 60.0

LOST = -1  # beside the protocol's kinds of answer: none can come, and what became of the request is unknown

Answer = tuple[int, Any, Sequence[Any]]  # kind, content, buffers
_Key = tuple[Address, str, str | None]


class Link:
    """``home`` is the thread that the server runs on, and ``specs`` its parameters, if it has any."""

    home: str
    specs: dict[str, Spec] | None
    packing: Packing

    def __init__(self, key: _Key, sock: socket.socket) -> None:
        self.address = key[0]
        self._key = key
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count()
        self._expected: dict[int, asyncio.Future[Answer]] = {}
        self._used = True
        self._ending: Answer | None = None
        self.greeted: asyncio.Future[None] = self._loop.create_future()
        self.line = Line(sock, self._receive, self._closed)
        self._timer = self._loop.call_later(IDLE_SECONDS, self._close_if_idle)

    def expect(self) -> tuple[int, asyncio.Future[Answer]]:
        """Return a number for a request, and its answer. Call `forget` in the end."""
        number, answer = next(self._numbers), self._loop.create_future()
        if self._ending:
            answer.set_result(self._ending)
        else:
            self._expected[number] = answer
        self._used = True
        return number, answer

    def forget(self, number: int) -> None:
        self._expected.pop(number, None)

    def _receive(self, line: Line, message: tuple[Any, ...], buffers: Sequence[Any]) -> None:
        match message:
            case (kind, int(number), content) if kind in (RESULT, FAILURE, DROPPED):
                if answer := self._expected.pop(number, None):
                    answer.set_result((kind, content, buffers))
            case (kind, str(home), dict() | None as specs) if kind == HELLO:
                self.home, self.specs, self.packing = home, specs, Packing(specs or {})
                wake(self.greeted)
            case (kind,) if kind == GOODBYE:
                self._ending = GOODBYE, None, ()
                line.close("it has shut down")
            case _:
                raise ProtocolError("an unexpected message arrived")

    def _closed(self, line: Line) -> None:
        self._timer.cancel()
        if _links.get(self._key) is self:
            del _links[self._key]
        wake(self.greeted)
        self._ending = self._ending or (LOST, line.closed, ())
        while self._expected:
            self._expected.popitem()[1].set_result(self._ending)

    def _close_if_idle(self) -> None:
        if self._used or self._expected:
            self._used = False
            self._timer = self._loop.call_later(IDLE_SECONDS, self._close_if_idle)
        else:
            self.line.close()


class _Dialling:
    """One attempt for all who want the same server. It ends when the last of them gives up."""

    def __init__(self, key: _Key) -> None:
        self._key = key
        self._task = asyncio.create_task(self._dial())
        self._waiters = 0

    async def join(self) -> Link:
        self._waiters += 1
        try:
            return await asyncio.shield(self._task)
        finally:
            self._waiters -= 1
            if (self._task.done() or not self._waiters) and _dialling.get(self._key) is self:
                del _dialling[self._key]
                self._task.cancel()

    async def _dial(self) -> Link:
        address = self._key[0]
        try:
            link = await patiently(GREETING_SECONDS, self._greet())
        except AuthenticationError as error:
            if "TLS" in str(error):
                raise AuthenticationError(
                    str(error).replace("the cluster at", "the tensor server at")
                ) from None
            raise AuthenticationError(
                f"the tensor server at {address} has a different token; pass the same token= to "
                "listen_and_serve and to send, or set $ASYNCLUSTER_TOKEN for both"
            ) from None
        except (NotConnectedError, TimeoutError) as error:
            reason = str(error).replace("the actor is not there", "a master or a worker has that port")
            advice = "" if ";" in reason else "; check the address, and that listen_and_serve was entered"
            raise NotConnectedError(
                f"cannot reach a tensor server at {address}: {reason or 'no answer came'}{advice}"
            ) from None
        _links[self._key] = link
        return link

    async def _greet(self) -> Link:
        link = Link(self._key, (await sockets.dial(*self._key[:2], job_id=ROUTE))[0])
        try:
            await link.greeted
        except BaseException:
            link.line.close()
            raise
        if link.line.closed:
            raise NotConnectedError(link.line.closed)
        return link


_links: dict[_Key, Link] = {}
_dialling: dict[_Key, _Dialling] = {}


async def link_to(address: Address, token: str) -> Link:
    key = address, token, tls_of(token)
    if link := _links.get(key):
        link.line.read()  # the server may just have been replaced
        if not link.line.closed:
            return link
    if key not in _dialling:
        _dialling[key] = _Dialling(key)
    return await _dialling[key].join()


def _forget_in_child() -> None:
    forks.leave_alone(*_links.values(), *_dialling.values())
    _links.clear()
    _dialling.clear()


os.register_at_fork(after_in_child=_forget_in_child)
