"""A TCP relay, for tests that count, alter or cut what crosses the network."""

import asyncio
import contextlib

from asyncluster._wire.addresses import Address


class Relay:
    """Up is towards the target. Each piece is counted, and what ``alter_*`` makes of it is passed on."""

    def __init__(self, target):
        self.target, self.address = target, None
        self.up = self.down = 0
        self.alter_up = self.alter_down = lambda data: data
        self._writers, self._tasks = [], []

    async def reset(self):
        for writer in self._writers:
            writer.transport.abort()
        await asyncio.gather(*self._tasks)

    async def _serve(self, reader, writer):
        self._tasks.append(asyncio.current_task())
        self._writers.append(writer)  # a reset may come while the far side is being dialled
        far_reader, far_writer = await asyncio.open_connection(*self.target)
        self._writers.append(far_writer)
        await asyncio.gather(
            _pump(reader, far_writer, self._pass_up), _pump(far_reader, writer, self._pass_down)
        )

    def _pass_up(self, data):
        self.up += len(data)
        return self.alter_up(data)

    def _pass_down(self, data):
        self.down += len(data)
        return self.alter_down(data)


async def _pump(reader, writer, passing):
    with contextlib.suppress(ConnectionError), contextlib.closing(writer):
        while data := await reader.read(1 << 16):
            writer.write(passing(data))
            await writer.drain()


@contextlib.asynccontextmanager
async def relayed(target, host="127.0.0.1"):
    """Yield a relay on ``host`` to the pair ``target``. Leaving waits until its connections have ended."""
    relay = Relay(target)
    async with await asyncio.start_server(relay._serve, host, 0) as server:
        relay.address = Address(*server.sockets[0].getsockname())
        yield relay
        await asyncio.gather(*relay._tasks)
