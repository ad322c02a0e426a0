"""Copying versions from one store to another, with only the blocks that it lacks.

A version is entered after all its blocks, so a copy that is cut short leaves both sides sound.
"""

import contextlib
from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from pathlib import Path
from typing import Protocol

from asyncluster.errors import CorruptObjectError, StoreError, UnknownObjectError
from asyncluster.store import codec, threads, transfers
from asyncluster.store.backend import Session
from asyncluster.store.records import PAGE_ROWS, Block, Record, Version, digest_of
from asyncluster.store.transfers import Damaged, Progress

_MAX_PASSES = 5
_MAX_TRIES = 3


class Receiver(Protocol):
    """Takes one version. A ``whole`` block is one that is no difference, and so can be a base."""

    async def lacking(self, digests: Sequence[bytes], *, whole: bool) -> Sequence[bytes]: ...
    async def put(self, blocks: Sequence[Block]) -> None: ...
    async def commit(self, record: Record, version: Version) -> bool:
        """False means that blocks have gone meanwhile."""


class End(Protocol):
    """A store or a bucket. Both know a version by its `key_of`."""

    async def keys(self) -> set[str]: ...
    async def find(self, key: str) -> tuple[Version, Record] | None: ...
    async def read(self, digests: Sequence[bytes], *, whole: bool) -> Sequence[Block]:
        """Those that are missing are left out, and differences come without their bases."""

    def writing(self) -> contextlib.AbstractAsyncContextManager[None]: ...
    def receiving(self) -> contextlib.AbstractAsyncContextManager[Receiver]: ...
    async def drop(self, keys: Collection[str]) -> None: ...


def key_of(version: Version) -> str:
    """The keys of a name share a prefix, and sort by age."""
    return f"{prefix_of(version.name)}/{round(version.created * 1e6):017d}-{version.sha1}"


def prefix_of(name: str | None) -> str:
    return "unnamed" if name is None else digest_of(name.encode()).hex()[:32]


def by_age(keys: Iterable[str]) -> list[str]:
    return sorted(keys, key=lambda key: key.partition("/")[2])


def newest_of(keys: Iterable[str]) -> set[str]:
    """Return the last of each name."""
    return set({key.partition("/")[0]: key for key in sorted(keys)}.values())


@contextlib.asynccontextmanager
async def opened(place: str | Path, *, may_be_new: bool) -> AsyncIterator[End]:
    if isinstance(place, str):
        bucket = await threads.disk.run((await threads.module("bucket")).Bucket, place)
        is_there, end = await bucket.exists(), bucket
        backend = None
    else:
        backend = (await threads.module("local")).LocalBackend(place)
        is_there, end = await threads.disk.run(backend.exists), StoreEnd(backend)
    if not (is_there or may_be_new):
        raise StoreError(f"there is no store in {place}; check the name, or push to it first")
    try:
        yield end
    finally:
        if backend:
            await backend.close()


async def copy(
    source: End, target: End, names: Collection[str] | None, progress: Progress, recheck: bool = False
) -> int:
    """Return how many versions were lacking. A damaged one is reported once the others are there."""
    count, damage = 0, dict[str, CorruptObjectError]()
    async with target.writing():
        for _ in range(_MAX_PASSES):
            keys, is_complete = _select(await source.keys(), names), True
            newest, there = newest_of(keys), await target.keys()
            for key in by_age((keys if recheck else keys - there) - damage.keys()):
                try:
                    is_copied = await copy_version(source, target, key, progress)
                except CorruptObjectError as error:
                    damage[key] = error
                else:
                    count += is_copied and key not in there
                    # If a name's versions have all been pruned meanwhile, there are newer ones to take.
                    is_complete &= is_copied or key not in newest
            if is_complete:
                break
        else:
            raise StoreError(
                "versions are pruned sooner than they can be copied; keep more, or use --replica"
            )
    for first in damage.values():
        raise CorruptObjectError(f"{len(damage)} versions could not be copied, and the others were: {first}")
    return count


def _select(keys: set[str], names: Collection[str] | None) -> set[str]:
    if names is None:
        return keys
    wanted = {prefix_of(name): name for name in names}
    for prefix in wanted.keys() - {key.partition("/")[0] for key in keys}:
        raise UnknownObjectError(f"no object is named {wanted[prefix]!r}, so nothing was copied")
    return {key for key in keys if key.partition("/")[0] in wanted}


