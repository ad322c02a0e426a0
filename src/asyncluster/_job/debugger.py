"""pdb in a job, for a user who is somewhere else. It is loaded at the first stop."""

import dis
import inspect
import io
import linecache
import os
import pdb
import queue
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from types import FrameType, TracebackType
from typing import Any, cast

from asyncluster._caller import deadlock
from asyncluster._caller.membership import inherited
from asyncluster._runtime import io_thread
from asyncluster._wire import debugging as d
from asyncluster._wire import dialling
from asyncluster._wire.addresses import Address
from asyncluster._wire.messages import Message
from asyncluster._wire.peer import Peer
from asyncluster.errors import ClusterError

Pause = Callable[[], AbstractContextManager[None]]

_UNCLAIMED_SECONDS = 1.0  # for the creator's terminal to attach, before the log says how else to
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

_of_thread = threading.local()


def stop_at(frame: FrameType, pause: Pause) -> None:
    """Stop the calling thread in that frame, once this has returned."""
    if not hasattr(_of_thread, "debugger"):
        _of_thread.debugger = _Debugger(pause)
    _of_thread.debugger.outermost = _outermost(frame)
    _of_thread.debugger.set_trace(frame)


def examine(error: BaseException, pause: Pause) -> None:
    """Stop at the frame where ``error`` was raised, unless no code of the user's had a part in it."""
    frames = error.__traceback__
    while frames and _is_ours(frames.tb_frame):
        frames = frames.tb_next
    if frames:
        if stepping := getattr(_of_thread, "debugger", None):
            stepping.go_on()
        debugger = _Debugger(pause, traceback.format_exception_only(error)[0].strip())
        debugger.reset()
        debugger.interaction(None, frames)
        debugger.remote.close()
        debugger.remote.release()


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("asyncluster.")


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield the frame and its callers, as far as they are the user's."""
    while frame and not _is_ours(frame):
        yield frame
        frame = frame.f_back


def _outermost(frame: FrameType) -> FrameType:
    return [frame, *_outwards(frame)][-1]


class _Remote(io.TextIOBase):
    """The user's terminal as a file, from `open` until either side hangs up.

    A debugger that leaves breakpoints behind is *held*: its connection stays, to show that it is still there.
    """

    def __init__(self) -> None:
        self._peer: Peer | None = None
        self._held: Peer | None = None
        self._inbox = queue.SimpleQueue[Message]()
        self._unfinished = ""  # of the last line, which may be a prompt

    @property
    def is_attached(self) -> bool:
        """One that has hung up during a step still is, and reads as the end of the input."""
        return self._peer is not None

    @property
    def is_open(self) -> bool:
        return bool(self._peer and not self._peer.goodbye)

    @property
    def has_gone(self) -> bool:
        return not (self.is_open or (self._held and not self._held.goodbye))

    def open(self, text: str, *, is_for_held: bool) -> None:
        """Wait for a debugger. With ``is_for_held``, only for as long as the held one is there."""
        if not is_for_held:
            self.release()
            self._inbox = queue.SimpleQueue()
        elif self.has_gone:
            return
        if not isinstance(self._wait(text), d.Attached):
            self.close()
        self.release()

    def _wait(self, text: str) -> Message | None:
        assert deadlock.hosted
        job_id, self._unfinished = deadlock.hosted.job_id, ""
        try:
            self._peer = io_thread.block(self._dial(self._inbox))
        except ClusterError as error:
            os.write(2, f"cannot stop for a debugger: {error}\n".encode(errors="replace"))
            return None
        self._peer.send(d.Stop(job_id, text))
        try:
            return self._inbox.get(timeout=_UNCLAIMED_SECONDS)
        except queue.Empty:
            with suppress(OSError):
                os.write(
                    2, f"{text}, and waits for `asyncluster debug {job_id[:8]}`\n".encode(errors="replace")
                )
            return self._inbox.get()

    @staticmethod
    async def _dial(inbox: "queue.SimpleQueue[Message]") -> Peer:
        membership = inherited()
        assert membership and membership.own_worker
        address = Address(membership.own_worker.host, membership.own_worker.port)
        sock, _ = await dialling.dial(address, membership.credentials, dialling.Target(), None)
        return Peer(sock, lambda received: inbox.put(received.message), inbox.put)

    def close(self, *, has_breakpoints: bool = False) -> None:
        peer, self._peer = self._peer, None
        if peer:
            peer.send(d.Resumed(has_breakpoints))
            if has_breakpoints:
                self._held = peer
            else:
                io_thread.call_soon(peer.close)

    def release(self) -> None:
        held, self._held = self._held, None
        if held:
            io_thread.call_soon(held.close)

    def ask(self, question: d.Talk) -> str | None:
        if self._peer and self.is_open:
            self._peer.send(question)
            if isinstance(reply := self._inbox.get(), d.Reply):
                return reply.text
        return None

    def write(self, text: str) -> int:
        lines, newline, self._unfinished = (self._unfinished + text).rpartition("\n")
        if newline and self._peer:
            self._peer.send(d.Shown((lines + newline).encode(errors="backslashreplace").decode()))
        return len(text)

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        prompt, self._unfinished = self._unfinished, ""
        line = self.ask(d.Prompt(prompt))
        return "" if line is None else f"{line}\n"


