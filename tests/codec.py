"""Values through the real encoder and parser, without a socket."""

from asyncluster._serialization import values
from asyncluster._wire import frames


def over_the_wire(payload, buffers):
    received = []
    frames.Parser().feed(frames.encode((payload,), buffers) + b"".join(buffers), received)
    (((payload,), buffers),) = received
    return payload, buffers


def round_trip(value):
    return values.loads(*over_the_wire(*values.dumps(value)))


def wire_size(value):
    payload, buffers = values.dumps(value)
    return len(payload or b"") + sum(map(len, buffers))
