"""What happens around a fork. Every hook of ours is registered here, which fixes their order:

1. Before it, the hooks of `around` take their modules' own locks, and then the process's lock is taken.
2. In the child that lock is made new, and the parent's sockets are closed: a child that held them would
   keep a dead parent's connections open and its ports busy.
3. Then the other hooks run, those of the lower floors first.
"""

import os
import socket
import weakref
from collections.abc import Callable
from typing import TypeVar

from asyncluster._runtime.lock import LOCK, locked

Hook = TypeVar("Hook", bound=Callable[[], object])

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
_parents_objects: list[object] = []


def in_child(hook: Hook) -> Hook:
    os.register_at_fork(after_in_child=hook)
    return hook


def around(
    before: Callable[[], object],
    after: Callable[[], object] = lambda: None,
    *,
    in_parent: Callable[[], object] | None = None,
) -> None:
    """``after`` runs in both processes, unless the parent has a hook of its own."""
    os.register_at_fork(before=before, after_in_parent=in_parent or after, after_in_child=after)


@locked
def new_socket(make: Callable[[], socket.socket]) -> socket.socket:
    """Return ``make()``, non-blocking, and have forked children close it. No fork comes between."""
    _sockets.add(sock := make())
    sock.setblocking(False)
    return sock


def adopt(descriptor: int) -> socket.socket:
    """`new_socket`, for one that another process has passed to this one."""
    os.set_inheritable(descriptor, False)
    return new_socket(lambda: socket.socket(fileno=descriptor))


@locked
def socket_pair() -> tuple[socket.socket, socket.socket]:
    first, second = socket.socketpair()
    return new_socket(lambda: first), new_socket(lambda: second)


def leave_alone(*objects: object) -> None:
    """In a forked child, keep what is the parent's from ever being finalised.

    Its loops share their epoll instances with the parent's, and its tasks and futures would complain.
    """
    _parents_objects.extend(objects)


def _start_child() -> None:
    LOCK._at_fork_reinit()
    for sock in list(_sockets):
        if (descriptor := sock.detach()) >= 0:
            os.close(descriptor)
    _sockets.clear()


# Python runs the hooks from before a fork last to first, and those from after it first to last.
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=_start_child)
