"""Push, pull and replicas."""

import asyncio
import os
import shutil

import pytest
from stores import assert_books_balance, assert_same, everything_in, flip_a_bit, nudged, pack_files, weights

from asyncluster import CorruptObjectError, Master, SHA1Store, StoreError, UnknownObjectError, connect
from asyncluster.store import bucket, copying
from asyncluster.store.records import Checkpoint
from asyncluster.store.replica import Replica

FIRST = weights(0, 300_000)


@pytest.fixture(params=["folder", "bucket"])
def place(request, tmp_path, buckets):
    return tmp_path / "copy" if request.param == "folder" else "s3://bucket/some/prefix"


@pytest.fixture
async def other(tmp_path):
    async with SHA1Store(tmp_path / "other") as opened:
        yield opened
        await opened.gc()
    assert_books_balance(tmp_path / "other")


async def fill(store, steps, name="run"):
    for step in steps:
        await store.add(nudged(FIRST, step), name=name)


def moved_by(store):
    store._progress = (sizes := []).append
    return sizes


async def test_everything_goes_there_and_back_and_only_once(store, place, other, tmp_path):
    await fill(store, range(3))
    await store._commit([1], "actor", Checkpoint(2, 1, 2))
    (tmp_path / "tree").mkdir()
    (tmp_path / "tree/file").write_bytes(os.urandom(50_000))
    for each in tmp_path / "tree", tmp_path / "tree/file", [1], [1]:
        await store.add(each)
    assert await store.push(place) == await other.pull(place) == 8
    assert await store.push(place) == await other.pull(place) == await store.pull(place) == 0
    await fill(store, [3])
    sizes = moved_by(store), moved_by(other)
    assert await store.push(place) == await other.pull(place) == 1
    assert 0 < sum(sizes[0]) == sum(sizes[1]) < 0.4 * FIRST.nbytes
    assert await everything_in(other) == await everything_in(store)
    assert await other.usage() == await store.usage()
    assert (await other._find_checkpoint("actor"))[1] == 2


async def test_histories_merge_by_time_whichever_side_has_the_base(local, place, other):
    for step in range(6):
        await fill([local, other][step % 2], [step])
    await local.push(place)
    await local.prune("run", 2)
    await asyncio.gather(local.push(place), other.push(place), other.push(place))
    for store in local, other:
        await store.pull(place)
        got = [await store.get(each.sha1) for each in await store.history("run")]
        assert_same(got[::-1], [nudged(FIRST, step) for step in range(6)])


async def test_names_pick_histories(local, place, other):
    await fill(local, [0], "a")
    await local.add(nudged(FIRST, 1), name="b", base="a")
    assert await local.push(place, ["b"]) == await other.pull(place, names=["b"]) == 1
    assert_same(await other.get("b"), nudged(FIRST, 1))
    with pytest.raises(UnknownObjectError, match="'a'"):
        await other.pull(place, ["a"])


async def test_bad_places_and_names(local, tmp_path, buckets):
    for missing in tmp_path / "missing", "s3://bucket/missing":
        with pytest.raises(StoreError, match="there is no store"):
            await local.pull(missing)
    assert not (tmp_path / "missing").exists()
    for place, names in ("gs://bucket", None), ("s3://", None), ("", None), (1, None), ("copy", "run"):
        with pytest.raises((TypeError, ValueError), match=r"s3://bucket/prefix|a list"):
            local.push(place, names)


async def test_damage_is_not_copied_and_stops_nothing_else(local, folder, place, other):
    await local.add(FIRST, name="damaged")
    flip_a_bit(pack_files(folder)[0], 5000)
    await local.add([1], name="sound")
    with pytest.raises(CorruptObjectError, match=r"\(damaged\)"):
        await local.push(place)
    assert await other.pull(place) == 1


async def test_what_comes_from_a_bucket_is_checked(local, other, buckets):
    await fill(local, [0])
    await local.push("s3://bucket")
    flip_a_bit(block := max(buckets.glob("bucket/blocks/*"), key=os.path.getsize), 5000)
    with pytest.raises(CorruptObjectError, match=block.name):
        await other.pull("s3://bucket")
    assert await other.list() == []


