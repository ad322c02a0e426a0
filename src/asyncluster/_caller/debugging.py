"""The user's side of a debugger: talking to a stopped job, and doing so in this process's terminal."""

import asyncio
import contextlib
import linecache
import os
import sys
import termios
from collections.abc import Awaitable, Callable
from socket import socket

from asyncluster._runtime.tasks import logger, off_loop
from asyncluster._wire import debugging as d
from asyncluster._wire.inquiries import Inquirer
from asyncluster._wire.messages import Message
from asyncluster._wire.peer import Peer
from asyncluster.errors import ClusterError
from asyncluster.status import ActorInfo

_LOCAL_MODES = 3  # in what `termios.tcgetattr` gives


class Conversation:
    """With one job, over a connection to its worker. ``ending`` says how it has ended, if the job has."""

    def __init__(self, sock: socket) -> None:
        self.ending: d.Resumed | None = None
        self._inbox = asyncio.Queue[Message]()
        self.peer = Peer(
            sock, lambda received: self._inbox.put_nowait(received.message), self._inbox.put_nowait
        )

    async def attach(self, job_id: str) -> bool:
        """Return whether it had stopped, and no other debugger has it."""
        return (await self.peer.ask(d.AttachDebugger(job_id), d.Attached)).is_stopped

    async def next_prompt(self, show: Callable[[str], Awaitable[object]]) -> str | None:
        """Return None when there will be no more."""
        while True:
            match message := await self._inbox.get():
                case d.Shown(text):
                    await show(text)
                case d.SourceWanted(filename):
                    is_source = filename.endswith(".py") or filename in linecache.cache
                    self.reply("".join(linecache.getlines(filename)) if is_source else "")
                case d.Prompt(text):
                    return text
                case d.Resumed():
                    self.ending = message
                    return None
                case _:
                    await show("\nThe actor has ended, or cannot be reached.\n")
                    return None

    def reply(self, text: str) -> None:
        self.peer.send(d.Reply(text.encode(errors="replace").decode()))


def title(actor: ActorInfo) -> str:
    name = actor.name or actor.class_name
    rank = "" if actor.rank is None else f"[{actor.rank}]"
    return f"{name if name.isprintable() else ascii(name)}{rank} {actor.job_id[:8]}"


class Terminal:
    """Gives this process's terminal to the jobs that stop, in turn. It runs on the I/O thread."""

    def __init__(self, inquirer: Inquirer) -> None:
        self._inquirer = inquirer
        self._turn = asyncio.Lock()
        self._waiting = 0

    async def serve(self, stop: d.Stop, *, is_echoed: bool) -> None:
        """Where there is no terminal, the job's output says what to do."""
        if not (path := _free_terminal()):
            if not is_echoed:
                short = stop.job_id[:8]
                logger.warning(
                    "asyncluster: %s %s, and waits for `asyncluster debug %s`", short, stop.text, short
                )
            return
        with contextlib.suppress(ClusterError, OSError):
            jobs = await self._inquirer.jobs(job=stop.job_id)
            for actor in jobs.actors:
                conversation = Conversation(await self._inquirer.dial_worker_of(actor, jobs))
                with contextlib.closing(conversation.peer):
                    if await conversation.attach(actor.job_id):
                        await self._in_turn(conversation, f"{title(actor)} on {actor.worker}", path)
                    if conversation.ending and conversation.ending.has_breakpoints:
                        await conversation.peer.wait_closed()

    async def _in_turn(self, conversation: Conversation, name: str, path: str) -> None:
        self._waiting += 1
        async with self._turn:
            self._waiting -= 1
            if not conversation.peer.goodbye:
                others = f" ({self._waiting} more will follow)" if self._waiting else ""
                await _converse(conversation, f"\nDebugging {name}{others}\n", path)


def _free_terminal() -> str | None:
    """Return its path, unless we are in the background or a line editor such as the REPL's is reading it."""
    with contextlib.suppress(AttributeError, OSError, ValueError, termios.error):
        descriptor = sys.stdin.fileno()
        if (
            os.tcgetpgrp(descriptor) == os.getpgrp()
            and termios.tcgetattr(descriptor)[_LOCAL_MODES] & termios.ICANON
        ):
            return os.ttyname(descriptor)
    return None


async def _converse(conversation: Conversation, greeting: str, path: str) -> None:
    async def show(text: str) -> None:
        def write() -> None:
            with open(os.open(path, os.O_WRONLY | os.O_NOCTTY), "w", errors="replace") as output:
                output.write(text)

        await off_loop(write)

    await show(greeting)
    while (prompt := await conversation.next_prompt(show)) is not None:
        await show(prompt)
        if line := await _read_line(path, conversation.peer):
            conversation.reply(line.removesuffix("\n"))
        elif not conversation.peer.goodbye:  # Ctrl-D
            await show("\n")
            return


async def _read_line(path: str, peer: Peer) -> str:
    """Return nothing at the end of the input, or of ``peer``."""
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    # A descriptor of our own, since the loop would make the user's non-blocking.
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    closed = loop.create_task(peer.wait_closed())
    closed.add_done_callback(lambda _: ready.set())
    try:
        loop.add_reader(descriptor, ready.set)
        while not peer.goodbye:
            await ready.wait()
            ready.clear()
            with contextlib.suppress(BlockingIOError):
                return os.read(descriptor, 1 << 16).decode(errors="replace")
        return ""
    finally:
        closed.cancel()
        loop.remove_reader(descriptor)
        os.close(descriptor)
