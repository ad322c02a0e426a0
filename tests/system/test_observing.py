"""Monitors, commands, scripts and notebooks that each take a process of their own."""

import contextlib
import re
import signal

import requests
from actors import FutureProbe, Gate
from kernels import notebook_kernel
from log_routes import check_two_dropped_actors
from support import ASYNCLUSTER, eventually, master_process, read_until, run_script, started

from asyncluster import sync


def test_a_monitor_in_its_own_process_does_the_same_and_outlasts_its_master():
    with contextlib.ExitStack() as cluster:
        address = cluster.enter_context(sync.Master(0)).address
        cluster.enter_context(sync.Worker(address, 2))
        client = cluster.enter_context(sync.connect(address))
        assert client._inner.monitor_url is client._inner.dashboard_url is None
        with started([*ASYNCLUSTER, "monitor", "--address", address, "--port", 0]) as monitor:
            url, query = read_until(monitor, r"Dashboard: (\S+)/(\?token=\w+)").groups()
            check_two_dropped_actors(client, url)
            cluster.close()
            assert address in requests.get(f"{url}/cluster{query}").json()["message"]
            assert requests.get(f"{url}/metrics{query}").status_code == 503
            assert requests.get(f"{url}/healthz").status_code == 200
            with sync.Master(int(address.split(":")[1])):
                eventually(lambda: requests.get(f"{url}/cluster{query}").json().get("workers") == [])


def test_the_master_command_prints_its_dashboard_and_its_clients_learn_it():
    flags = ["--monitor-port", 0, "--cpu-num", 1, "--log-server-port", 0, "--max-log-bytes", "1MiB"]
    with started([*ASYNCLUSTER, "master", "--port", 0, *flags]) as master:
        address = read_until(master, "ASYNCLUSTER_ADDRESS=(.*)")[1]
        url = read_until(master, r"Dashboard: +(\S+)")[1]
        assert "<title>asyncluster" in requests.get(url).text
        with sync.connect(address) as client:
            assert client._inner.dashboard_url == url


def test_http_costs_nothing_until_used_and_a_forked_child_holds_none_of_its_sockets(tmp_path):
    source = """
        import asyncio, os, sys, psutil, asyncluster

        async def main():
            async with asyncluster.LocalCluster(1) as cluster:
                await asyncluster.remote_class(dict)().get(1)
                assert "aiohttp" not in sys.modules
                reader, writer = await asyncio.open_connection(*cluster.monitor_url[7:].split(":"))
                writer.write(b"GET /healthz HTTP/1.1\\r\\nHost: x\\r\\n\\r\\n")
                assert b"200" in await reader.readline()
                if not os.fork():
                    ports = [each.laddr.port for each in psutil.Process().net_connections("tcp")]
                    os._exit(ports != [writer.get_extra_info("sockname")[1]])
                print(os.wait()[1])
                writer.close()

        asyncluster.run(main())
    """
    assert run_script(tmp_path, source) == "0\n"


def test_status_can_be_watched_and_waits_for_a_lost_master(tmp_path):
    with contextlib.ExitStack() as cluster:
        address = cluster.enter_context(sync.LocalCluster(1)).address
        actor, gate = FutureProbe(), Gate(tmp_path)
        calls = [actor.hold(gate), actor.add_one(1), actor.add_one(2)]
        with started([*ASYNCLUSTER, "status", "--watch", "--address", address]) as watcher:
            read_until(watcher, r"Probe +alive +2 +0 .* hold [\d.]+ s")
            gate.open()
            assert calls[-1].result() == 3
            cluster.close()
            read_until(watcher, "Lost the master")
            watcher.send_signal(signal.SIGINT)
            assert watcher.wait(20) == 0


def test_a_script_that_just_ends_has_shown_its_actors_last_words(tmp_path):
    source = """
        import sys
        from asyncluster import sync

        @sync.remote_class
        class Talker:
            def speak(self):
                print("last words", end="")

        sync.connect(*sys.argv[1:])
        talker = Talker()
        talker.speak()
    """
    with master_process("--cpu-num", 1) as master:
        for arguments in ([], [master.address]):
            assert re.fullmatch(r"\(Talker \w{8}\) last words\n", run_script(tmp_path, source, *arguments))


async def test_output_appears_under_the_cell_that_is_running(tmp_path):
    cells = [
        "import asyncluster\nawait asyncluster.connect()",
        "@asyncluster.remote_class\nclass Talker:\n    def say(self): print('hello')",
        "await Talker().say()\nawait asyncluster.disconnect()",
    ]
    async with notebook_kernel(tmp_path) as (_, kernel):
        for source in cells:
            shown = []  # the hook gets only the messages that belong to this cell
            await kernel.execute_interactive(source, timeout=30, output_hook=shown.append)
        text = "".join(message["content"].get("text", "") for message in shown)
        assert text.startswith("(Talker ") and text.endswith(") hello\n")
