"""A store's copy in S3. docs/store-format.md has the layout.

No object there ever changes, so pushers cannot harm each other. Only a sweep for unused blocks could take one
that a pusher counts on. So each first leaves a lease, and then looks for those of the other kind.
"""

import asyncio
import contextlib
import json
import os
import re
import struct
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Sequence
from datetime import timedelta
from typing import Any, Self, TypeVar

import msgpack

from asyncluster.errors import CorruptObjectError, StoreError, passing
from asyncluster.store import codec, threads
from asyncluster.store.copying import key_of
from asyncluster.store.decoding import well_formed
from asyncluster.store.records import Block, Record, Version

T = TypeVar("T")

FORMAT_VERSION = 2
LEASE_SECONDS = 60.0
RETRY_SECONDS = 30.0

_MARKER = "store.json"
_KEY = re.compile(r"\w+/\d+-[0-9a-f]{40}")
_BLOCK = struct.Struct("<IB")  # size and codec
_requests = threads.Pool("s3", 16)


class Bucket:
    def __init__(self, url: str) -> None:
        try:
            from obstore import exceptions, store
        except ImportError:
            raise StoreError(f"{url} needs obstore; install asyncluster with its extra `s3`") from None
        self._url, self._errors = url, (exceptions.BaseError, OSError, ValueError)
        self._blocks: dict[bytes, set[bytes | None]] | None = None  # the bases that each is there with
        self._tables: dict[str, set[bytes]] = {}
        self._renewed = 0.0
        bucket, _, prefix = url.removeprefix("s3://").partition("/")
        with self._explained():
            self._store = store.S3Store(
                bucket,
                prefix=prefix.strip("/") or None,
                client_options={"allow_http": True},  # only where the user's endpoint says so
                retry_config={"max_retries": 12, "retry_timeout": timedelta(seconds=RETRY_SECONDS)},
            )

    async def exists(self) -> bool:
        if (marker := await self._get(_MARKER)) is None:
            return False
        try:
            version = json.loads(marker)["asyncluster store"]
        except (LookupError, TypeError, ValueError):
            raise StoreError(
                f"{self._url} holds another {_MARKER} than a store's; choose another prefix"
            ) from None
        if version != FORMAT_VERSION:
            raise StoreError(f"the store in {self._url} has format version {version}; upgrade asyncluster")
        return True

    # Reading

    async def keys(self) -> set[str]:
        self._blocks = None  # they are listed after the versions, and so include all of theirs
        keys = (path.removeprefix("versions/") for path in await self._list("versions"))
        return set(filter(_KEY.fullmatch, keys))

    async def find(self, key: str) -> tuple[Version, Record] | None:
        if (data := await self._get(f"versions/{key}")) is None:
            return None
        with contextlib.suppress(CorruptObjectError), well_formed():
            fields = msgpack.unpackb(data[4:])
            version, record = Version(*fields[0]), Record(*fields[1])
            is_whole = codec.checksum(data[4:]) == int.from_bytes(data[:4], "little")
            if is_whole and key_of(version) == key and version.sha1 == record.sha1:
                return version, record
        raise CorruptObjectError(f"{self._url}/versions/{key} is damaged; delete it, and push again")

    async def read(self, digests: Sequence[bytes], *, whole: bool) -> Sequence[Block]:
        async def read(digest: bytes) -> list[Block]:
            for base in forms[digest][:1]:
                if (data := await self._get(_path(digest, base))) and len(data) > _BLOCK.size:
                    size, codec_id = _BLOCK.unpack_from(data)
                    return [Block(digest, size, codec_id, memoryview(data)[_BLOCK.size :])]
            missed.append(digest)
            return []

        await self._list_blocks()
        forms, missed = {digest: self._forms(digest, whole) for digest in digests}, list[bytes]()
        blocks = [block for found in await _all(map(read, digests)) for block in found]
        if missed:  # a sweep may have left it in another form, which the next try will find
            self._blocks = None
        return blocks

    def _forms(self, digest: bytes, whole: bool) -> list[bytes | None]:
        """Return the bases from which the block can be had, or None for itself, which comes first."""
        blocks = self._blocks or {}
        bases = blocks.get(digest, set())
        return (
            [None] if None in bases else [b for b in bases if b and not whole and None in blocks.get(b, ())]
        )

    async def _list_blocks(self) -> dict[bytes, set[bytes | None]]:
        if self._blocks is None:
            blocks: dict[bytes, set[bytes | None]] = {}
            for path in await self._list("blocks"):
                with contextlib.suppress(ValueError):  # not ours
                    digest, _, base = path.removeprefix("blocks/").partition("-")
                    blocks.setdefault(bytes.fromhex(digest), set()).add(bytes.fromhex(base) or None)
            self._blocks = self._blocks or blocks
        return self._blocks

    # Writing

    @contextlib.asynccontextmanager
    async def writing(self) -> AsyncIterator[None]:
        async with self._lease("push") as is_opposed:
            while await is_opposed():
                await asyncio.sleep(0.5)
            if not await self.exists():
                await self._put(_MARKER, json.dumps({"asyncluster store": FORMAT_VERSION}).encode())
            self._blocks = None
            yield

    def receiving(self) -> contextlib.AbstractAsyncContextManager[Self]:
        return contextlib.nullcontext(self)

    async def lacking(self, digests: Sequence[bytes], *, whole: bool) -> Sequence[bytes]:
        await self._list_blocks()
        return [digest for digest in digests if not self._forms(digest, whole)]

    async def put(self, blocks: Sequence[Block]) -> None:
        async def put(block: Block) -> None:
            base = link.base if (link := codec.link_of(block)) else None
            await self._put(
                _path(block.digest, base), _BLOCK.pack(block.size, block.codec) + bytes(block.data)
            )
            (await self._list_blocks()).setdefault(block.digest, set()).add(base)

        await _all(map(put, blocks))

    async def commit(self, record: Record, version: Version) -> bool:
        self._check_lease()
        data = msgpack.packb([version, record])
        await self._put(f"versions/{key_of(version)}", codec.checksum(data).to_bytes(4, "little") + data)
        return True

    async def drop(self, keys: Collection[str]) -> None:
        """While somebody is pushing, the blocks are left to the next time."""
        await self._run(self._store.delete, [f"versions/{key}" for key in keys])
        async with self._lease("sweep") as is_opposed:
            if await is_opposed():
                return
            there = await self.keys()
            tables = {key: self._tables[key] for key in there & self._tables.keys()}
            for version, record in filter(None, await _all(map(self.find, there - tables.keys()))):
                tables[key_of(version)] = {digest for digest, _ in record.rows()}
            self._tables, blocks, needed = tables, await self._list_blocks(), set()
            for digest in set().union(*tables.values()):
                for base in self._forms(digest, whole=False):
                    needed |= {(digest, base), (base, None)}
            unused = [
                _path(d, base) for d, bases in blocks.items() for base in bases if (d, base) not in needed
            ]
            for start in range(0, len(unused), 1000):
                self._check_lease()
                await self._run(self._store.delete, unused[start : start + 1000])

    @contextlib.asynccontextmanager
    async def _lease(self, kind: str) -> AsyncIterator[Callable[[], Any]]:
        """Give a way to ask whether one of the other kind is in force. Only the server's clock counts."""
        path = f"leases/{kind}-{os.urandom(8).hex()}"

        async def renew() -> None:
            began = time.monotonic()
            await self._put(path, b"")
            self._renewed = began

        async def keep() -> None:
            with contextlib.suppress(StoreError):  # then it lapses
                while True:
                    await asyncio.sleep(LEASE_SECONDS / 12)
                    self._check_lease()
                    await renew()

        async def is_opposed() -> bool:
            times = await self._list("leases")
            self._check_lease()
            lapsed = [each for each in times if (times[path] - times[each]).total_seconds() > LEASE_SECONDS]
            await self._run(self._store.delete, lapsed)
            return any(not each.startswith(f"leases/{kind}") for each in times.keys() - lapsed)

        await renew()
        keeping = asyncio.create_task(keep())
        try:
            yield is_opposed
        finally:
            keeping.cancel()
            await asyncio.wait([keeping])
            with contextlib.suppress(StoreError):
                await self._run(self._store.delete, [path])

    def _check_lease(self) -> None:
        if time.monotonic() - self._renewed > LEASE_SECONDS / 2:
            raise passing(StoreError(f"{self._url} has not answered for too long; try again"))

    # Requests

    async def _get(self, path: str) -> bytes | None:
        def get() -> bytes | None:
            with contextlib.suppress(FileNotFoundError):
                return bytes(self._store.get(path).bytes())
            return None

        return await self._run(get)

    async def _put(self, path: str, data: bytes) -> None:
        await self._run(lambda: self._store.put(path, data, use_multipart=False))

    async def _list(self, folder: str) -> dict[str, Any]:
        """Return when each object was written."""
        return await self._run(
            lambda: {
                each["path"]: each["last_modified"] for page in self._store.list(folder) for each in page
            }
        )

    async def _run(self, function: Callable[..., T], *args: Any) -> T:
        with self._explained():
            return await _requests.run(function, *args)

    @contextlib.contextmanager
    def _explained(self) -> Any:
        try:
            yield
        except self._errors as error:
            remedy = "check that the bucket exists, and the AWS_ variables for keys, region and endpoint"
            cause = str(error).partition("\n\nDebug source")[0]
            raise passing(StoreError(f"cannot use {self._url}: {cause}; {remedy}")) from None


def _path(digest: bytes, base: bytes | None) -> str:
    return f"blocks/{digest.hex()}" + (f"-{base.hex()}" if base else "")


async def _all(requests: Iterable[Any]) -> list[Any]:
    """Nothing is left running when this raises."""
    outcomes = await asyncio.gather(*requests, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return outcomes
