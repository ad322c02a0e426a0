"""The store's folder: versions, neighbours, file systems, and the processes that share it."""

import fcntl
import hashlib
import itertools
import os
import pickle
import shutil
from argparse import Namespace
from collections import Counter, OrderedDict
from datetime import UTC, date, datetime, timedelta
from fractions import Fraction
from pathlib import Path

import numpy
import pytest
from stores import assert_books_balance, assert_same, file_of, pack_files, safetensors_bytes, weights
from support import run_script, sql

from asyncluster import SHA1Store, StoreError, sync
from asyncluster.store import database
from asyncluster.store.records import Checkpoint

VERSION_1 = Path(__file__).with_name("version-1")
VERSION_2 = Path(__file__).with_name("version-2")


def version_1_contents():
    """What the committed store holds. Neither may ever change, so nothing here is random."""
    bits = numpy.frombuffer(hashlib.shake_128(b"version 1").digest(8 * 20_001), "<u2").reshape(-1, 4)
    bell = bits.sum(axis=1) / 2_000_003 - 0.0655
    state = OrderedDict(single=bell.astype("f4"), half=bell[:3000].astype("f2"), double=bell[:1500])
    state.update(ids=bits[:900, 0].astype("i8"), zeros=numpy.zeros(300_000, "f4"), noise=bits[:200])
    state._metadata = {"": {"version": 1}}
    plain = [None, True, -(2**70), 0.5, 1j, "é", b"\0" * 2000, (1, {2, "b"}), {3: numpy.float32(4)}]
    return state, plain, safetensors_bytes({"single": state["single"], "small": numpy.arange(3)})


async def test_a_store_of_version_1_can_be_read_and_added_to(tmp_path):
    state, plain, content = version_1_contents()
    async with SHA1Store(shutil.copytree(VERSION_1, tmp_path / "store")) as store:
        assert await store.verify() == []
        assert_same([await store.get(each.sha1) for each in await store.history("run")], [state, plain])
        assert await store.get("pickled", allow_pickle=True) == {"third": Fraction(1, 3), "n": 1}
        await store.export("file", tmp_path / "file")
        assert (tmp_path / "file").read_bytes() == content
        with pytest.raises(StoreError, match="incarnation 2 to 3"):
            await store._claim("actor", 2)
        assert await store._open_fences() == {"actor": (3, 1)}
        sha1, note = await store._claim("actor", 3)
        assert (await store.get(sha1), note) == (["checkpoint"], b"a note")
        assert await store._find_checkpoint("actor") == (sha1, 1)
        await store._commit(["next"], "actor", Checkpoint(owner=2, epoch=4, keep=1, continues=1))
        assert [await store.get(each.sha1) for each in await store.history("actor")] == [["next"], ["added"]]
        await store.gc()
        assert sql(tmp_path / "store", "SELECT key FROM fences") == [("actor",)]
        before = await store.usage()
        for again in (state, plain, tmp_path / "file"):
            assert (await store.stat(await store.add(again))).ref_count == 2
        assert (await store.usage()).stored == before.stored
    assert {codec for (codec,) in sql(tmp_path / "store", "SELECT codec FROM blocks")} == {0, 1, 2, 4, 8}
    assert_books_balance(tmp_path / "store")


def version_2_contents():
    """As for version 1: three versions of weights, and the files of a folder."""
    first = version_1_contents()[0]
    dense = {
        key: (first[key].view(f"u{w}") + 3).view(f"f{w}")
        for key, w in [("single", 4), ("half", 2), ("double", 8)]
    }
    sparse = {"single": first["single"].copy()}
    sparse["single"][::100] *= 2
    everyday = [Counter("aab"), Namespace(at=Path("a/b")), bytearray(b"x"), frozenset({1}), range(3)]
    everyday += [datetime(2020, 1, 2, 3, tzinfo=UTC), date(2020, 1, 2), timedelta(1)]
    return [first, dense, sparse, everyday], {"a/b.txt": b"text", "run": b"#!/bin/sh"}


async def test_a_store_of_version_2_can_be_read_with_its_index_and_without(tmp_path):
    versions, files = version_2_contents()
    folder = shutil.copytree(VERSION_2, tmp_path / "store")
    assert sql(folder, "SELECT count(*) FROM blocks WHERE base IS NOT NULL") == [(4,)]
    for _ in range(2):
        async with SHA1Store(folder) as store:
            assert await store.verify() == []
            assert_same([await store.get(each.sha1) for each in await store.history("run")], versions[::-1])
            assert await store.get("folder") == files
            assert await store.get("gang") == [[0], [1]]
            assert (await store.add(versions[-1])) == (await store.stat("run")).sha1
        (folder / "store.sqlite").unlink()
        await store._call("repair")
    await store.__aexit__()


