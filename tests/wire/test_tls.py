import asyncio
import contextlib
import os
import shutil
import signal
import ssl
import stat
import threading

import numpy as np
import pytest
import requests
from actors import Probe
from cryptography import x509
from durable import ExactDiary, crash
from relays import relayed
from support import ASYNCLUSTER, master_process, read_until, run, run_script, worker_process

import asyncluster
from asyncluster import AuthenticationError, Group, Master, sync
from asyncluster._wire import handshake, sockets, tls
from asyncluster._wire.addresses import parse_address
from asyncluster._wire.dialling import Target, dial
from asyncluster._wire.shm import files
from asyncluster._wire.tokens import Credentials
from asyncluster.cli.certificates import make_files
from asyncluster.paramserver import listen_and_serve, send
from asyncluster.paramserver._protocol import ROUTE


def make_folder(path, days=90):
    path.mkdir()
    for name, data in make_files(["127.0.0.1"], days).items():
        (path / name).write_bytes(data)
    return path


@pytest.fixture
def folder(tmp_path):
    return make_folder(tmp_path / "tls é")


@pytest.mark.parametrize("shared_memory", ["0", "1024"])
async def test_everything_works_through_tls(folder, monkeypatch, shared_memory):
    monkeypatch.setenv(files.LIMIT_VARIABLE, shared_memory)
    array = np.random.default_rng(0).random(3 << 20)
    async with asyncluster.LocalCluster(4, tls=folder) as cluster:
        group, diary = await Group([Probe(), Probe()]), ExactDiary()
        assert await asyncio.gather(*map(group[0].add_one, range(2000))) == list(range(1, 2001))
        for _ in range(2):
            assert all((each == array).all() for each in await group.echo(array))
        assert await group[0].run(lambda other: other.write("from an actor"), sync.wrap(diary)) == 1
        await crash(diary)
        assert await diary.entries == ["from an actor"]
        assert (await cluster.client.store.get(await cluster.client.store.add(array)) == array).all()


@contextlib.asynccontextmanager
async def tapped(target, heard, spoil=lambda data: data):
    """Yield the address of a relay to ``target``, which notes all that passes."""

    def tap(data):
        heard.extend(data)
        return spoil(data)

    async with relayed(parse_address(target)) as relay:
        relay.alter_up = relay.alter_down = tap
        yield str(relay.address)


@pytest.mark.parametrize("is_encrypted", [True, False])
async def test_the_network_sees_nothing_of_the_data(folder, is_encrypted):
    heard, options = bytearray(), {"tls": folder if is_encrypted else None}
    async with contextlib.AsyncExitStack() as later:
        async with listen_and_serve("127.0.0.1:0", lambda values: values, **options) as server:
            address = await later.enter_async_context(tapped(server.address, heard))
            secret = np.frombuffer(b"a secret" * 4000, np.uint8)
            assert (await send(address, {"x": secret}, **options))["x"].tobytes() == secret.tobytes()
    assert len(heard) > 64000 and (b"a secret" in heard) != is_encrypted


async def test_altered_bytes_end_the_connection(folder):
    def spoil(data):
        return data[:-1] + bytes([data[-1] ^ 1]) if len(data) > 5000 else data

    async with contextlib.AsyncExitStack() as later:
        async with listen_and_serve("127.0.0.1:0", lambda values: values, tls=folder) as server:
            address = await later.enter_async_context(tapped(server.address, bytearray(), spoil))
            with pytest.raises(asyncluster.NotConnectedError):
                await send(address, {"x": np.zeros(1000)}, tls=folder)


async def test_each_mismatch_is_one_clear_line(folder, tmp_path):
    other, stranger = make_folder(tmp_path / "other"), make_folder(tmp_path / "stranger")
    expired = make_folder(tmp_path / "expired", days=-0.5)
    shutil.copy(folder / tls.AUTHORITY, stranger)  # it trusts the cluster, which does not trust it
    for server, client, text in [
        ({"tls": folder}, {}, "uses TLS and this process does not"),
        ({}, {"tls": folder}, "does not use TLS and this process does"),
        ({"tls": folder}, {"tls": other}, "TLS with the cluster at .* failed .*copies of one folder"),
        ({"tls": folder}, {"tls": stranger}, r"failed \(.*unknown ca"),
        ({"tls": expired}, {"tls": expired}, "certificate has expired"),
        ({"tls": folder}, {"tls": folder, "token": "wrong"}, "different token"),
    ]:
        async with Master(0, **server) as master:
            for attempt in (
                asyncluster.connect(master.address, **client),
                asyncluster.Worker(master.address, **client),
            ):
                with pytest.raises(AuthenticationError, match=text) as raised:
                    async with attempt:
                        pass
                assert "\n" not in str(raised.value)


async def test_a_caller_without_a_certificate_or_with_garbage_costs_only_itself(folder):
    async with Master(0, tls=folder) as master:
        for garbage in None, b"\x16\x03\x01\x00\x05hello", b"GET / HTTP/1.1\r\n\r\n" * 1000:
            reader, writer = await asyncio.open_connection(*parse_address(master.address))
            with contextlib.closing(writer), contextlib.suppress(ssl.SSLError, ConnectionError):
                writer.write(handshake.make_route(None) + handshake.WANTS_TLS)
                await reader.readexactly(handshake.CHALLENGE.size)
                if garbage is None:
                    await writer.start_tls(ssl._create_unverified_context())
                writer.write(garbage or bytes(handshake.NONCE_BYTES))
                assert handshake.MAGIC not in await reader.read()
        async with asyncluster.connect(master.address, tls=folder) as client:
            assert len((await client.status()).clients) == 1


