import struct

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncluster import ClientInfo
from asyncluster._wire import frames, message_codec, messages
from asyncluster._wire.causes import Code, because
from asyncluster._wire.frames import Parser, ProtocolError, encode

scalars = (
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats(allow_nan=False)
    | st.text(st.characters())
    | st.binary()
)
bodies = st.lists(st.recursive(scalars, lambda inner: st.lists(inner).map(tuple), max_leaves=8), max_size=5)
frame_lists = st.lists(st.tuples(bodies.map(tuple), st.lists(st.binary(min_size=1), max_size=3)), max_size=6)


def stream_of(sent):
    return b"".join(encode(body, [*map(memoryview, buffers)]) + b"".join(buffers) for body, buffers in sent)


def plain(received):
    return [(body, [bytes(buffer) for buffer in buffers]) for body, buffers in received]


@settings(max_examples=50)
@given(frame_lists, st.data())
def test_frames_survive_any_splitting_and_direct_reads(sent, data):
    stream, parser, received = stream_of(sent), Parser(), []
    while stream:
        size = data.draw(st.integers(1, len(stream)))
        if parser.targets and data.draw(st.booleans()):
            size = min(size, len(parser.targets[0]))
            parser.targets[0][:size] = stream[:size]
            parser.advance(size, received)
        else:
            parser.feed(stream[:size], received)
        stream = stream[size:]
    assert plain(received) == sent


@settings(max_examples=50)
@given(frame_lists)
def test_frames_survive_byte_by_byte_with_a_truncated_one_behind(sent):
    parser, received = Parser(), []
    for byte in stream_of([*sent, (("cut",), [b"short"])])[:-1]:
        parser.feed(bytes([byte]), received)
    assert plain(received) == sent


@given(st.lists(st.binary(max_size=40)))
def test_garbage_gives_well_formed_frames_or_a_protocol_error(chunks):
    parser, received = Parser(max_buffer_bytes=1 << 20), []
    try:
        for chunk in chunks:
            parser.feed(chunk, received)
        for body, _ in received:
            assert isinstance(message_codec.decode_message(body), messages.Message)
    except ProtocolError:
        pass
    assert all(type(body) is tuple for body, _ in received)


@pytest.mark.parametrize(
    "data",
    [
        msgpack.packb(struct.pack("<Q", 1 << 60)),
        msgpack.packb(struct.pack("<Q", 0)),
        msgpack.packb(b""),
        msgpack.packb(b"odd"),
        msgpack.packb(struct.pack("<Q", 1) * (frames.MAX_BUFFERS + 1)),
        msgpack.packb(struct.pack("<Q", 1)) * 2,
        b"\xdd\xff\xff\xff\xff",  # an array of four billion items
        b"\x91" * 5000,
        b"\xc1",
        b"GET / HTTP/1.1\r\n",
    ],
    ids=lambda data: data[:12].hex(),
)
def test_what_breaks_the_rules_is_refused_at_once(data):
    with pytest.raises(ProtocolError):
        Parser().feed(data, [])


def test_an_endless_body_is_refused_at_the_limit(monkeypatch):
    parser = Parser()
    monkeypatch.setattr(frames, "MAX_BODY_BYTES", 1000)
    parser.feed(b"\x91\xc6\xff\xff\xff\xff" + bytes(900), [])
    with pytest.raises(ProtocolError, match="longer than 1000"):
        parser.feed(bytes(100), [])


def decoded(data):
    received = []
    Parser().feed(data, received)
    return message_codec.decode_message(received[0][0])[0]


@given(st.text(st.characters()), st.none() | st.integers(0, 2**62), st.dictionaries(st.text(), st.text()))
def test_control_messages_round_trip(text, number, mapping):
    spec = messages.JobSpec(0.5, number, 3, mapping, messages.LocalCode(text, (text,), text), None)
    message = messages.Create(
        messages.ActorRef(text, text, (text,), text, 1, 1, name=text), spec, 0.5, {}, False, None
    )
    assert decoded(message_codec.encode_message(message)) == message


def test_control_messages_take_lone_surrogates_and_subclasses_of_plain_types():
    creator = ClientInfo(client_id="a", hostname=np.str_("host"), pid=1, script="caf\udce9.py")
    for message in (
        messages.ClientHello("3.11", creator, None),
        messages.Exiting(because(Code.STOPPED), np.float64(1.5)),
    ):
        assert decoded(message_codec.encode_message(message)) == message


@pytest.mark.parametrize(
    "body",
    [
        ("Heartbeat", ("dGV4dA==",)),
        ("Watch", ("a", True)),
        ("Watch", (1,)),
        ("Watch", ()),
        ("Watch", {"a": 1}),
        ("Nothing", ()),
        ("Watch",),
        (1, 2),
    ],
)
def test_ill_formed_control_messages_are_refused(body):
    with pytest.raises(ProtocolError):
        decoded(encode(body))


def test_further_fields_are_ignored_and_missing_ones_have_their_defaults():
    assert decoded(encode(("Watch", ("a", 5, None, "added later")))) == messages.Watch("a", 5)
    assert decoded(encode(("Watch", ("a",)))) == messages.Watch("a", 0)


def test_two_kinds_of_message_cannot_have_one_name():
    with pytest.raises(TypeError, match="Watch is taken"):

        class Watch(messages.Message):
            pass