async def test_a_copy_in_a_bucket_of_version_2_can_be_pulled(local, buckets):
    shutil.copytree(VERSION_2.with_name("bucket-2"), buckets / "old")
    assert await local.pull("s3://old") == 4
    history = await local.history("run")
    assert_same([await local.get(each.sha1) for each in history], version_2_contents()[0][::-1])


def test_a_new_store_and_an_upgraded_one_have_the_schema_of_the_committed_one(tmp_path):
    """A change to the schema needs a new format version, and a way to read the old one."""
    upgraded, query = shutil.copytree(VERSION_1, tmp_path / "old"), "SELECT name, sql FROM sqlite_master"
    with sync.SHA1Store(tmp_path / "new"), sync.SHA1Store(upgraded) as store:
        assert store.verify() == [] and sql(upgraded, "PRAGMA user_version") == [(1,)]
        store.add([1])
    committed = shutil.copytree(VERSION_2, tmp_path / "committed")
    assert sql(tmp_path / "new", query) == sql(upgraded, query) == sql(committed, query)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_newer_version_is_refused_and_left_alone(tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "store")
    sql(folder, "PRAGMA user_version = 3")
    before = snapshot(folder)
    with pytest.raises(StoreError, match=r"format version 3.*upgrade asyncluster"):
        sync.SHA1Store(folder)
    assert snapshot(folder) == before


def test_what_is_not_our_store_is_left_alone(tmp_path):
    for name in ("wgit", "other", "lost"):
        (tmp_path / name).mkdir()
    (tmp_path / "wgit" / "metadata.json").write_text('{\n    "created_on": "Mon Jul 25 10:00:00 2022"\n}')
    sql(tmp_path / "other", "CREATE TABLE theirs (x)")
    file_of(tmp_path, b"text", "file")
    before = snapshot(tmp_path)
    for name, reason in [("wgit", "fairscale"), ("other", "not the index"), ("file", "a file is in its way")]:
        with pytest.raises(StoreError, match=reason):
            sync.SHA1Store(tmp_path / name)
    assert snapshot(tmp_path) == before
    shutil.copytree(VERSION_1 / "store.packs", tmp_path / "lost" / "store.packs")
    with pytest.raises(StoreError, match="lost its index"):
        sync.SHA1Store(tmp_path / "lost")


def test_the_blocking_store_needs_no_close_and_shares_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("runs").mkdir()
    Path("runs/metadata.json").write_text('{"mine": 1}')
    start = datetime.now(UTC)
    store = sync.SHA1Store("runs")
    monkeypatch.chdir("runs")
    sha1 = store.add("metadata.json", name="notes")
    other = store.add({"w": weights(0)}, name="notes")
    store.export(sha1, "copy")
    assert store.exists(sha1) and store.stat("notes") == store.history("notes")[0] == store.list()[0]
    assert_same(store.get(other, keys=["w"]), {"w": weights(0)})
    assert store.diff(sha1, sha1) == {} and store.verify() == []
    assert store.prune("notes", 1) == 1
    store.delete(other)
    assert store.gc() == store.usage().original == 0
    assert Path("copy").read_text() == Path("metadata.json").read_text() == '{"mine": 1}'
    assert start <= sync.io_thread.block(store._inner._created()) <= datetime.now(UTC)
    assert pickle.loads(pickle.dumps(store)).list() == []
    assert os.listdir(tmp_path) == ["runs"]


async def test_a_store_whose_folder_is_removed_starts_again(local, folder):
    await local.add(weights(0))
    shutil.rmtree(folder)
    sha1 = await local.add(weights(0))
    async with SHA1Store(folder) as other:
        assert_same(await other.get(sha1), weights(0))


async def test_the_journal_suits_the_file_system(folder, monkeypatch):
    assert database.file_system(Path("/proc/self")) == "proc" or not Path("/proc").exists()
    for kind, journal in [("ext4", "wal"), ("nfs4", "delete"), ("ext4", "delete")]:
        monkeypatch.setattr(database, "file_system", lambda folder, kind=kind: kind)
        async with SHA1Store(folder) as store:
            await store.add(weights(0), name="w")
            assert sql(folder, "PRAGMA journal_mode") == [(journal,)]
    async with store:
        assert await store.prune("w", 0) == 3
    assert not pack_files(folder)


