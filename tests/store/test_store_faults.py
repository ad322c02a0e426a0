"""Damage, cancellation, and deletes that race with adds and reads."""

import asyncio
import errno
import itertools
import os
import sqlite3
import threading

import pytest
from stores import (
    MIB,
    assert_books_balance,
    assert_same,
    drafts,
    file_of,
    flip_a_bit,
    noise,
    pack_files,
    weights,
)
from support import soon, sql

from asyncluster import CorruptObjectError, SHA1Store, StoreError, UnknownObjectError
from asyncluster.store import codec, database, index, operations, storage, transfers

DAMAGES = {
    "flipped": lambda pack: flip_a_bit(pack, 5000),
    "cut short": lambda pack: pack.write_bytes(pack.read_bytes()[:5000]),
    "removed": lambda pack: pack.unlink(),
}


@pytest.mark.parametrize(("damage", "compress"), [("flipped", False), *((each, True) for each in DAMAGES)])
async def test_damage_names_the_objects_it_touches_and_adding_again_heals(
    store, folder, tmp_path, damage, compress
):
    shared = weights(0, 200_000)
    first = await store.add([shared], compress, "first")
    (pack,) = pack_files(folder)
    second = await store.add(file_of(tmp_path, shared.tobytes()), name="second")
    other = await store.add([weights(1, 100_000)])
    assert await store.verify() == []
    DAMAGES[damage](pack)
    with pytest.raises(CorruptObjectError, match=rf"{first} \(first\)"):
        await store.get(first)
    with pytest.raises(CorruptObjectError, match=rf"{second} \(second\), {first} \(first\); add the content"):
        await store.export(second, tmp_path / "out")
    assert not (tmp_path / "out").exists() and not list(tmp_path.glob("*.part"))
    assert await store.verify() == sorted([first, second])
    assert_same(await store.get(other), [weights(1, 100_000)])
    await store.add([shared])
    assert await store.verify() == []
    assert await store.get(second) == shared.tobytes()
    assert_books_balance(folder)


async def test_a_block_in_the_index_is_checked_and_healed_too(store, folder):
    sha1 = await store.add({"step": 1})
    sql(folder, "UPDATE blocks SET data = zeroblob(stored)")
    assert await store.verify() == [sha1]
    with pytest.raises(CorruptObjectError, match=sha1):
        await store.get(sha1)
    await store.add({"step": 1})
    assert await store.get(sha1) == {"step": 1}


async def test_damage_that_passes_the_checksum_is_caught_by_the_hash_and_heals(store, folder):
    sha1 = await store.add(value := noise(0, 2000))
    sql(
        folder,
        "UPDATE blocks SET data = ?, crc = ? WHERE size = 2000",
        wrong := bytes(2000),
        codec.checksum(wrong),
    )
    with pytest.raises(CorruptObjectError, match=sha1):
        await store.get(sha1)
    assert await store.verify() == [sha1]
    await store.add(value)
    assert await store.get(sha1) == value


async def test_a_damaged_record_or_index_is_an_error(folder):
    async with SHA1Store(folder) as store:
        sha1 = await store.add([weights(0, 2000)])
        sql(folder, "UPDATE objects SET head = head + 1")
        assert await store.verify() == [sha1]
        with pytest.raises(CorruptObjectError, match=sha1):
            await store.get(sha1)
    with open(folder / "store.sqlite", "r+b") as file:
        file.write(bytes(100))
    with pytest.raises(CorruptObjectError, match=r"index .* is damaged"):
        await store.list()


async def test_gc_keeps_what_is_sound_in_a_damaged_pack(local, folder):
    parts = [weights(seed, 100_000) for seed in range(3)]
    whole = await local.add(parts)
    sha1s = [await local.add(part) for part in parts[:2]]
    flip_a_bit(pack_files(folder)[0], 5000)
    await local.delete(whole)
    await local.gc()
    assert await local.verify() == sha1s[:1]
    assert_same(await local.get(sha1s[1]), parts[1])


async def cancel_ever_later(start):
    """Cancel the call after ever longer, until it has got through."""
    for number in itertools.count():
        task = asyncio.ensure_future(start())
        for _ in range(number):
            await asyncio.sleep(0)
        await asyncio.sleep(0.0005 * (1.5**number - 1))
        task.cancel()
        await asyncio.wait([task])
        if not task.cancelled():
            assert number > 2
            return task.result()


async def test_a_cancelled_call_leaves_the_store_sound(store, folder, tmp_path):
    value, content = [weights(0, 3 * MIB)], noise(0, 3 * MIB)
    path = file_of(tmp_path, content)
    first = await cancel_ever_later(lambda: store.add(value))
    second = await cancel_ever_later(lambda: store.add(path))
    assert_same(await cancel_ever_later(lambda: store.get(first)), value)
    await cancel_ever_later(lambda: store.export(second, tmp_path / "out"))
    assert (tmp_path / "out").read_bytes() == content
    assert not list(tmp_path.glob(".*.part"))
    await soon(lambda: not drafts(folder))
    assert await store.verify() == []
    await store.gc()
    assert_books_balance(folder)