class _Debugger(pdb.Pdb):
    """It steps only within the call that has stopped, whose first frame is ``outermost``."""

    def __init__(self, pause: Pause, failure: str = "") -> None:
        self.remote = _Remote()
        stream = cast(Any, self.remote)
        super().__init__(stdin=stream, stdout=stream, nosigint=True, readrc=False)
        self.outermost: FrameType | None = None
        self._pause, self._failure = pause, failure
        self._is_raising = False
        self._has_let_go = False  # at the last prompt, by `continue` or `quit`

    def interaction(self, frame: FrameType | None, failure: Any) -> None:
        if frame:
            self.outermost = _outermost(frame)
        elif isinstance(failure, TracebackType):
            self.outermost = failure.tb_frame
        stack, index = self.get_stack(frame, failure if isinstance(failure, TracebackType) else None)
        here, line = stack[index]
        place = f"in {here.f_code.co_name} at {here.f_code.co_filename}:{line}"
        with self._pause():
            if not self.remote.is_attached:
                if self.remote.has_gone and self._has_let_go:
                    self.clear_all_breaks()
                self.remote.open(
                    f"has raised {self._failure} {place}" if self._failure else f"has stopped {place}",
                    is_for_held=bool(frame and not self.stop_here(frame)),
                )
                if self._failure:
                    self.message(self._failure)
            for each, _ in stack:
                self._fetch_source(each.f_code.co_filename)
            self._has_let_go = False
            super().interaction(frame, failure)
        if self._has_let_go:
            self.remote.close(has_breakpoints=bool(self.breaks))

    def get_stack(
        self, f: FrameType | None, t: TracebackType | None
    ) -> tuple[list[tuple[FrameType, int]], int]:
        stack, index = super().get_stack(f, t)
        first = next((n for n, (frame, _) in enumerate(stack[: index + 1]) if frame is self.outermost), 0)
        return stack[first:], index - first

    def _fetch_source(self, filename: str) -> None:
        """This machine may not have the user's script, or a notebook's cell."""
        if not linecache.getlines(filename) and (text := self.remote.ask(d.SourceWanted(filename))):
            for name in filename, self.canonic(filename):
                linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name

    def stop_here(self, frame: FrameType) -> bool:
        return super().stop_here(frame) and any(each is self.outermost for each in _outwards(frame))

    def break_here(self, frame: FrameType) -> bool:
        if self.breaks and self._has_let_go and self.remote.has_gone:
            self.do_EOF("")
        return super().break_here(frame)

    def trace_dispatch(self, frame: FrameType, event: str, arg: Any) -> Any:
        if frame is not self.outermost:
            return super().trace_dispatch(frame, event, arg)
        was_raising, self._is_raising = self._is_raising, event == "exception" and arg[0] is not StopIteration
        tracer = super().trace_dispatch(frame, event, arg)
        if event == "return" and (was_raising or not _is_suspending(frame)):
            self.go_on()
        return tracer

    def go_on(self) -> None:
        self.set_continue()
        self.outermost = None
        self.remote.close(has_breakpoints=bool(self.breaks))

    def set_continue(self) -> None:
        self._has_let_go = True
        super().set_continue()

    def set_quit(self) -> None:
        self._has_let_go = True
        self.clear_all_breaks()
        super().set_quit()

    def do_EOF(self, arg: str) -> bool:
        """EOF

        Clear the breakpoints, and let the actor go on.
        """
        self.clear_all_breaks()
        self.set_continue()
        return True

    def do_clear(self, arg: str) -> bool | None:
        """cl(ear) [filename:lineno | bpnumber ...]

        Clear those breakpoints; or all, after asking.
        """
        if arg:
            return super().do_clear(arg)
        if (self.remote.ask(d.Prompt("Clear all breaks? ")) or "").strip().lower() in ("y", "yes"):
            self.clear_all_breaks()
        return None

    do_cl = do_clear

    def do_interact(self, arg: str) -> None:
        """interact

        Not available in an actor.
        """
        self.error("an actor has no console for `interact`; enter statements here, after a ! if need be")


def _is_suspending(frame: FrameType) -> bool:
    """For a frame that is being left: whether that is at a ``yield`` or an ``await``."""
    code = frame.f_code
    return bool(code.co_flags & _RESUMABLE) and dis.opname[code.co_code[frame.f_lasti]] in (
        "YIELD_VALUE",
        "RESUME",
    )
