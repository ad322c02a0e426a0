import dataclasses
import json
import re
import shlex
import signal
import sys

import psutil
import pytest
from actors import BlockingProbe
from support import (
    ASYNCLUSTER,
    ROOT,
    descendants,
    eventually,
    is_running,
    master_process,
    read_until,
    run,
    started,
    worker_process,
)

from asyncluster import ActorDiedError, sync


def test_the_first_example_runs_against_a_master_and_two_workers():
    with started([*ASYNCLUSTER, "master", "--port", 0]) as master:
        join = shlex.split(read_until(master, "Join a worker: +asyncluster (.*)")[1])
        with (
            started([*ASYNCLUSTER, *join]) as first,
            started([*ASYNCLUSTER, *join, "--cpu-num", 3]) as second,
        ):
            read_until(first, "has joined")
            read_until(second, "has joined")
            environment = {"ASYNCLUSTER_ADDRESS": f"tcp://{join[-1]}\n"}
            assert run([sys.executable, ROOT / "examples/add_one.py"], env=environment).stdout == "2\n"
            assert "The set's area comes to 1.51" in run([*ASYNCLUSTER, "demo"], env=environment).stdout
            run([*ASYNCLUSTER, "stop"], env=environment)
            assert [process.wait(20) for process in (master, first, second)] == [0, 0, 0]


def test_status_shows_the_snapshot_and_keeps_names_as_text():
    with (
        master_process("--cpu-num", 2, "--resources", "a=1,b=2", "--gpus", "0") as master,
        sync.connect(master.address) as client,
    ):
        actor = BlockingProbe.options(name="[red]\x1b[2J:smile:")()
        as_json = json.loads(run([*ASYNCLUSTER, "status", "--json", "--address", master.address]).stdout)
        assert as_json == json.loads(json.dumps(dataclasses.asdict(client.status())))
        table = run([*ASYNCLUSTER, "status", "--address", master.address]).stdout
        assert "1 of 2 CPUs vacant" in table and "a 1/1, b 2/2" in table
        assert re.search(rf"Probe +\[red\]\\x1b\[2J:smile: +alive .* {actor.pid()} ", table)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("target", ["master", "worker"])
def test_a_signal_shuts_down_cleanly(tmp_path, target, number):
    with master_process() as master, worker_process(master.address, "--log-dir", tmp_path) as worker:
        with sync.connect(master.address):
            actor = BlockingProbe()
            actor.run(lambda: __import__("atexit").register(print, "ended gracefully") and None)
            everything = descendants(worker.pid)
            {"master": master, "worker": worker}[target].send_signal(number)
            assert worker.wait(20) == 0 and worker.stdout.read() == ""
            assert not any(map(is_running, everything))
            assert [log.read_text() for log in tmp_path.glob("*.log")] == ["ended gracefully\n"]
            with pytest.raises(
                ActorDiedError, match="cluster was stopped" if target == "master" else "its worker"
            ):
                actor.add_one(1)
        assert target == "worker" or master.wait(20) == 0


def test_stop_ends_only_the_cluster_that_it_names(tmp_path):
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfown token\r\n")
    flags = ["--token-file", tmp_path / "token"]
    assert run([*ASYNCLUSTER, "token", *flags]).stdout == "own token\n"
    with master_process("--cpu-num", 1) as other:
        command = [*ASYNCLUSTER, "master", "--port", 0, "--cpu-num", 1, "--detach", *flags]
        announced = run(command, env={"TMPDIR": str(tmp_path)}).stdout
        master = psutil.Process(int(re.search(r"as pid (\d+)", announced)[1]))
        try:
            everything = [master, *descendants(master.pid)]
            stop = shlex.split(re.search("Stop it: +asyncluster (.*)", announced)[1])
            assert "different token" in run([*ASYNCLUSTER, *stop[:3]], check=False).stderr
            run([*ASYNCLUSTER, *stop])
            eventually(lambda: not any(map(is_running, everything)))
        finally:
            if is_running(master):
                master.kill()
        with sync.connect(other.address, token=run([*ASYNCLUSTER, "token"]).stdout):
            assert BlockingProbe().add_one(1) == 2


def test_mistakes_give_one_line_and_no_traceback():
    with master_process() as master:
        port = master.address.split(":")[1]
        for arguments, text in [
            (["master", "--port", port], "already in use"),
            (["master", "--port", port, "--detach"], "already in use"),
            (["master", "--gpus", "0"], "add --cpu-num"),
            (["worker", "--address", master.address, "--resources", "licence"], "write NAME=AMOUNT"),
            (["worker", "--address", master.address, "--gpus", "first"], "device numbers or UUIDs"),
            (
                ["worker", "--address", master.address, "--token-file", "absent"],
                "cannot read the token file absent",
            ),
            (["worker", "--address", master.address, "--log-dir", __file__], "a folder that can be written"),
            (
                ["worker", "--address", master.address, "--preload", "absent"],
                "server: cannot preload 'absent'",
            ),
            (["status", "--address", "8010"], "write HOST:PORT"),
            (["demo", "--address", master.address], "no vacant CPU"),
            (["stop"], "say which cluster"),
        ]:
            done = run([*ASYNCLUSTER, *arguments], check=False)
            assert done.returncode and "Traceback" not in done.stderr and text in done.stderr.splitlines()[-1]
