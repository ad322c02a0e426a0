"""What only a store at the other end of a connection can get wrong."""

import asyncio
import os
import pickle
import socket
import threading

import pytest
from relays import relayed
from stores import (
    MIB,
    assert_books_balance,
    assert_same,
    connect_to,
    drafts,
    noise,
    pack_files,
    serving,
    weights,
)
from support import soon

from asyncluster import NotConnectedError, StoreError, sync
from asyncluster._runtime import io_thread
from asyncluster._wire import frames
from asyncluster.store import codec, operations, protocol, server
from asyncluster.store.records import Checkpoint, Record, digest_of, pack_table


async def test_only_blocks_that_the_other_side_lacks_cross_the_network(folder):
    async with (
        serving(folder) as served,
        relayed(served.address) as relay,
        connect_to(relay.address) as store,
    ):
        value = {"backbone": weights(0, 4 * MIB), "copy": weights(0, 4 * MIB), "head": weights(1, 100_000)}
        await store.add(value)
        assert 3 * MIB < relay.up < 0.85 * (4 * MIB + 100_000)
        relay.up = relay.down = 0
        value["head"] += 1
        sha1 = await store.add(value)
        assert relay.up < 90_000
        assert_same(await store.get(sha1, keys=["head"]), {"head": value["head"]})
        assert relay.down < 90_000
        assert_same(await served.store.get(sha1), value)


async def test_a_broken_upload_leaves_nothing_and_the_next_call_dials_again(folder):
    async with (
        serving(folder) as served,
        relayed(served.address) as relay,
        connect_to(relay.address) as store,
    ):
        relay.alter_up = lambda data: data if relay.up < 5 * MIB else b""
        adding = asyncio.ensure_future(store.add(noise(0, 9 * MIB)))
        await soon(lambda: pack_files(folder))
        await relay.reset()
        with pytest.raises(NotConnectedError, match="lost the cluster's store"):
            await adding
        await soon(lambda: not drafts(folder))
        assert not pack_files(folder)
        relay.alter_up = lambda data: data
        assert await store.list() == []


async def test_a_restarted_server_is_found_again(folder):
    async with serving(folder) as first:
        store = connect_to(first.address)
        assert not first.accepted
        (sha1,) = set(await asyncio.gather(*[store.add([1]) for _ in range(20)]))
        assert len(first.accepted) == 1
    with pytest.raises(NotConnectedError):
        await store.list()
    async with serving(folder, first.address.port), store:
        assert (await store.stat(sha1)).ref_count == 20


async def test_closing_the_server_ends_calls_and_uploads(folder):
    async with serving(folder) as served:
        session = await (store := connect_to(served.address))._backend.session()
        await session.call("begin", 1)
        await session.call("put", 1, blocks=codec.encode({digest_of(data := noise(0, MIB)): data}, True))
        assert pack_files(folder)
    assert_books_balance(folder)
    with pytest.raises(NotConnectedError):
        await session.call("open")
    with pytest.raises(TypeError, match=r"client\.store"):
        pickle.dumps(store)


async def test_the_server_checks_what_it_receives(folder):
    content = weights(0, 200_000).tobytes()
    (block,) = codec.encode({digest_of(content): content}, True)
    table = pack_table([(block.digest, block.size)])
    misfit = pack_table([(block.digest, 5)])
    async with serving(folder) as served, connect_to(served.address) as store:
        session = await store._backend.session()
        await session.call("begin", 1)
        for wrong in ({"digest": bytes(32)}, {"size": 1 << 40}, {"codec": 99}, {"data": block.data[:-1]}):
            with pytest.raises(StoreError, match="damaged on its way"):
                await session.call("put", 1, blocks=[block._replace(**wrong)])
        await session.call("put", 1, blocks=[block])
        for record, reason in [
            (Record("0" * 40, "file", "", 0, table), "does not have the SHA-1"),
            (Record("0" * 40, "value", "", 0, table), "does not have the SHA-1"),
            (Record.with_manifest("value", 5, misfit), "wrong size"),
            (Record("0" * 40, "tree", "", 0, table), "kind"),
        ]:
            with pytest.raises(StoreError, match=reason):
                await session.call("commit", 1, record, None, None)
        for operation, reason in [("fly", "upgrade asyncluster"), ("stat", "TypeError")]:
            with pytest.raises(StoreError, match=reason):
                await session.call(operation)
        assert await store.list() == []
    assert_books_balance(folder)


