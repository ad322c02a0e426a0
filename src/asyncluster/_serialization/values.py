"""Python values as a payload and raw buffers.

A few scalars travel as msgpack. All else is pickled, because msgpack would lose types and shared
references. Large arrays and tensors stay out of the pickle: their memory is sent as it lies, and received
into the memory that the new array then uses.
"""

import contextlib
import functools
import io
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgpack

from asyncluster._serialization import blame, identities
from asyncluster._serialization.parcels import Parcel, ref_makers, unwrap
from asyncluster._serialization.shared_classes import SharedClasses
from asyncluster._serialization.wire_pickler import WirePickler
from asyncluster._wire.buffers import check_received, snapshot
from asyncluster.errors import SerializationError

MAX_PLAIN_ARGUMENTS = 16
MAX_PLAIN_LENGTH = 16 << 10  # of a str or bytes
MAX_INLINE_PICKLE_BYTES = 32 << 10  # a larger pickle becomes the frame's last buffer
MAX_CARRIED = 200_000
_SEVERAL = 0xC1  # comes first if there are further pickles after the value's

Encoded = tuple[Any, Sequence[memoryview]]
Peers = Sequence[SharedClasses]

_idle: list[WirePickler] = []


class Verbatim(BaseException):
    """Raised while a value is being rebuilt, this has `loads` raise its argument as it is."""


def is_plain(value: Any) -> bool:
    """Whether msgpack carries ``value`` exactly, and within a small frame."""
    kind = type(value)
    if kind is int:
        return -0x8000_0000_0000_0000 <= value <= 0xFFFF_FFFF_FFFF_FFFF  # type: ignore[no-any-return]
    if value is None or kind is float or kind is bool:
        return True
    return (kind is str or kind is bytes) and len(value) <= MAX_PLAIN_LENGTH


def encode_arguments(args: tuple[Any, ...], kwargs: dict[str, Any], peers: Peers = ()) -> Encoded:
    """The payload is the arguments themselves if it is a tuple, else a pickled ``(args, kwargs)``."""
    if not kwargs and len(args) <= MAX_PLAIN_ARGUMENTS:
        for value in args:
            if not is_plain(value):
                break
        else:
            return args, ()
    for value in (*args, *kwargs.values()) if kwargs else args:
        if type(value) in ref_makers:
            return _encode_with_refs(args, kwargs, peers)
    return dumps((args, kwargs), peers, name_arguments)


def _encode_with_refs(args: tuple[Any, ...], kwargs: dict[str, Any], peers: Peers) -> Encoded:
    given: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    needs = [(key, ref_makers[type(value)](value)) for key, value in given if type(value) in ref_makers]
    payload, buffers = encode_arguments(
        tuple([None if type(value) in ref_makers else value for value in args]),
        {key: None if type(value) in ref_makers else value for key, value in kwargs.items()},
        peers,
    )
    return Parcel(*unwrap(payload), needs), buffers


def size_of(encoded: Encoded) -> int:
    """Return about how many bytes it takes."""
    payload = unwrap(encoded[0])[0]
    return sum(map(len, encoded[1]), len(payload) if type(payload) is bytes else 0)


def frozen(encoded: Encoded) -> Encoded:
    """Return it with buffers of its own, which stay as they are when the value changes."""
    payload, buffers = encoded
    return (payload, [snapshot([buffer]) for buffer in buffers]) if buffers else encoded


def name_arguments(arguments: tuple[Sequence[object], Mapping[str, object]]) -> dict[str, object]:
    args, kwargs = arguments
    return {f"args[{index}]": each for index, each in enumerate(args)} | dict(kwargs)


