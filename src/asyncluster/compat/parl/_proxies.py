"""What stands for an actor in an xparl script. It holds a native handle to the wrapper in `_hosted`.

The runtime keeps an actor alive after an exception, so it is the proxy that ends it. Nothing that a
future or its callback holds leads back to the handle: dropping the proxy must end the actor at once.
"""

import concurrent.futures
import functools
import os
import threading
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NoReturn, Self

from asyncluster import errors
from asyncluster._caller import handles
from asyncluster._caller.futures import CallFuture
from asyncluster._caller.handles import Handle
from asyncluster._caller.link import Link
from asyncluster._serialization import definitions
from asyncluster._wire import calls
from asyncluster._wire.causes import Code, because
from asyncluster.compat.parl import _hosted, exceptions

Future = concurrent.futures.Future[Any]


def _unpack(reply: _hosted.Reply) -> tuple[Any, tuple[str, ...], str | None]:
    return reply if type(reply) is tuple else (reply, (), None)


def _translate(name: str, error: BaseException) -> Exception:
    """Return what xparl would raise for a native exception."""
    remote = error if isinstance(error, errors.RemoteError) else error.__cause__
    text = remote.remote_traceback if isinstance(remote, errors.RemoteError) else None
    if isinstance(error, _hosted.ReservedName):
        return AssertionError(str(error))
    if isinstance(error, errors.ResourceError) and text is None:
        return exceptions.ResourceError(str(error))
    kind = exceptions.RemoteError
    if isinstance(error, errors.SerializationError):
        kind = (
            exceptions.RemoteDeserializeError
            if error._is_from_rebuilding
            else exceptions.RemoteSerializeError
        )
    elif isinstance(error, AttributeError):
        kind = exceptions.RemoteAttributeError
    return kind(name, text or str(error))


def _is_remote(error: BaseException) -> bool:
    return isinstance(error, errors.RemoteError) or isinstance(error.__cause__, errors.RemoteError)


def _fail_future(name: str, error: BaseException) -> NoReturn:
    cause = _translate(name, error)
    raise exceptions.FutureFunctionError(name, str(cause)) from cause


def _end(link: Link, reason: str) -> CallFuture:
    """Begin to end the actor. The future ends when its CPU is free."""
    return link.end(because(Code.XPARL_FAILURE, reason), graceful=False)


def _end_if_due(link: Link, name: str, call: Any) -> None:
    kind, reply, _ = call._decode()  # `exception` would count a failure as seen, and keep it out of the log
    if kind != calls.PLAIN:
        _end(link, _after_failure(name))
    elif verdict := _unpack(reply)[2]:
        _end(link, verdict)


def _after_failure(name: str) -> str:
    return f"failed in `{name}`, which ends an xparl actor; create another"


def _construct(create: Callable[[], Handle]) -> tuple[Handle, Future]:
    """Return the handle, and a call that ends after the constructor with the first news."""
    handle = create()
    return handle, handles.send_call(handle, calls.CALL, "_xparl_ready", (), {})


def _constructor_failure(handle: Handle, error: BaseException) -> BaseException:
    """A call that waited behind a failed constructor hears only that the actor has died."""
    constructed = handles.link_of(handle).constructed
    return (constructed and constructed.done() and constructed.exception()) or error