async def test_a_frame_that_breaks_the_rules_ends_only_its_own_connection(folder):
    async with serving(folder) as served, connect_to(served.address) as store:
        too_large = frames.encode((1, "put", (1,), ()), [memoryview(bytes(protocol.MAX_FRAME_BYTES + 1))])
        for junk in (
            b"\xc1",
            frames.encode((1, 2)),
            frames.encode(("StoreRequest", ("put", (), ((b"", 1),)), 1)),
            too_large,
        ):
            ours, theirs = socket.socketpair()
            theirs.setblocking(False)
            served.adopt(theirs)
            with ours:
                ours.sendall(junk)
                assert await asyncio.to_thread(ours.recv, 1) == b""
        assert await store.list() == []


async def test_a_caller_that_reads_no_replies_costs_bounded_memory(folder, monkeypatch):
    monkeypatch.setattr(server, "MAX_UNSENT_BYTES", MIB)
    async with serving(folder) as served:
        await served.store.add(content := noise(0, MIB))
        ours, theirs = socket.socketpair()
        theirs.setblocking(False)
        served.adopt(theirs)
        with ours:
            ours.sendall(frames.encode(("StoreRequest", ("fetch", ([digest_of(content)],)), 1)) * 40)
            (caller,) = served._callers
            await soon(lambda: caller.peer.connection.unsent and not caller._running)
            assert caller.peer.connection.unsent < (server.MAX_REQUESTS + 2) * MIB
            assert len(await asyncio.to_thread(ours.recv, 40 * MIB, socket.MSG_WAITALL)) == 40 * MIB


async def test_the_servers_loop_goes_on_while_its_disk_is_busy(folder, monkeypatch):
    entered, proceed = threading.Event(), threading.Event()

    def slow_gc(self):
        entered.set()
        return int(proceed.wait(20))

    monkeypatch.setattr(operations.Operations, "do_gc", slow_gc)
    async with serving(folder) as served, connect_to(served.address) as store:
        collecting = asyncio.ensure_future(store.gc())
        await soon(entered.is_set)
        assert await store.get(await store.add([1])) == [1]
        proceed.set()
        assert await collecting == 1


async def test_a_small_commit_is_one_request_and_writes_no_pack(folder, monkeypatch):
    served_operations, serve = [], operations.Operations.serve
    async with serving(folder) as served, connect_to(served.address) as store:
        monkeypatch.setattr(
            operations.Operations, "serve", lambda *args: served_operations.append(args[1]) or serve(*args)
        )
        await store._commit({"w": weights(0, 8000)}, "a", Checkpoint(owner=2, epoch=0, keep=2))
    assert served_operations == ["commit"]
    assert not pack_files(folder)


async def test_one_store_serves_any_loop_thread_or_forked_child(folder):
    async def round_trip(seed):
        assert_same(await store.get(await store.add(weights(seed, 100_000))), weights(seed, 100_000))

    def in_a_child():
        if not (pid := os.fork()):
            status = 1
            try:
                asyncio.run(round_trip(9))
                status = 0
            finally:
                os._exit(status)
        return os.waitpid(pid, 0)[1]

    async with serving(folder) as served:
        store = connect_to(served.address)
        for seed in range(2):
            await asyncio.to_thread(asyncio.run, round_trip(seed))
        await asyncio.gather(round_trip(2), io_thread.run(round_trip(3)))
        assert await asyncio.to_thread(in_a_child) == 0
        assert len(await asyncio.to_thread(sync.SHA1Store._of(store).list)) == 5
        assert len(served.accepted) == 2
        with pytest.raises(RuntimeError, match="blocking call"):
            sync.SHA1Store._of(store).list()
        store = None
        await soon(lambda: not served._callers)  # dropping it hangs up
