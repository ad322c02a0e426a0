"""A dry run of what a job does between its assignment and its first reply.

A forked process pays a page fault for each page that it first touches, which is most of the time
that an actor takes to start. Rehearsing pays that while the job is still waiting in the buffer.
"""

import contextlib
import importlib

from asyncluster._wire import frames, handshake, message_codec, values
from asyncluster._wire import messages as m
from asyncluster.status import ClientInfo


def rehearse() -> None:
    class StandIn:
        def method(self) -> None:
            pass

    spec = m.JobSpec(1.0, None, 1, {}, m.LocalCode("", (), ""), None)
    request = m.Create(m.ActorRef("", "", (), "", 1, 1), spec, 0.0, {}, None, False, None)
    start = m.Start(
        request, ClientInfo(client_id="", hostname="", pid=0, script=""), m.Incarnation(0), (), False
    )
    parsed: list[frames.Frame] = []
    frames.Parser().feed(
        message_codec.encode_message(m.Assignment(start, "", "", "", "", (), "", "")), parsed
    )
    message_codec.decode_message(parsed[0][0])
    importlib.invalidate_caches()
    caller, server = handshake.as_caller("", None), handshake.as_server("", None)
    next(server)
    data = next(caller)[0][handshake.ROUTE.size :]
    with contextlib.suppress(StopIteration):
        while True:
            data = caller.send(server.send(data)[0])[0]
    frames.encode((values.loads(*values.dumps(StandIn))().method(),))
