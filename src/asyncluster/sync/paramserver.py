"""The blocking face of `asyncluster.paramserver`: the same names without ``await``, from any thread.

::

    from asyncluster.sync.paramserver import listen_and_serve, send

    with listen_and_serve("127.0.0.1:6174", lambda v: {"X": v["X"] * 10}) as server:
        out = send(server.address, {"X": x}, get=["X"])
"""

import asyncio
import concurrent.futures
import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import Any, Self

from asyncluster import paramserver
from asyncluster._runtime import io_thread
from asyncluster._wire.tokens import TlsFolder
from asyncluster.paramserver._named import Named
from asyncluster.paramserver._sender import Exchange

__all__ = ["Server", "listen_and_serve", "send"]


def listen_and_serve(
    endpoint: str, function: Callable[[dict[str, Any]], Any] | None = None, **options: Any
) -> "Server":
    """See `asyncluster.paramserver.listen_and_serve`. Use it with ``with``."""
    return Server(paramserver.listen_and_serve(endpoint, function, **options))


def send(
    endpoints: str | Iterable[str],
    values: Named | None = None,
    get: Iterable[str] | None = None,
    *,
    timeout: float | timedelta | None = None,
    token: str | None = None,
    tls: TlsFolder = None,
) -> dict[str, Any]:
    """See `asyncluster.paramserver.send`. Ctrl-C withdraws it."""
    with Exchange(endpoints, values, get, timeout, token, tls) as exchange:
        io_thread.block(exchange.connect())
        exchange.check_may_block()
        exchange.post()
        io_thread.block(exchange.collect())
        return exchange.result()


class Server:
    """See `asyncluster.paramserver.Server`.

    It runs on a thread of its own: on the I/O thread, the user's function would hold up every call
    of the process, and could make none itself.
    """

    def __init__(self, inner: paramserver.Server) -> None:
        self._inner = inner
        self._pid: int | None = None
        self._started: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._leaving: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._thread = threading.Thread(target=self._run, name="asyncluster-tensor-server", daemon=True)

    def _run(self) -> None:
        try:
            # Not uvloop, which crashes a process that ends while a daemon thread still runs it.
            with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
                runner.run(self._serve())
        except BaseException as error:
            if self._started.done():
                raise
            self._started.set_exception(error)

    async def _serve(self) -> None:
        async with self._inner:
            self._started.set_result(None)
            await asyncio.wrap_future(self._leaving)

    def __enter__(self) -> Self:
        if self._pid is not None:
            raise RuntimeError("a Server can be started only once; make a new one")
        io_thread.check_may_block()
        self._pid = os.getpid()
        self._thread.start()
        try:
            self._started.result()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._pid == os.getpid():  # else this is a forked child, and the server is its parent's
            with contextlib.suppress(concurrent.futures.InvalidStateError):
                self._leaving.set_result(None)
            self._thread.join()

    def serve_forever(self) -> None:
        """Block until Ctrl-C, or until another thread leaves the ``with`` block."""
        if self._pid is None:
            raise RuntimeError("the Server has not started; enter it with `with` first")
        concurrent.futures.wait([self._leaving])

    @property
    def address(self) -> str:
        return self._inner.address

    @property
    def params(self) -> dict[str, Any]:
        return self._inner.params

    @property
    def steps(self) -> int:
        return self._inner.steps

    @property
    def optimizer(self) -> Any:
        return self._inner.optimizer

    @property
    def waiting(self) -> list[str]:
        return self._inner.waiting

    def state_dict(self) -> dict[str, Any]:
        return self._inner.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._inner.load_state_dict(state)
