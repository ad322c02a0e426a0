"""A full set of gradients as one buffer, which the server can average in one operation on all its cores.

Nothing is copied to make it: the sender writes its arrays one after another, and the frame calls
them one buffer. Anything else that is sent (some names only, sparse tensors) goes by name.
"""

import math
from collections.abc import Mapping
from typing import Any

from asyncluster._serialization import tensors
from asyncluster._wire.shm.files import ALIGNMENT
from asyncluster.paramserver import _named

_ITEM_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


class Packing:
    """Where each gradient lies. Both ends work it out from the specs. A ``size`` of 0 means no packing."""

    def __init__(self, specs: Mapping[str, _named.Spec]) -> None:
        trainable = {name: spec for name, spec in specs.items() if _named.is_trainable(spec[1])}
        dtypes = {spec[1] for spec in trainable.values()}
        self.size = 0
        self.dtype = dtypes.pop() if len(dtypes) == 1 else ""
        self._places: dict[str, tuple[int, int, tensors.Shape]] = {}  # start and stop, in items
        if item := _ITEM_BYTES.get(self.dtype):
            for name, (_, _, shape) in trainable.items():
                start, count = self.size // item, math.prod(shape)
                self._places[name] = start, start + count, shape
                self.size += count * item + -(count * item) % ALIGNMENT

    def pack(self, gradients: Mapping[str, Any]) -> list[memoryview] | None:
        """Return the buffer in pieces, or None if these gradients, which must fit, cannot be packed."""
        if not self.size or len(gradients) < len(self._places):
            return None
        pieces = []
        for name in self._places:
            if (memory := _named.bytes_of(gradients[name])) is None:
                return None
            if not len(memory):
                continue
            data = memoryview(memory).cast("B")
            # Shared memory would leave a gap after a piece of any other length.
            whole = len(data) - len(data) % ALIGNMENT
            if whole:
                pieces.append(data[:whole])
            if whole < len(data):
                pieces.append(memoryview(bytes(data[whole:]).ljust(ALIGNMENT, b"\0")))
        return pieces

    def unpack(self, flat: Any) -> dict[str, Any]:
        """Return views of ``flat``, an array or a tensor of `dtype`."""
        return {name: flat[start:stop].reshape(shape) for name, (start, stop, shape) in self._places.items()}
