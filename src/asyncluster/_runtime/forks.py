"""What a forked child does with its parent's things.

A child that held our sockets would keep a dead parent's connections open and its ports busy.
"""

import os
import socket
import threading
import weakref

# Held from making a socket until it is tracked, and across a fork, so that none slips between.
lock = threading.RLock()

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
_parents_objects: list[object] = []


def track(sock: socket.socket) -> socket.socket:
    """Have every forked child close its copy of ``sock``, which becomes non-blocking."""
    with lock:
        _sockets.add(sock)
    sock.setblocking(False)
    return sock


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Return two connected, tracked Unix sockets."""
    with lock:
        first, second = socket.socketpair()
        return track(first), track(second)


def leave_alone(*objects: object) -> None:
    """In a forked child, keep what is the parent's from ever being finalised.

    Its loops share their epoll instances with the parent's, and its tasks and futures would complain.
    """
    _parents_objects.extend(objects)


def _close_in_child() -> None:
    global lock
    lock = threading.RLock()
    for sock in list(_sockets):
        if (descriptor := sock.detach()) >= 0:
            os.close(descriptor)
    _sockets.clear()


# Lambdas, because each child has a lock of its own.
os.register_at_fork(
    before=lambda: lock.acquire(), after_in_parent=lambda: lock.release(), after_in_child=_close_in_child
)