async def test_tls_is_never_dropped_or_ignored_in_silence(folder):
    async with asyncluster.LocalCluster(1, tls=folder):
        async with listen_and_serve("127.0.0.1:0", lambda values: values, token="its own") as server:
            with pytest.raises(AuthenticationError, match="uses TLS"):
                await dial(parse_address(server.address), Credentials("its own"), Target(ROUTE), None)
    async with asyncluster.LocalCluster(1):
        with pytest.raises(ValueError, match="without that tls"):
            await asyncluster.connect(tls=folder)


async def test_a_signal_handler_that_raises_in_a_call_leaves_the_stream_whole(folder, monkeypatch):
    def interrupt(*_):
        raise TimeoutError

    def encrypt_and_be_signalled(cipher, views):
        for records in encrypt(cipher, views):
            if threading.current_thread() is threading.main_thread():
                monkeypatch.undo()
                signal.raise_signal(signal.SIGUSR1)
            yield records

    async with asyncluster.LocalCluster(1, tls=folder):
        actor, encrypt, previous = await Probe(), tls.Cipher.encrypt, signal.signal(signal.SIGUSR1, interrupt)
        try:
            monkeypatch.setattr(tls.Cipher, "encrypt", encrypt_and_be_signalled)
            with pytest.raises(TimeoutError):
                actor.note("interrupted")
        finally:
            signal.signal(signal.SIGUSR1, previous)
        assert await actor.note("next") == 2


def test_a_folder_that_will_not_do_is_named(folder, tmp_path):
    with pytest.raises(AuthenticationError, match=r"ca\.crt: No such file.*asyncluster certificates"):
        Master(tls=tmp_path)
    with pytest.raises(TypeError, match="tls is a folder"):
        Master(tls=True)
    shutil.copy(make_folder(tmp_path / "other") / tls.KEY, folder)
    with pytest.raises(AuthenticationError, match="do not match"):
        Master(tls=folder)


@pytest.mark.system
def test_the_commands_make_a_folder_and_serve_https_with_it(tmp_path):
    folder = tmp_path / "my tls"
    assert "export ASYNCLUSTER_TLS='" in run([*ASYNCLUSTER, "certificates", folder]).stdout
    assert stat.S_IMODE(os.stat(folder / tls.KEY).st_mode) == 0o600
    assert "is left alone" in run([*ASYNCLUSTER, "certificates", folder], check=False).stderr
    with master_process("--tls", folder, "--monitor-port", 0) as master:
        dashboard, verify = read_until(master, r"Dashboard: +(\S+)")[1], str(folder / tls.AUTHORITY)
        with worker_process(master.address, "--cpu-num", 1, env={"ASYNCLUSTER_TLS": str(folder)}):
            with sync.connect(master.address, tls=folder, echo=False) as client:
                actor = sync.wrap(Probe)()
                actor.run(print, "over https")
                log_url = sync.info(actor).log_url
                assert log_url.startswith("https://") and client.dashboard_url == dashboard
                with contextlib.closing(
                    sockets.socket.create_connection(parse_address(log_url.split("/")[2]))
                ):
                    assert requests.get(log_url, verify=verify).json()["log"] == "over https\n"
                assert requests.get(dashboard, verify=verify).ok
                with pytest.raises(requests.ConnectionError):
                    requests.get(dashboard.replace("https", "http"))
                logs = run(
                    [
                        *ASYNCLUSTER,
                        "logs",
                        sync.info(actor).job_id,
                        "--address",
                        master.address,
                        "--tls",
                        folder,
                    ]
                )
                assert logs.stdout == "over https\n"


def test_a_scripts_own_cluster_and_its_children_use_the_variable(folder, tmp_path):
    source = """
        import multiprocessing
        from asyncluster import sync

        @sync.remote_class
        class Actor:
            word = "encrypted"

        def child(actor):
            print(actor.word)

        if __name__ == "__main__":
            with sync.connect() as client:
                process = multiprocessing.get_context("spawn").Process(target=child, args=[Actor()])
                process.start()
                process.join()
                print(client.monitor_url[:6])
    """
    assert run_script(tmp_path, source, env={"ASYNCLUSTER_TLS": str(folder)}) == "encrypted\nhttps:\n"


async def test_listening_beyond_loopback_without_tls_says_so_once(folder, caplog, monkeypatch):
    monkeypatch.setattr(sockets, "_warned", set())
    async with Master(0), Master(0, host="0.0.0.0", tls=folder):
        assert not caplog.records
    async with Master(0, host="0.0.0.0"), listen_and_serve("0.0.0.0:0", lambda values: values):
        assert len(caplog.records) == 1 and "without TLS" in caplog.text


def test_default_certificates_suit_apple_and_their_expiry_is_warned_of(tmp_path, caplog):
    run([*ASYNCLUSTER, "certificates", tmp_path / "new"])
    for name in "ca.crt", "tls.crt":
        made = x509.load_pem_x509_certificate((tmp_path / "new" / name).read_bytes())
        assert 800 < (made.not_valid_after_utc - made.not_valid_before_utc).days < 825
    for folder, warnings in (tmp_path / "new", 0), (make_folder(tmp_path / "old", days=5), 1):
        with sync.LocalCluster(1, tls=folder):
            assert caplog.text.count("certificate expires within 5 days") == warnings
