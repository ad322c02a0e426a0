"""A server for named arrays and tensors: it runs a function on them, or trains parameters.

::

    from asyncluster.paramserver import listen_and_serve, send

    async with listen_and_serve("127.0.0.1:6174", lambda v: {"X": v["X"] * 10}) as server:
        out = await send(server.address, {"X": x}, get=["X"])

It needs no master. `asyncluster.sync.paramserver` has the same names, blocking.
"""

from asyncluster.paramserver._sender import send
from asyncluster.paramserver._server import Server, listen_and_serve

__all__ = ["Server", "listen_and_serve", "send"]
