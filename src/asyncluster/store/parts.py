"""A list whose items were added one by one, each by its own process: a gang's checkpoint.

Its blocks are a manifest that gives the parts' extents, and then each part's own blocks. So joining moves no
content, and one part can be read without the others.
"""

from collections.abc import Sequence

from asyncluster.errors import CorruptObjectError
from asyncluster.store import codec, transfers
from asyncluster.store.backend import Session
from asyncluster.store.decoding import Manifest
from asyncluster.store.encoding import pack
from asyncluster.store.records import VALUE, Record, digest_of, pack_table
from asyncluster.store.transfers import Download, Terms


async def join(session: Session, parts: Sequence[Record], terms: Terms) -> str | None:
    """Return the SHA-1 of the list, or None if a part has been deleted meanwhile."""
    manifest = pack([["parts", *([part.head, len(part.rows())] for part in parts)], [], None])
    contents = [manifest[start : start + size] for start, size in transfers.cut(len(manifest))]
    table = pack_table((digest_of(each), len(each)) for each in contents) + b"".join(
        part.table for part in parts
    )
    record = Record.with_manifest(VALUE, len(manifest), table)
    blocks = codec.encode({digest_of(each): each for each in contents}, True)
    return record.sha1 if await transfers.commit(session, None, record, terms, blocks) else None


def split(download: Download, manifest: Manifest, base: int) -> list[Download] | None:
    """Return the parts, if it is such a list. ``base`` is the first block after the manifest."""
    if not (type(manifest.root) is list and manifest.root[:1] == ["parts"]):
        return None
    found = []
    for extent in manifest.root[1:]:
        match extent:
            case [int(head), int(count)] if head > 0 and 0 < count <= len(download.rows) - base:
                table, base = pack_table(download.rows[base : base + count]), base + count
                found.append(download.of(Record.with_manifest(VALUE, head, table)))
            case _:
                raise CorruptObjectError(f"the manifest of {download.record.sha1} does not fit its blocks")
    return found