def dumps(value: object, peers: Peers = (), name_parts: Callable[[Any], Any] | None = None) -> Encoded:
    """Pickle ``value``. The buffers are views of its memory: send or copy them before it changes.

    With ``peers``, only they can rebuild it. ``name_parts`` makes a dict of it, for error messages.
    """
    try:
        pickler = _idle.pop()
    except IndexError:
        pickler = WirePickler()
    pieces, pickler.peers = pickler.pieces, peers
    try:
        pickler.dump(value)
    except Exception as error:
        raise _refusal(
            error, pickler.latest, name_parts(value) if name_parts else {"value": value}
        ) from error
    # pickle ignores what follows its end. The types are named there in case rebuilding fails.
    names = (
        f"\0{', '.join(map(type_name, pickler.types))}".encode(errors="replace") if pickler.types else b"\0"
    )
    if pickler.copied:
        _share_classes(pickler.copied, peers)
        if pickler.dump_globals_for_inspection():
            pieces.insert(0, bytes([_SEVERAL]))
    pieces.append(names)
    payload: Any = b"".join(pieces)
    if len(payload) > MAX_INLINE_PICKLE_BYTES:
        pickler.buffers.append(memoryview(payload))
        payload = None
    if pickler.buffers or pickler.copied or pickler.carried:
        if len(pickler.carried) > MAX_CARRIED:
            raise SerializationError(
                f"a value may hold {MAX_CARRIED:,} large or unfinished refs; send them in parts"
            )
        return Parcel(payload, pickler.carried) if pickler.carried else payload, pickler.buffers
    pickler.reset()
    _idle.append(pickler)
    return payload, ()


def _refusal(error: Exception, culprit: object, parts: Mapping[str, object]) -> SerializationError:
    if isinstance(error, RecursionError):
        return SerializationError("cannot send a value that is nested so deeply; flatten it, as into a list")
    where, remedy = blame.explain(culprit, parts)
    return SerializationError(
        f"cannot send a value of type {type_name(type(culprit))}{where}: {describe(error)}; {remedy}"
    )


def _share_classes(copied: list[Any], peers: Peers) -> None:
    classes = {identities.id_of(each): each for each in copied if isinstance(each, type)}
    define = functools.cache(lambda class_id: pack(dumps(classes[class_id])))
    for peer in peers:
        with contextlib.suppress(SerializationError):  # it goes on travelling whole
            peer.note_copies(list(classes), define)


def receive_class(peer: SharedClasses, class_id: bytes, definition: bytes) -> None:
    """It runs no user code."""
    peer.receive(class_id, lambda: loads(*unpack(definition)))


def loads(payload: bytes | None, buffers: Sequence[Any], place: str = "in this process") -> Any:
    """Rebuild a value over ``buffers``, which it takes for its own. ``place`` is for error messages."""
    if buffers:
        check_received(buffers, place)
    data = buffers[-1] if payload is None else payload
    try:
        return _load_several(data, buffers) if data[0] == _SEVERAL else pickle.loads(data, buffers=buffers)
    except Verbatim as carrier:
        raise carrier.args[0] from carrier.args[0].__cause__
    except Exception as error:
        names = bytes(data[-4096:]).rpartition(b"\0")[2].decode("utf-8", "replace")
        missing = isinstance(error, ModuleNotFoundError)
        remedy = "; install it there, or put it in your project's folder" if missing else ""
        failure = SerializationError(
            f"cannot rebuild a value{f' of type {names}' if names else ''} {place}: {describe(error)}{remedy}"
        )
        failure._is_from_rebuilding = True
        raise failure from error


def _load_several(data: Any, buffers: Sequence[Any]) -> Any:
    stream = io.BytesIO(data)
    stream.seek(1)
    unpickler = pickle.Unpickler(stream, buffers=buffers)
    value = unpickler.load()
    with contextlib.suppress(Exception):  # at the end, or at a module that only an annotation needs
        while True:
            unpickler.load()
    return value


def pack(encoded: Encoded) -> bytes:
    """Return what `dumps` gave as one piece, which can be kept. It holds none of a `Parcel`'s values."""
    return msgpack.packb((unwrap(encoded[0])[0], encoded[1]))  # type: ignore[no-any-return]


def unpack(packed: bytes) -> tuple[Any, Sequence[Any]]:
    """Return the arguments for `loads`."""
    payload, buffers = msgpack.unpackb(packed)
    return payload, [bytearray(buffer) for buffer in buffers]


def type_name(kind: type) -> str:
    module = getattr(kind, "__module__", None)
    return kind.__qualname__ if module in ("builtins", "__main__", None) else f"{module}.{kind.__qualname__}"


def describe(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        text = "<its __str__ failed>"
    return f"{type_name(type(error))}: {text}" if text else type_name(type(error))
