"""Several hosts on one machine, in namespaces. Needs root, iproute2, nftables and util-linux."""

import contextlib
import shutil
import sys

import pytest
from lan import Lan
from support import (
    ASYNCLUSTER,
    ROOT,
    eventually,
    is_running,
    master_process,
    read_until,
    run,
    started,
    worker_process,
    write,
)

pytestmark = pytest.mark.timeout(120)

ADDRESSES = {"master": "10.77.0.1", "worker": "10.77.0.2", "client": "10.77.0.3", "other": "10.77.0.4"}
SECONDS_TO_NOTICE = 15


@pytest.fixture
def hosts():
    """A command prefix for each host. They share a bridge, and have no route to anywhere else."""
    addresses = {"switch": "10.77.0.254", **ADDRESSES}
    with Lan(addresses).running() as lan:
        yield {host: lan.on(host) for host in addresses}


def cut(hosts, host, *others):
    rules = "; ".join(f"ip saddr {ADDRESSES[other]} drop" for other in others)
    run(
        [
            *hosts[host],
            "nft",
            f"table ip cut {{ chain in {{ type filter hook input priority 0; {rules}; }}; }}",
        ]
    )


CALLER = """
    import asyncio, sys, time
    import numpy as np
    import asyncluster

    @asyncluster.remote_class
    class Actor:
        def sleep(self, seconds, ballast=None):
            time.sleep(seconds)
            return "answered"

    async def main():
        await asyncluster.connect(sys.argv[1])
        busy, idle = await Actor(), await Actor()
        calls = [busy.sleep(300), busy.sleep(0, np.zeros(50 << 20, "B"))]
        input("ready\\n")
        began = time.monotonic()
        errors = await asyncio.gather(*calls, idle.sleep(0), return_exceptions=True)
        print("after", time.monotonic() - began, *{type(error).__name__ for error in errors}, errors[0])
        input()
        print("healed", await idle.sleep(0))

    asyncluster.run(main())
"""


@contextlib.contextmanager
def busy_cluster(hosts, folder, *flags):
    with master_process("--host", "0.0.0.0", *flags, prefix=hosts["master"]) as master:
        assert master.address.startswith(ADDRESSES["master"])
        with worker_process(master.address, "--cpu-num", 2, prefix=hosts["worker"]) as worker:
            script = write(folder / "caller.py", CALLER)
            with started([*hosts["client"], sys.executable, script, master.address]) as client:
                read_until(client, "ready")
                yield master, worker, client


def go_on(client):
    client.stdin.write("\n")
    client.stdin.flush()


def test_a_worker_cut_off_from_the_caller_alone_fails_its_calls_and_can_be_called_again(hosts, tmp_path):
    with busy_cluster(hosts, tmp_path) as (_, _, client):
        cut(hosts, "worker", "client")
        go_on(client)
        seconds = read_until(
            client, r"after (\S+) ActorDiedError actor Actor .* cannot be reached at 10.77.0.2"
        )[1]
        assert float(seconds) < SECONDS_TO_NOTICE
        run([*hosts["worker"], "nft", "delete table ip cut"])
        go_on(client)
        read_until(client, "healed answered")


def test_a_worker_that_vanishes_fails_its_calls_and_ends_itself(hosts, tmp_path):
    with busy_cluster(hosts, tmp_path, "--master-timeout", 1) as (_, worker, client):
        run([*hosts["switch"], "ip", "link", "set", "to-worker", "nomaster"])
        go_on(client)
        assert float(read_until(client, r"after (\S+) ActorDiedError actor")[1]) < SECONDS_TO_NOTICE
        assert worker.wait(30) == 1 and "lost the master" in worker.stdout.read()


def test_a_client_that_vanishes_loses_its_actors_and_is_told(hosts, tmp_path):
    with busy_cluster(hosts, tmp_path, "--master-timeout", 0) as (master, _, client):
        run([*hosts["switch"], "ip", "link", "set", "to-client", "nomaster"])
        go_on(client)
        assert (
            float(read_until(client, r"after (\S+) NotConnectedError .* lost the master")[1])
            < SECONDS_TO_NOTICE
        )
        status = [*hosts["master"], *ASYNCLUSTER, "status", "--address", master.address]
        eventually(lambda: "2 of 2 CPUs vacant" in run(status).stdout)


