"""The tensor server with numpy alone."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from support import eventually, read_until, run_script, soon, started, write

import asyncluster
from asyncluster._runtime import io_thread
from asyncluster._wire import frames, peer, sockets
from asyncluster._wire.addresses import parse_address
from asyncluster._wire.dialling import Target, dial
from asyncluster._wire.tokens import find_credentials
from asyncluster.paramserver import _connections, _handlers, _protocol, _sender, listen_and_serve, send
from asyncluster.sync import paramserver as blocking

ANY = "127.0.0.1:0"
ONES = np.ones(3)

SERVER = """
    import asyncio, sys
    import numpy as np
    from asyncluster.paramserver import listen_and_serve

    class Idle:
        def __init__(self, ps): pass
        def step(self): pass

    async def main():
        if sys.argv[1] == "scale":
            server = listen_and_serve("127.0.0.1:0", lambda v: {"X": v["X"] * 10})
        else:
            server = listen_and_serve("127.0.0.1:0", params={"far": np.zeros(3)}, optimizer=Idle, fan_in=2)
        async with server:
            print("at", server.address)
            while await asyncio.to_thread(sys.stdin.readline):
                print("waiting", len(server.waiting))
        print("shut down")

    asyncio.run(main())
"""


class SGD:
    def __init__(self, params, lr=1.0):
        self.params, self.lr = params, lr

    def step(self):
        for p in self.params:
            if p.grad is not None:
                p -= self.lr * p.grad


def training(*names, face=listen_and_serve, at=ANY, **options):
    return face(at, params={name: np.zeros(3) for name in names}, **{"optimizer": SGD, **options})


def scale(values):
    return {"X": values["X"] * 10}


@contextlib.contextmanager
def server_process(folder, kind):
    with started([sys.executable, write(folder / "server.py", SERVER), kind]) as process:
        process.address = read_until(process, r"at (\S+)")[1]
        yield process


def waiting_in(process):
    print(file=process.stdin, flush=True)
    return int(read_until(process, r"waiting (\d+)")[1])


def connections_to(address):
    port = parse_address(address).port
    return [c.laddr for c in psutil.Process().net_connections() if c.raddr and c.raddr.port == port]


async def waiting_send(server, *args, **options):
    before = len(server.waiting)
    task = asyncio.create_task(send(*args, **options))
    await soon(lambda: len(server.waiting) > before)
    return task


# Functions


async def test_a_server_in_another_process_scales_x_by_ten_and_shuts_down_gracefully(tmp_path):
    with server_process(tmp_path, "scale") as process:
        out = await send(process.address, {"X": np.ones((32, 32), np.float32)}, get=["X"])
        assert out["X"].dtype == np.float32 and np.array_equal(out["X"], np.full((32, 32), 10))
        process.stdin.close()
        assert process.stdout.read() == "shut down\n" and process.wait() == 0
    with pytest.raises(asyncluster.NotConnectedError, match=r"cannot reach a tensor server.*refused"):
        await send(process.address, {"X": ONES})


async def test_values_of_any_layout_arrive_equal_writable_and_private():
    large = np.arange(1 << 20, dtype=np.float32).reshape(1024, -1)
    sent = {"large": large, "strided": large[::3, ::2], "T": large.T, "empty": np.zeros((0, 2)), "n": 3}
    async with listen_and_serve(ANY, lambda v: v) as server:
        out = await send(server.address, sent)
        assert list(out) == list(sent) and all(np.array_equal(out[name], sent[name]) for name in sent)
        out["large"] += 1
        assert large[0, 0] == 0
        assert list(await send(server.address, sent, get=["n", "empty"])) == ["n", "empty"]
        assert await send(server.address) == {}


async def test_a_failing_function_is_that_senders_error_alone():
    def moody(values):
        return values["do"]()

    async with listen_and_serve(ANY, moody) as server:
        for do, kind, text in [
            (lambda: 1 / 0, ZeroDivisionError, "division"),
            (lambda: sys.exit(3), asyncluster.RemoteError, "SystemExit"),
            (lambda: np.ones(3), TypeError, "result must be a dict"),
            (lambda: {"X": threading.Lock()}, asyncluster.SerializationError, "lock"),
            (lambda: {"Y": 1}, KeyError, "has no 'X'; it has 'Y'"),
        ]:
            bad, good = await asyncio.gather(
                send(server.address, {"do": do}, get=["X"]),
                send(server.address, {"do": lambda: None}),
                return_exceptions=True,
            )
            assert isinstance(bad, kind) and text in str(bad) and good == {}
            assert server.address in str(bad.__cause__ or bad)


async def test_async_functions_interleave_and_are_cancelled_with_their_senders():
    running = set()

    async def wait(values):
        running.add(values["n"])
        try:
            await asyncio.Event().wait()
        finally:
            running.remove(values["n"])

    async with listen_and_serve(ANY, wait) as server:
        first, second = (asyncio.create_task(send(server.address, {"n": n})) for n in (1, 2))
        await soon(lambda: running == {1, 2})
        first.cancel()
        await soon(lambda: running == {2})
        with pytest.raises(TimeoutError, match=r"did not answer in 0\.05 s"):
            await send(server.address, {"n": 3}, timeout=0.05)
        second.cancel()
        await soon(lambda: not running)


def test_a_send_given_up_behind_a_running_function_never_starts():
    seen, release = [], threading.Event()

    def slow(values):
        seen.append(values["n"])
        release.wait()

    with blocking.listen_and_serve(ANY, slow) as server, ThreadPoolExecutor() as pool:
        try:
            first = pool.submit(blocking.send, server.address, {"n": 1})
            eventually(lambda: seen)
            with pytest.raises(TimeoutError):
                blocking.send(server.address, {"n": 2}, timeout=0.05)
        finally:
            release.set()
        assert first.result() == blocking.send(server.address, {"n": 3}) == {}
    assert seen == [1, 3]


# Rounds


async def test_a_round_steps_once_on_the_mean_and_reading_does_not_join_it():
    start = {"a": np.zeros(3), "b": np.zeros(3), "unused": np.zeros(3)}
    async with listen_and_serve(ANY, params=start, optimizer=SGD, fan_in=2) as server:
        first = await waiting_send(server, server.address, {"a": ONES, "b": ONES * 4}, get=["b"])
        assert not (await send(server.address, {}))["a"].any() and server.steps == 0
        out = await send(server.address, {"a": ONES * 3, "b": None})
        assert {name: value[0] for name, value in out.items()} == {"a": -2, "b": -2, "unused": 0}
        assert list(await first) == ["b"] and type(out["a"]) is np.ndarray
        server.params["a"][:] = 99
    assert server.steps == 1 and server.params["a"][0] == -2 and not start["a"].any()


@pytest.mark.parametrize("shared_mib", ["0", "64"])
@pytest.mark.parametrize("other", [np.float32, np.float64])
async def test_large_gradients_of_odd_sizes_and_layouts_reach_their_parameters(
    shared_mib, other, monkeypatch
):
    monkeypatch.setenv("ASYNCLUSTER_SHARED_MEMORY", shared_mib)
    shapes = {"odd": (7,), "large": (301, 499), "scalar": (), "empty": (0, 3), "even": (16, 4)}
    expected = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()} | {
        "x": np.zeros(5, other)
    }
    rng = np.random.default_rng(0)
    async with listen_and_serve(ANY, params=expected, optimizer=SGD, fan_in=3) as server:
        for missing in [None, None, "odd", None]:
            sends = [{n: rng.random(p.shape[::-1], p.dtype).T for n, p in expected.items()} for _ in range(3)]
            sends[1].pop(missing, None)
            outs = await asyncio.gather(*(send(server.address, gradients) for gradients in sends))
            for name, value in expected.items():
                value -= sum(gradients.get(name, 0) for gradients in sends) / 3
                for out in outs:
                    np.testing.assert_allclose(out[name], value, rtol=1e-5, strict=True)


@pytest.mark.parametrize("fan_in", [1, 4])
async def test_many_sends_at_once_share_a_connection_and_fill_rounds_in_turn(fan_in):
    async with training("w", fan_in=fan_in) as server:
        outs = await asyncio.gather(*(send(server.address, {"w": ONES}) for _ in range(200)))
        assert sorted(-out["w"][0] for out in outs) == [n // fan_in + 1 for n in range(200)]
        assert server.steps == 200 // fan_in and len(connections_to(server.address)) == 1


@pytest.mark.parametrize(
    ("values", "get", "kind", "text"),
    [
        ({"a": ONES, "c": ONES}, None, KeyError, "has no 'c'; it has 'a', 'b'"),
        ({"a": ONES}, ["c"], KeyError, "has no 'c'"),
        ({"a": ONES, "b": np.ones(1)}, None, ValueError, r"'b' has shape \(1,\), but .* \(3,\)"),
        ({"a": ONES, "b": ONES.astype("f")}, None, ValueError, "'b' has dtype float32, but .* float64"),
        ({"a": ONES, "b": [1, 1, 1]}, None, TypeError, "'b' must be an array or a tensor, not list"),
        ({0: ONES}, None, TypeError, "names in values must be strings"),
        (ONES, None, TypeError, "values must be a dict"),
        (None, [1], TypeError, "get must be a list of names"),
    ],
)
async def test_a_bad_send_is_its_senders_error_and_changes_no_shard(values, get, kind, text):
    async with training("a") as first, training("b", fan_in=2) as second:
        other = await waiting_send(second, second.address, {"b": ONES})
        with pytest.raises(kind, match=text):
            await send([first.address, second.address], values, get)
        assert (await send(second.address, {"b": ONES}))["b"][0] == (await other)["b"][0] == -1
        assert first.steps == 0


async def test_a_failing_optimizer_fails_its_round_and_the_next_one_works():
    async with training("w", fan_in=2) as server:
        server.optimizer.lr = None
        errors = await asyncio.gather(
            *(send(server.address, {"w": ONES}) for _ in "ab"), return_exceptions=True
        )
        assert [type(error) for error in errors] == [TypeError] * 2 and server.steps == 0
        server.optimizer.lr = 0.5
        await asyncio.gather(*(send(server.address, {"w": ONES}) for _ in "ab"))
        assert server.params["w"][0] == -0.5


async def test_a_sender_that_is_cancelled_or_times_out_is_withdrawn():
    async with training("w", fan_in=2) as server:
        cancelled = await waiting_send(server, server.address, {"w": ONES * 100})
        cancelled.cancel()
        await asyncio.wait([cancelled])
        with pytest.raises(TimeoutError, match=rf"1 of the 2 sends.*process {os.getpid()} on .*not applied"):
            await send(server.address, {"w": ONES * 100}, timeout=0.05)
        await asyncio.gather(*(send(server.address, {"w": ONES}) for _ in "ab"))
        assert server.params["w"][0] == -1 and server.steps == 1


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
async def test_a_sender_that_is_killed_or_interrupted_is_withdrawn(ending):
    source = """if True:
        import signal, sys, numpy
        from asyncluster.sync.paramserver import send
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            send(sys.argv[1], {"w": numpy.full(3, 100.0)})
        except KeyboardInterrupt:
            sys.stdin.read()
    """
    async with training("w", fan_in=2) as server:
        with started([sys.executable, "-c", source, server.address]) as process:
            assert f"process {process.pid} on" in (await soon(lambda: server.waiting))[0]
            process.send_signal(ending)
            await soon(lambda: not server.waiting)
            await asyncio.gather(*(send(server.address, {"w": ONES}) for _ in "ab"))
        assert server.params["w"][0] == -1


async def test_a_round_that_cannot_fill_says_who_waits_and_times_out(monkeypatch, caplog):
    monkeypatch.setattr(_handlers, "WARNING_SECONDS", 0.02)
    async with training("w", fan_in=3, timeout=0.1) as server:
        with pytest.raises(TimeoutError, match=r"step 1 has 1 of the 3 sends.*not applied"):
            await send(server.address, {"w": ONES})
        assert f"from process {os.getpid()} on" in caplog.text and not server.waiting and server.steps == 0


async def test_a_state_dict_is_loaded_whole_or_not_at_all():
    async with training("a", "b") as server:
        await send(server.address, {"a": ONES})
    state = server.state_dict()
    async with training("a", "b") as resumed:
        with pytest.raises(ValueError, match="'b' is"):
            resumed.load_state_dict({**state, "params": {"a": ONES, "b": np.ones(4)}})
        with pytest.raises(KeyError, match="the state has no 'b'"):
            resumed.load_state_dict({**state, "params": {"a": ONES}})
        assert not resumed.params["a"].any()
        resumed.load_state_dict(state)
        assert (await send(resumed.address, {"a": ONES}))["a"][0] == -2 and resumed.steps == 2


# Shards


async def test_names_go_to_their_shards_and_every_shard_counts_the_send():
    async with training("a", fan_in=2) as first, training("b", fan_in=2) as second:
        shards = [first.address, second.address]
        one, two = await asyncio.gather(
            send(shards, {"a": ONES * 2}, get=["b", "a"]), send(shards[::-1], {"a": ONES * 2, "b": ONES * 2})
        )
        assert list(one) == ["b", "a"] and (one["a"][0], one["b"][0]) == (two["a"][0], two["b"][0]) == (
            -2,
            -1,
        )
        assert list(await send(shards, get=["b"])) == ["b"] and first.steps == second.steps == 1


async def test_servers_that_are_not_shards_of_one_model_are_refused():
    async with training("a") as first, training("a") as second, listen_and_serve(ANY, scale) as third:
        for other, text in [(first, "different ones"), (second, "both .* hold 'a'"), (third, "a function")]:
            with pytest.raises(ValueError, match=text):
                await send([first.address, other.address], {"a": ONES})
        assert first.steps == 0


async def test_when_a_shard_dies_the_others_are_withdrawn_from_and_the_error_says_which_stepped(tmp_path):
    async with training("a") as quick, training("b", fan_in=2) as slow:
        with server_process(tmp_path, "train") as far:
            shards = [quick.address, slow.address, far.address]
            sending = await waiting_send(slow, shards, {"a": ONES, "b": ONES, "far": ONES})
            await soon(lambda: quick.steps and waiting_in(far))
            far.kill()
            with pytest.raises(asyncluster.NotConnectedError, match="lost the tensor server") as caught:
                await sending
        fates = ["were applied", "were not applied", "may have been applied"]
        assert caught.value.__notes__ == [
            f"{a}: the gradients {f}" for a, f in zip(shards, fates, strict=True)
        ]
        with pytest.raises(asyncluster.NotConnectedError, match="cannot reach"):
            await send(shards, {"a": ONES})
        assert quick.steps == 1 and not slow.waiting


# Shutting down


async def test_leaving_finishes_the_requests_in_hand_and_frees_the_port():
    begun = asyncio.Event()

    async def slow(values):
        begun.set()
        await soon(lambda: not any(c.status == "LISTEN" for c in psutil.Process().net_connections()))
        return {"X": np.ones(8 << 20, np.float32)}

    async with listen_and_serve(ANY, slow) as server:
        sending = asyncio.create_task(send(server.address))
        await begun.wait()
    async with listen_and_serve(server.address, scale):
        assert (await sending)["X"].sum() == 8 << 20
        assert (await send(server.address, {"X": 1}))["X"] == 10


async def test_leaving_fails_an_unfilled_round_and_changes_nothing():
    async with training("w", fan_in=2) as server:
        sending = await waiting_send(server, server.address, {"w": ONES})
    with pytest.raises(asyncluster.NotConnectedError, match=r"shut down.*not applied"):
        await sending
    assert server.steps == 0 and not server.waiting


def test_a_server_restarted_at_the_same_address_is_found_with_its_new_names():
    address = ANY
    for name in "abcdefgh":
        with training(name, face=blocking.listen_and_serve, at=address) as server:
            address = server.address
            assert blocking.send(address, {name: ONES})[name][0] == -1


async def test_a_frozen_server_is_a_timeout_and_a_vanished_one_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(_sender, "CONFIRM_SECONDS", 0.05)
    monkeypatch.setattr(peer, "_CHECK_SECONDS", 0.02)
    with server_process(tmp_path, "train") as process:
        await send(process.address)
        process.send_signal(signal.SIGSTOP)
        await soon(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
        with pytest.raises(TimeoutError, match=r"did not answer.*may have been applied"):
            await send(process.address, {"far": ONES}, timeout=0.05)
        link = await io_thread.run(_connections.connect(parse_address(process.address), find_credentials()))
        await soon(lambda: not link.peer.expected)
        sending = asyncio.create_task(send(process.address, {"far": ONES}))
        await soon(lambda: link.peer.expected)
        monkeypatch.setattr(peer, "has_vanished", lambda sock: True)
        with pytest.raises(asyncluster.NotConnectedError, match="its host has not answered"):
            await sending


# Threads, loops, actors and forks


def test_threads_and_short_lived_loops_share_one_connection():
    def train(number):
        for _ in range(10):
            if number % 2:
                asyncio.run(send(server.address, {"w": ONES}))
            else:
                blocking.send(server.address, {"w": ONES})

    with training("w", face=blocking.listen_and_serve, fan_in=4) as server, ThreadPoolExecutor(4) as pool:
        list(pool.map(train, range(4)))
        assert (
            server.steps == 10 and server.params["w"][0] == -10 and len(connections_to(server.address)) == 1
        )


async def test_an_idle_connection_is_closed_but_not_one_that_waits(monkeypatch):
    monkeypatch.setattr(_connections, "IDLE_SECONDS", 0.5)  # a server's greeting must come within twice this
    async with training("w", fan_in=2) as busy, training("w") as idle:
        sending = await waiting_send(busy, busy.address, {"w": ONES})
        await send(idle.address)
        await soon(lambda: not connections_to(idle.address))
        await send(busy.address, {"w": ONES})
        assert (await sending)["w"][0] == -1 and await send(idle.address)


async def test_a_blocking_send_to_the_threads_own_server_is_refused_but_to_another_works():
    with blocking.listen_and_serve(ANY, scale) as other:
        with blocking.listen_and_serve(ANY, lambda v: blocking.send(v["to"], {"X": 1})) as relay:
            assert await send(relay.address, {"to": other.address}) == {"X": 10}
            with pytest.raises(RuntimeError, match="could never be answered"):
                await send(relay.address, {"to": relay.address})
    async with listen_and_serve(ANY, scale) as server:
        with pytest.raises(RuntimeError, match="could never be answered"):
            blocking.send(server.address, {"X": 1})


def test_actors_and_forked_children_send_with_their_clusters_token_and_without_torch(tmp_path):
    source = """
        import asyncio, os, sys
        import asyncluster
        from asyncluster import paramserver, sync
        from asyncluster.sync.paramserver import listen_and_serve, send

        @sync.remote_class
        class Sender:
            def plain(self, address):
                return [send(address, {"X": 1}), asyncio.run(paramserver.send(address, {"X": 2}))]

            async def awaiting(self, address):
                return await paramserver.send(address, {"X": 3})

        with sync.connect(token="not the user's"):
            with listen_and_serve(":0", lambda v: {"X": v["X"] * 10}) as server:
                sender = Sender()
                print(sender.plain(server.address), sender.awaiting(server.address))
                print(send(server.address, {"X": 4}), flush=True)
                if not os.fork():
                    print(send(server.address, {"X": 5}))
                    sys.exit()
                assert os.wait()[1] == 0
                print(send(server.address, {"X": 6}), "torch" in sys.modules)
    """
    assert run_script(tmp_path, source).splitlines() == [
        "[{'X': 10}, {'X': 20}] {'X': 30}",
        "{'X': 40}",
        "{'X': 50}",
        "{'X': 60} False",
    ]


# The port


async def test_a_wrong_token_a_busy_port_and_the_wrong_kind_of_server_say_what_to_do():
    async with listen_and_serve(ANY, scale, token="secret\r\n") as server, asyncluster.Master(0) as master:
        with pytest.raises(asyncluster.AuthenticationError, match="pass the same token="):
            await send(server.address, {"X": 1})
        assert await send(f" tcp://{server.address}\n", {"X": 1}, token="\ufeffsecret") == {"X": 10}
        with pytest.raises(asyncluster.NotConnectedError, match="a master or a worker has that port"):
            await send(master.address)
        with pytest.raises(asyncluster.ResourceError, match="choose another"):
            async with listen_and_serve(server.address, scale):
                pass
        with pytest.raises(asyncluster.ResourceError, match="choose another"):
            await asyncio.to_thread(blocking.listen_and_serve(server.address, scale).__enter__)


async def test_ipv6_works():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    async with listen_and_serve("[::1]:0", scale) as server:
        assert server.address.startswith("[::1]:") and await send(server.address, {"X": 1}) == {"X": 10}


async def test_a_silent_port_is_an_error(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(TimeoutError, match="nothing was sent"):
            await send(address, timeout=0.05)
        monkeypatch.setattr(_connections, "GREETING_SECONDS", 0.05)
        with pytest.raises(asyncluster.NotConnectedError, match="no answer came"):
            await send(address)


def test_garbage_and_silence_cost_that_connection_alone(monkeypatch):
    def is_dropped(sock, data):
        with sock, contextlib.suppress(ConnectionResetError):
            sock.settimeout(20)
            sock.sendall(data)
            while sock.recv(4096):
                pass
        return True

    with training("w", face=blocking.listen_and_serve) as server:
        address = parse_address(server.address)
        blocking.send(server.address)
        huge = frames.encode((b"\xff" * 8,))[1:]
        for data in [b"\xc1", huge, frames.encode((99, 1)), frames.encode(("Send", ("x",), 1))]:
            dialling = dial(address, find_credentials(), Target(_protocol.ROUTE), None)
            assert is_dropped(io_thread.block(dialling)[0], data)
        monkeypatch.setattr(sockets, "HANDSHAKE_SECONDS", 0.05)
        for data in [b"", b"ASYNC", b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"]:
            assert is_dropped(socket.create_connection(address), data)
        assert blocking.send(server.address, {"w": ONES})["w"][0] == -1


@pytest.mark.parametrize(
    ("options", "kind", "text"),
    [
        ({}, TypeError, "needs a function, or both"),
        ({"function": {"w": ONES}}, TypeError, "did you mean params="),
        ({"function": scale, "fan_in": 2}, TypeError, "without a function"),
        ({"params": {}, "optimizer": SGD}, ValueError, "params is empty"),
        ({"params": [ONES], "optimizer": SGD}, TypeError, "params must be a dict"),
        ({"params": {"w": 1.0}, "optimizer": SGD}, TypeError, "'w' must be an array"),
        ({"params": {"w": ONES}, "optimizer": SGD([])}, TypeError, "must be a function that makes one"),
        ({"params": {"w": ONES}, "optimizer": len}, TypeError, r"a step\(\) method"),
        ({"params": {"w": ONES}, "optimizer": SGD, "fan_in": 0}, ValueError, "fan_in must be at least 1"),
    ],
)
def test_bad_options_are_refused_at_once(options, kind, text):
    with pytest.raises(kind, match=text):
        listen_and_serve(ANY, **options)
