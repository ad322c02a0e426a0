"""References, names, sharing and space, over both back ends."""

import asyncio
import hashlib
from datetime import UTC, datetime

import numpy
import pytest
from stores import (
    MIB,
    assert_books_balance,
    assert_same,
    file_of,
    noise,
    pack_bytes,
    pack_files,
    weights,
)

from asyncluster import UnknownObjectError
from asyncluster.store import api, index

both_ways = pytest.mark.parametrize("compress", [True, False])


async def counts(store):
    return sorted(each.ref_count for each in await store.list())


@both_ways
async def test_files_are_counted(store, tmp_path, compress):
    paths = [file_of(tmp_path, noise(seed, 30_000 * seed)) for seed in range(6)]
    for path in [*paths, paths[-1]]:
        assert await store.add(path, compress) == hashlib.sha1(path.read_bytes()).hexdigest()
    assert await counts(store) == [1, 1, 1, 1, 1, 2]


@both_ways
async def test_four_adds_allow_exactly_four_deletes(store, folder, compress):
    (sha1,) = {await store.add({"w": weights(0)}, compress) for _ in range(4)}
    for _ in range(4):
        assert_same(await store.get(sha1), {"w": weights(0)})
        await store.delete(sha1)
    with pytest.raises(UnknownObjectError, match=sha1):
        await store.delete(sha1)
    assert not await store.exists(sha1)
    assert not pack_files(folder)
    assert (await store.usage()).stored == 0


async def test_a_shortened_sha1_is_a_value_error_and_upper_case_is_fine(store, tmp_path):
    sha1 = await store.add([1])
    for call in (store.get, store.delete, store.stat, lambda ref: store.export(ref, tmp_path / "x.pt")):
        with pytest.raises(ValueError, match="all its 40 digits"):
            await call(sha1[:-1])
    assert not await store.exists(sha1[:8])
    assert not await store.exists("\ud800")
    assert await store.get(sha1.upper()) == [1]
    await store.delete(sha1.upper())
    assert await store.list() == []


async def test_adding_again_with_another_compress_is_harmless(store):
    for value in (weights(0), numpy.zeros(500)):
        sha1 = await store.add(value, True)
        stored = (await store.usage()).stored
        assert await store.add(value, False) == sha1
        assert (await store.usage()).stored == stored
        assert_same(await store.get(sha1), value)


async def test_a_name_keeps_its_history(store, monkeypatch):
    monkeypatch.setattr(index, "PAGE_ROWS", 2)
    monkeypatch.setattr(api, "PAGE_ROWS", 2)
    before = datetime.now(UTC)
    sha1s = [await store.add([step], name="a/b ü") for step in (0, 1, 2, 0, 3)]
    history = await store.history("a/b ü")
    assert [each.sha1 for each in history] == sha1s[::-1]
    assert [each.ref_count for each in history] == [1, 2, 1, 1, 2]
    assert before <= history[-1].created < history[1].created <= datetime.now(UTC)
    assert [each.sha1 for each in await store.list()] == [sha1s[4], sha1s[2], sha1s[1], sha1s[0]]
    assert await store.stat("a/b ü") == history[0]
    assert (history[0].kind, history[0].names) == ("value", ("a/b ü",))
    await store.delete("a/b ü")
    assert await store.get("a/b ü") == [0]
    assert await store.prune("a/b ü", 2) == 2
    assert [each.sha1 for each in await store.history("a/b ü")] == [sha1s[0], sha1s[2]]
    assert await store.prune("a/b ü", 0) == 2
    assert await store.history("a/b ü") == await store.list() == []


async def test_deleting_by_sha1_takes_an_unnamed_reference_and_then_the_oldest_named(store):
    for name in ("old", None, "new", "new"):
        sha1 = await store.add([1], name=name)
    assert await store._name_counts(sha1) == {"new": 2, "old": 1}
    for names in (("new", "old"), ("new",), ("new",)):
        await store.delete(sha1)
        assert (await store.stat(sha1)).names == names