DURABLE_CALLER = """
    import asyncio, sys, time
    import asyncluster

    @asyncluster.remote_class(max_restarts=1, checkpoint_every=1, retry_calls=True)
    class Diary:
        def __init__(self):
            self.entries = []

        def write(self, entry):
            self.entries.append(entry)
            return self.entries

    async def main():
        client = await asyncluster.connect(sys.argv[1])
        diary, mortal = await Diary(), await Diary.options(max_restarts=0, checkpoint_every=None)()
        await diary.write("before")
        first = await asyncluster.info(diary)
        input(f"ready {first.pid}\\n")
        began = time.monotonic()
        moved, failed = await asyncio.gather(diary.write("cut off"), mortal.write(0), return_exceptions=True)
        input(f"after {time.monotonic() - began} {moved} {type(failed).__name__}\\n")
        fresh = await Diary.options(resources={"first": 1})()
        print("healed", (await asyncluster.info(fresh)).worker == first.worker, await diary.write("after"))

    asyncluster.run(main())
"""


@pytest.mark.parametrize("cut_from", [["master", "client"], ["master"]], ids=" and ".join)
def test_a_cut_off_workers_calls_fail_or_move_and_it_joins_again_cleanly(hosts, tmp_path, cut_from):
    with contextlib.ExitStack() as stack:
        flags = "--host", "0.0.0.0", "--store", tmp_path / "store"
        address = stack.enter_context(master_process(*flags, prefix=hosts["master"])).address
        flags = "--cpu-num", 2, "--resources", "first=1"
        worker = stack.enter_context(worker_process(address, *flags, prefix=hosts["worker"]))
        script = write(tmp_path / "caller.py", DURABLE_CALLER)
        client = stack.enter_context(started([*hosts["client"], sys.executable, script, address]))
        old_pid = int(read_until(client, r"ready (\d+)")[1])
        stack.enter_context(worker_process(address, "--cpu-num", 1, prefix=hosts["other"]))
        cut(hosts, "worker", *cut_from)
        cut(hosts, "master", "worker")
        go_on(client)
        # A caller that can still reach the worker gets its answer from an actor that needs no store.
        seconds, failed = read_until(client, r"after (\S+) \['before', 'cut off'\] (\w+)").groups()
        assert float(seconds) < SECONDS_TO_NOTICE
        assert failed == ("ActorDiedError" if "client" in cut_from else "list") and is_running(old_pid)
        for host in "worker", "master":
            run([*hosts[host], "nft", "delete table ip cut"])
        read_until(worker, "joined the master .* again")
        go_on(client)
        read_until(client, r"healed True \['before', 'cut off', 'after'\]")
        assert not is_running(old_pid)


PATIENT_CALLER = """
    import sys
    from asyncluster import sync

    @sync.remote_class(n_cpu=0)
    class Counter:
        count = 0

        def bump(self):
            self.count += 1
            return self.count

    with sync.connect(sys.argv[1]):
        exact = dict(max_restarts=1, retry_calls=True, checkpoint_every=1)
        actors = [Counter(), Counter.options(**exact)(), Counter.options(name="left", detached=True)()]
        input(f"ready {[each.bump() for each in actors]}\\n")
        counts = [each.bump() for each in actors]  # the second waits for the master
        input(f"healed {counts}\\n")
        print("later", [(each.bump(), sync.info(each).restarts) for each in actors])
"""


