"""Python values as a payload and raw buffers.

A few scalars travel as msgpack, and so does what `simple` can take. All else is pickled, because
msgpack would lose types and shared references. Large arrays and tensors stay out of the pickle: their
memory is sent as it lies, and received into the memory that the new array then uses.
"""

import io
import pickle
import sys
from collections.abc import Sequence
from types import CodeType
from typing import Any

import msgpack

from asyncluster._serialization import definitions, simple, tensors
from asyncluster._serialization.pickler import Pickler, is_definition, set_attributes
from asyncluster._wire.buffers import check_received
from asyncluster._wire.frames import MAX_BUFFERS
from asyncluster.errors import SerializationError

MAX_PLAIN_ARGUMENTS = 16
MAX_PLAIN_LENGTH = 16 << 10  # of a str or bytes
MIN_BUFFER_BYTES = 8 << 10  # smaller arrays are cheaper to copy into the pickle
MAX_INLINE_PICKLE_BYTES = 32 << 10  # a larger pickle becomes the frame's last buffer
_MAX_NAMED_TYPES = 8

Encoded = tuple[Any, Sequence[memoryview]]


def is_plain(value: Any) -> bool:
    """Whether msgpack carries ``value`` exactly, and within a small frame."""
    kind = type(value)
    if kind is int:
        return -0x8000_0000_0000_0000 <= value <= 0xFFFF_FFFF_FFFF_FFFF  # type: ignore[no-any-return]
    if value is None or kind is float or kind is bool:
        return True
    return (kind is str or kind is bytes) and len(value) <= MAX_PLAIN_LENGTH


def encode_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Encoded:
    """The payload is the arguments themselves if it is a tuple, else a pickled ``(args, kwargs)``."""
    if kwargs or len(args) > MAX_PLAIN_ARGUMENTS:
        return dumps((args, kwargs))
    for value in args:
        if not is_plain(value):
            return dumps((args, kwargs))
    return args, ()


def dumps(value: object) -> Encoded:
    """Pickle ``value``. The buffers are views of its memory: send or copy them before it changes."""
    if payload := simple.dumps(value):
        return payload, ()
    stream = io.BytesIO()
    buffers: list[memoryview] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if len(view) < MIN_BUFFER_BYTES or len(buffers) == MAX_BUFFERS - 1:
            return True
        buffers.append(view)
        return False

    pickler = _WirePickler(stream, 5, stays_inside)
    try:
        pickler.dump(value)
    except Exception as error:
        culprit = pickler.latest or type(value)
        remedy = "send what it is made from, or give its holder a __getstate__"
        if hasattr(culprit, "__await__"):
            remedy = "await it, and send the result"
        elif pickler.by_value:
            remedy += f". If it is a global that {pickler.by_value} uses, move both into a module"
        raise SerializationError(
            f"cannot send a value of type {type_name(culprit)}: {describe(error)}; {remedy}"
        ) from error
    # pickle ignores what follows its end. The types are named there in case rebuilding fails.
    names = ", ".join(map(type_name, pickler.types)).encode("utf-8", "replace") if pickler.types else b""
    stream.write(b"\0" + names)
    if stream.tell() > MAX_INLINE_PICKLE_BYTES:
        return None, [*buffers, memoryview(stream.getvalue())]
    return stream.getvalue(), buffers


def loads(payload: bytes | None, buffers: Sequence[Any], place: str = "in this process") -> Any:
    """Rebuild a value over ``buffers``, which it takes for its own. ``place`` is for error messages."""
    if payload and payload.startswith(simple.MARK):
        return simple.loads(payload)
    check_received(buffers, place)
    data = buffers[-1] if payload is None else payload
    try:
        return pickle.loads(data, buffers=buffers)
    except Exception as error:
        names = bytes(data[-4096:]).rpartition(b"\0")[2].decode("utf-8", "replace")
        missing = isinstance(error, ModuleNotFoundError)
        remedy = "; install it there, or put it in your project's folder" if missing else ""
        failure = SerializationError(
            f"cannot rebuild a value{f' of type {names}' if names else ''} {place}: {describe(error)}{remedy}"
        )
        failure._is_from_rebuilding = True
        raise failure from error


