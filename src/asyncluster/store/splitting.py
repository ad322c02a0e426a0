"""Where the tensors lie in a checkpoint file, found without unpickling anything.

Any file at all comes through here. One that is not understood is simply not cut at tensors, so a
mistake costs some sharing and never any data: the blocks always cover the file, in order.
A file must always be cut in the same way, or its second add would look like a collision of SHA-1s.
"""

import contextlib
import io
import itertools
import json
import pickle
import pickletools
import re
import struct
import tarfile
import zipfile
from collections.abc import Iterator
from typing import IO, Any

from asyncluster.store.records import MIN_BUFFER_BYTES
from asyncluster.store.transfers import cut

TORCH, SAFETENSORS = "torch", "safetensors"
MAX_HEADER_BYTES = 16 << 20

_ZIP_ENTRY = struct.Struct("<4s22xHH")  # a local header: signature, lengths of name and extra field
_LEGACY_NUMBER = 0x1950A86A20F9469CFC6C
_LEGACY_MAGIC = _LEGACY_NUMBER.to_bytes(10, "little")
_ITEM_SIZES = {
    **dict.fromkeys(["Bool", "Byte", "Char", "QInt8", "QUInt8", "QUInt4x2", "QUInt2x4", "Untyped"], 1),
    **dict.fromkeys(["BFloat16", "Half", "Short"], 2),
    **dict.fromkeys(["Float", "Int", "QInt32"], 4),
    **dict.fromkeys(["ComplexFloat", "Double", "Long"], 8),
    "ComplexDouble": 16,
}
MALFORMED = (
    *(ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError, Warning),
    *(struct.error, zipfile.BadZipFile, pickle.PickleError, tarfile.TarError, EOFError),
)

Span = tuple[int, int]  # offset and size


def split(file: IO[bytes], size: int) -> tuple[str, list[Span]]:
    """Return the file's form, and its blocks."""
    try:
        form, tensors = _find_tensors(file, size)
    except MALFORMED:
        form, tensors = "", []
    edges = [0]
    for start, length in sorted(tensors):
        if length >= MIN_BUFFER_BYTES and start >= edges[-1] and start + length <= size:
            edges += [start, start + length]
    edges.append(size)
    stretches = itertools.pairwise(edges)
    return form, [(a + start, length) for a, b in stretches for start, length in cut(b - a)]


def is_for_torch(file: Any) -> bool:
    """Whether ``torch.load`` would take a file for its own, although `split` has not."""
    start = file.read(512)
    file.seek(0)
    try:
        if start.startswith(b"PK\3\4"):
            with zipfile.ZipFile(file) as archive:
                return any(re.fullmatch("[^/]+/data.pkl", name) for name in archive.namelist())
        if start[257:262] == b"ustar":
            with tarfile.TarFile(fileobj=file) as tar:
                return {"pickle", "storages", "tensors"} <= {each.name for each in itertools.islice(tar, 5)}
        if (start[:1] == b"\x80" and _LEGACY_MAGIC in start[:32]) or start[:40].count(
            b"L%dL" % _LEGACY_NUMBER
        ):
            size = file.seek(0, io.SEEK_END)
            file.seek(0)
            with contextlib.suppress(KeyError):  # its pickles are whole, and only its storages are strange
                return all(offset + length <= size for offset, length in _legacy_tensors(file))
            return True
    except MALFORMED:
        pass
    return False


def safetensors_header(data: bytes, size: int) -> dict[str, tuple[str, list[int], Span]]:
    """Return each tensor's dtype, shape and span, from the first bytes of a file of ``size``."""
    base = end = 8 + int.from_bytes(data[:8], "little")
    tensors = {}
    for name, entry in json.loads(data[8:base]).items():
        if name != "__metadata__":
            (start, stop), shape = entry["data_offsets"], list(entry["shape"])
            if not all(type(n) is int and n >= 0 for n in (start, stop, *shape)) or start > stop:
                raise ValueError("not offsets or a shape")
            tensors[name] = str(entry["dtype"]), shape, (base + start, stop - start)
            end = max(end, base + stop)
    if end != size:
        raise ValueError("the tensors do not end where the file does")
    return tensors


def _find_tensors(file: IO[bytes], size: int) -> tuple[str, list[Span]]:
    file.seek(0)
    start = file.read(512)
    if start.startswith(b"PK\3\4"):
        name = start[_ZIP_ENTRY.size :][: _ZIP_ENTRY.unpack_from(start)[1]]
        if name.endswith(b"/data.pkl"):
            return TORCH, list(_zip_tensors(file, size))
    elif start[:1] == b"\x80" and _LEGACY_MAGIC in start[:32]:
        file.seek(0)
        tensors = list(_legacy_tensors(io.BytesIO(file.read(MAX_HEADER_BYTES))))
        if all(offset + length <= size for offset, length in tensors):
            return TORCH, tensors
    elif start[8:9] == b"{" and (length := int.from_bytes(start[:8], "little")) <= MAX_HEADER_BYTES:
        file.seek(0)
        return SAFETENSORS, [span for _, _, span in safetensors_header(file.read(8 + length), size).values()]
    return "", []


def _zip_tensors(file: IO[bytes], size: int) -> Iterator[Span]:
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
    for member in members:
        is_plain = member.compress_type == zipfile.ZIP_STORED and 0 <= member.header_offset < size
        if is_plain and re.search(r"/data/[^/]+$", member.filename):
            file.seek(member.header_offset)
            _, name, extra = _ZIP_ENTRY.unpack(file.read(_ZIP_ENTRY.size))
            yield member.header_offset + _ZIP_ENTRY.size + name + extra, member.file_size


def _legacy_tensors(header: IO[bytes]) -> Iterator[Span]:
    """The file is five pickles, the last of which lists the storages that follow, each after its length."""
    sizes: dict[str, int] = {}
    for _ in range(5):
        atoms = _scan_pickle(header, sizes)
    position = header.tell()
    for key in atoms:
        if type(key) is str:
            yield position + 8, sizes[key]
            position += 8 + sizes[key]


def _scan_pickle(stream: IO[bytes], sizes: dict[str, int]) -> list[Any]:
    """List the opcodes' arguments, and note the size of each storage that is referred to."""
    atoms: list[Any] = []
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(stream):
        name = opcode.name
        if name.endswith("PUT") or name == "MEMOIZE":
            memo[len(memo) if argument is None else argument] = atoms[-1]
        elif name.endswith("GET"):
            atoms.append(memo[argument])
        elif name == "STACK_GLOBAL":
            atoms[-2:] = [f"{atoms[-2]!s:.99} {atoms[-1]!s:.99}"]
        elif name == "BINPERSID":
            if atoms[-7:-6] == ["storage"]:  # and then type, key, device, count, view, and their tuple
                kind, key, _, count = atoms[-6:-2]
                sizes[key] = int(count) * _ITEM_SIZES[kind.rpartition(" ")[2].removesuffix("Storage")]
        elif name not in ("PROTO", "FRAME"):
            atoms.append(argument)
    return atoms
