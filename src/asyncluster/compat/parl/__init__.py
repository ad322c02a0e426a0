"""PARL's xparl, over `asyncluster.sync`.

::

    from asyncluster.compat import parl

    @parl.remote_class
    class Actor:
        def add_one(self, value):
            return value + 1

    parl.connect("localhost:8010")
    assert Actor().add_one(1) == 2
"""

from typing import TYPE_CHECKING

from asyncluster._runtime import lazy

if TYPE_CHECKING:
    from asyncluster.compat.parl._classes import remote_class
    from asyncluster.compat.parl._client import connect, disconnect, get_global_client
    from asyncluster.compat.parl._monitor import ClusterMonitor
    from asyncluster.compat.parl._proxies import FutureObject
    from asyncluster.compat.parl._servers import Master, Worker
else:
    # Every actor imports this package, and most need none of these.
    __getattr__ = lazy.attributes(
        __name__,
        ClusterMonitor=f"{__name__}._monitor",
        FutureObject=f"{__name__}._proxies",
        Master=f"{__name__}._servers",
        Worker=f"{__name__}._servers",
        connect=f"{__name__}._client",
        disconnect=f"{__name__}._client",
        get_global_client=f"{__name__}._client",
        remote_class=f"{__name__}._classes",
    )

from asyncluster.compat.parl import exceptions

__all__ = [
    "ClusterMonitor",
    "FutureObject",
    "Master",
    "Worker",
    "connect",
    "disconnect",
    "exceptions",
    "get_global_client",
    "remote_class",
]
