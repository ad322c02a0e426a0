"""Actors' checkpoints, as the store sees them: owners, fences and retention."""

import pytest
from stores import MIB, assert_books_balance, disk_bytes, noise, weights
from support import sql

from asyncluster import StoreError
from asyncluster.store.records import Checkpoint

FIRST, SECOND, THIRD = 10, 20, 30  # owners


async def versions(store, name="policy"):
    return [(await store.get(each.sha1))[0] for each in await store.history(name)]


async def save(store, *states, owner=FIRST, epoch=1, keep=2, continues=0):
    for state in states:
        await store._commit([state], "policy", Checkpoint(owner, epoch, keep, continues=continues))


async def test_an_old_incarnation_cannot_commit(store):
    await store._claim("policy", 1)
    await save(store, 0, 1, 2, 3)
    await store._claim("policy", 2)
    await store._claim("policy", 2)
    for state in (9, weights(0)):
        with pytest.raises(StoreError, match="incarnation 1 to 2"):
            await save(store, state)
    with pytest.raises(StoreError, match="incarnation 1 to 2"):
        await store._claim("policy", 1)
    assert [await store.get(each.sha1) for each in await store.list()] == [[3], [2]]
    await store._commit("any text", "policy", Checkpoint(FIRST, 2, 2))
    assert await store.get("policy") == "any text"


async def test_an_actor_never_drops_a_version_that_was_added(store):
    await store.add(["best"], name="policy")
    for step in range(5):
        await save(store, step)
        if step in (0, 3):
            await store.add([step], name="policy")  # the same object as the checkpoint
    assert await versions(store) == [4, 3, 3, 0, "best"]
    assert await store.prune("policy", 4) == 1
    await store._close_fence("policy", 1, discarding=FIRST)
    assert await versions(store) == [3, 0]


async def test_an_actor_drops_only_its_own_checkpoints_and_those_of_the_run_that_it_continues(store):
    await save(store, "a", "b", "c")
    await save(store, "x", "y", "z", owner=SECOND, epoch=2)
    assert await versions(store) == ["z", "y", "c", "b"]
    sha1 = (await store.history("policy"))[2].sha1
    assert await store._find_checkpoint("policy", sha1) == (sha1, FIRST)
    await save(store, "d", owner=THIRD, epoch=3, continues=FIRST)
    assert await versions(store) == ["d", "z", "y", "c"]
    await store.add(["added"], name="policy")
    assert (await store._find_checkpoint("policy"))[1] == THIRD
    assert await store._find_checkpoint("other") == (None, 0)


async def test_prune_leaves_the_last_checkpoint_until_its_fence_is_closed(store):
    await save(store, 0, 1)
    await store.add(["added"], name="policy")
    assert await store.prune("policy", 1) == 1 and await versions(store) == ["added", 1]
    assert await store.prune("policy", 0) == 1 and await versions(store) == [1]
    await store._close_fence("policy", 1)
    assert await store.prune("policy", 0) == 1 and await versions(store) == []


async def test_a_closed_fence_opens_again_for_its_actor_and_lasts_only_as_long_as_its_name(store, folder):
    await save(store, 0, epoch=5)
    await store._close_fence("policy", 5)
    with pytest.raises(StoreError, match="incarnation 4 to 5"):
        await save(store, 1, epoch=4)
    await save(store, 1, epoch=5)
    assert await store._open_fences() == {"policy": (5, FIRST)}
    await save(store, 2, owner=SECOND, epoch=6)
    await store._close_fence("policy", 5)  # which comes too late
    assert await store._open_fences() == {"policy": (6, SECOND)}
    await store._claim("never saved", 7)
    for name in ("policy", "never saved", "never seen"):
        await store._close_fence(name, 7)
    assert sql(folder, "SELECT key, note FROM fences") == [("policy", None)]
    await store.prune("policy", 0)
    assert sql(folder, "SELECT * FROM fences") == []


@pytest.mark.parametrize(("size", "commits"), [(50_000, 100), (500_000, 12)])
async def test_pruned_checkpoints_give_their_space_back_without_gc(store, folder, size, commits):
    for step in range(commits):
        await save(store, noise(step, size))
    assert disk_bytes(folder) < 3 * MIB
    assert_books_balance(folder)