@pytest.mark.parametrize("deaf", [["master"], ["worker", "client"]], ids=["cannot hear", "is not heard"])
def test_a_master_that_is_cut_off_from_everyone_takes_all_back(hosts, tmp_path, deaf):
    with contextlib.ExitStack() as stack:
        flags = "--host", "0.0.0.0", "--store", tmp_path / "store"
        address = stack.enter_context(master_process(*flags, prefix=hosts["master"])).address
        worker = stack.enter_context(worker_process(address, "--cpu-num", 1, prefix=hosts["worker"]))
        script = write(tmp_path / "caller.py", PATIENT_CALLER)
        client = stack.enter_context(started([*hosts["client"], sys.executable, script, address]))
        read_until(client, r"ready \[1, 1, 1\]")
        for host in deaf:
            cut(hosts, host, *(["worker", "client"] if host == "master" else ["master"]))
        go_on(client)
        for process in worker, client:
            read_until(process, "lost the master")
        for host in deaf:
            run([*hosts[host], "nft", "delete table ip cut"])
        read_until(client, r"healed \[2, 2, 2\]")
        read_until(worker, "joined the master .* again")
        go_on(client)
        read_until(client, r"later \[\(3, 0\), \(3, 0\), \(3, 0\)\]")


def allow_only(prefix, *ports):
    accepted = f"tcp dport {{ {', '.join(map(str, ports))} }} accept;" if ports else ""
    usual = "iif lo accept; ct state established accept;"
    chain = f"type filter hook input priority 0; policy drop; {usual} {accepted}"
    run([*prefix, "nft", f"table inet wall {{ chain in {{ {chain} }}; }}"])


@pytest.mark.timeout(240)
def test_cartpole_trains_with_tls_on_blind_workers_through_the_documented_ports_alone(hosts, tmp_path):
    project, folder = tmp_path / "project", tmp_path / "tls"
    project.mkdir()
    shutil.copy(ROOT / "examples/cartpole.py", project)
    run([*ASYNCLUSTER, "certificates", folder, "--host", ",".join(ADDRESSES.values())])
    allow_only(hosts["master"], 8010, 8011)
    allow_only(hosts["client"])
    blind = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', project]
    with contextlib.ExitStack() as stack:
        flags = "--host", "0.0.0.0", "--monitor-port", 8011, "--store", tmp_path / "store", "--tls", folder
        master = stack.enter_context(master_process(*flags, port=8010, prefix=hosts["master"]))
        for host in "worker", "other":
            allow_only(hosts[host], 8020, 8021)
            flags = "--cpu-num", 1, "--port", 8020, "--log-server-port", 8021, "--tls", folder
            stack.enter_context(worker_process(master.address, *flags, prefix=[*hosts[host], *blind]))
        environment = {"ASYNCLUSTER_ADDRESS": master.address, "ASYNCLUSTER_TLS": str(folder)}
        command = [*hosts["client"], sys.executable, "cartpole.py", "--actors", 2, "--iterations", 3]
        assert "iteration 3" in run(command, env=environment, cwd=project, timeout=200).stdout
        listing = run([*hosts["client"], *ASYNCLUSTER, "store", "ls"], env=environment).stdout
        assert "cartpole" in listing and (project / "cartpole.png").exists()


def test_a_worker_beside_the_master_that_sees_none_of_the_clients_files_gets_them(hosts, tmp_path):
    project = tmp_path / "project"
    write(project / "package/model.py", "def predict(): return open('data/weights.txt').read()")
    write(project / "data/weights.txt", "shipped")
    source = """
        import os, sys
        from asyncluster import sync

        @sync.remote_class
        class Actor:
            def run(self, path):
                from package import model
                return model.predict(), os.path.exists(path)

        with sync.connect(sys.argv[1], files=["data"]):
            print(*Actor().run(os.path.abspath(__file__)))
    """
    script = write(project / "main.py", source)
    blind = [
        *hosts["master"],
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs none "$0" && exec "$@"',
        project,
    ]
    with master_process("--host", "0.0.0.0", "--cpu-num", 1, prefix=blind) as master:
        assert (
            run([*hosts["client"], sys.executable, script, master.address], cwd=project).stdout
            == "shipped False\n"
        )


def test_it_starts_with_no_network_and_a_host_name_that_does_not_resolve():
    setup = 'hostname no-such-host.invalid && ip link set lo up && exec "$@"'
    done = run(["unshare", "--net", "--uts", "sh", "-c", setup, "sh", *ASYNCLUSTER, "demo"])
    assert "on no-such-host.invalid" in done.stdout
