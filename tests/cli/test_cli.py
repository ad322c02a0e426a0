import asyncio
import ctypes
import dataclasses
import itertools
import json
import os
import re
import shlex
import signal
import sys

import psutil
import pytest
from actors import BlockingProbe, FutureProbe, Gate
from click.testing import CliRunner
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
from asyncluster.cli import main


@pytest.mark.system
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


@pytest.fixture
def quiet_cluster():
    with sync.LocalCluster(2, echo=False) as running:
        yield running


def invoke(cluster, *arguments):
    """Run a command in this process, which spares the time that starting one takes."""
    return CliRunner().invoke(main, [*arguments, "--address", cluster.address], catch_exceptions=False)


def test_logs_finds_an_actor_by_name_or_id_and_follows_it_to_its_end(quiet_cluster):
    earlier = BlockingProbe.options(name="talker")()
    sync.stop(earlier)
    actor = BlockingProbe.options(name="talker")()
    actor.run(os.write, 1, b"one\n\xff two\n")
    job_id = sync.info(actor).job_id
    for job in ("talker", job_id, job_id[:8].upper()):
        assert invoke(quiet_cluster, "logs", job).stdout_bytes == b"one\n\xff two\n"
    assert "no actor is named 'nobody'" in invoke(quiet_cluster, "logs", "nobody").stderr
    actor.run(print, "three")
    with started([*ASYNCLUSTER, "logs", "-f", "-n", 1, "talker", "--address", quiet_cluster.address]) as logs:
        assert logs.stdout.readline() == "three\n"
        actor.run(print, "four")
        assert logs.stdout.readline() == "four\n"
        sync.kill(actor)
        assert logs.stdout.read() == f"talker {job_id[:8]} was killed by kill()\n" and logs.wait(20) == 0
    assert invoke(quiet_cluster, "logs", "talker", "-n", "1").stdout == "four\n"
    assert "has no stack: it was killed" in invoke(quiet_cluster, "stack", "talker").stderr


def test_an_ambiguous_prefix_is_refused_and_an_unplaced_actor_has_no_log():
    with sync.Master(0) as master, sync.connect(master.address):
        actors = [FutureProbe() for _ in range(17)]  # so two of their ids begin alike
        ids = sorted(sync.info(actor).job_id for actor in actors)
        digit = next(first[0] for first, second in itertools.pairwise(ids) if first[0] == second[0])
        assert "give more of the id" in invoke(master, "logs", digit).stderr
        assert invoke(master, "logs", ids[0]).stderr == f"Probe {ids[0][:8]} is pending\n"


def test_stack_shows_a_method_that_holds_the_gil_and_a_call_that_awaits(quiet_cluster, tmp_path, monkeypatch):
    def hog_the_gil(gate):
        gate.mark_reached()
        while True:
            ctypes.PyDLL(None).sleep(600)

    async def wait_in_vain(self):
        await asyncio.Event().wait()

    actor, gate = FutureProbe.options(name="stuck")(), Gate(tmp_path)
    calls = [actor.run_async(wait_in_vain)]
    actor.add_one(1).result()
    with monkeypatch.context() as patch:  # a job that is slow to answer is taken to be in a method
        patch.setattr("asyncluster._worker.inspector._AWAITS_SECONDS", 20)
        shown = invoke(quiet_cluster, "stack", "stuck").stdout
    assert re.search("(?s)1 call awaiting.* in wait_in_vain", shown)
    calls.append(actor.run(hog_the_gil, gate))
    eventually(gate.is_reached)
    assert re.search(r'test_cli.py", line \d+ in hog_the_gil', invoke(quiet_cluster, "stack", "stuck").stdout)
    assert invoke(quiet_cluster, "logs", "stuck").stdout == "" and sync.info(actor).state == "alive"
    sync.kill(actor)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("target", ["master", "worker"])
@pytest.mark.system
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


@pytest.mark.system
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


@pytest.mark.system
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
            (["monitor", "--address", master.address, "--port", port], "already in use"),
            (["stop"], "say which cluster"),
        ]:
            done = run([*ASYNCLUSTER, *arguments], check=False)
            assert done.returncode and "Traceback" not in done.stderr and text in done.stderr.splitlines()[-1]
