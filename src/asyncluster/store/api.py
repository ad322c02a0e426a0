"""`SHA1Store`: the methods that users call, the same over every back end."""

from __future__ import annotations

import asyncio
import builtins
import os
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self, TypeVar

from asyncluster._runtime import checks, namespaces
from asyncluster.errors import CorruptObjectError, StoreError, UnknownObjectError, passing
from asyncluster.store import parts, threads, values
from asyncluster.store.backend import Backend
from asyncluster.store.records import (
    FOLDER,
    PAGE_ROWS,
    VALUE,
    Checkpoint,
    ObjectInfo,
    Record,
    Usage,
    check_name,
    check_place,
    check_ref,
)
from asyncluster.store.transfers import Damaged, Download, Progress, Terms

T = TypeVar("T")
StrPath = str | os.PathLike[str]

_MAX_NAMED_OBJECTS = 20  # in one error message


class SHA1Store:
    """Checkpoints in a folder, named by their SHA-1: deduplicated, compressed, and safe against crashes.

    The folder is created if it is missing. Any number of tasks, threads and processes may use it at
    once. ``async with`` opens it early and closes it; without that it opens on first use.

    Where a method takes ``ref``, that is a full SHA-1, or a name, which means its newest version.
    A cancelled call that changes the store has either taken effect in full or not at all.
    """

    _backend: Backend
    _namespace = ""
    _progress: Progress = staticmethod(lambda size: None)  # the command line's bars

    def __init__(self, path: StrPath) -> None:
        from asyncluster.store.local import LocalBackend  # the cluster's store has no use for SQLite

        self._backend = LocalBackend(_absolute(path, "the store's folder"))

    @classmethod
    def _over(cls, backend: Backend) -> Self:
        """Stored pickles name this."""
        store = cls.__new__(cls)
        store._backend = backend
        return store

    def _in(self, namespace: str) -> Self:
        """Return the same store as it is seen from that namespace."""
        if not namespace:
            return self
        view = self._over(self._backend)
        view._namespace = namespace
        return view

    def _name(self, name: str) -> str:
        return check_name(namespaces.full(self._namespace, check_name(name)))

    def _ref(self, ref: str) -> str:
        return namespaces.full_ref(self._namespace, check_ref(ref))

    def __repr__(self) -> str:
        return f"SHA1Store({self._backend!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self)._over, (self._backend,)

    async def __aenter__(self) -> Self:
        try:
            await self._created()
        except asyncio.CancelledError:  # it may open all the same
            await self._backend.close()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._backend.close()

    def add(
        self,
        path_or_value: Any,
        compress: bool = True,
        name: str | None = None,
        *,
        snapshot: bool = False,
        allow_pickle: bool = False,
        base: str | None = None,
    ) -> Coroutine[Any, Any, str]:
        """Store a file, a folder or a value durably, make one reference to it, and return its SHA-1.

        A ``str`` or ``PathLike`` is a path. With ``name``, the reference is that name's newest version.
        ``snapshot=True`` copies the value before this call returns, so that it may be changed before
        the result is awaited; without it, a tensor that is changed meanwhile is a `StoreError`.
        Tensors that have changed are kept as differences from the name's last version, or from ``base``.
        """
        if isinstance(compress, str):
            raise TypeError(f"compress is True or False, not {compress!r}; to name the object, pass name=")
        terms = Terms(
            None if name is None else self._name(name), base=None if base is None else self._ref(base)
        )
        if isinstance(path_or_value, str | os.PathLike):
            if snapshot:
                raise ValueError(
                    "snapshot=True copies a value, not a file; await the add before rewriting it"
                )
            return self._add_file(_absolute(path_or_value, "the file to add"), terms, bool(compress))
        value = values.ValueToAdd(path_or_value, snapshot=snapshot, allow_pickle=allow_pickle)
        return self._add_value(value, terms, bool(compress))

    async def _add_file(self, path: Path, terms: Terms, compress: bool) -> str:
        adder = await threads.module("folders" if await threads.disk.run(path.is_dir) else "files")
        return str(await adder.add(await self._backend.session(), path, terms, compress, self._progress))

    async def _add_value(self, value: values.ValueToAdd, terms: Terms, compress: bool) -> str:
        return await value.add(await self._backend.session(), terms, compress, self._progress)

    async def get(self, ref: str, *, keys: Iterable[Any] | None = None, allow_pickle: bool = False) -> Any:
        """Return a value, a checkpoint file's loaded content, or any other file's bytes.

        A folder gives a dict of those by path. ``keys`` picks entries of a dict.
        No stored code runs unless ``allow_pickle``.
        """
        if isinstance(keys, str | bytes):
            raise TypeError(f"keys is a list of keys, as in keys=[{keys!r}]")
        chosen = None if keys is None else [*keys]

        async def load(download: Download) -> Any:
            kind = download.record.kind
            loader = (
                values if kind == VALUE else await threads.module("folders" if kind == FOLDER else "files")
            )
            return await loader.load(download, chosen, allow_pickle)

        return await self._read(ref, load)

    def export(self, ref: str, path: StrPath, *, allow_pickle: bool = False) -> Coroutine[Any, Any, None]:
        """Write a file or a folder byte for byte, or a value as ``.pt`` or ``.safetensors``."""
        target = _absolute(path, "the file to write")

        async def write(download: Download) -> None:
            await (await threads.module("exports")).export(download, target, allow_pickle)

        return self._read(ref, write)

    async def delete(self, ref: str) -> None:
        """Drop one reference: a name's newest version; for a SHA-1 an unnamed one, else the oldest named.

        The last one frees what no other object shares.
        """
        await self._call("delete", self._ref(ref))

    async def exists(self, ref: str) -> bool:
        try:
            await self.stat(ref)
        except UnknownObjectError:
            return False
        return True

    async def stat(self, ref: str) -> ObjectInfo:
        return _info(self._namespace, *await self._call("stat", self._ref(ref)))

    async def list(self) -> builtins.list[ObjectInfo]:
        """Describe every object, newest first."""
        return await self._pages(None)

    async def history(self, name: str) -> builtins.list[ObjectInfo]:
        """Describe the versions of ``name``, newest first. A name that is not in use has none."""
        return await self._pages(self._name(name))

    async def diff(self, a: str, b: str, *, allow_pickle: bool = False) -> dict[str, str]:
        """Map the dotted path of each part that differs to "added", "removed" or "changed", from a to b."""
        diffs = await threads.module("diffs")
        old, new = [await self._read(ref, lambda each: diffs.tree(each, allow_pickle)) for ref in (a, b)]
        changes: dict[str, str] = await threads.cpu.run(diffs.compare, old, new)
        return changes

    async def usage(self) -> Usage:
        return await self._usage(None)

    async def prune(self, name: str, keep: int) -> int:
        """Drop all but the newest ``keep`` versions of ``name``, and return how many went.

        The last checkpoint of a living actor stays.
        """
        return int(await self._call("prune", self._name(name), checks.count("keep", keep, 0)))

    async def gc(self) -> int:
        """Free the space that deletes and crashes have left unused, and return the number of bytes."""
        return int(await self._call("gc"))

    async def verify(self) -> builtins.list[str]:
        """Read and hash every block, and return the SHA-1s of the objects that are damaged."""
        damaged: set[str] = set()

        async def check(digests: Any, size: int) -> None:
            damaged.update([sha1 for sha1, *_ in await self._call("check_blocks", digests)])
            self._progress(size)

        after = 0
        while True:
            after, unsound = await self._call("check_objects", after)
            damaged.update(unsound)
            if not after:
                break
        async with threads.Window(min(threads.CORES, 4)) as window:
            while (batch := await self._call("next_blocks", after))[1]:
                after = batch[0]
                await window.start(check, *batch[1:])
        return sorted(damaged)

    def push(
        self, target: StrPath, names: Iterable[str] | None = None, *, recheck: bool = False
    ) -> Coroutine[Any, Any, int]:
        """Copy what another store's folder, or ``s3://bucket/prefix``, lacks. Returns the number of versions.

        ``names`` picks histories. Nothing is deleted on either side. With ``recheck``, the versions that are
        there already get the blocks that they have lost.
        """
        return self._copy(target, names, recheck, is_push=True)

    def pull(
        self, source: StrPath, names: Iterable[str] | None = None, *, recheck: bool = False
    ) -> Coroutine[Any, Any, int]:
        """As `push`, in the other direction."""
        return self._copy(source, names, recheck, is_push=False)

    def _copy(
        self, place: StrPath, names: Iterable[str] | None, recheck: bool, *, is_push: bool
    ) -> Coroutine[Any, Any, int]:
        if isinstance(names, str | bytes):
            raise TypeError(f"names is a list of names, as in names=[{names!r}]")
        chosen, checked = None if names is None else [*map(self._name, names)], check_place(place)

        async def copy() -> int:
            copying = await threads.module("copying")
            own = copying.StoreEnd(await self._backend.session())
            async with copying.opened(checked, may_be_new=is_push) as other:
                ends = (own, other) if is_push else (other, own)
                return int(await copying.copy(*ends, chosen, self._progress, recheck))

        return copy()

    # Checkpoints of actors. `fences` has the rules.

    async def _claim(self, name: str, epoch: int) -> tuple[str | None, bytes | None]:
        """Durably raise the name's fence to ``epoch``, and return the last commit's SHA-1 and note."""
        sha1, note = await self._call("claim", name, checks.count("epoch", epoch, 0))
        return sha1, note

    async def _find_checkpoint(self, name: str, sha1: str | None = None) -> tuple[str | None, int]:
        """Return the SHA-1 and owner of the name's newest checkpoint, or newest with ``sha1``, if any."""
        found, owner = await self._call("find_checkpoint", check_ref(name), sha1) or (None, 0)
        return found, owner

    async def _resume(self, name: str, sha1: str, checkpoint: Checkpoint) -> bool:
        """As `_commit`, for a checkpoint of that name that is there already. False if it has gone."""
        return bool(await self._call("resume", name, sha1, checkpoint))

    async def _highest_epoch(self) -> int:
        return int(await self._call("highest_epoch"))

    async def _open_fences(self) -> dict[str, tuple[int, int | None]]:
        """Return each one's epoch and the owner of its last checkpoint, by name."""
        return {name: (epoch, owner) for name, epoch, owner in await self._call("open_fences")}

    async def _close_fence(self, name: str, epoch: int, *, discarding: int | None = None) -> None:
        """Note that the actor with this last epoch has ended, and drop what ``discarding`` owns."""
        await self._call("close_fence", name, epoch, discarding)

    def _snapshot(self, value: Any) -> values.ValueToAdd:
        """Copy ``value`` now, for `_commit`, which may then be tried any number of times."""
        return values.ValueToAdd(value, snapshot=True, allow_pickle=True)

    def _add_snapshot(self, copy: values.ValueToAdd, name: str) -> Coroutine[Any, Any, str]:
        return self._add_value(copy, Terms(check_name(name)), True)

    def _commit(self, value: Any, name: str, checkpoint: Checkpoint) -> Coroutine[Any, Any, str]:
        """Add a checkpoint if the fence allows, and drop its owner's older ones, in one transaction.

        A ``str`` is a value here.
        """
        copy = value if isinstance(value, values.ValueToAdd) else self._snapshot(value)
        return self._add_value(copy, Terms(check_name(name), checkpoint), True)

    async def _commit_part(self, copy: values.ValueToAdd, name: str, checkpoint: Checkpoint) -> Record:
        """As `_commit`, for one member of a gang."""
        return Record(*(await self._call("find", await self._commit(copy, name, checkpoint)))[0])

    async def _commit_parts(self, records: Sequence[Record], name: str, checkpoint: Checkpoint) -> str:
        session, terms = await self._backend.session(), Terms(check_name(name), checkpoint)
        if sha1 := await parts.join(session, records, terms):
            return sha1
        raise passing(StoreError("a member's state was deleted from the store before the others were there"))

    async def _check_parts(self, ref: str, size: int) -> None:
        await self._read(ref, lambda download: values.find_parts(download, size))

    async def _get_part(self, ref: str, rank: int, size: int) -> Any:
        return await self._read(ref, lambda download: values.load_part(download, rank, size))

    # For the layers above

    async def _created(self) -> datetime:
        return datetime.fromtimestamp(await self._call("open"), UTC)

    async def _usage(self, ref: str | None) -> Usage:
        """With ``ref``, the usage of a store that held only that object's references."""
        original, deduped, stored = await self._call("usage", None if ref is None else check_ref(ref))
        return Usage(original=original, deduped=deduped, stored=stored)

    async def _name_counts(self, ref: str) -> dict[str, int]:
        *_, counts = await self._call("stat", check_ref(ref))
        return {name: count for name, count in counts if name is not None}

    async def _complete(self, prefix: str) -> builtins.list[str]:
        """Return the SHA-1s that begin with ``prefix``, or a few of them."""
        return [*await self._call("complete", check_ref(prefix).lower())]

    async def _call(self, operation: str, *args: Any) -> Any:
        return (await (await self._backend.session()).call(operation, *args)).result

    async def _pages(self, name: str | None) -> builtins.list[ObjectInfo]:
        found, before = [], (1 << 63) - 1
        while True:
            rows = await self._call("page", before, name)
            found += [_info(self._namespace, *row[1:]) for row in rows]
            if len(rows) < PAGE_ROWS:
                return found
            before = rows[-1][0]

    async def _read(self, ref: str, use: Callable[[Download], Awaitable[T]]) -> T:
        """Readers pin nothing. If the object goes meanwhile, ``ref`` is looked up again."""
        ref, session = self._ref(ref), await self._backend.session()
        found = (await session.call("find", ref)).result
        while True:
            record = Record(*found[0])
            try:
                return await use(Download(session, record, self._progress))
            except Damaged as damage:
                before, found = found, (await session.call("find", ref)).result
                if found == before:
                    touched = (await session.call("check_blocks", [damage.digest])).result
                    raise _damage_error(record, [_info(self._namespace, *row) for row in touched]) from None