def test_writers_whose_flocks_do_not_see_each_other_lose_nothing(tmp_path):
    """As on GPFS. The writer's own process and another both sweep while a pack is not yet in the index."""
    source = """
        import fcntl, os, sys, numpy
        from asyncluster import sync
        from asyncluster.store import database, packs

        database.file_system, fcntl.flock = lambda folder: "gpfs", lambda *_: None
        store, seal = sync.SHA1Store("store"), packs.Draft.seal

        def seal_and_sweep(draft):
            seal(draft)
            sync.SHA1Store("store").gc()
            assert os.system(f"{sys.executable} {__file__} sweep") == 0

        if sys.argv[1:]:
            store.gc()
        else:
            packs.Draft.seal = seal_and_sweep
            value = numpy.random.default_rng(0).random(50_000)
            print((store.get(store.add(value)) == value).all())
    """
    assert run_script(tmp_path, source) == "True\n"


async def test_no_write_or_checkpoint_of_the_log_can_overlap_another_connections(local, folder, monkeypatch):
    """Up to SQLite 3.51.2, that can lose commits."""

    def is_locked():
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            os.close(descriptor)
        return False

    index, traced = local._backend.storage.database, []
    index._connection.set_trace_callback(lambda text: traced.append((text.strip(), is_locked())))
    await local.delete(await local.add(weights(0)))
    await local.gc()
    index.rewind_log()
    index._connection.set_trace_callback(None)
    checkpoints = [is_alone for text, is_alone in traced if "wal_checkpoint" in text]
    begins = [each for each in traced if each[0] in ("BEGIN", "BEGIN IMMEDIATE", "COMMIT")]
    commits = [end[1] for begin, end in itertools.pairwise(begins) if begin[0] == "BEGIN IMMEDIATE"]
    assert len(checkpoints) >= 2 and len(commits) >= 3 and all(checkpoints + commits) and not is_locked()
    monkeypatch.setattr(database, "BUSY_SECONDS", 0.05)
    with index._writing_alone(), pytest.raises(StoreError, match="locked; a stopped process"):
        async with SHA1Store(folder) as other:
            await other.add([1])


async def test_no_step_of_an_add_or_a_delete_scans_a_table(local):
    """So their cost does not grow with the store."""
    statements = []
    await local.add([0])  # the first writes the catalog
    connection = local._backend.storage.database._connection
    connection.set_trace_callback(statements.append)
    old = await local.add([weights(0), weights(1)], name="a")
    await local._commit([weights(0)], "a", Checkpoint(owner=2, epoch=1, keep=2))
    await local.delete(old)
    await local.get("a")
    await local.delete("a")
    connection.set_trace_callback(None)
    queries = {text for text in statements if text.startswith(("SELECT", "UPDATE", "DELETE"))}
    steps = {row[3] for text in queries for row in connection.execute(f"EXPLAIN QUERY PLAN {text}")}
    assert len(queries) > 20
    # The first finds what there is to tidy, and the second stops at one row.
    allowed = {"SCAN packs USING INDEX wasteful_packs", "SCAN packs", "SCAN CONSTANT ROW"}
    allowed |= {"SCAN meta", "SCAN changes", "SCAN blocks USING INDEX bare_bases"}  # none of which grows
    assert {step.replace("COVERING ", "") for step in steps if step.startswith("SCAN")} <= allowed
    assert "SCAN packs USING INDEX wasteful_packs" in steps


def test_forked_processes_add_get_delete_and_collect_with_exact_counts(tmp_path):
    source = """
        import atexit, multiprocessing, numpy
        from asyncluster import sync

        def value(seed):
            return [numpy.random.default_rng(each).random(15_000) for each in (0, seed)]

        def work(number):
            for turn in range(6):
                sha1 = store.add(value(turn % 3))
                assert (store.get(sha1)[1] == value(turn % 3)[1]).all()
                store.gc()
                if turn < 3:
                    store.delete(sha1)
                sync.SHA1Store(f"new-{turn}").add([turn])

        store = sync.SHA1Store("store")
        store.add(value(0))
        workers = [multiprocessing.get_context("fork").Process(target=work, args=[n]) for n in range(3)]
        for each in workers:
            each.start()
        store.__exit__()  # were the children using this connection's locks, it would remove their log
        for each in workers:
            each.join()
        print(sorted(each.ref_count for each in store.list()), store.verify())
        print({sync.SHA1Store(f"new-{turn}").list()[0].ref_count for turn in range(6)})
        atexit.register(lambda: print(len(store.get(store.add(value(9))))))
    """
    assert run_script(tmp_path, source) == "[3, 3, 4] []\n{3}\n2\n"
    sync.SHA1Store(tmp_path / "store").gc()
    assert_books_balance(tmp_path / "store")
