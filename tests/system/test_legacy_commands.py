import json
import os
import re
import socket

import psutil
import pytest
from legacy import Actor
from support import ASYNCLUSTER, eventually, free_port, is_running, run

from asyncluster.compat import parl


@pytest.fixture
def xparl(tmp_path, monkeypatch):
    """Runs the command. ``.processes`` are those that it has left in the background."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))

    def command(*arguments, check=True, **env):
        done = run([*ASYNCLUSTER, "xparl", *arguments], check=check, env={"TMPDIR": str(tmp_path), **env})
        command.processes += [psutil.Process(int(pid)) for pid in re.findall(r"as pid (\d+)", done.stdout)]
        return done.stdout if check else done

    command.processes = []
    yield command
    parl.disconnect()
    for process in filter(is_running, command.processes):
        process.terminate()
    eventually(lambda: not any(map(is_running, command.processes)))


def listening(process):
    return {tuple(each.laddr) for each in process.net_connections() if each.status == psutil.CONN_LISTEN}


def port_with_a_free_monitor_port():
    while True:
        with socket.socket() as probe:
            port = free_port()
            try:
                probe.bind(("127.0.0.1", port + 100))
            except OSError:
                continue
            return port


def test_start_connect_status_and_stop(xparl):
    port, log_port = port_with_a_free_monitor_port(), free_port()
    address, log_range = f"localhost:{port}", f"{log_port}-{log_port}"
    assert f"127.0.0.1:{port + 100}/?token=" in xparl("start", "--port", port, "--cpu_num", 0, "--debug")
    assert listening(xparl.processes[0]) == {("127.0.0.1", port), ("127.0.0.1", port + 100)}
    monitor = parl.ClusterMonitor(address)
    assert monitor.data["workers"] == []
    xparl("connect", "--address", address, "--cpu_num", 2, "--log_server_port_range", log_range)
    parl.connect(address)
    actor = Actor()
    assert actor.add_one(1) == 2
    (jobs,) = monitor.data["client_jobs"].values()
    assert list(jobs.values()) == [f"127.0.0.1:{log_port}"]
    (line,) = re.findall("Cluster .*", xparl("status"))
    assert line == f"Cluster 127.0.0.1:{port} has 1 used cpus, 1 vacant cpus, 0 used gpus, 0 vacant gpus."
    bystander = parl.Master(0)
    below = xparl.processes[1].children(recursive=True)
    assert xparl("stop").count("Stopped") == 2
    assert not any(map(is_running, below))
    eventually(lambda: not any(map(is_running, xparl.processes)))
    assert parl.ClusterMonitor(f"localhost:{bystander.port}").data["total_cpus"] == 0  # it answers
    bystander.exit()
    assert xparl("status") == "No active cluster is found.\n"


def test_start_offers_all_cpus_by_default_and_a_gpu_cluster_none(xparl):
    ports = [free_port(), free_port()]
    logs = ["--log_server_port_range", "20000-30000"]
    xparl("start", "--port", ports[0], "--monitor_port", ports[1], *logs, ASYNCLUSTER_HOST="::1")
    assert {("::1", port) for port in ports} < listening(xparl.processes[0])
    assert 1 <= parl.ClusterMonitor(f"[::1]:{ports[0]}").data["total_cpus"] <= os.cpu_count()
    told = xparl("start", "--port", 0, "--gpu_cluster", "--gpu", "0,1", "--host", "127.0.0.1", *logs)
    data = parl.ClusterMonitor(re.search(r"--address (\S+)", told)[1]).data
    assert (data["total_cpus"], data["total_gpus"]) == (0, 2)


def test_stop_spares_a_process_that_has_inherited_a_dead_one_s_pid(xparl, tmp_path):
    record = tmp_path / "asyncluster/xparl" / socket.gethostname() / f"{os.getpid()}.json"
    record.parent.mkdir(parents=True)
    record.write_text(json.dumps({"pid": os.getpid(), "address": "localhost:1", "monitor_url": None}))
    assert xparl("stop") == "No active cluster is found.\n"
    assert not record.exists()


def test_bad_flags_and_busy_ports_leave_nothing_running(xparl):
    master = parl.Master(0)
    busy = f"{master.port}-{master.port}"
    for text, arguments in [
        ("FIRST-LAST", ["start", "--port", 0, "--log_server_port_range", "9000-8000"]),
        (str(master.port), ["start", "--port", master.port]),
        ("no port from", ["start", "--port", 0, "--log_server_port_range", busy]),
    ]:
        done = xparl(*arguments, check=False)
        assert done.returncode and text in done.stderr and "Traceback" not in done.stderr
    assert not xparl.processes
    master.exit()
