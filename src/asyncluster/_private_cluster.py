"""The cluster that `connect` starts when it has no address: a child process that ends with its parent.

The two share a socket. The parent writes one line of settings, the child answers with one line,
and the child stops when the socket closes, however the parent came to close it.
"""

import asyncio
import contextlib
import json
import os
import signal
import socket
from typing import Any

import uvloop

from asyncluster._master.store import TEMPORARY
from asyncluster._runtime import forks, processes
from asyncluster._runtime.tasks import wait_out
from asyncluster._wire import sockets
from asyncluster._wire.tokens import Credentials
from asyncluster.errors import ClusterError, ResourceError
from asyncluster.master import Master
from asyncluster.worker import Worker


class PrivateCluster:
    def __init__(self) -> None:
        self._channel, theirs = forks.socket_pair()
        with theirs, sockets.closed_on_error(self._channel):
            self._process = processes.start_module(__name__, theirs)

    async def start(self, offer: dict[str, Any], store: str | None, credentials: Credentials) -> str:
        """Return the master's address. ``offer`` has arguments of the `Worker`."""
        try:
            _write(self._channel, {"offer": offer, "store": store, **vars(credentials)})
            answer = await _read(self._channel)
        except (EOFError, ConnectionError):
            answer = {"error": f"its process {processes.describe_exit(self._process.wait())}"}
        if "error" in answer:
            raise ResourceError(f"cannot start a cluster on this machine: {answer['error']}")
        return str(answer["address"])

    async def stop(self) -> None:
        await wait_out(asyncio.create_task(self._stop()))

    async def _stop(self) -> None:
        with self._channel, contextlib.suppress(EOFError, OSError):
            self._channel.shutdown(socket.SHUT_WR)
            while True:  # until the child's end closes, which it does by exiting
                await _read(self._channel)
        self._process.wait()


def main(descriptor: int) -> None:
    channel = forks.adopt(descriptor)
    with contextlib.suppress(EOFError, ConnectionError):
        uvloop.run(_serve(channel))
    os._exit(0)  # the parent is waiting, and finalising the interpreter would do nothing for it


async def _serve(channel: socket.socket) -> None:
    settings = await _read(channel)
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGINT, lambda: None)
    loop.add_signal_handler(signal.SIGTERM, channel.shutdown, socket.SHUT_RD)
    try:
        access = {"token": settings["token"], "tls": settings["tls"]}
        store = settings["store"] or TEMPORARY
        async with Master(0, monitor_port=0, store=store, master_timeout=0, **access) as master:
            master._scheduler.fixed = True
            worker = Worker(master.address, **settings["offer"], **access)
            worker._ration_cpus = "cpu_num" in settings["offer"]
            async with worker:
                _write(channel, {"address": master.address})
                ends = [
                    loop.create_task(each)
                    for each in (sockets.wait_until_ready(channel), master.serve_forever())
                ]
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
                worker._stop_for_good()
    except (ClusterError, OSError) as error:
        _write(channel, {"error": str(error)})


def _write(channel: socket.socket, message: dict[str, Any]) -> None:
    channel.sendall(json.dumps(message).encode() + b"\n")


async def _read(channel: socket.socket) -> Any:
    line = b""
    while not line.endswith(b"\n"):
        line += await sockets.read_exactly(channel, 1)
    return json.loads(line)