async def test_recheck_mends_a_store_from_its_copy_and_a_bucket_from_the_store(local, folder, other, buckets):
    await fill(local, [0])
    await local.push("s3://bucket")
    flip_a_bit(pack_files(folder)[0], 5000)
    assert await local.verify()
    assert await local.pull("s3://bucket", recheck=True) == 0 and not await local.verify()
    max(buckets.glob("bucket/blocks/*"), key=os.path.getsize).unlink()
    (buckets / "bucket/versions/.DS_Store").touch()
    with pytest.raises(CorruptObjectError, match="--recheck"):
        await other.pull("s3://bucket")
    await local.push("s3://bucket", recheck=True)
    assert await other.pull("s3://bucket") == 1


async def test_a_backup_in_the_stores_place_takes_nothing_from_the_replica(local, folder, other, tmp_path):
    await fill(local, [0])
    shutil.copytree(folder, tmp_path / "backup")
    await fill(local, [1, 2])
    await (replica := Replica(local, folder, tmp_path / "copy")).catch_up()
    shutil.rmtree(folder)
    (tmp_path / "backup").rename(folder)
    await replica.catch_up()
    assert await other.pull(tmp_path / "copy") == 3
    shutil.rmtree(tmp_path / "copy")
    await replica.finish()
    assert (tmp_path / "copy/store.sqlite").exists()


async def test_a_replica_follows_and_drops_only_what_it_has_seen_go(local, folder, place, other, buckets):
    await other.add([1], name="theirs")
    await other.push(place)
    await other.delete("theirs")
    replica = Replica(local, folder, place)
    for step in range(6):
        await local._commit(weights(step, 100_000), "actor", Checkpoint(2, 1, keep=2))
        await replica.catch_up()
    assert await other.pull(place) == 3
    assert (await everything_in(other))[1]["actor"] == (await everything_in(local))[1]["actor"]
    assert len(list(buckets.rglob("blocks/*"))) == (4 if isinstance(place, str) else 0)


async def test_a_replica_keeps_up_with_an_actor_that_outruns_it(local, folder, place, other, monkeypatch):
    steps, read = iter(range(99)), copying.StoreEnd.read

    async def save():
        await local._commit(weights(next(steps), 100_000), "actor", Checkpoint(2, 1, keep=1))

    async def read_too_late(*args, **options):
        await save()
        return await read(*args, **options)

    await save()
    with monkeypatch.context() as patch:
        patch.setattr(copying.StoreEnd, "read", read_too_late)
        with pytest.raises(StoreError, match="pruned sooner"):
            await local.push(place)
        await Replica(local, folder, place).catch_up()
    assert await other.pull(place) == len(await local.list()) == 1


async def test_no_sweep_takes_blocks_while_somebody_is_pushing(local, buckets, monkeypatch):
    await fill(local, [0])
    await local.push("s3://bucket")
    pusher, sweeper = bucket.Bucket("s3://bucket"), bucket.Bucket("s3://bucket")
    async with pusher.writing():
        await sweeper.drop(await sweeper.keys())
        assert list(buckets.glob("bucket/blocks/*"))
        os.utime(*buckets.glob("bucket/leases/*"), (0, 0))  # as if it had been killed long ago
        await sweeper.drop([])
        assert not list(buckets.glob("bucket/blocks/*"))


async def test_a_master_fills_an_empty_store_from_its_replica_and_finishes_an_interrupted_pull(
    tmp_path, place
):
    async with (
        Master(0, store=tmp_path / "first", replica=place) as master,
        connect(master.address) as client,
    ):
        await fill(client.store, range(2))
        before = await everything_in(client.store)
    async with SHA1Store(tmp_path / "partial") as partial:
        await partial.pull(place)
        await partial.delete("run")
    (tmp_path / "partial/store.pulling").touch()
    for name in "empty", "partial":
        async with (
            Master(0, store=tmp_path / name, replica=place) as master,
            connect(master.address) as client,
        ):
            assert await everything_in(client.store) == before
    with pytest.raises(ValueError, match="--store"):
        Master(0, replica=place)
