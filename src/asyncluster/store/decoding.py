"""A manifest back into a value. `encoding` describes the manifest.

It takes two steps, with the fetching of blocks between them: `Manifest.plan` finds the buffers that
the wanted keys need, and `Manifest.build` puts the value together over them.
"""

import argparse
import contextlib
import importlib
import io
import math
import re
import struct
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator, Sequence
from typing import Any

import msgpack
import numpy

from asyncluster._serialization import tensors
from asyncluster._wire.buffers import allocate_fresh
from asyncluster.errors import CorruptObjectError, StoreError
from asyncluster.store import everyday
from asyncluster.store.encoding import PARAMETER, REQUIRES_GRAD, SPARSE_PARTS

_CONTAINERS: dict[str, type] = {
    "list": list,
    "set": set,
    "dict": dict,
    "ordered": OrderedDict,
    "counter": Counter,
}
MAPPINGS = "dict", "ordered", "counter"
_DTYPE = re.compile(r"[<>|][biufcmMSUV]\d+(\[\w+\])?")
_MALFORMED = ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError, struct.error
_MAX_COPIED_TENSOR_BYTES = 8 << 10  # only torch's own memory can be resized, as modules do to small buffers


@contextlib.contextmanager
def well_formed() -> Iterator[None]:
    """The blocks have passed their hashes, so only a manifest that we did not write can fail here."""
    try:
        yield
    except _MALFORMED as error:
        raise CorruptObjectError(f"the manifest is not valid: {error!r:.200}") from error


def require_torch(what: str) -> Any:
    try:
        import torch
    except ImportError:
        raise StoreError(f"{what} needs torch, which is not installed; install it") from None
    return torch


def bytes_buffer(size: int) -> io.BytesIO:
    """Return memory to fill through ``getbuffer``, whose ``getvalue`` then takes no copy under the GIL."""
    return io.BytesIO(bytes(size))


def select(mapping: Any, keys: Sequence[Any]) -> Any:
    """Return a dict of the same kind with only those keys."""
    _check_keys(mapping if isinstance(mapping, dict) else None, keys)
    chosen = (OrderedDict if isinstance(mapping, OrderedDict) else dict)((key, mapping[key]) for key in keys)
    if isinstance(mapping, OrderedDict):
        vars(chosen).update(vars(mapping))
    return chosen


def _check_keys(mapping: dict[Any, Any] | None, keys: Sequence[Any]) -> None:
    if mapping is None:
        raise StoreError("keys= picks entries of a dict, and this object is not one")
    for key in keys:
        if key not in mapping:
            some = ", ".join(repr(each) for each, _ in zip(mapping, range(8), strict=False))
            raise KeyError(f"the object has no key {key!r}; it has {some}{', ...' * (len(mapping) > 8)}")


