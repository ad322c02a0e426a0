"""A value as a manifest and buffers: version 1 of the encoding that its SHA-1 covers.

The manifest is ``[root, entries, pickle]`` in msgpack. Mutable containers, arrays, tensors' memory
and long strings are entries, which items refer to by number. That keeps ties and circles, and
lets a reader rebuild one key without the others.
"""

import argparse
import math
import struct
import sys
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable
from typing import Any

import msgpack
import numpy

from asyncluster._serialization import tensors
from asyncluster.errors import StoreError
from asyncluster.store import everyday
from asyncluster.store.records import BLOCK_BYTES, MIN_BUFFER_BYTES
from asyncluster.store.sources import Source, TensorSource

MAX_TUPLE_DEPTH = 100
SPARSE_PARTS = {
    "sparse_coo": ("_indices", "_values"),
    "sparse_csr": ("crow_indices", "col_indices", "values"),
    "sparse_bsr": ("crow_indices", "col_indices", "values"),
    "sparse_csc": ("ccol_indices", "row_indices", "values"),
    "sparse_bsc": ("ccol_indices", "row_indices", "values"),
}
REQUIRES_GRAD, PARAMETER = 1, 2
_CONTAINERS = frozenset({dict, list, OrderedDict, set})

Place = tuple[Any, Any] | None  # the container's place and the key, which is cheap until it is spelled


class UnsupportedValue(StoreError, TypeError):
    """The value holds something that only pickle could store."""


class TakesLong(Exception):
    """The encoder's time is up. Its argument is the sources that were found until then."""


def pack(item: Any) -> bytes:
    return msgpack.packb(item, unicode_errors="surrogatepass")  # type: ignore[no-any-return]


def spell(place: Place) -> str:
    keys = []
    while place:
        place, key = place
        keys.append(f"[{key!r:.80}]")
    return "value" + "".join(reversed(keys[:40]))


def describe_dtype(dtype: Any) -> Any:
    """Return the dtype as msgpack can hold it, or None if its bytes do not say everything."""
    if dtype.type.__module__ == "ml_dtypes":
        return ["ml", dtype.name] if dtype.isnative else None
    if dtype.hasobject or dtype.isbuiltin == 2 or dtype.kind not in "biufcmMSUV":
        return None
    if dtype.subdtype:
        base = describe_dtype(dtype.subdtype[0])
        return base and ["subarray", base, dtype.subdtype[1]]
    if dtype.names is None:
        return dtype.str
    if any(len(field) > 2 for field in dtype.fields.values()):
        return None  # a field has a title
    fields = [[name, describe_dtype(dtype.fields[name][0]), dtype.fields[name][1]] for name in dtype.names]
    return ["struct", dtype.itemsize, fields] if all(field[1] for field in fields) else None


