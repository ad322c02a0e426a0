"""HTTP ports that cost nothing until used: aiohttp takes longer to import than a cluster to start."""

import asyncio
import hmac
import importlib
import socket
from types import ModuleType
from typing import Self

from asyncluster._runtime.tasks import Tasks, off_loop, one_round
from asyncluster._wire import addresses, sockets
from asyncluster._wire.tokens import Credentials

_RETRY_SECONDS = 0.5


class HttpPort:
    """Listens at once, and runs ``module.serve(socket, credentials, argument)`` once a visitor is waiting."""

    def __init__(self, sock: socket.socket, module: str, credentials: Credentials, argument: object) -> None:
        self.address = addresses.Address(*sock.getsockname()[:2])
        self._socket = sock
        self._tasks = Tasks()
        self._tasks.spawn(self._serve(module, (credentials, argument)))

    @classmethod
    async def open(
        cls, address: addresses.Address, module: str, credentials: Credentials, argument: object
    ) -> Self:
        port = cls(await sockets.bind(address), module, credentials, argument)
        sockets.warn_if_exposed(port.address, credentials)
        return port

    async def close(self) -> None:
        with self._socket:
            await self._tasks.close()

    async def _serve(self, module: str, arguments: tuple[object, ...]) -> None:
        await sockets.wait_until_ready(self._socket)
        await (await _load(module)).serve(self._socket, *arguments)


async def _load(module: str) -> ModuleType:
    while True:
        with one_round(f"load {module}"):
            return await off_loop(lambda: importlib.import_module(module))
        await asyncio.sleep(_RETRY_SECONDS)


def url(address: addresses.Address, credentials: Credentials) -> str:
    return ("https://" if credentials.tls else "http://") + str(address).replace("%", "%25")


def view_token(token: str) -> str:
    """Return the token that opens the monitor. The cluster's own cannot be worked out from it."""
    return hmac.new(token.encode(errors="surrogatepass"), b"asyncluster view", "sha256").hexdigest()[:32]


def dashboard_url(monitor_url: str | None, credentials: Credentials) -> str | None:
    return monitor_url and f"{monitor_url}/?token={view_token(credentials.token)}"


def public_host(host: str) -> str:
    """Return ``host``, or for a wildcard this machine's likeliest address, found without a resolver."""
    return own_hosts(host)[0] if addresses.is_wildcard(host) else host


def own_hosts(host: str) -> list[str]:
    """Return this machine's addresses that the wildcard ``host`` stands for, the likeliest first."""
    import psutil

    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    candidates = [
        (name.startswith(("docker", "br-", "virbr", "veth", "cni")), entry.address)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name in up
        and entry.family == (socket.AF_INET6 if ":" in host else socket.AF_INET)
        and not addresses.is_loopback(entry.address)
        and not entry.address.startswith(("fe80", "169.254."))
    ]
    if not candidates:
        return [addresses.reachable_here(addresses.Address(host, 0)).host]
    return [address for _, address in sorted(candidates, key=lambda candidate: candidate[0])]