def pack(encoded: Encoded) -> bytes:
    """Return what `dumps` gave as one piece, which can be kept."""
    return msgpack.packb(encoded)  # type: ignore[no-any-return]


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


class _WirePickler(Pickler):
    latest: type | None = None  # of the object that was begun last, and so is to blame for a failure
    types: tuple[type, ...] = ()
    by_value: str | None = None  # the first class or function that was copied
    _ties: dict[object, "_TensorData"] | None = None

    def reducer_override(self, obj: Any) -> Any:
        """Called for each object that is not of a basic built-in type."""
        kind = type(obj)
        if obj is _rebuild_array:
            return NotImplemented
        if is_definition(obj):
            reduced = self.reduce_definition(obj)
            if self.by_value is None and reduced is not NotImplemented and len(reduced) > 2:
                self.by_value = getattr(obj, "__name__", None)
            return reduced
        numpy = sys.modules.get("numpy")
        if numpy and kind is numpy.ndarray and obj.itemsize and not obj.dtype.hasobject:
            dtype, shape, fortran, data = tensors.split_array(obj)
            return _rebuild_array, (dtype, shape, fortran, pickle.PickleBuffer(data.data))
        if kind is CodeType:
            return definitions.reduce_code(obj)
        if kind is _TensorData or kind is definitions.ClassByName:
            return self.reduce_instance(obj)
        self.latest = kind
        if kind not in self.types and len(self.types) < _MAX_NAMED_TYPES and kind.__module__ != "builtins":
            self.types += (kind,)
        if isinstance(obj, getattr(sys.modules.get("torch"), "Tensor", ())):
            return self._reduce_tensor(obj)
        return self.reduce_instance(obj)

    def _reduce_tensor(self, tensor: Any) -> Any:
        import torch

        kind: Any = type(tensor)
        requires_grad = tensor.requires_grad and tensor.is_leaf
        if kind.__reduce_ex__ not in (torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__):
            return NotImplemented  # a subclass that knows better
        if not tensors.is_dense(tensor):
            if kind is not torch.Tensor or tensor.is_meta:
                return NotImplemented
            return tensor.detach().cpu().requires_grad_(requires_grad).__reduce_ex__(5)
        if self._ties is None:
            self._ties = {}
        data = self._ties.setdefault(tensors.tie_key(tensor), _TensorData(tensor))
        return _rebuild_tensor, (kind, data, requires_grad), vars(tensor) or None, None, None, set_attributes


class _TensorData:
    """Stands for a tensor's memory, so that pickle's memo keeps tied tensors tied."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

    def __reduce__(self) -> tuple[Any, ...]:
        dtype, shape, data = tensors.split_tensor(self.tensor)
        return _rebuild_tensor_data, (dtype, shape, pickle.PickleBuffer(data.data))


def writable(data: Any) -> Any:
    """pickle marks what came from read-only memory as read-only. Our copy is private, so undo that."""
    if type(data) is memoryview:
        return data.obj
    return bytearray(data) if type(data) is bytes else data


def _rebuild_array(dtype: Any, shape: tensors.Shape, fortran: bool, data: Any) -> Any:
    return tensors.join_array(dtype, shape, fortran, writable(data))


def _rebuild_tensor_data(dtype: str, shape: tensors.Shape, data: Any) -> Any:
    # Only torch's own memory can be resized, which modules do to small buffers.
    return tensors.join_tensor(dtype, shape, writable(data), copy=len(data) < MIN_BUFFER_BYTES)


def _rebuild_tensor(kind: type, data: Any, requires_grad: bool) -> Any:
    return data._make_subclass(kind, data, requires_grad)