async def test_bad_arguments_are_refused_before_anything_is_stored(store):
    for name in ("", "A" * 40, "x" * 2000, "a\0b", "\udc80"):
        with pytest.raises(ValueError, match="name"):
            await store.add([1], name=name)
    for mistake in (
        lambda: store.add([1], name=7),
        lambda: store.add([1], "policy"),
        lambda: store.get(None),
        lambda: store.get("a", keys="w"),
        lambda: store.prune("a", 1.5),
        lambda: store.export("a", None),
    ):
        with pytest.raises(TypeError):
            await mistake()
    with pytest.raises(ValueError, match="keep"):
        await store.prune("a", -1)
    assert await store.list() == []


async def test_a_frozen_backbone_is_kept_once(store, folder):
    backbone = {f"layer{n}": weights(n) for n in range(4)}
    for step in range(10):
        sha1 = await store.add({**backbone, "head": weights(100 + step, 100_000)}, name="run")
    usage, one = await store.usage(), await store._usage(sha1)
    assert usage.original == 10 * one.original == 10 * (await store.stat(sha1)).size
    assert usage.stored < 0.85 * usage.deduped < 0.85 * 1.3 * one.deduped
    assert pack_bytes(folder) == usage.stored


async def test_changing_a_few_rows_stores_a_few_blocks(store):
    table = weights(0, 8 * MIB).reshape(-1, 64)
    await store.add({"embedding": table})
    before = (await store.usage()).deduped
    table[[3, 20_000]] += 1
    sha1 = await store.add({"embedding": table})
    assert (await store.usage()).deduped - before < 2 * MIB + 1000
    assert_same(await store.get(sha1), {"embedding": table})


async def test_a_delete_frees_what_nothing_else_shares(store, folder):
    kept = weights(0)
    first = await store.add([kept, weights(1, 3 * MIB)])
    second = await store.add([kept])
    await store.delete(first)
    assert pack_bytes(folder) < MIB
    assert_same(await store.get(second), [kept])
    assert_books_balance(folder)


async def test_gc_frees_the_little_that_a_delete_leaves(store, folder):
    kept = weights(0, 2 * MIB)
    first = await store.add([kept, weights(1, 100_000)])
    second = await store.add([kept])
    await store.delete(first)
    (folder / "store.packs" / "mine.pack").write_text("the user's")
    (folder / "store.packs" / f"{'ab' * 12}-3.pack").write_bytes(bytes(5000))  # as a power cut may leave
    before = pack_bytes(folder)
    assert await store.gc() == before - pack_bytes(folder) > 80_000
    assert await store.gc() == 0
    (folder / "store.packs" / "mine.pack").unlink()
    assert_same(await store.get(second), [kept])
    assert_books_balance(folder)


async def test_many_small_tensors_share_one_pack(store, folder):
    value = [weights(seed, 2000) for seed in range(300)]
    assert_same(await store.get(await store.add(value)), value)
    assert len(pack_files(folder)) == 1


async def test_tasks_add_and_delete_at_once_with_exact_counts(store, folder):
    async def work(seed):
        for _ in range(3):
            value = [weights(0, 100_000), weights(seed % 3, 100_000)]
            sha1 = await store.add(value)
            assert_same(await store.get(sha1), value)
            await store.gc()
            await store.delete(sha1)
        await store.add(value)

    await asyncio.gather(*map(work, range(6)))
    assert await counts(store) == [2, 2, 2]
    await store.gc()
    assert_books_balance(folder)


async def test_diff_names_what_differs(store, tmp_path):
    old = {"model": {"a": weights(0), "b": weights(1), "gone": numpy.ones(2)}, "step": 1, "ids": [1, 2]}
    new = {"model": {"new": weights(5), "a": weights(0), "b": weights(2)}, "step": 2, "ids": [1, 2]}
    old["self"], new["self"] = old, new
    a, b = await store.add(old), await store.add(new)
    assert await store.diff(a, b) == {
        "model.b": "changed",
        "model.gone": "removed",
        "step": "changed",
        "model.new": "added",
    }
    assert await store.diff(a, a) == {}
    one, other = [await store.add(file_of(tmp_path, content)) for content in (b"one", b"other")]
    assert await store.diff(one, other) == {"(all)": "changed"}
