"""An actor's log through all of its lives, for the monitor's pages."""

import codecs
import json
import time
from collections.abc import AsyncIterator

from aiohttp import web

from asyncluster._wire import observing as o
from asyncluster._wire.inquiries import Inquirer
from asyncluster._wire.log_reader import LogReader, Note, open_log
from asyncluster.errors import NotConnectedError
from asyncluster.logserver import PING_SECONDS, begin, job_id_of, lines_of, refusal, write

TAIL_BYTES = 1 << 20
BURST_BYTES = 8 << 20  # of new output are passed on in full after a quiet spell
BYTES_PER_SECOND = 1 << 20
_VIEWS = ("end", "whole", "search")
_UNKNOWN = "the master does not know this actor: it ended long ago, or under an earlier master"


class LogRoutes:
    def __init__(self, inquirer: Inquirer) -> None:
        self._inquirer = inquirer

    async def download(self, request: web.Request) -> web.StreamResponse:
        """The actor's own bytes, and nothing between its lives."""
        response = None
        with open_log(self._inquirer, await self._history(request), is_copy=True) as log:
            async for part in log.news():
                if isinstance(part, bytes):
                    response = await _begin_file(request) if response is None else response
                    await write(response, part)
        if response is None and log.trouble:
            raise NotConnectedError(log.trouble)
        return await _begin_file(request) if response is None else response

    async def stream(self, request: web.Request) -> web.StreamResponse:
        """Server-sent events, each with JSON as its data.

        The view ``end`` begins near the end, and the others at the beginning, unless ``lines`` says where.
        All but ``search`` skip ahead rather than fall behind a flood. An event without a name has text.

        partial   comes first, if the view leaves out earlier output
        note      a `Note`, with its ``text`` and ``kind``
        state     "live", "waiting" or "unreachable": all that was there has been sent
        trouble   why no more can be read for now; it comes last
        end       the actor has ended; it comes last
        """
        if (view := request.query.get("view", "end")) not in _VIEWS:
            raise refusal(f"view must be one of {', '.join(_VIEWS)}")
        with open_log(self._inquirer, await self._history(request)) as log:
            is_partial = False
            if "lines" in request.query:
                await log.go_to_last_lines(lines_of(request))
            elif view == "end":
                is_partial = await log.go_to_last_bytes(TAIL_BYTES)
            response = await begin(request, "text/event-stream")
            if is_partial:
                await write(response, _event("partial"))
            try:
                async for event in _events(log, may_skip=view != "search"):
                    await write(response, event)
            except NotConnectedError as error:
                await write(response, _event("trouble", str(error)))
        return response

    async def _history(self, request: web.Request) -> o.History:
        if not (history := await self._inquirer.history(job_id_of(request))).actor:
            raise refusal(_UNKNOWN)
        return history


async def _begin_file(request: web.Request) -> web.StreamResponse:
    return await begin(request, "text/plain", f"{job_id_of(request)}.log")


async def _events(log: LogReader, *, may_skip: bool) -> AsyncIterator[bytes]:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    allowance: int | None = None  # what is there at first is all sent
    state, told_at = "", time.monotonic()
    while True:
        began, sent = time.monotonic(), 0
        async for part in log.news(max_bytes=allowance):
            if isinstance(part, Note):
                decoder.reset()
                yield _event("note", vars(part))
            else:
                sent += len(part)
                yield _event("", decoder.decode(part))
        if log.is_over or not log.history.actor:
            yield _event("end") if log.is_over else _event("trouble", _UNKNOWN)
            return
        previous, state = state, _state_of(log)
        if state != previous or began - told_at > PING_SECONDS:
            told_at = began
            yield _event("state", state)
        await log.pause()
        if may_skip:
            left = BURST_BYTES if allowance is None else max(0, allowance - sent)
            allowance = min(BURST_BYTES, left + int((time.monotonic() - began) * BYTES_PER_SECOND))


def _state_of(log: LogReader) -> str:
    if log.is_live:
        return "live"
    is_running = log.history.actor and log.history.actor.state == "alive"
    return "unreachable" if is_running and log.trouble else "waiting"


def _event(name: str, data: object = None) -> bytes:
    heading = f"event: {name}\n" if name else ""
    return f"{heading}data: {json.dumps(data)}\n\n".encode()
