"""Coverage-guided fuzzing of the parser and the handshake: `python fuzz.py TARGET [libFuzzer flags]`."""

import sys

import atheris

with atheris.instrument_imports(include=["asyncluster"]):
    from asyncluster import AuthenticationError
    from asyncluster._wire import handshake, message_codec, messages
    from asyncluster._wire.frames import Parser, ProtocolError


def parse(data, step):
    parser, frames = Parser(max_buffer_bytes=1 << 16), []
    try:
        for start in range(0, len(data), step):
            parser.feed(data[start : start + step], frames)
    except ProtocolError:
        pass
    return frames


def frames(data):
    """Only ProtocolError may come out, and how the bytes are split must make no difference."""
    if len(data) < 2:
        return
    whole, pieces = parse(data[1:], len(data)), parse(data[1:], data[0] + 1)
    described = [repr([(body, [*map(bytes, buffers)]) for body, buffers in each]) for each in (whole, pieces)]
    assert described[0] == described[1]
    for body, _ in whole:
        try:
            message, _ = message_codec.decode_message(body)
        except ProtocolError:
            continue
        assert isinstance(message, messages.Message)


def handshakes(data):
    """Neither side may fail in any other way than by refusing, nor accept a peer without the token."""
    provider = atheris.FuzzedDataProvider(data)

    def read(size):
        return provider.ConsumeBytes(size).ljust(size, b"\0")

    try:
        if provider.ConsumeBool():
            side = handshake.as_caller("token", None)
        else:
            side = handshake.as_server("token", handshake.read_route(read(handshake.ROUTE.size)))
        _, needed = next(side)
        while True:
            _, needed = side.send(read(needed))
    except (ProtocolError, AuthenticationError):
        pass  # StopIteration, which is success, is left to crash the run


if __name__ == "__main__":
    atheris.Setup([sys.argv[0], *sys.argv[2:]], {"frames": frames, "handshakes": handshakes}[sys.argv[1]])
    atheris.Fuzz()
