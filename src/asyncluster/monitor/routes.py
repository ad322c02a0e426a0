"""The monitor's routes. Those under ``/ui/`` are for its own pages, and no part of the public surface."""

import asyncio
import gzip
import hmac
import json
import socket
import time
from collections.abc import Awaitable, Callable

from aiohttp import web
from aiohttp.typedefs import Handler

from asyncluster._runtime.tasks import Tasks, off_loop
from asyncluster._wire import http
from asyncluster._wire.addresses import Address
from asyncluster._wire.inquiries import Inquirer
from asyncluster._wire.tokens import Credentials
from asyncluster.errors import ClusterError
from asyncluster.logserver import job_id_of, refusal, serve_routes, wants_page
from asyncluster.monitor import methods, pages
from asyncluster.monitor.logs import LogRoutes

MAX_SEARCH_LENGTH = 200
_FRESH_SECONDS = 0.25
_COOKIE_SECONDS = 30 * 24 * 3600
_HOW_TO_GET_IN = (
    "open the dashboard URL that `asyncluster master` or `asyncluster monitor` printed, "
    "or client.dashboard_url, or send its view token as a bearer header"
)
_WRONG_TOKEN = "That token is wrong: it is not this cluster's view token."
_STATES = ("pending", "starting", "alive", "restarting", "failed", "dead")


async def serve(sock: socket.socket, credentials: Credentials, master: Address) -> None:
    inquirer = Inquirer(master, credentials)
    monitor, logs = _Monitor(inquirer, await off_loop(pages.load_assets)), LogRoutes(inquirer)
    try:
        await serve_routes(
            sock,
            credentials,
            [
                web.get("/", monitor.guarded(monitor.dashboard)),
                web.get("/cluster", monitor.guarded(monitor.cluster)),
                web.get("/metrics", monitor.guarded(monitor.metrics)),
                web.get("/get-jobs", monitor.get_jobs),
                web.get("/logs", monitor.logs_page),
                web.get("/healthz", monitor.health),
                web.get("/ui/actor", monitor.guarded(monitor.actor)),
                web.get("/ui/methods", monitor.guarded(monitor.methods)),
                web.get("/ui/client-actors", monitor.client_actors),
                # Logs pass through here, so that a browser needs to reach this one port and no worker.
                web.get("/ui/stream-log", logs.stream, allow_head=False),
                web.get("/ui/download-log", logs.download, allow_head=False),
                web.get("/ui/{name}", monitor.asset),
            ],
        )
    finally:
        await monitor.shared.close()


class _Shared:
    """Makes each answer once for all who ask while it is being made, or just after."""

    def __init__(self) -> None:
        self._tasks = Tasks()
        self._answers: dict[object, asyncio.Task[tuple[float, bytes | ClusterError]]] = {}

    async def get(self, key: object, make: Callable[[], Awaitable[bytes]]) -> bytes:
        async def attempt() -> tuple[float, bytes | ClusterError]:
            outcome: bytes | ClusterError
            try:
                outcome = await make()
            except ClusterError as error:
                outcome = error
            return time.monotonic() + _FRESH_SECONDS, outcome

        self._answers = {
            key: task
            for key, task in self._answers.items()
            if not task.done() or (not task.exception() and task.result()[0] > time.monotonic())
        }
        if key not in self._answers:
            self._answers[key] = self._tasks.spawn(attempt())
        _, outcome = await asyncio.shield(self._answers[key])
        if isinstance(outcome, ClusterError):
            raise ClusterError(str(outcome))
        return outcome

    async def close(self) -> None:
        await self._tasks.close()


