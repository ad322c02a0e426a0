"""Rebuilding the index from the catalog."""

import contextlib
import os
import shutil
import sqlite3

import pytest
from stores import assert_books_balance, everything_in, flip_a_bit, noise, nudged, pack_files, weights
from test_store_on_disk import VERSION_1

from asyncluster import SHA1Store, StoreError
from asyncluster.store.records import Checkpoint


@pytest.fixture
async def before(folder):
    async with SHA1Store(folder) as store:
        for step in range(4):
            await store.add(nudged(weights(0), step), name="run")
            await store._commit([step], "actor", Checkpoint(2, 7, keep=2, note=b"note"))
        await store.add([1])
        await store.add([1])
        await store.prune("run", 3)
        await store.delete(await store.add(weights(1), name="deleted"))
        return await everything_in(store)


async def repaired(folder):
    store = SHA1Store(folder)
    try:
        return await store._call("repair"), await everything_in(store)
    finally:
        await store.__aexit__()


DAMAGE = {
    "deleted": os.remove,
    "emptied": lambda index: os.truncate(index, 0),
    "cut short": lambda index: os.truncate(index, 9000),
    "overwritten": lambda index: index.write_bytes(noise(0, 50_000)),
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_objects_names_history_and_fences_come_back(folder, before, damage):
    DAMAGE[damage](folder / "store.sqlite")
    with pytest.raises(StoreError, match="store repair"):
        async with SHA1Store(folder) as store:
            await store.list()
    assert await repaired(folder) == ((True, False), before)
    assert_books_balance(folder)
    async with SHA1Store(folder) as store:
        assert (await store._claim("actor", 7))[1] == b"note"
    assert await repaired(folder) == ((False, False), before)


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_catalog_that_has_been_lost_is_written_again(folder, before, damage):
    DAMAGE[damage](folder / "store.packs/catalog")
    async with SHA1Store(folder) as store:
        await store.delete(await store.add([2]))
    (folder / "store.sqlite").unlink()
    assert await repaired(folder) == ((True, False), before)


async def test_damage_to_the_catalog_costs_only_what_it_touches(folder, before, tmp_path):
    (folder / "store.sqlite").unlink()
    for offset in range(0, (folder / "store.packs/catalog").stat().st_size, 397):
        flip_a_bit((copy := shutil.copytree(folder, tmp_path / str(offset))) / "store.packs/catalog", offset)
        verdict, (objects, _, damaged) = await repaired(copy)
        assert verdict == (True, True) and len(before[0].keys() - objects.keys()) <= 1
        assert len(objects.keys() - damaged) >= 3


async def test_a_transaction_that_was_cut_short_is_left_out(folder, before, tmp_path):
    old = shutil.copytree(folder, tmp_path / "old")
    async with SHA1Store(folder) as store:
        await store.prune("run", 1)
    start, whole = (old / "store.packs/catalog").stat().st_size, (folder / "store.packs/catalog").read_bytes()
    (old / "store.sqlite").unlink()
    end = whole.index(b"\xa3end", start)
    sizes = [size for size in range(start + 1, end) if whole.startswith(b"\x89CAT", size)]
    assert len(sizes) > 2
    for size in [*sizes, sizes[-1] - 1]:
        (copy := shutil.copytree(old, tmp_path / str(size)) / "store.packs/catalog").write_bytes(whole[:size])
        assert await repaired(copy.parent.parent) == ((True, True), before)


async def test_packs_that_a_damaged_catalog_does_not_account_for_are_kept(folder, before):
    packs = {each.name for each in pack_files(folder)}
    (folder / "store.sqlite").unlink()
    os.truncate(folder / "store.packs/catalog", 0)
    assert (await repaired(folder))[0] == (True, True)
    async with SHA1Store(folder) as store:
        await store.add([2])
        await store.gc()
    assert packs and set(os.listdir(folder / "store.packs/lost")) == packs


@pytest.mark.parametrize("is_renewed", [False, True])
async def test_an_index_that_is_behind_the_catalog_is_rebuilt(folder, before, is_renewed):
    old = (folder / "store.sqlite").read_bytes()
    async with SHA1Store(folder) as store:
        for step in range(2):
            await store.add(weights(5 + step), name="later")
        if is_renewed:
            await store.gc()
        after = await everything_in(store)
    (folder / "store.sqlite").write_bytes(old)
    if not is_renewed:
        with pytest.raises(StoreError, match="older than its catalog"):
            async with SHA1Store(folder) as store:
                await store.add([3])
    assert await repaired(folder) == ((True, False), after)


async def test_damage_that_sqlite_cannot_see_is_repaired(folder, before):
    with contextlib.closing(sqlite3.connect(folder / "store.sqlite")) as db, db:
        db.execute("UPDATE objects SET blocks = zeroblob(length(blocks))")
    assert await repaired(folder) == ((True, False), before)


async def test_the_catalog_does_not_grow_without_end(local, folder):
    for step in range(150):
        await local._commit(noise(step, 30_000), "actor", Checkpoint(2, 1, keep=1))
    assert (folder / "store.packs/catalog").stat().st_size < 2_000_000
    before = await everything_in(local)
    (folder / "store.sqlite").unlink()
    assert await repaired(folder) == ((True, False), before)


async def test_a_store_of_version_1_can_be_repaired_once_it_has_been_written_to(tmp_path):
    old, lost = (shutil.copytree(VERSION_1, tmp_path / name) for name in ("old", "lost"))
    verdict, before = await repaired(old)
    for each in old, lost:
        (each / "store.sqlite").unlink()
    assert verdict == (False, False) and await repaired(old) == ((True, False), before)
    with pytest.raises(StoreError, match="no catalog"):
        await repaired(lost)