class Encoder:
    """Encodes one value. ``sources`` are its buffers, whose blocks follow those of ``manifest``.

    With ``copy`` the buffers are copies. With ``seconds``, it raises `TakesLong` once they have passed.
    """

    def __init__(
        self, value: Any, *, allow_pickle: bool, copy: bool = False, seconds: float = math.inf
    ) -> None:
        self.sources: list[Source] = []
        self.watched: list[Source] = []  # those, and the small ones that are inside the manifest
        self._allow_pickle, self._copy = allow_pickle, copy
        self._deadline = time.monotonic() + seconds
        self._torch: Any = sys.modules.get("torch")
        self._entries: list[Any] = []
        self._numbers: dict[object, int] = {}
        self._kept: list[object] = []  # so that no id or address in `_numbers` is used again
        self._unfilled: deque[tuple[int, Any, Place]] = deque()
        self._long_bytes: dict[int, Any] = {}
        self._blocks = 0
        self._needs_pickle = False

        root = self.item(value, None)
        while self._unfilled:
            number, container, place = self._unfilled.popleft()
            self._entries[number] = self._container(container, place)
        pickled = self._pickle(value) if self._needs_pickle else None
        self.manifest = self._pack_manifest(root, pickled)

    @property
    def size(self) -> int:
        return len(self.manifest) + sum(source.size for source in self.sources)

    def item(self, value: Any, place: Place, depth: int = 0) -> Any:
        self._check_time()
        kind = type(value)
        if value is None or kind is bool or kind is float:
            return value
        if kind is int:
            if -(1 << 63) <= value < 1 << 64:
                return value
            return ["int", value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)]
        if kind is str:
            if len(value) < BLOCK_BYTES:
                return value
            return self._long_item("str", value.encode("utf-8", "surrogatepass"))
        if kind is bytes:
            if len(value) < MIN_BUFFER_BYTES:
                return value
            item = self._long_bytes[id(value)] = self._long_item("bytes", value)
            return item
        if kind is complex:
            return ["complex", struct.pack("<2d", value.real, value.imag)]
        if kind is tuple:
            return ["tuple", *self._parts(value, place, depth)]
        if kind is bytearray:
            return ["entry", self._entry(id(value), value, lambda: ["bytearray", self._copy_of(value)])]
        if kind in _CONTAINERS or kind is argparse.Namespace or (kind is Counter and not vars(value)):
            number = self._entry(id(value), value, lambda: None)
            if self._entries[number] is None:
                self._entries[number] = ()
                self._unfilled.append((number, value, place))
            return ["entry", number]
        if numeric := self.numeric_item(value, place):
            return numeric
        if kind is frozenset:
            return ["made", "frozenset", *self._parts(self._sorted(value, place), place, depth)]
        # Where pickle is allowed, it keeps what the rarer tensors share.
        if parts := everyday.split(value) or (not self._allow_pickle and everyday.split_tensor(value)):
            return ["made", parts[0], *self._parts(parts[1:], place, depth)]
        return self._foreign(value, place)

    def _parts(self, parts: Iterable[Any], place: Place, depth: int) -> list[Any]:
        if depth == MAX_TUPLE_DEPTH:
            raise StoreError(f"tuples are nested more than {depth} deep at {spell(place)}; use lists")
        return [self.item(each, (place, i), depth + 1) for i, each in enumerate(parts)]

    def _copy_of(self, value: bytearray) -> Any:
        return self._data(Source.of_bytes(bytes(value)))

    def bytes_item(self, value: bytes) -> Any:
        """For the pickle, which unlike the SHA-1 of plain data may depend on what is the same object."""
        return self._long_bytes.get(id(value)) or self.item(value, None)

    def _long_item(self, tag: str, data: bytes) -> Any:
        return ["entry", self._entry(object(), data, lambda: [tag, self._data(Source.of_bytes(data))])]

    def numeric_item(self, value: Any, place: Place) -> Any:
        """Return the item for an array, a numpy scalar or a tensor, and None for anything else."""
        kind = type(value)
        if kind is numpy.ndarray or kind is numpy.memmap:
            if dtype := describe_dtype(value.dtype):
                key = (value.ctypes.data, value.shape, value.strides, value.dtype) if value.size else None
                array = value.view(numpy.ndarray) if kind is numpy.memmap else value
                return ["entry", self._numbers_entry(key, "array", dtype, Source(array, place))]
        elif isinstance(value, numpy.generic):
            if kind is value.dtype.type and (dtype := describe_dtype(value.dtype)):
                data = Source(numpy.asarray(value)).view(0, value.nbytes)
                return ["scalar", dtype, bytes(data)]
        elif self._torch and (kind is self._torch.Tensor or kind is self._torch.nn.Parameter):
            return self._tensor(value, place)
        return None

    def _check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise TakesLong(self.watched)

    def _tensor(self, tensor: Any, place: Place) -> Any:
        flags = REQUIRES_GRAD if tensor.requires_grad and tensor.is_leaf else 0
        flags |= 0 if type(tensor) is self._torch.Tensor else PARAMETER
        plain = tensor.detach()
        if tensors.is_dense(plain):
            dtype = str(plain.dtype).removeprefix("torch.")
            key = tensors.tie_key(plain)
            return ["tensor", self._numbers_entry(key, "tensor", dtype, TensorSource(plain, place)), flags]
        layout = str(plain.layout).removeprefix("torch.")
        if layout not in SPARSE_PARTS or plain.is_meta:
            return None

        def sparse() -> Any:
            parts = [self._tensor(getattr(plain, name)(), place) for name in SPARSE_PARTS[layout]]
            return [layout, tuple(plain.shape), plain.is_sparse and plain.is_coalesced(), parts]

        return ["tensor", self._entry(id(tensor), tensor, sparse), flags]

    def _numbers_entry(self, key: object, tag: str, dtype: Any, source: Source) -> int:
        shape = tuple(source.array.shape)
        return self._entry(key or object(), source.array, lambda: [tag, dtype, shape, self._data(source)])

    def _entry(self, key: object, owner: object, make: Callable[[], Any]) -> int:
        if key not in self._numbers:
            number = self._numbers[key] = len(self._entries)
            self._kept.append(owner)
            self._entries.append(None)
            self._entries[number] = make()
        return self._numbers[key]

    def _data(self, source: Source) -> Any:
        if not (self._copy or source.is_private):
            self.watched.append(source)
        if source.size < MIN_BUFFER_BYTES:
            return bytes(source.view(0, source.size))
        if self._copy:
            source.make_private()
        self.sources.append(source)
        first = self._blocks
        self._blocks += -(-source.size // BLOCK_BYTES)
        return [first, source.size]

    def _container(self, container: Any, place: Place) -> Any:
        kind = type(container)
        if kind is argparse.Namespace:
            return ["namespace", self.item(vars(container), place)]
        if len(container) > 100_000 and self._deadline < math.inf:
            raise TakesLong(self.watched)
        if kind is list:
            return ["list", self._items(enumerate(container.copy()), place)]
        if kind is set:
            return ["set", self._items(((each, each) for each in self._sorted(container, place)), place)]
        pairs = list(container.items())
        keys = self._items(((key, key) for key, _ in pairs), place)
        entry = ["counter" if kind is Counter else "dict", keys, self._items(pairs, place)]
        if kind is OrderedDict:
            attributes = vars(container)  # a state_dict's _metadata
            return ["ordered", *entry[1:], self.item(attributes, (place, "__dict__")) if attributes else None]
        return entry

    def _items(self, pairs: Iterable[tuple[Any, Any]], place: Place) -> list[Any]:
        return [self.item(value, (place, key)) for key, value in pairs]

    def _sorted(self, members: Iterable[Any], place: Place) -> list[Any]:
        """A set's own order differs between processes, so it must not even decide the order of buffers."""

        def alone(member: Any) -> tuple[bytes, list[bytes]]:
            if type(member) in (int, float) or (type(member) is str and len(member) < BLOCK_BYTES):
                return pack(self.item(member, place)), []
            self._check_time()
            encoder = _SortKey(member, allow_pickle=True)
            return encoder.manifest, [bytes(each.view(0, each.size)) for each in encoder.sources]

        return sorted(members, key=alone)

    def _foreign(self, value: Any, place: Place) -> Any:
        kind = type(value)
        name = (
            kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}"
        )
        if not self._allow_pickle:
            if kind is numpy.ndarray:
                name += f" of dtype {value.dtype}"
            elif self._torch and kind is self._torch.Tensor:
                name += f" of layout {value.layout} on {value.device}"
            remedy = "store its state_dict()" if hasattr(kind, "state_dict") else "convert it to plain data"
            raise UnsupportedValue(
                f"cannot store {spell(place)}, which is a {name}; {remedy}, or pass allow_pickle=True"
            )
        self._needs_pickle = True
        return ["pickled", name]

    def _pickle(self, value: Any) -> Any:
        """All of the value is pickled, so that what its objects share with its plain parts stays shared."""
        from asyncluster.store import pickles

        if self._deadline < math.inf:
            raise TakesLong(self.watched)  # there is no telling
        return self._data(Source.of_bytes(pickles.dumps(value, self)))

    def _pack_manifest(self, root: Any, pickled: Any) -> bytes:
        return pack([root, self._entries, pickled])


class _SortKey(Encoder):
    """Encodes a member of a set on its own."""

    def _pickle(self, value: Any) -> Any:
        return None

    def _pack_manifest(self, root: Any, pickled: Any) -> bytes:
        return pack(root) + b"".join(map(pack, self._entries))
