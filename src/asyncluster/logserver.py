"""A worker's log server, and the way that it and the monitor serve HTTP. A job's id is the key to its log."""

import asyncio
import codecs
import contextlib
import functools
import json
import logging
import re
import socket
from collections.abc import AsyncIterator, Callable
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from asyncluster._runtime import forks
from asyncluster._runtime.tasks import FairTimer, Tasks, logger, off_loop
from asyncluster._wire import error_page, sockets, tls
from asyncluster._wire.inquiries import ReadLog, find_tail, read_range
from asyncluster._wire.tokens import Credentials
from asyncluster._worker.logs import Logs
from asyncluster.errors import ClusterError

DEFAULT_LINES = 500
MAX_LINES = 1_000_000
MAX_TAIL_BYTES = 4 << 20
MAX_CONNECTIONS = 512
SILENCE_SECONDS = 10.0  # for a new connection to make its request
STALL_SECONDS = 60.0  # for a reader to take the next piece of an answer
PING_SECONDS = 15.0  # proxies close a connection that stays silent
_POLL_SECONDS = 0.1
_EVENT_BYTES = 128 << 10
_NO_SUCH_PAGE = "there is no page at this address; check the link that led here"
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        f"default-src 'self'; style-src 'self' {error_page.STYLE_SOURCE}; "
        "base-uri 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}

# What a visitor gets wrong is answered, and is not worth a traceback in the output of somebody's script.
_logger = logging.getLogger("asyncluster.http")
_logger.addFilter(
    lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
)


async def serve(sock: socket.socket, credentials: Credentials, logs: Logs) -> None:
    routes = _LogRoutes(logs)
    await serve_routes(
        sock,
        credentials,
        [
            web.get("/get-log", routes.tail),
            web.get("/download-log", routes.download, allow_head=False),
            web.get("/stream-log", routes.stream, allow_head=False),
        ],
    )


def refusal(message: str, kind: type[web.HTTPError] = web.HTTPBadRequest, **options: Any) -> web.HTTPError:
    return kind(text=json.dumps({"message": message}), content_type="application/json", **options)


def job_id_of(request: web.Request) -> str:
    if not re.fullmatch("[0-9a-f]{32}", job_id := request.query.get("job_id", "")):
        raise refusal("give job_id, the 32 hex digits that info(actor) and /get-jobs report")
    return job_id


def wants_page(request: web.Request) -> bool:
    return "text/html" in request.headers.get("Accept", "")


class _LogRoutes:
    def __init__(self, logs: Logs) -> None:
        self._logs = logs

    async def tail(self, request: web.Request) -> web.Response:
        read = self._log(request)
        start, end = await find_tail(read, lines_of(request), MAX_TAIL_BYTES)
        data = b"".join([part async for part in read_range(read, start, end)])
        message = f"cut to its last {MAX_TAIL_BYTES >> 20} MiB" if end - start == MAX_TAIL_BYTES else "ok"
        text = await off_loop(
            lambda: json.dumps({"message": message, "log": data.decode("utf-8", "replace")})
        )
        return web.json_response(text=text)

    async def download(self, request: web.Request) -> web.StreamResponse:
        read = self._log(request)
        state = await read(0, 0)
        response = await begin(request, "text/plain", f"{job_id_of(request)}.log")
        async for data in read_range(read, state.start, state.end):
            await write(response, data)
        return response

    async def stream(self, request: web.Request) -> web.StreamResponse:
        """Each event's data is JSON, since the format has no way to carry a carriage return."""
        read = self._log(request)
        if re.fullmatch("[0-9]{1,18}", resume := request.headers.get("Last-Event-ID", "")):
            offset = int(resume)
        else:
            offset, _ = await find_tail(read, lines_of(request), MAX_TAIL_BYTES)
        response = await begin(request, "text/event-stream")
        async for event in self._events(read, offset):
            await write(response, event.encode())
        return response

    async def _events(self, read: ReadLog, offset: int) -> AsyncIterator[str]:
        decoder, idle = codecs.getincrementaldecoder("utf-8")("replace"), 0.0
        while (piece := await read(offset, _EVENT_BYTES)).known:
            if piece.offset > offset:
                decoder.reset()
                yield f"event: gap\ndata: {piece.offset - offset}\n\n"
            offset = piece.offset + len(piece.data)
            is_last = not piece.live and not piece.data
            if text := decoder.decode(piece.data, is_last):
                yield f"id: {offset - len(decoder.getstate()[0])}\ndata: {json.dumps(text)}\n\n"
            if is_last:
                break
            if not piece.data:
                await asyncio.sleep(_POLL_SECONDS)
            idle = 0.0 if text else idle + _POLL_SECONDS
            if idle > PING_SECONDS:
                idle = 0.0
                yield ": still here\n\n"
        yield "event: end\ndata: null\n\n"

    def _log(self, request: web.Request) -> ReadLog:
        if not self._logs.get(job_id := job_id_of(request)):
            raise refusal(
                "no log is kept here for that job_id: the job ran elsewhere, or its log was dropped"
            )
        return functools.partial(self._logs.read, job_id)


