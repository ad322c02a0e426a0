"""The worker that `ssh` starts on another machine."""

import asyncio
import contextlib
import os
import sys
import tempfile
from pathlib import Path

import msgspec

import asyncluster
from asyncluster._wire import dialling, tokens
from asyncluster._wire.addresses import Address
from asyncluster._wire.messages import PYTHON_VERSION
from asyncluster.cli import servers
from asyncluster.cli.ssh import JOINED, Settings
from asyncluster.errors import ClusterError, NotConnectedError, ResourceError


async def _serve() -> None:
    launcher = asyncio.StreamReader(limit=1 << 24)
    await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(launcher), sys.stdin
    )
    settings = msgspec.json.decode(await launcher.readline(), type=Settings)
    if settings.python != PYTHON_VERSION:
        raise ResourceError(
            f"{sys.executable} is Python {PYTHON_VERSION}, and the cluster needs {settings.python}; "
            "name another with --ssh-python"
        )
    with contextlib.ExitStack() as stack:
        folder = None
        os.environ.pop(tokens.TLS_VARIABLE, None)
        if settings.tls:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="asyncluster-tls-"))
            for name, data in settings.tls.items():
                Path(folder, name).write_bytes(data)
        await _work(settings, tokens.find_credentials(settings.token, folder), launcher)


async def _work(settings: Settings, credentials: tokens.Credentials, launcher: asyncio.StreamReader) -> None:
    address = await _find_master(settings, credentials)
    worker = servers._make_worker(
        str(address), master_timeout=servers._REJOIN_SECONDS, **vars(credentials), **settings.worker
    )
    worker._ration_cpus = settings.ration_cpus
    serving = asyncio.current_task()
    assert serving

    async def obey() -> None:
        while await launcher.readline():
            worker._end()
        worker._stop_for_good()
        serving.cancel()

    obeying = asyncio.create_task(obey())
    with contextlib.suppress(asyncio.CancelledError):
        async with worker:
            print(f"\n{JOINED}", flush=True)  # on a line of its own, whatever a login script has printed
            await worker.serve_forever()
    obeying.cancel()


async def _find_master(settings: Settings, credentials: tokens.Credentials) -> Address:
    """It is where ssh came from, unless that was a jump host."""
    came_from = os.environ.get("SSH_CONNECTION", "").partition(" ")[0]

    async def reach(host: str) -> Address:
        (await dialling.dial_master(address := Address(host, settings.port), credentials)).close()
        return address

    hosts = [came_from] if came_from in settings.hosts else settings.hosts
    tries = [asyncio.create_task(reach(host)) for host in hosts]
    failures = []
    try:
        for attempt in asyncio.as_completed(tries):
            try:
                return await attempt
            except ClusterError as error:
                failures.append(str(error))
    finally:
        for each in tries:
            each.cancel()
        await asyncio.gather(*tries, return_exceptions=True)
    raise NotConnectedError(
        "\n".join([*failures, "Open this machine's ports to the hosts, or name its address with --host."])
    )


if __name__ == "__main__":
    try:
        asyncluster.run(_serve())
    except (ClusterError, OSError, ValueError) as error:
        sys.exit(str(error))
