"""What both `SHA1Store` and the back end know: blocks, records, names, and their hashes."""

import hashlib
import os
import re
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from blake3 import blake3

BLOCK_BYTES = 1 << 20
MIN_BUFFER_BYTES = 1 << 10  # a smaller tensor is not worth a block of its own
MAX_NAME_LENGTH = 1024
PAGE_ROWS = 1000  # long listings come in pieces, so that neither end holds a lock or the GIL for long

FILE, VALUE, FOLDER = "file", "value", "folder"
TABLE_ROW = struct.Struct("<32sI")  # a block's digest and size

_SHA1 = re.compile(r"[0-9a-fA-F]{40}")


class Block(NamedTuple):
    """``size`` bytes of content whose hash is ``digest``, as ``codec`` stores them in ``data``.

    A difference can be decoded only with its ``base``.
    """

    digest: bytes
    size: int
    codec: int
    data: Any
    base: "Block | None" = None


class Record(NamedTuple):
    """An object. ``table`` lists its blocks, and unless it is a file, ``head`` bytes are its manifest."""

    sha1: str
    kind: str
    form: str  # of a file: "torch", "safetensors", or empty
    head: int
    table: bytes

    @property
    def size(self) -> int:
        return sum(size for _, size in TABLE_ROW.iter_unpack(self.table))

    def rows(self) -> list[tuple[bytes, int]]:
        return list(TABLE_ROW.iter_unpack(self.table))

    @classmethod
    def with_manifest(cls, kind: str, head: int, table: bytes) -> "Record":
        text = f"asyncluster {kind} 1\0".encode() + struct.pack("<Q", head) + table
        return cls(hashlib.sha1(text).hexdigest(), kind, "", head, table)

    def fits_its_sha1(self) -> bool:
        """As far as the record can tell: a file's is that of its content."""
        return self.kind == FILE or self.with_manifest(self.kind, self.head, self.table).sha1 == self.sha1


class Version(NamedTuple):
    """A reference, as it is copied between stores. ``owner`` is 0 unless it is an actor's checkpoint."""

    name: str | None
    sha1: str
    created: float
    owner: int


class Checkpoint(NamedTuple):
    """What makes a version of a name an actor's checkpoint. `fences` has the rules."""

    owner: int
    epoch: int
    keep: int
    note: bytes = b""
    continues: int = 0  # the owner whose checkpoints of this name become this one's


@dataclass(frozen=True, kw_only=True)
class ObjectInfo:
    """A stored object. ``kind`` is "file", "folder" or "value", and ``size`` is before compression.

    ``created`` is when it was first added; in a history, when it became that version of the name.
    """

    sha1: str
    kind: str
    ref_count: int
    size: int
    names: tuple[str, ...]
    created: datetime


@dataclass(frozen=True, kw_only=True)
class Usage:
    """Bytes: of every reference in full, of each distinct block once, and of those blocks compressed."""

    original: int
    deduped: int
    stored: int


def digest_of(content: Any) -> bytes:
    """Blocks go by BLAKE3, which has no known collisions, and unlike SHA-1 is quick on every processor."""
    return blake3(content).digest()


def pack_table(rows: Iterable[tuple[bytes, int]]) -> bytes:
    return b"".join(TABLE_ROW.pack(*row) for row in rows)


def is_sha1(text: str) -> bool:
    return bool(_SHA1.fullmatch(text))


def check_ref(ref: object) -> str:
    """Return ``ref`` as the index spells it."""
    if not isinstance(ref, str):
        raise TypeError(f"an object is known by its SHA-1 or a name, as a str, not by {type(ref).__name__}")
    return ref.lower() if is_sha1(ref) else ref.encode("utf-8", "backslashreplace").decode()


def check_place(place: object) -> str | Path:
    """Return the URL of a bucket, or the path of a folder as it is meant now."""
    if not isinstance(place, str | os.PathLike):
        raise TypeError(f"a store's copy is a folder or s3://bucket/prefix, not {place!r:.200}")
    if re.fullmatch(r"s3://[\w.-]+(/.*)?", text := os.fsdecode(place)):
        return text
    if not text or re.match(r"\w+://|s3:", text):
        raise ValueError(f"a store's copy is a folder or s3://bucket/prefix, as a str; not {text!r:.200}")
    return Path(text).expanduser().absolute()


def check_name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a name must be a str, not {type(name).__name__}")
    if is_sha1(name):
        raise ValueError(f"{name!r} cannot be a name, because 40 hex digits mean a SHA-1")
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise ValueError(f"a name must have 1 to {MAX_NAME_LENGTH} characters, not {len(name)}")
    if re.search(r"[\0\ud800-\udfff]", name):
        raise ValueError(f"a name must be valid Unicode without NUL, unlike {name!r}")
    return str.__str__(name)