class Manifest:
    """``data_bytes`` is the size of all the value's buffers together."""

    def __init__(self, data: Any, data_bytes: int) -> None:
        self._room = data_bytes
        self._memory: dict[int, Any] = {}  # by the number of the buffer's first block
        self._pickled_keys: Sequence[Any] | None = None
        self._uses_pickle = False
        self._built: dict[object, Any] = {}
        self._unfilled: deque[int] = deque()
        with well_formed():
            self.root, entries, self.pickle = msgpack.unpackb(data, unicode_errors="surrogatepass")
            self.entries: list[Any] = list(entries)

    def plan(self, keys: Sequence[Any] | None, allow_pickle: bool) -> list[tuple[int, Any]]:
        """Return the memory to fill, each piece after the number of its first block."""
        if keys is not None:
            self._narrow(keys)
        with well_formed():
            entries, pickled = self._reach([self.root])
        if pickled is not None and not allow_pickle:
            raise StoreError(
                f"the value holds a pickled {pickled}, and unpickling can run any code; "
                "pass allow_pickle=True if you trust it, or pick its plain parts with keys="
            )
        self._uses_pickle = pickled is not None
        self._pickled_keys = keys
        with well_formed():
            if self._uses_pickle:
                entries = [*self.entries, ["bytes", self.pickle]]
            for tag, *fields in entries:
                if tag in ("array", "tensor", "bytes", "bytearray", "str") and type(fields[-1]) is not bytes:
                    first, size = fields[-1]
                    self._room -= size
                    if self._room < 0 or type(first) is not int or first < 0:
                        raise ValueError("the buffers do not fit the blocks")
                    self._memory[first] = bytes_buffer(size) if tag == "bytes" else allocate_fresh(size)
        return [
            (first, memory.getbuffer() if isinstance(memory, io.BytesIO) else memory.data)
            for first, memory in self._memory.items()
        ]

    def build(self) -> Any:
        if not self._uses_pickle:
            with well_formed():
                return self.value_of(self.root)
        from asyncluster.store import pickles

        value = pickles.loads(self._buffer(self.pickle), self.value_of)
        return value if self._pickled_keys is None else select(value, self._pickled_keys)

    def entry_of(self, item: Any) -> Any:
        """Return the entry that ``item`` refers to, or None."""
        return self.entries[item[1]] if type(item) is list and item[0] in ("entry", "tensor") else None

    def children(self, item: Any) -> list[tuple[Any, Any]]:
        """Return the keys and items of a mapping, a list or a tuple."""
        entry = self.entry_of(item)
        if entry and entry[0] == "namespace":
            entry = self.entry_of(entry[1])
        if entry and entry[0] in MAPPINGS:
            return list(zip(entry[1], entry[2], strict=True))
        is_tuple = type(item) is list and item[0] == "tuple"
        return list(enumerate(item[1:] if is_tuple else entry[1] if entry and entry[0] == "list" else ()))

    def _narrow(self, keys: Sequence[Any]) -> None:
        with well_formed():
            entry = self.entry_of(self.root)
            is_dict = entry is not None and entry[0] in MAPPINGS
            if self._reach(entry[1] if is_dict else [] if entry else [self.root])[1] is not None:
                return  # only unpickling can tell what the keys are
            positions = {self._key(key): i for i, key in enumerate(entry[1])} if is_dict else None
        _check_keys(positions, keys)
        assert positions is not None
        with well_formed():
            chosen = [[part[positions[key]] for key in keys] for part in entry[1:3]]
        self.root = ["entry", len(self.entries)]
        self.entries.append([entry[0], *chosen, *entry[3:]])

    def _key(self, item: Any) -> Any:
        """A key that is itself in a buffer cannot be asked for."""
        return object() if self._reach([item])[0] else self.value_of(item)

    def _reach(self, items: Sequence[Any]) -> tuple[list[Any], str | None]:
        """Return the entries that the items lead to, and the type of something pickled among them."""
        found: dict[int, Any] = {}
        pickled, waiting = None, list(items)
        while waiting:
            if type(item := waiting.pop()) is not list:
                continue
            if item[0] in ("tuple", "made"):
                waiting += item[1:]
            elif item[0] == "pickled":
                pickled = str(item[1])
            elif (entry := self.entry_of(item)) is not None and item[1] not in found:
                found[item[1]] = entry
                if entry[0] in _CONTAINERS:
                    waiting += [*entry[1], *(entry[2] if len(entry) > 2 else ()), *entry[3:]]
                elif entry[0] in SPARSE_PARTS:
                    waiting += entry[3]
                elif entry[0] == "namespace":
                    waiting.append(entry[1])
        return [found[number] for number in sorted(found)], pickled

    def value_of(self, item: Any) -> Any:
        value = self._item(item)
        while self._unfilled:
            self._fill(self._unfilled.popleft())
        return value

    def _item(self, item: Any) -> Any:
        if type(item) is not list:
            return item
        match item:
            case ["entry", int(number)]:
                if number not in self._built:
                    self._built[number] = self._entry(number)
                return self._built[number]
            case ["tensor", int(number), int(flags)]:
                return self._tensor(number, flags)
            case ["tuple", *items]:
                return tuple([self._item(each) for each in items])
            case ["made", str(tag), *items]:
                return everyday.join(tag, [self._item(each) for each in items], require_torch)
            case ["int", bytes(data)]:
                return int.from_bytes(data, "little", signed=True)
            case ["complex", bytes(data)]:
                return complex(*struct.unpack("<2d", data))
            case ["scalar", dtype, bytes(data)]:
                return self._array(dtype, (), data)[()]
        raise ValueError("an unknown item")

    def _entry(self, number: int) -> Any:
        match self.entries[number]:
            case [str(tag), *_] if tag in _CONTAINERS:
                self._unfilled.append(number)
                return _CONTAINERS[tag]()
            case ["namespace", _]:
                self._unfilled.append(number)
                return argparse.Namespace()
            case ["bytearray", data]:
                return bytearray(self._buffer(data))
            case ["array", dtype, list(shape), data]:
                return self._array(dtype, shape, data)
            case ["bytes", data]:
                return self._buffer(data)
            case ["str", data]:
                return str(self._buffer(data), "utf-8", "surrogatepass")
        raise ValueError("an unknown entry")

    def _fill(self, number: int) -> None:
        tag, first, *rest = self.entries[number]
        if tag == "namespace":
            self._built[number].__dict__ = self._item(first)
            return
        container, members = self._built[number], [self._item(item) for item in first]
        if tag == "list":
            container.extend(members)
        elif tag == "set":
            container.update(members)
        else:
            for key, item in zip(members, rest[0], strict=True):
                container[key] = self._item(item)
            if tag == "ordered" and rest[1] is not None:
                container.__dict__ = self._item(rest[1])

    def _buffer(self, data: Any) -> Any:
        if type(data) is bytes:
            return data
        memory = self._memory[data[0]]
        return memory.getvalue() if isinstance(memory, io.BytesIO) else memory

    def _writable(self, data: Any, shape: Sequence[int], itemsize: int) -> Any:
        buffer = self._buffer(data)
        if len(shape) > 64 or not all(type(n) is int and n >= 0 for n in shape):
            raise ValueError("not a shape")
        if len(buffer) != math.prod(shape) * itemsize:
            raise ValueError("a shape does not fit its data")
        return numpy.frombuffer(buffer, numpy.uint8).copy() if type(buffer) is bytes else buffer

    def _array(self, described: Any, shape: Sequence[int], data: Any) -> Any:
        dtype = dtype_of(described)
        return tensors.join_array(dtype, tuple(shape), False, self._writable(data, shape, dtype.itemsize))

    def _tensor(self, number: int, flags: int) -> Any:
        if (number, flags) not in self._built:
            torch, grad = require_torch("reading a tensor"), bool(flags & REQUIRES_GRAD)
            if flags & PARAMETER:
                tensor = torch.nn.Parameter(self._tensor(number, 0), grad)
            elif flags:
                tensor = self._tensor(number, 0).detach().requires_grad_(grad)
            else:
                tensor = self._bare_tensor(torch, self.entries[number])
            self._built[number, flags] = tensor
        return self._built[number, flags]

    def _bare_tensor(self, torch: Any, entry: Any) -> Any:
        match entry:
            case ["tensor", str(name), list(shape), data] if not name.startswith("q"):
                if not isinstance(dtype := vars(torch).get(name), torch.dtype):
                    raise StoreError(f"this torch has no dtype {name[:40]!r}; upgrade it")
                memory = self._writable(data, shape, dtype.itemsize)
                is_small = len(memory) < _MAX_COPIED_TENSOR_BYTES
                return tensors.join_tensor(name, tuple(shape), memory, copy=is_small)
            case [str(layout), list(shape), bool(coalesced), list(items)] if layout in SPARSE_PARTS:
                parts, options = [self._item(item) for item in items], {"check_invariants": True}
                if layout == "sparse_coo":
                    return torch.sparse_coo_tensor(*parts, shape, is_coalesced=coalesced, **options)
                return torch.sparse_compressed_tensor(*parts, shape, layout=getattr(torch, layout), **options)
        raise ValueError("not a tensor")


def dtype_of(described: Any) -> Any:
    match described:
        case str() if _DTYPE.fullmatch(described):
            return numpy.dtype(described)
        case ["ml", str(name)]:
            try:
                ml_dtypes = importlib.import_module("ml_dtypes")
            except ImportError:
                raise StoreError(f"reading an array of {name[:40]} needs ml_dtypes; install it") from None
            if not (isinstance(kind := vars(ml_dtypes).get(name), type) and issubclass(kind, numpy.generic)):
                raise StoreError(f"this ml_dtypes has no dtype {name[:40]!r}; upgrade it")
            return numpy.dtype(kind)
        case ["subarray", base, list(shape)]:
            return numpy.dtype((dtype_of(base), tuple(shape)))
        case ["struct", int(itemsize), list(fields)]:
            names, offsets = [field[0] for field in fields], [field[2] for field in fields]
            formats = [dtype_of(field[1]) for field in fields]
            return numpy.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": itemsize})
    raise ValueError("not a dtype")
