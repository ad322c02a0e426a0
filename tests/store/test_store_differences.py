"""Versions that are kept as differences."""

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from stores import (
    MIB,
    assert_books_balance,
    assert_same,
    file_of,
    flip_a_bit,
    nudged,
    pack_bytes,
    safetensors_bytes,
    weights,
)
from support import sql

from asyncluster import CorruptObjectError, SHA1Store, UnknownObjectError
from asyncluster.store import differences, planes
from asyncluster.store.records import Checkpoint

SIZE = MIB + 200_000


async def cost(store, *args, **options):
    before = (await store.usage()).stored
    await store.add(*args, **options)
    return (await store.usage()).stored - before


@given(
    st.integers(128, 3000),
    st.sampled_from([1, 2, 4, 8]),
    st.sampled_from([0, 0.01, 0.2, 1]),
    st.sampled_from([1, 100, 1 << 62]),
    st.integers(0, 9),
)
def test_any_bytes_come_back_from_their_difference(size, width, share, reach, seed):
    random = numpy.random.default_rng(seed)
    base = random.integers(0, 256, size, numpy.uint8)
    content = base.copy()
    numbers = content[: size // width * width].view(f"i{width}")
    numbers += (random.integers(-reach, reach, len(numbers)) * (random.random(len(numbers)) < share)).astype(
        numbers.dtype
    )
    content[-1] ^= seed
    differences.add(numpy.frombuffer(differences.subtract(content, base, 9 * size), numpy.uint8), base)
    assert base.tobytes() == content.tobytes()


@pytest.mark.parametrize(("dtype", "share", "most"), [("f4", 1, 0.35), ("f4", 0.01, 0.01), ("f8", 1, 0.7)])
async def test_a_second_version_costs_little_and_has_the_same_sha1(store, tmp_path, dtype, share, most):
    first = {key: nudged(weights(seed, SIZE).astype(dtype), 9) for seed, key in enumerate("ab")}
    second = {"new": weights(2, 5000), "b": nudged(first["b"], 1, share), "a": nudged(first["a"], 0, share)}
    await store.add(first, name="run")
    assert await cost(store, second, name="run") < most * 2 * first["a"].nbytes
    assert_same(await store.get("run"), second)
    async with SHA1Store(tmp_path / "other") as other:
        assert await other.add(second) == (await store.stat("run")).sha1


async def test_files_folders_and_checkpoints_gain_too(store, tmp_path):
    (run := tmp_path / "run").mkdir()
    state = weights(0, SIZE)
    for step in range(5):
        path = file_of(run, safetensors_bytes({"w": (state := nudged(state, step, 0.01))}), "model")
        before = (await store.usage()).stored
        if step < 3:
            await store.add([path, path, run][step], name="run")
        else:
            await store._commit({"w": state}, "run", Checkpoint(2, 1, keep=2))
        assert ((await store.usage()).stored - before < 0.05 * SIZE) == (step > 0)
        got = await store.get("run")
        assert got.get("model", got)["w"].tolist() == state.tolist()


async def test_base_names_any_object(store):
    base = await store.add(first := weights(0, SIZE))
    assert await cost(store, nudged(first, 0, 0.01), base=base) < 0.02 * SIZE
    assert await cost(store, nudged(first, 1, 0.01), False, base=base) >= SIZE
    assert await cost(store, weights(1, SIZE), base=base) > 0.8 * SIZE
    with pytest.raises(UnknownObjectError, match="nothing"):
        await store.add([1], base="nothing")
    assert len(await store.list()) == 4


async def test_a_run_that_drifts_gets_new_bases_and_no_longer_chains(local, folder):
    state, costs = weights(0, 100_000), []
    for step in range(40):
        costs.append(await cost(local, state := nudged(state, step, 0.05), name="run"))
    assert 2 <= sum(each > 80_000 for each in costs) <= 5 and sum(costs) < 0.25 * 40 * 100_000
    assert_books_balance(folder)


@pytest.mark.parametrize("way", ["delete", "prune", "retention"])
async def test_a_base_can_go_and_its_space_comes_back(store, folder, way):
    states = [first := weights(0, SIZE), nudged(first, 1), nudged(first, 2)]
    sha1s = [
        await store._commit(each, "run", Checkpoint(2, 1, 2 if way == "retention" else 3)) for each in states
    ]
    before = pack_bytes(folder)
    await {
        "delete": lambda: store.delete(sha1s[0]),
        "prune": lambda: store.prune("run", 2),
        "retention": store.gc,
    }[way]()
    assert pack_bytes(folder) < before - 0.2 * SIZE
    assert_same([await store.get(each) for each in sha1s[1:]], states[1:])
    assert_books_balance(folder)
    for each in sha1s[1:]:
        await store.delete(each)
    assert pack_bytes(folder) == (await store.usage()).stored == 0


async def test_damage_to_a_base_names_all_that_need_it_and_heals(store, folder):
    states = [first := weights(0), nudged(first, 1), nudged(first, 2)]
    sha1s = [await store.add(each, name="run") for each in states]
    ((pack, start),) = sql(folder, "SELECT pack, start FROM blocks WHERE digest IN (SELECT base FROM blocks)")
    flip_a_bit(folder / "store.packs" / pack, start + 999)
    assert await store.verify() == sorted(sha1s)
    with pytest.raises(CorruptObjectError) as caught:
        await store.get(sha1s[1])
    assert all(each in str(caught.value) for each in sha1s)
    assert_same(await store.get(await store.add(later := nudged(first, 3), name="run")), later)
    await store.add(states[2], name="run")
    assert await store.verify() == sorted(sha1s[:2])
    await store.add(first, name="run")
    assert await store.verify() == []
    assert_books_balance(folder)


async def test_a_base_that_is_deleted_during_an_add_is_done_without(store, folder):
    base, session = await store.add(first := weights(0, SIZE)), await store._backend.session()
    call = session.call

    async def delete_before_the_commit(operation, *args, **options):
        if operation == "commit" and await store.exists(base):
            await store.delete(base)
        return await call(operation, *args, **options)

    session.call = delete_before_the_commit
    assert_same(await store.get(await store.add(second := nudged(first, 1), base=base)), second)
    del session.call
    assert_books_balance(folder)


@pytest.mark.parametrize("count", [1 << 15, (1 << 18) - 1])
@pytest.mark.parametrize("lowest", [0, 120, 240])
def test_a_plane_of_neighbouring_bytes_is_coded_in_pairs_with_its_outliers(count, lowest):
    plane = numpy.random.default_rng(0).integers(lowest, lowest + 16, count).astype("u1")
    plane[[1, count // 2 + 1, -1]] = 100
    mode, data = planes.squeeze(before := plane.copy())
    assert mode == planes.NIBBLES and len(data) < 0.51 * count and (before == plane).all()
    assert (planes.expand(mode, numpy.frombuffer(data, "u1"), count) == plane).all()
