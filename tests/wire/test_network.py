import asyncio
import contextlib
import gc
import random
import signal
import socket
import struct

import msgpack
import numpy as np
import pytest
from actors import Gate, Probe, wait_for_file
from relays import relayed
from support import free_port, is_running, master_process, read_until, soon, worker_process

import asyncluster
from asyncluster import ActorDiedError, AuthenticationError, Master, NotConnectedError, ResourceError, Worker
from asyncluster._wire import handshake, messages, sockets, tokens
from asyncluster._wire.addresses import parse_address
from asyncluster._wire.dialling import Target, dial


async def test_ipv6():
    async with (
        Master(0, host="::1") as master,
        Worker(master.address, 1),
        asyncluster.connect(master.address) as client,
    ):
        assert master.address.startswith("[::1]:") and (await client.status()).workers[0].address.startswith(
            "[::1]:"
        )
        assert await Probe().add_one(1) == 2


@contextlib.asynccontextmanager
async def cluster_behind_a_relay():
    port = free_port()
    async with relayed(("127.0.0.1", port), "127.0.0.2") as relay, Master(0) as master:
        advertised = f"127.0.0.2:{relay.address.port}"
        async with (
            Worker(master.address, 1, port=port, advertise=advertised),
            asyncluster.connect(master.address),
        ):
            yield master, relay, advertised
        await relay.reset()


async def test_callers_go_to_the_advertised_address_and_come_back_after_a_reset(monkeypatch, tmp_path):
    monkeypatch.setattr("asyncluster._caller.link.CAUSE_SECONDS", 0.1)
    async with cluster_behind_a_relay() as (master, relay, advertised):
        actor, gate = await Probe(), Gate(tmp_path)
        call = actor.hold(gate)
        await soon(gate.is_reached)
        await relay.reset()
        with pytest.raises(ActorDiedError, match=f"cannot be reached at {advertised}"):
            await call
        gate.open()
        assert await actor.notes == ["held"]  # it ran once, and was not sent again
        lost = actor.hold(Gate(tmp_path, "never opened"))
        await relay.reset()
        await asyncluster.wait([lost])
        assert isinstance(lost.exception(), ActorDiedError)
        actor = call = lost = None
        await soon(lambda: gc.collect() >= 0 and not master._scheduler.actors)  # it is still ours to end


async def test_an_actor_is_ended_if_its_creator_is_cut_off_before_hearing_that_it_was_constructed(
    monkeypatch, tmp_path
):
    @asyncluster.remote_class
    class Late:
        def __init__(self, gate):
            gate.mark_reached()
            wait_for_file(gate.opened)

        def reach(self, gate):
            gate.mark_reached()

    monkeypatch.setattr("asyncluster._caller.link.CAUSE_SECONDS", 0.1)
    async with cluster_behind_a_relay() as (master, relay, advertised):
        constructor, method = Gate(tmp_path, "constructor"), Gate(tmp_path, "method")
        actor = Late.options(name="kept")(constructor)
        call = actor.reach(method)
        await soon(constructor.is_reached)
        relay.alter_down = lambda data: b""
        constructor.open()
        await soon(method.is_reached)
        await relay.reset()
        for outcome in (call, actor):
            with pytest.raises(ActorDiedError, match=f"cannot be reached at {advertised}"):
                await outcome
        await soon(lambda: not master._scheduler.actors)  # its name is free for another try


async def test_an_unreachable_worker_is_named_and_its_actor_is_not_left_behind(monkeypatch):
    monkeypatch.setattr("asyncluster._caller.link.CAUSE_SECONDS", 0.1)
    async with Master(0) as master, Worker(master.address, 1, advertise=f"127.0.0.1:{free_port()}"):
        async with asyncluster.connect(master.address):
            for _ in range(2):
                with pytest.raises(ActorDiedError, match=r"Connection refused.*--advertise"):
                    await Probe.options(name="kept")()
                await soon(lambda: not master._scheduler.actors)


async def test_a_busy_port_a_wrong_token_and_an_absent_master_each_give_one_line():
    async with Master(0, token="right") as master:
        attempts = [
            (
                Master(parse_address(master.address).port),
                ResourceError,
                "in use; stop what is using the port",
            ),
            (Master(0, host="192.0.2.1"), ResourceError, "name one of this machine's addresses"),
            (Worker(master.address, token="wrong"), AuthenticationError, "run `asyncluster token`"),
            (asyncluster.connect(master.address), AuthenticationError, "run `asyncluster token`"),
            (
                Worker(f":{free_port()}", master_timeout=0),
                NotConnectedError,
                "refused; check the address, or start one",
            ),
            (
                asyncluster.connect(f":{free_port()}"),
                NotConnectedError,
                "refused; check the address, or start one",
            ),
        ]
        for attempt, kind, text in attempts:
            with pytest.raises(kind, match=text) as raised:
                async with attempt:
                    pass
            assert "\n" not in str(raised.value)
        async with asyncluster.connect(f" tcp://{master.address}\r\n", token="\ufeffright\r\n") as client:
            assert (await client.status()).workers == ()


@pytest.mark.parametrize(
    ("answer", "text"), [(b"HTTP/1.1 400 Bad" * 9, "is not asyncluster"), (b"", "no answer came")]
)
async def test_something_else_on_the_masters_port_is_told_apart(monkeypatch, answer, text):
    if not answer:
        monkeypatch.setattr(sockets, "HANDSHAKE_SECONDS", 0.2)
    finished = asyncio.Event()

    async def serve(reader, writer):
        writer.write(answer)
        with contextlib.suppress(OSError), contextlib.closing(writer):
            await reader.read()
        finished.set()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        with pytest.raises(NotConnectedError, match=text):
            await asyncluster.connect(f":{server.sockets[0].getsockname()[1]}")
        await finished.wait()