def lines_of(request: web.Request) -> int:
    text = request.query.get("lines", str(DEFAULT_LINES))
    if not re.fullmatch("[0-9]{1,9}", text) or int(text) > MAX_LINES:
        raise refusal(f"lines must be a whole number from 0 to {MAX_LINES}; /download-log gives them all")
    return int(text)


async def begin(request: web.Request, content_type: str, filename: str | None = None) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": f"{content_type}; charset=utf-8"})
    if filename:
        response.headers["Content-Disposition"] = f'attachment; filename="{filename}"'
    await response.prepare(request)
    return response


async def write(response: web.StreamResponse, data: bytes) -> None:
    async with asyncio.timeout(STALL_SECONDS):
        await response.write(data)


async def serve_routes(sock: socket.socket, credentials: Credentials, routes: list[web.RouteDef]) -> None:
    """Serve on a listening socket until cancelled, with HTTPS if the credentials have TLS."""
    acceptor = _Acceptor(credentials.tls)
    app = web.Application(middlewares=[_errors_as_pages, acceptor.attend])
    app.add_routes(routes)
    app.on_response_prepare.append(_add_headers)
    runner = web.AppRunner(
        app,
        handler_cancellation=True,
        access_log=None,
        logger=_logger,
        keepalive_timeout=STALL_SECONDS,
        shutdown_timeout=0.1,
    )
    await runner.setup()
    assert runner.server
    try:
        await acceptor.admit_forever(sock, runner.server)
    finally:
        if sock.fileno() >= 0:  # else this is a forked child, and the connections are its parent's
            await acceptor.handshakes.close()
            acceptor.dismiss_all(runner.server)
            await runner.cleanup()


@web.middleware
async def _errors_as_pages(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPError as error:
        if wants_page(request):
            is_ours = error.content_type == "application/json"
            message = json.loads(error.text or "")["message"] if is_ours else _NO_SUCH_PAGE
            error.content_type = "text/html"
            error.text = error_page.render(error.status, error.reason, message)
        raise


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


class _Acceptor:
    """Accepts connections itself, so that forked children close them, and silent ones cannot pile up."""

    def __init__(self, tls_folder: str | None) -> None:
        self.handshakes = Tasks()
        self._tls_folder = tls_folder
        self._shaking: dict[asyncio.Task[None], socket.socket] = {}  # oldest first
        self._silent: dict[web.RequestHandler, FairTimer] = {}  # oldest first

    async def admit_forever(self, listener: socket.socket, server: web.Server) -> None:
        loop = asyncio.get_running_loop()
        while True:
            await sockets.wait_until_ready(listener)
            try:
                sock = forks.new_socket(lambda: listener.accept()[0])
                sockets.keep_alive(sock, sockets.DATA_SILENCE_SECONDS)
                if len(server.connections) >= MAX_CONNECTIONS:
                    if not self._silent:
                        sock.close()
                        continue
                    self._dismiss(next(iter(self._silent)))
                attend = functools.partial(self._expect_request, server)
                if self._tls_folder:
                    self._shake_hands(sock, attend, self._tls_folder)
                else:
                    await loop.connect_accepted_socket(attend, sock)
            except (BlockingIOError, ConnectionError):
                pass
            except OSError as error:
                logger.warning("cannot accept an HTTP connection: %s; see `ulimit -n`", error.strerror)
                await asyncio.sleep(1)

    def _shake_hands(self, sock: socket.socket, attend: Callable[[], Any], folder: str) -> None:
        async def shake() -> None:
            with contextlib.suppress(OSError, ClusterError), sockets.closed_on_error(sock):
                await asyncio.get_running_loop().connect_accepted_socket(
                    attend, sock, ssl=tls.https_context(folder), ssl_handshake_timeout=SILENCE_SECONDS
                )

        def done(task: asyncio.Task[None]) -> None:
            del self._shaking[task]
            if task.cancelled():  # perhaps before it began
                sock.close()

        for oldest in list(self._shaking)[:-MAX_CONNECTIONS]:
            oldest.cancel()
        self._shaking[task := self.handshakes.spawn(shake())] = sock
        task.add_done_callback(done)

    @web.middleware
    async def attend(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if timer := self._silent.pop(request.protocol, None):
            timer.cancel()
        try:
            return await handler(request)
        except (ClusterError, OSError) as error:
            if not request.writer.output_size:
                raise refusal(str(error), web.HTTPServiceUnavailable) from None
            self._dismiss(request.protocol)  # so that half an answer is not taken for a whole one
            raise asyncio.CancelledError from None

    def dismiss_all(self, server: web.Server) -> None:
        for connection in [*self._silent, *server.connections]:
            self._dismiss(connection)

    def _expect_request(self, server: web.Server) -> web.RequestHandler:
        connection = server()
        self._silent[connection] = FairTimer(SILENCE_SECONDS, lambda: self._dismiss(connection))
        return connection

    def _dismiss(self, connection: web.RequestHandler) -> None:
        if timer := self._silent.pop(connection, None):
            timer.cancel()
        if connection.transport:
            connection.transport.abort()
