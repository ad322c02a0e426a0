"""A value's buffers on their way in: read a block at a time, and watched for changes in place."""

import math
from collections.abc import Iterator
from typing import Any

import numpy

from asyncluster._serialization import tensors
from asyncluster._wire.buffers import allocate

_SAMPLE_ITEMS = 64


class Source:
    """The bytes of a numpy array in row-major order. ``place`` says where it is in the value."""

    def __init__(self, array: Any, place: Any = None) -> None:
        self.array = array
        self.place = place
        self.size: int = math.prod(array.shape) * array.itemsize
        self.is_private = False
        self._mark = self._take_mark()
        self._flat: memoryview | None = None

    @classmethod
    def of_bytes(cls, data: bytes) -> "Source":
        source = cls(numpy.frombuffer(data, numpy.uint8))
        source.is_private = True
        return source

    def make_private(self) -> None:
        """Take a copy, so that later changes do not matter."""
        if not self.is_private:
            self.array, self._flat, self.is_private = self._copy(), None, True

    def has_changed(self) -> bool:
        """A quick look, which sees changes since the call. Those during the reading are found by checksum."""
        return not self.is_private and self._take_mark() != self._mark

    def copy(self, start: int, size: int) -> memoryview:
        """Return bytes that nobody will change, so that what is hashed is what is stored."""
        view = self.view(start, size)
        return view if self.is_private else _copy_of(view)

    def view(self, start: int, size: int) -> memoryview:
        """Return the bytes in place if that is how they lie, and otherwise gather only these."""
        if not size:
            return memoryview(b"")
        if self._flat is None and self._lies_flat():
            self._flat = self._bytes_of(self.array).data
        if self._flat is not None:
            return self._flat[start : start + size]
        width = self.array.itemsize
        first, last = start // width, -(-(start + size) // width)
        parts = [self._bytes_of(part) for part in self._parts(self.array, first, last)]
        joined: numpy.ndarray[Any, Any] = parts[0] if len(parts) == 1 else numpy.concatenate(parts)
        return joined.data[start - first * width :][:size]

    def _parts(self, array: Any, first: int, last: int) -> Iterator[Any]:
        """Yield views that together hold the items from ``first`` up to ``last``."""
        if last - first == math.prod(array.shape):
            yield array
        elif array.ndim == 1 or self._is_contiguous(array):
            yield array.reshape(-1)[first:last]
        else:
            row = math.prod(array.shape[1:])
            while first < last:
                number, offset = divmod(first, row)
                if offset or last - first < row:
                    count = min(row - offset, last - first)
                    yield from self._parts(array[number], offset, offset + count)
                else:
                    count = (last - first) // row * row
                    yield array[number : number + count // row]
                first += count

    def _lies_flat(self) -> bool:
        return self._is_contiguous(self.array) and not self.array.dtype.names

    def _is_contiguous(self, array: Any) -> bool:
        return bool(array.flags.c_contiguous)

    def _bytes_of(self, part: Any) -> Any:
        return _without_padding(part).ravel().view(numpy.uint8)

    def _copy(self) -> Any:
        return self.array.copy()

    def _take_mark(self) -> object:
        """numpy counts no changes, so a sample has to do."""
        step = self.array.size // _SAMPLE_ITEMS | 1
        return self.array.shape, self.size and self._bytes_of(self.array.flat[::step]).tobytes()


class TensorSource(Source):
    """The same for a detached tensor on any device."""

    _address = 0

    def view(self, start: int, size: int) -> memoryview:
        if self._flat is not None and self.array.data_ptr() != self._address:
            self._flat = None  # the user's resize_ has moved the memory
        self._address = self.array.data_ptr()
        return super().view(start, size)

    def _lies_flat(self) -> bool:
        tensor = self.array
        return bool(tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()))

    def _is_contiguous(self, array: Any) -> bool:
        return bool(array.is_contiguous())

    def _bytes_of(self, part: Any) -> Any:
        return tensors.split_tensor(part)[2]

    def _copy(self) -> Any:
        import torch

        return tensors.copyable(self.array).to("cpu", copy=True, memory_format=torch.contiguous_format)

    def _take_mark(self) -> object:
        return None if self.array.is_inference() else self.array._version


def _copy_of(view: memoryview) -> memoryview:
    copy = allocate(len(view))
    copy[:] = numpy.frombuffer(view, numpy.uint8)
    return copy.data


def _without_padding(array: Any) -> Any:
    """The gaps in a structured dtype hold whatever was in memory, which must not reach the SHA-1."""
    if not array.dtype.names:
        return array
    clean = numpy.zeros(array.shape, array.dtype)
    for name in array.dtype.names:
        clean[name] = _without_padding(array[name])
    return clean