async def test_another_python_is_refused_at_join_naming_both(monkeypatch):
    async with Master(0) as master:
        ours = messages.PYTHON_VERSION
        monkeypatch.setattr(messages, "PYTHON_VERSION", "3.99")
        for attempt in (Worker(master.address, 1), asyncluster.connect(master.address)):
            with pytest.raises(
                NotConnectedError, match=rf"runs Python {ours} and this process runs Python 3\.99"
            ):
                async with attempt:
                    pass


async def hangs_up(sock, data, *, then_close=False):
    reader, writer = await asyncio.open_connection(sock=sock)
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        writer.write(data)
        if then_close:
            writer.write_eof()
        await reader.read()


async def test_bad_input_on_any_port_costs_that_connection_alone(cluster, monkeypatch):
    monkeypatch.setattr(sockets, "HANDSHAKE_SECONDS", 0.3)
    actor = await Probe()
    await actor.run(lambda: setattr(sockets, "HANDSHAKE_SECONDS", 0.3))
    job_id = (await asyncluster.info(actor)).job_id
    master, worker = (
        parse_address(cluster.address),
        parse_address((await cluster.client.status()).workers[0].address),
    )
    noise = random.Random(0).randbytes(100_000)
    for address, job in (master, None), (worker, None), (worker, handshake.route_of(job_id)):
        route = handshake.make_route(job)
        strangers = [
            b"",
            noise,
            b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n",
            route[:9],
            route,
            route + noise,
        ]
        strangers.append(handshake.make_route("ab" * 16) + bytes(32))
        await asyncio.gather(*(hangs_up(socket.create_connection(address), data) for data in strangers))
        huge = msgpack.packb(struct.pack("<Q", 1 << 62))
        for data in (
            noise,
            huge,
            b"\xdd\xff\xff\xff\xff",
            msgpack.packb([1, 2]),
            msgpack.packb([[], 1, "", 0, 0]),
        ):
            await hangs_up((await dial(address, tokens.find_credentials(), Target(job), None))[0], data)
        truncated = b"\x95\x00\x01\xc6\x7f\xff\xff\xff"
        await hangs_up(
            (await dial(address, tokens.find_credentials(), Target(job), None))[0],
            truncated,
            then_close=True,
        )
    assert await actor.add_one(1) == await Probe().add_one(1) == 2


async def test_a_job_decodes_nothing_for_a_wrong_token(cluster):
    actor = await Probe()
    worker = parse_address((await cluster.client.status()).workers[0].address)
    with pytest.raises(AuthenticationError):
        await dial(
            worker,
            tokens.Credentials("wrong"),
            Target(handshake.route_of((await asyncluster.info(actor)).job_id)),
            None,
        )


async def test_silent_connections_cannot_crowd_out_callers(cluster, monkeypatch):
    monkeypatch.setattr(sockets, "MAX_HANDSHAKES", 8)
    worker = parse_address((await cluster.client.status()).workers[0].address)
    with contextlib.ExitStack() as stack:
        oldest, *_ = [stack.enter_context(socket.create_connection(worker)) for _ in range(40)]
        assert await Probe().add_one(1) == 2
        assert oldest.recv(1, socket.MSG_DONTWAIT) == b""


async def test_heartbeats_do_not_queue_behind_payloads(cluster, monkeypatch, tmp_path):
    actor, gate = Probe(), Gate(tmp_path)
    calls = [actor.hold(gate), actor.run(len, np.zeros(200 << 20, "B"))]
    await soon(gate.is_reached)
    (worker,) = cluster._master._scheduler.workers.values()
    heard = worker.last_heard
    await soon(lambda: worker.last_heard > heard)
    assert not calls[1].done() and await Probe().add_one(1) == 2
    gate.open()
    assert await asyncio.gather(*calls) == ["released", 200 << 20]


async def test_a_silent_worker_is_lost_ends_its_jobs_on_finding_out_and_joins_again(monkeypatch, tmp_path):
    monkeypatch.setattr("asyncluster._master.scheduler.machine.HEARTBEAT_TIMEOUT", 2.5)
    with contextlib.ExitStack() as stack:
        async with Master(0) as master, asyncluster.connect(master.address):
            worker = await asyncio.to_thread(
                stack.enter_context, worker_process(master.address, "--cpu-num", 1)
            )
            gate = Gate(tmp_path)
            pid = await (actor := Probe()).pid()
            call = actor.hold(gate)
            await soon(gate.is_reached)
            worker.send_signal(signal.SIGSTOP)
            with pytest.raises(ActorDiedError, match="sent no heartbeat"):
                await call
            worker.send_signal(signal.SIGCONT)
            assert await Probe().add_one(1) == 2 and not is_running(pid)
            read_until(worker, "gave up on this worker")


@pytest.mark.system
async def test_with_no_master_timeout_losing_the_master_ends_the_cluster_and_says_so(tmp_path):
    with (
        master_process("--master-timeout", 0) as master,
        worker_process(master.address, "--cpu-num", 1) as worker,
    ):
        async with asyncluster.connect(master.address):
            gate = Gate(tmp_path)
            call = Probe().hold(gate)
            await soon(gate.is_reached)
            master.kill()
            with pytest.raises(NotConnectedError, match="lost the master"):
                await call
            with pytest.raises(NotConnectedError, match="lost the master"):
                Probe()
        assert worker.wait(20) == 1 and "lost the master" in worker.stdout.read()
    async with asyncluster.connect(cpu_num=1):
        assert await Probe().add_one(1) == 2
