"""The safetensors format, read from blocks and written from them.

Its library wants a whole file or every tensor in memory, where a key here should cost only its own blocks.
"""

import bisect
import json
import math
import struct
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import numpy

from asyncluster._serialization import tensors
from asyncluster._wire.buffers import allocate
from asyncluster.errors import StoreError
from asyncluster.store import decoding, splitting, threads
from asyncluster.store.decoding import Manifest
from asyncluster.store.transfers import Download

# Its name for each dtype, and torch's, which is also numpy's where numpy has one.
_DTYPES = {
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",  # its shapes count numbers, and torch's count pairs
}
_MAX_HEADER_BYTES = 100_000_000  # as in its library
_NAMES = {ours: theirs for theirs, ours in _DTYPES.items()}


async def read_header(download: Download) -> dict[str, Any] | None:
    """Return None for any other kind of file."""
    if download.size < 10:
        return None
    (start,) = await _read(download, [(0, 9)])
    length, first = struct.unpack("<Qc", start)
    if first not in b"{ \t\r\n" or length > min(download.size - 8, _MAX_HEADER_BYTES):
        return None
    (start,) = await _read(download, [(0, 8 + length)])
    try:
        return await threads.cpu.run(splitting.safetensors_header, start.tobytes(), download.size)
    except splitting.MALFORMED:
        return None


async def load(download: Download, header: dict[str, Any], keys: Sequence[Any] | None) -> dict[str, Any]:
    """Return tensors, or numpy arrays if torch is not installed."""
    if keys is not None:
        header = decoding.select(header, keys)
    buffers = await _read(download, [span for _, _, span in header.values()])
    return await threads.disk.run(_build, header, buffers)


async def _read(download: Download, spans: list[splitting.Span]) -> list[Any]:
    """A large tensor has blocks of its own, and is read in place. Small ones are cut out of theirs."""
    covers = []
    for start, size in spans:
        first = bisect.bisect_right(download.starts, start) - 1
        covers.append((first, bisect.bisect_left(download.starts, start + size) if size else first))
    memory = {(a, b): allocate(download.starts[b] - download.starts[a]) for a, b in set(covers)}
    await download.fill((first, memory[first, last]) for first, last in sorted(memory))
    return [
        whole
        if len(whole := memory[cover]) == size
        else whole[start - download.starts[cover[0]] :][:size].copy()
        for (start, size), cover in zip(spans, covers, strict=True)
    ]


def _build(header: dict[str, Any], buffers: list[Any]) -> dict[str, Any]:
    has_torch = sys.modules["torch"] if "torch" in sys.modules else find_spec("torch")
    loaded: dict[str, Any] = {}
    for (key, (name, shape, _)), data in zip(header.items(), buffers, strict=True):
        try:
            if not has_torch:
                loaded[key] = data.view(_numpy_dtype(_DTYPES[name])).reshape(shape)
            elif len(data) or not math.prod(shape):
                counted = (*shape[:-1], shape[-1] // 2) if name == "F4" else tuple(shape)
                loaded[key] = tensors.join_tensor(_DTYPES[name], counted, data)
            else:
                raise ValueError("no data")
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise StoreError(
                f"cannot load {key!r}, of dtype {name} and shape {shape}, with the "
                f"{'torch' if has_torch else 'numpy'} that is installed; export gives the file back as it was"
            ) from error
    return loaded


def _numpy_dtype(name: str) -> Any:
    return numpy.dtype(name) if hasattr(numpy, name) else decoding.dtype_of(["ml", name])


def lay_out(manifest: Manifest, base: int, download: Download) -> list[bytes | range]:
    """Return a stored dict of tensors as the parts of a file: bytes, and the numbers of blocks."""
    root = manifest.entry_of(manifest.root)
    remedy = "safetensors holds only a flat dict of names and tensors, so export it as .pt"
    if not root or root[0] not in ("dict", "ordered"):
        raise StoreError(f"the value is not a dict; {remedy}")
    tensors = []
    for key, item in zip(root[1], root[2], strict=True):
        entry = manifest.entry_of(item)
        if type(key) is not str or key == "__metadata__" or not entry or entry[0] not in ("array", "tensor"):
            raise StoreError(f"cannot export value[{key!r:.80}]; {remedy}")
        tag, dtype, shape, data = entry
        if tag == "array" and dtype[0] == "ml":
            dtype = dtype[1]
        elif tag == "array":
            dtype = numpy.dtype(dtype).name if type(dtype) is str and dtype[0] != ">" else dtype
        if type(dtype) is not str or dtype not in _NAMES:
            raise StoreError(f"safetensors has no dtype {dtype}, which value[{key!r}] has; export it as .pt")
        if _NAMES[dtype] == "F4":
            shape = [*shape[:-1], 2 * math.prod(shape[-1:])]
        size = len(data) if type(data) is bytes else data[1]
        part = data if type(data) is bytes else download.span(base + data[0], size)
        tensors.append((size // max(1, math.prod(shape)), key, _NAMES[dtype], shape, size, part))
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    parts, offset = [], 0
    for _, key, name, shape, size, part in sorted(tensors, key=lambda each: -each[0]):  # keeps all aligned
        header[key] = {"dtype": name, "shape": shape, "data_offsets": [offset, offset + size]}
        parts.append(part)
        offset += size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return [struct.pack("<Q", len(text)) + text, *parts]
