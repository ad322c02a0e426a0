"""A dry run of what a job does between its assignment and its first reply.

A forked process pays a page fault for each page that it first touches, which is most of the time
that an actor takes to start. The dry run pays that while the job is still waiting in the buffer.
It leaves no file, descriptor, thread or setting behind.
"""

import asyncio
import contextlib
import importlib
from importlib.machinery import PathFinder

from asyncluster._caller.deadlock import HostedActor
from asyncluster._caller.membership import Membership
from asyncluster._job.durability import Durability
from asyncluster._job.host import Host
from asyncluster._job.watch import Watch
from asyncluster._runtime import forks
from asyncluster._runtime.tasks import Tasks, patiently
from asyncluster._serialization import values
from asyncluster._wire import calls, frames, handshake, message_codec, sockets
from asyncluster._wire import messages as m
from asyncluster._wire.addresses import parse_address
from asyncluster._wire.tokens import Credentials
from asyncluster.status import ClientInfo


async def dry_run() -> None:
    class StandIn:
        def method(self) -> None:
            pass

    start, credentials = _receive_assignment().start, Credentials("")
    durability = Durability(start, Membership(parse_address("127.0.0.1:1"), credentials), lambda text: None)
    host = Host(start, "", HostedActor("", 1, ""), durability, Watch(None, bool))
    _look_for_modules()
    host.instance = values.loads(*values.dumps(StandIn))()
    host.open()
    ours, theirs = forks.socket_pair()
    with ours:
        greeting = Tasks().spawn(
            patiently(sockets.HANDSHAKE_SECONDS, sockets.introduce(ours, credentials, None))
        )
        await sockets.read_exactly(theirs, handshake.ROUTE.size)
        host.add_caller(await sockets.authenticate(theirs, credentials), theirs)
        await greeting
        ours.send(frames.encode((calls.CALL, 1, "method", (), None)))
        await sockets.wait_until_ready(ours)
    while theirs.fileno() >= 0:  # the host closes it on finding the caller gone
        await asyncio.sleep(0)


def _receive_assignment() -> m.Assignment:
    spec = m.JobSpec(1.0, None, 1, {}, m.LocalCode("", (), ""), None)
    request = m.Create(m.ActorRef("", "", (), "", 1, 1), spec, 0.0, {}, False, None)
    creator = ClientInfo(client_id="", hostname="", pid=0, script="")
    start = m.Start(request, creator, m.Incarnation(0), (), False)
    assignment = m.Assignment(start, "", "", Credentials(""), "", (), "", "")
    parsed: list[frames.Frame] = []
    frames.Parser().feed(message_codec.encode_message(assignment), parsed)
    message_codec.decode_message(parsed[0][0])
    return assignment


def _look_for_modules() -> None:
    importlib.invalidate_caches()
    with contextlib.suppress(OSError, ImportError):  # it may have been reinstalled meanwhile
        PathFinder.find_spec("_asyncluster_rehearsal")  # past any import hook of the user's
        __spec__.loader.get_code(__name__)  # type: ignore[union-attr]