def _absolute(path: StrPath, role: str) -> Path:
    """The path as it is meant now, whatever ``os.chdir`` comes later."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{role} is a str or a path, not {type(path).__name__}")
    if not (text := os.fsdecode(path)):
        raise ValueError(f"the path of {role} is empty")
    return Path(os.path.expanduser(text)).absolute()


def _info(
    namespace: str, sha1: str, kind: str, size: int, created: float, counts: Iterable[tuple[Any, int]]
) -> ObjectInfo:
    return ObjectInfo(
        sha1=sha1,
        kind=kind,
        ref_count=sum(count for _, count in counts),
        size=size,
        names=tuple(namespaces.as_seen(namespace, name) for name, _ in counts if name is not None),
        created=datetime.fromtimestamp(created, UTC),
    )


def _damage_error(record: Record, touched: list[ObjectInfo]) -> StoreError:
    labels = [each.sha1 + (f" ({', '.join(each.names[:3])})" if each.names else "") for each in touched]
    more = f" and {len(labels) - _MAX_NAMED_OBJECTS} more" if len(labels) > _MAX_NAMED_OBJECTS else ""
    return CorruptObjectError(
        f"cannot read {record.sha1}: a block is missing or damaged, which touches "
        f"{', '.join(labels[:_MAX_NAMED_OBJECTS] or [record.sha1])}{more}; add the content again to heal it"
    )