def before_first(monkeypatch, owner, name, action):
    """Have ``action`` happen just before the next call of that method."""
    original = getattr(owner, name)

    def once(*args):
        monkeypatch.setattr(owner, name, original)
        action()
        return original(*args)

    monkeypatch.setattr(owner, name, once)


@pytest.fixture
def rival(folder):
    """The back end of another user of the folder."""
    other = storage.Storage(folder)
    yield operations.Operations(other, trusted=True)
    other.database.close()


@pytest.mark.parametrize("size", [2000, MIB])
@pytest.mark.parametrize("as_file", [False, True])
async def test_an_add_survives_the_deletion_of_blocks_it_counted_on(
    store, folder, tmp_path, monkeypatch, rival, size, as_file
):
    shared = noise(0, size)
    old = await store.add([shared])
    before_first(monkeypatch, storage.Staging, "commit", lambda: rival.do_delete(old))
    new = await store.add(file_of(tmp_path, shared) if as_file else shared)
    assert await store.get(new) == shared
    assert [each.sha1 for each in await store.list()] == [new]
    assert_books_balance(folder)


async def test_a_read_follows_blocks_that_are_moved_under_it(store, monkeypatch, rival):
    old = await store.add([weights(0), weights(1)])
    kept = await store.add(weights(0).tobytes())
    original = storage.Storage.read_at

    def read_at(self, digest, where, only_cached=False):
        if only_cached:
            return None
        if where.pack:
            monkeypatch.setattr(storage.Storage, "read_at", original)
            rival.do_delete(old)
        return original(self, digest, where)

    monkeypatch.setattr(storage.Storage, "read_at", read_at)
    assert await store.get(kept) == weights(0).tobytes()
    assert not await store.exists(old)


@pytest.mark.parametrize("file_system", ["ext4", "nfs4"])
async def test_no_thread_that_computes_waits_for_a_disk(folder, monkeypatch, file_system):
    def uncached(descriptor, buffers, start, flags):
        assert flags == os.RWF_NOWAIT and file_system == "ext4"
        raise BlockingIOError

    def pread(*args, original=os.pread):
        readers.add(threading.current_thread().name)
        return original(*args)

    readers = set()
    monkeypatch.setattr(database, "file_system", lambda _: file_system)
    async with SHA1Store(folder) as store:
        sha1 = await store.add(weights(0))
        monkeypatch.setattr(os, "preadv", uncached)
        monkeypatch.setattr(os, "pread", pread)
        assert_same(await store.get(sha1), weights(0))
    assert readers and all("disk" in name for name in readers)


async def test_a_pack_that_may_not_be_read_says_why_and_is_not_damage(store, monkeypatch):
    def refuse(*args):
        raise PermissionError(errno.EACCES, "Permission denied")

    sha1 = await store.add(weights(0))
    with monkeypatch.context() as patched, pytest.raises(StoreError, match="Permission denied") as raised:
        patched.setattr(os, "preadv", refuse)
        patched.setattr(os, "pread", refuse)
        await store.get(sha1)
    assert not isinstance(raised.value, CorruptObjectError)
    assert_same(await store.get(sha1), weights(0))


async def test_a_read_of_what_is_deleted_under_it_is_not_damage(store, monkeypatch, rival):
    await store.add([0], name="policy")
    await store.add([1], name="policy")
    before_first(monkeypatch, transfers.Download, "_fill_batch", lambda: rival.do_delete("policy"))
    assert await store.get("policy") == [0]
    before_first(monkeypatch, transfers.Download, "_fill_batch", lambda: rival.do_delete("policy"))
    with pytest.raises(UnknownObjectError):
        await store.get("policy")


async def test_gc_leaves_an_add_in_progress_alone(store, monkeypatch, rival):
    freed = []
    before_first(monkeypatch, storage.Staging, "commit", lambda: freed.append(rival.do_gc()))
    assert_same(await store.get(await store.add(weights(0))), weights(0))
    assert freed == [0]


async def test_a_failed_commit_says_why_and_leaves_nothing(store, folder, monkeypatch):
    def fail(*args, **options):
        error = sqlite3.OperationalError("database or disk is full")
        error.sqlite_errorcode = sqlite3.SQLITE_FULL
        raise error

    monkeypatch.setattr(index, "add_object", fail)
    with pytest.raises(StoreError, match="disk is full; free some space"):
        await store.add(weights(0))
    await soon(lambda: not drafts(folder))
    assert_books_balance(folder)
