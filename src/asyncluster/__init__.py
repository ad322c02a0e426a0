"""An asyncio-native cluster runtime: decorate a class, and its instances live in other processes.

::

    import asyncluster

    @asyncluster.remote_class
    class Actor:
        def add_one(self, value):
            return value + 1

    async def main():
        async with asyncluster.connect():
            actor = await Actor()
            assert await actor.add_one(1) == 2

    asyncluster.run(main())

`asyncluster.sync` has the same names, blocking.
"""

from typing import TYPE_CHECKING

from asyncluster import sync
from asyncluster._caller.handles import ActorHandle
from asyncluster._caller.markers import Actor, method
from asyncluster._caller.waiters import Call
from asyncluster._runtime import lazy
from asyncluster.actor import (
    checkpoint,
    checkpoint_here,
    get_actor,
    info,
    kill,
    original,
    remote_class,
    restart,
    set_attr,
    stop,
    stop_here,
    this_actor,
    wait,
)
from asyncluster.client import Client
from asyncluster.cluster import LocalCluster, add_setup, connect, disconnect, is_connected, run
from asyncluster.errors import (
    ActorDiedError,
    AuthenticationError,
    CallTimeoutError,
    ClusterError,
    CorruptObjectError,
    NotConnectedError,
    RemoteError,
    ResourceError,
    SerializationError,
    StoreError,
    UnknownObjectError,
    ValueLostError,
)
from asyncluster.function import Executor, remote_function
from asyncluster.group import Group
from asyncluster.master import Master
from asyncluster.placement import Slot, Slots, context, gang, reserve
from asyncluster.ref import Ref, as_ref, put
from asyncluster.status import ActorInfo, ClientInfo, ClusterStatus, Context, GangInfo, WorkerInfo
from asyncluster.timelines import timeline
from asyncluster.worker import Worker

__version__ = "0.1.0"

if TYPE_CHECKING:
    from asyncluster.store import SHA1Store
else:
    __getattr__ = lazy.attributes(__name__, SHA1Store="asyncluster.store")

__all__ = [
    "Actor",
    "ActorDiedError",
    "ActorHandle",
    "ActorInfo",
    "AuthenticationError",
    "Call",
    "CallTimeoutError",
    "Client",
    "ClientInfo",
    "ClusterError",
    "ClusterStatus",
    "Context",
    "CorruptObjectError",
    "Executor",
    "GangInfo",
    "Group",
    "LocalCluster",
    "Master",
    "NotConnectedError",
    "Ref",
    "RemoteError",
    "ResourceError",
    "SHA1Store",
    "SerializationError",
    "Slot",
    "Slots",
    "StoreError",
    "UnknownObjectError",
    "ValueLostError",
    "Worker",
    "WorkerInfo",
    "add_setup",
    "as_ref",
    "checkpoint",
    "checkpoint_here",
    "connect",
    "context",
    "disconnect",
    "gang",
    "get_actor",
    "info",
    "is_connected",
    "kill",
    "method",
    "original",
    "put",
    "remote_class",
    "remote_function",
    "reserve",
    "restart",
    "run",
    "set_attr",
    "stop",
    "stop_here",
    "sync",
    "this_actor",
    "timeline",
    "wait",
]
