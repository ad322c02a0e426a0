"""Keeping Python's signal handlers out of the few lines that change shared state.

A `KeyboardInterrupt` between a ``recv`` and the use of its result would lose part of the stream. And a
handler that calls an actor, to save its state say, needs the lock to be free. These ways fail:

- Blocking the signals: the kernel gives them to another thread, and Python still runs the handler here.
- Installing a handler of ours for good: `asyncio.run`, and any code that saves a handler, would see it.
- Leaving the work to the I/O thread: each call would cross threads twice, and take twice as long.

So the handlers are replaced for those lines alone. `signal.signal` also resets what the kernel knows of
a signal, which is where C libraries' handlers and `signal.siginterrupt` live, so that is put back at once.
"""

import _signal  # type: ignore[import-not-found]  # `signal` adds enum conversions that cost microseconds
import asyncio
import ctypes
import struct
import threading
from _signal import SIGALRM, SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2
from asyncio import Runner
from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any, TypeVar

from asyncluster._runtime import forks

T = TypeVar("T")

_SIGNALS = SIGINT, SIGTERM, SIGHUP, SIGALRM, SIGUSR1, SIGUSR2
_sigaction = ctypes.PyDLL(None).sigaction
_Action = ctypes.c_char * 256  # room for any system's `struct sigaction`
_essentials = struct.Struct("16s120x4s").unpack_from  # its handler, mask and flags; the rest is not set
_pythons_action: object = None
_harmless_others: tuple[object, ...] = ()  # as they were last found
_getsignal, _get_ident, _main_thread = _signal.getsignal, threading.get_ident, threading.main_thread

harmless_handlers = [getattr(asyncio.unix_events, "_sighandler_noop", None)]


def deferred(function: Callable[..., T], *args: Any) -> T:
    """Call ``function`` in a `Deferral`, unless no handler could do it harm."""
    if are_harmless() or _get_ident() != _main_thread().ident:
        return function(*args)
    signals = Deferral()
    try:
        signals.begin()
        return function(*args)
    finally:
        signals.end()


def are_harmless() -> bool:
    """Whether none of the handlers would raise or call an actor. It is asked twice in each call."""
    handler = _getsignal(SIGINT)
    if type(handler) is partial:  # that of `asyncio.run` raises when the signal comes a second time
        runner = getattr(handler.func, "__self__", None)
        return (
            type(runner) is Runner and not getattr(runner, "_interrupt_count", 1) and _others_are_harmless()
        )
    return _is_harmless(handler) and _others_are_harmless()


def only_ctrl_c_raises() -> bool:
    return _getsignal(SIGINT) is _signal.default_int_handler and _others_are_harmless()


def _others_are_harmless() -> bool:
    global _harmless_others
    get = _getsignal
    handlers = get(SIGTERM), get(SIGHUP), get(SIGALRM), get(SIGUSR1), get(SIGUSR2)
    if handlers != _harmless_others:
        if not all(map(_is_harmless, handlers)):
            return False
        _harmless_others = handlers
    return True


def _is_harmless(handler: Any) -> bool:
    """Whether it is none, or only tells a loop."""
    is_a_loops = isinstance(getattr(handler, "__self__", None), asyncio.AbstractEventLoop)
    return is_a_loops or not callable(handler) or handler in harmless_handlers


def _read_action(number: int) -> Any:
    """Return what the kernel does with the signal, or None if that is what `signal.signal` sets."""
    action = _Action()
    _sigaction(number, None, action)
    return None if _essentials(action) == _pythons_action else action


def _replace_handler(number: int, handler: Any, action: Any) -> None:
    global _pythons_action
    try:
        _signal.signal(number, handler)
        if _pythons_action is None:
            _pythons_action = _essentials(_read_action(number))
    finally:
        if action is not None:
            _sigaction(number, action, None)


class Deferral:
    """From `begin` on, the usual signals' Python handlers run only inside `wait`, or else at `end`."""

    _handlers: dict[int, Any]
    _replaced: list[tuple[int, Any]] | None = None  # the signals that have yet to be put back, with actions
    _arrived: tuple[tuple[int, Any], ...] = ()  # signals, with the frames that they interrupted
    _is_open = False
    before_handler: Callable[[], object] | None = None  # for one that is about to run inside `wait`

    def begin(self) -> None:
        """It does nothing the second time. Even if it raises, `end` has to follow."""
        if self._replaced is None and _get_ident() == _main_thread().ident:
            self._handlers, self._replaced = {}, []
            for number in compress(_SIGNALS, map(callable, map(_getsignal, _SIGNALS))):
                self._handlers[number], action = _getsignal(number), _read_action(number)
                self._replaced.append((number, action))
                _replace_handler(number, self._intercept, action)

    def end(self) -> None:
        try:
            while self._replaced:
                number, action = self._replaced[-1]
                if _getsignal(number) == self._intercept:  # unless a handler has installed another
                    _replace_handler(number, self._handlers[number], action)
                del self._replaced[-1]
        except BaseException:  # from a handler that is back, which must not keep the others away
            self.end()
            raise
        self._is_open = True
        if self._arrived:
            self._run_arrived()

    def wait(self, function: Callable[..., object], *args: object) -> None:
        """Call ``function``, which only waits, and so may be interrupted."""
        try:
            self._is_open = True
            self._run_arrived()
            function(*args)
        finally:
            self._is_open = False
            if self._replaced:  # a handler, or another thread, may have changed them meanwhile
                self._replaced = [(number, _read_action(number)) for number, _ in self._replaced]

    def _intercept(self, number: int, frame: Any) -> None:
        self._arrived += ((number, frame),)
        if self._is_open:
            self._run_arrived()

    def _run_arrived(self) -> None:
        if self._arrived:
            was_open, self._is_open = self._is_open, False
            (number, frame), self._arrived = self._arrived[0], self._arrived[1:]
            try:
                if self.before_handler:
                    self.before_handler()
                self._is_open = was_open
                self._handlers[number](number, frame)
            finally:
                self._is_open = was_open
                self._run_arrived()


@forks.in_child
def _put_handlers_back() -> None:
    """The main thread may have been in a call, and if another thread has forked, it never returns here."""
    for number in _SIGNALS:
        while isinstance(deferral := getattr(_getsignal(number), "__self__", None), Deferral):
            _replace_handler(number, deferral._handlers[number], _read_action(number))