class _Monitor:
    def __init__(self, inquirer: Inquirer, assets: dict[str, tuple[bytes, str]]) -> None:
        self.shared = _Shared()
        self._inquirer = inquirer
        self._assets = assets
        self._view_token = http.view_token(inquirer.credentials.token)
        self._search_turn = asyncio.Lock()  # anyone may ask for a client's jobs, so one does at a time

    # Routes that need the view token

    def guarded(self, handler: Handler) -> Handler:
        async def check(request: web.Request) -> web.StreamResponse:
            if not self._may_view(request):
                return self._refuse(request)
            return await handler(request)

        return check

    def _refuse(self, request: web.Request) -> web.Response:
        is_wrong = bool(request.query.get("token") or request.headers.get("Authorization"))
        headers = {"WWW-Authenticate": "Bearer"}
        if not (wants_page(request) and request.path == "/"):
            message = f"{'the token is wrong' if is_wrong else 'this needs the view token'}: {_HOW_TO_GET_IN}"
            raise refusal(message, web.HTTPUnauthorized, headers=headers)
        page = pages.render_locked(self._assets["locked.html"][0], _WRONG_TOKEN * is_wrong)
        return web.Response(body=page, content_type="text/html", charset="utf-8", status=401, headers=headers)

    def _may_view(self, request: web.Request) -> bool:
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        offers = [
            request.query.get("token", ""),
            bearer * (scheme.lower() == "bearer"),
            *request.cookies.values(),
        ]
        return any(
            offer.isascii() and hmac.compare_digest(offer.strip(), self._view_token) for offer in offers
        )

    async def dashboard(self, request: web.Request) -> web.StreamResponse:
        response = self._asset("dashboard.html")
        # A host's ports share their cookies, and its clusters may have different tokens.
        name = f"asyncluster-{http.view_token(self._view_token)[:8]}"
        response.set_cookie(
            name,
            self._view_token,
            max_age=_COOKIE_SECONDS,
            httponly=True,
            samesite="Lax",
            secure=request.secure or None,
        )
        return response

    async def cluster(self, request: web.Request) -> web.Response:
        search, state = request.query.get("search", ""), request.query.get("state", "")
        if len(search) > MAX_SEARCH_LENGTH:
            raise refusal(f"search may have up to {MAX_SEARCH_LENGTH} characters")
        if state and state not in _STATES:
            raise refusal(f"state must be one of {', '.join(_STATES)}")
        if "gzip" not in request.headers.get("Accept-Encoding", ""):
            return web.json_response(body=await self._overview(search, state))

        async def compress() -> bytes:
            overview = await self._overview(search, state)
            return await off_loop(lambda: gzip.compress(overview, 1))

        body = await self.shared.get(("gzip", search, state), compress)
        return web.json_response(body=body, headers={"Content-Encoding": "gzip"})

    async def actor(self, request: web.Request) -> web.Response:
        return web.json_response(body=await self._inquirer.summary(job_id_of(request)))

    async def methods(self, request: web.Request) -> web.Response:
        return web.json_response(await methods.describe(self._inquirer, job_id_of(request)))

    async def metrics(self, request: web.Request) -> web.Response:
        def render(overview: bytes) -> bytes:
            from asyncluster.monitor import metrics

            return metrics.render(json.loads(overview))

        async def make() -> bytes:
            overview = await self._overview()
            return await off_loop(lambda: render(overview))

        body = await self.shared.get("metrics", make)
        return web.Response(body=body, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})

    async def _overview(self, search: str = "", state: str = "") -> bytes:
        return await self.shared.get(("json", search, state), lambda: self._inquirer.overview(search, state))

    # Routes that need an id, or nothing

    async def get_jobs(self, request: web.Request) -> web.Response:
        async with self._search_turn:
            jobs = await self._inquirer.jobs(client_id=_client_id_of(request))
        return web.json_response(
            [
                {"id": index, "job_id": a.job_id, "log_url": a.log_url, "download_url": a.download_url}
                for index, a in enumerate(jobs.actors)
            ]
        )

    async def logs_page(self, request: web.Request) -> web.Response:
        page = pages.render_jobs(self._assets["jobs.html"][0], await self._client_summary(request))
        return web.Response(body=page, content_type="text/html", charset="utf-8")

    async def client_actors(self, request: web.Request) -> web.Response:
        return web.json_response(body=await self._client_summary(request))

    async def _client_summary(self, request: web.Request) -> bytes:
        async with self._search_turn:
            return await self._inquirer.client_summary(_client_id_of(request))

    async def health(self, request: web.Request) -> web.Response:
        return web.json_response({"message": "ok"})

    async def asset(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        if name not in self._assets or name.endswith(".html"):
            raise web.HTTPNotFound
        return self._asset(name)

    def _asset(self, name: str) -> web.Response:
        body, kind = self._assets[name]
        return web.Response(body=body, content_type=kind, charset="utf-8")


def _client_id_of(request: web.Request) -> str:
    if not (client_id := request.query.get("client_id", "").strip()):
        raise refusal("give client_id, as client.client_id reports it")
    return client_id