class Proxy:
    """Every name of its own starts with the reserved prefix, and is set past ``__setattr__``."""

    _xparl_class: type
    _xparl_methods: frozenset[str]
    _xparl_handle: Handle
    _xparl_shadowed: tuple[str, ...] = ()

    def __init__(self, cls: type, methods: frozenset[str], handle: Handle | None = None) -> None:
        vars(self).update(_xparl_class=cls, _xparl_methods=methods, _xparl_handle=handle)

    @abstractmethod
    def _xparl_start(self, create: Callable[[], Handle]) -> None: ...

    @abstractmethod
    def _xparl_settle(self) -> None:
        """Wait until ``_xparl_shadowed`` is up to date."""

    @abstractmethod
    def _xparl_call(self, name: str, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call the wrapper's ``method``. ``name`` is what the user wrote, for errors."""

    @abstractmethod
    def _xparl_read(self, name: str) -> list[Any]: ...

    def __getattr__(self, name: str) -> Any:
        if name.startswith(_hosted.RESERVED_PREFIX):
            raise AttributeError(name)
        is_method = name in self._xparl_methods
        if name.startswith("__") and not is_method:  # Python and its libraries look for these on any object
            raise AttributeError(name)
        self._xparl_settle()
        if (not is_method or name in self._xparl_shadowed) and (found := self._xparl_read(name)):
            return found[0]
        return functools.partial(self._xparl_call, name, name)

    def __setattr__(self, name: str, value: object) -> None:
        _hosted.check_not_reserved(name)
        self._xparl_call(name, "_xparl_assign", name, value)

    def __repr__(self) -> str:
        return repr(self._xparl_handle) if self._xparl_handle else f"<failed {self._xparl_class.__name__}>"

    def __reduce__(self) -> tuple[Any, ...]:
        self._xparl_settle()
        arguments = definitions.ClassByName(self._xparl_class), self._xparl_methods, self._xparl_handle
        return type(self), arguments, {"_xparl_shadowed": self._xparl_shadowed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self


class BlockingProxy(Proxy):
    """Used like the object itself."""

    def _xparl_start(self, create: Callable[[], Handle]) -> None:
        try:
            vars(self)["_xparl_handle"], ready = _construct(create)
        except errors.ClusterError as error:
            raise _translate("__init__", error) from None
        try:
            failure = ready.exception()
        except KeyboardInterrupt:  # a REPL would keep the proxy in its last traceback
            handles.link_of(self._xparl_handle).end(because(Code.INTERRUPTED), graceful=False)
            raise
        if failure:
            raise _translate("__init__", _constructor_failure(self._xparl_handle, failure))
        self._xparl_take(ready.result())

    def _xparl_settle(self) -> None:
        pass

    def _xparl_call(self, name: str, method: str, /, *args: Any, **kwargs: Any) -> Any:
        try:
            reply = handles.make_call(self._xparl_handle, calls.CALL, method, args, kwargs)
        except Exception as error:
            if not isinstance(error, errors.ClusterError) and not _is_remote(error):
                raise  # from a signal handler in this process, say
            if _is_remote(error) or (
                isinstance(error, errors.SerializationError) and error._is_from_rebuilding
            ):
                _end(handles.link_of(self._xparl_handle), _after_failure(name))._wait()
            raise _translate(name, error) from None
        return self._xparl_take(reply) if type(reply) is tuple or self._xparl_shadowed else reply

    def _xparl_read(self, name: str) -> list[Any]:
        found: list[Any] = self._xparl_call(name, "_xparl_read", name)
        return found

    def _xparl_take(self, reply: _hosted.Reply) -> Any:
        result, vars(self)["_xparl_shadowed"], verdict = _unpack(reply)
        if verdict:
            _end(handles.link_of(self._xparl_handle), verdict)._wait()
        return result


class FutureProxy(Proxy):
    """Its methods return `FutureObject`s. Each access first waits for the call before it."""

    _xparl_previous: tuple[str, Future] | None = None
    _xparl_destroyed = False
    _xparl_lock: "threading.RLock"
    _xparl_pid = 0

    def destroy(self) -> None:
        """End the actor after its last call. It returns at once, and may be called again."""
        with self._xparl_turn():
            if self._xparl_handle is None or self._xparl_destroyed:
                return
            vars(self)["_xparl_destroyed"] = True
            link = handles.link_of(self._xparl_handle)

            def end(_: object = None) -> None:
                link.end(because(Code.DESTROYED))

            if self._xparl_previous:
                self._xparl_previous[1].add_done_callback(end)
            else:
                end()

    def _xparl_turn(self) -> threading.RLock:
        if self._xparl_pid != os.getpid():  # what the parent holds or awaits would never end here
            if self._xparl_previous and not self._xparl_previous[1].done():
                vars(self)["_xparl_previous"] = None
            vars(self).update(_xparl_lock=threading.RLock(), _xparl_pid=os.getpid())
        return self._xparl_lock

    def _xparl_start(self, create: Callable[[], Handle]) -> None:
        self._xparl_turn()
        try:
            vars(self)["_xparl_handle"], ready = _construct(create)
        except errors.ClusterError as error:
            ready = Future()
            ready.set_exception(error)
            vars(self)["_xparl_previous"] = "__init__", ready
        else:
            self._xparl_follow("__init__", ready)

    def _xparl_follow(self, name: str, call: Future) -> None:
        vars(self)["_xparl_previous"] = name, call
        call.add_done_callback(functools.partial(_end_if_due, handles.link_of(self._xparl_handle), name))

    def _xparl_settle(self) -> None:
        with self._xparl_turn():
            if self._xparl_previous:
                name, call = self._xparl_previous
                if error := call.exception():
                    if name == "__init__" and self._xparl_handle:
                        error = _constructor_failure(self._xparl_handle, error)
                    _fail_future(name, error)
                _, shadowed, verdict = _unpack(call.result())
                if verdict:
                    _fail_future(name, errors.ActorDiedError(f"{self!r} {verdict}"))
                vars(self).update(_xparl_shadowed=shadowed, _xparl_previous=None)
            if self._xparl_destroyed:
                _fail_future("destroy", errors.ActorDiedError(f"{self!r} was ended by destroy()"))

    def _xparl_call(self, name: str, method: str, /, *args: Any, **kwargs: Any) -> "FutureObject":
        with self._xparl_turn():
            self._xparl_settle()
            call = handles.send_call(self._xparl_handle, calls.CALL, method, args, kwargs)
            self._xparl_follow(name, call)
        return FutureObject(name, call)

    def _xparl_read(self, name: str) -> list[Any]:
        found: list[Any] = self._xparl_call(name, "_xparl_read", name).get()
        return found


class FutureObject:
    """What a method returns under ``wait=False``. It gives its result once."""

    def __init__(self, name: str, call: Future) -> None:
        self._name = name
        self._unread = [call]  # popping is atomic, so of two threads that read, one gets it

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """Return the result. Raises `FutureObjectEmpty` if it is not there in time."""
        if timeout is not None and timeout < 0:
            raise AssertionError(f"timeout is a number of seconds, and cannot be {timeout!r}")
        try:
            error = self._unread[0].exception(timeout if block else 0)
            if error is None:
                return _unpack(self._unread.pop().result())[0]
        except IndexError:
            raise exceptions.FutureGetRepeatedlyError from None
        except TimeoutError:
            if block and timeout is None:
                raise  # from a signal handler
            raise exceptions.FutureObjectEmpty from None
        _fail_future(self._name, error)

    def get_nowait(self) -> Any:
        return self.get(block=False)

    def empty(self) -> bool:
        """Whether there is nothing to read: the call has not ended, or its result has been taken."""
        return not any(call.done() for call in self._unread)