async def copy_version(source: End, target: End, key: str, progress: Progress) -> bool:
    """False means that it has been deleted."""
    failure: StoreError = StoreError("its blocks were deleted as they arrived; try again")
    for attempt in range(_MAX_TRIES):
        if (found := await source.find(key)) is None:
            return False
        version, record = found
        try:
            async with target.receiving() as receiver:
                async with threads.Window() as window:
                    for batch in transfers.batched(
                        dict(record.rows()).items(), lambda row: row[1], record.size
                    ):
                        await window.start(_send, source, receiver, dict(batch), attempt > 0, progress)
                if await receiver.commit(record, version):
                    return True
        except CorruptObjectError as error:
            what = (
                f"block {error.digest.hex()} is missing or damaged" if isinstance(error, Damaged) else error
            )
            failure = CorruptObjectError(
                f"cannot copy {version.sha1} ({version.name or 'unnamed'}): {what}. To mend the source, "
                "push to it with --recheck, in S3 after deleting that block's files"
            )
    raise failure


async def _send(
    source: End, receiver: Receiver, sizes: dict[bytes, int], as_whole: bool, progress: Progress
) -> None:
    """``as_whole`` is for a second try: the two sides may disagree on which block is the base."""

    async def read(digests: Sequence[bytes], *, whole: bool) -> Sequence[Block]:
        blocks = await source.read(digests, whole=whole) if digests else []
        for digest in set(digests) - {block.digest for block in blocks}:
            raise Damaged(digest)
        return blocks

    blocks = await read(await receiver.lacking(list(sizes), whole=False), whole=False)
    bases = list({link.base: None for block in blocks if (link := codec.link_of(block))})
    if bases and as_whole:
        blocks = await threads.cpu.run(_make_whole, blocks, await read(bases, whole=True))
    elif bases:
        await receiver.put(await read(await receiver.lacking(bases, whole=True), whole=True))
    await receiver.put(blocks)
    progress(sum(len(block.data) for block in blocks))


def _make_whole(blocks: Sequence[Block], bases: Sequence[Block]) -> list[Block]:
    by_digest, contents = {base.digest: base for base in bases}, {}
    for block in blocks:
        link = codec.link_of(block)
        try:
            contents[block.digest] = codec.decode(block._replace(base=link and by_digest[link.base])).data
        except codec.DamagedBlock:
            raise Damaged(block.digest) from None
    return codec.encode(contents, True)


class StoreEnd:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.versions: dict[str, Version] = {}  # as of the last listing

    async def keys(self) -> set[str]:
        versions, latest, after = {}, dict[str | None, float](), 0
        while True:
            rows = (await self._session.call("versions", after)).result
            for _, name, sha1, created, owner in rows:
                # In format 1, a clock that was set back left later versions with earlier times.
                latest[name] = max(created, latest.get(name, 0) + 2e-6) if name else created
                version = Version(name, sha1, latest[name], owner)
                versions[key_of(version)] = version
            if len(rows) < PAGE_ROWS:
                self.versions = versions
                return set(versions)
            after = rows[-1][0]

    async def find(self, key: str) -> tuple[Version, Record] | None:
        version = self.versions[key]
        try:
            return version, Record(*(await self._session.call("find", version.sha1)).result[0])
        except UnknownObjectError:
            return None

    async def read(self, digests: Sequence[bytes], *, whole: bool) -> Sequence[Block]:
        blocks = (await self._session.call("fetch", digests, False)).blocks
        return [block for block in blocks if not (whole and block.codec == codec.DIFFERENCE)]

    def writing(self) -> contextlib.AbstractAsyncContextManager[None]:
        return contextlib.nullcontext()

    @contextlib.asynccontextmanager
    async def receiving(self) -> AsyncIterator[Receiver]:
        upload = next(transfers.upload_ids)
        try:
            await self._session.call("begin", upload, True)
            yield _StoreReceiver(self._session, upload)
        finally:
            await self._session.abort(upload)

    async def drop(self, keys: Collection[str]) -> None:
        for key in keys:
            await self._session.call("drop_version", self.versions[key])


class _StoreReceiver:
    def __init__(self, session: Session, upload: int) -> None:
        self._session, self._upload = session, upload

    async def lacking(self, digests: Sequence[bytes], *, whole: bool) -> Sequence[bytes]:
        return list((await self._session.call("lacking", self._upload, digests, whole)).result)

    async def put(self, blocks: Sequence[Block]) -> None:
        if blocks:
            await self._session.call("put", self._upload, blocks=blocks)

    async def commit(self, record: Record, version: Version) -> bool:
        return bool((await self._session.call("commit_version", self._upload, record, version)).result)
