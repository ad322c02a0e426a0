"""``asyncluster run`` on a real two-node Slurm. Needs root, iproute2, munge and Slurm."""

import json
import os
import re
import shlex
import sys

import psutil
import pytest
from slurm_site import ADDRESSES, Slurm
from support import ASYNCLUSTER, ROOT, eventually, read_until, run, started, write
from terminals import terminal

from asyncluster import sync
from asyncluster._wire import http, tokens

pytestmark = pytest.mark.timeout(120)

RUN = [*ASYNCLUSTER, "run"]

SCRIPT = """
    import json, os, socket, subprocess, sys
    from asyncluster import sync

    @sync.remote_class
    class Actor:
        def place(self):
            return socket.gethostname(), os.environ["CUDA_VISIBLE_DEVICES"]

        def ask(self, other):
            return other.place()

        def start_a_child(self):
            self.child = subprocess.Popen(["sleep", "600"], start_new_session=True)

    client = sync.connect()
    workers = sorted([w.hostname, w.total_cpus, w.total_gpus] for w in client.status().workers)
    first, second = (Actor.options(n_gpu=workers[0][2])() for _ in workers)
    first.start_a_child(), second.start_a_child()
    places = sorted([first.ask(second), second.ask(first)])
    print("report", json.dumps({"workers": workers, "places": places}), flush=True)
    sys.exit(int(sys.argv[1] if sys.argv[1:] else input()))
"""


@pytest.fixture
def slurm(tmp_path_factory):
    with Slurm(tmp_path_factory.mktemp("slurm")).running() as site:
        yield site
        eventually(site.is_idle, otherwise=site.log)
        eventually(lambda: not site.leftovers(), seconds=5, otherwise=site.leftovers)
        assert not list(tokens.default_token_path().parent.glob("slurm-*"))


def report(printed):
    return json.loads(re.search(r"report (.*)", printed)[1])


def test_actors_land_on_both_nodes_with_the_jobs_cpus_and_gpus_and_srun_gives_the_exit_code(slurm, tmp_path):
    script = write(tmp_path / "main.py", SCRIPT)
    done = run(slurm.on("login", "srun", "-N2", "-c2", "--gres=gpu:1", *RUN, script, 7), check=False)
    assert done.returncode == 7, done.stderr
    assert report(done.stdout) == {
        "workers": [["n1", 2, 1], ["n2", 2, 1]],
        "places": [["n1", "0"], ["n2", "0"]],
    }


@pytest.mark.timeout(180)
def test_a_gang_trains_on_both_nodes(slurm, tmp_path):
    source = (ROOT / "examples/ddp.py").read_text().replace('store="ddp-store"', "")
    source += "        print(*(each.worker for each in sync.connect().status().actors))\n"
    command = "srun", "-N2", *RUN, "--store", tmp_path / "store", write(tmp_path / "main.py", source)
    *_, trained, workers = run(slurm.on("login", *command), timeout=170).stdout.splitlines()
    assert trained == "from step 0 to 500" and sorted(each[:2] for each in workers.split()) == ["n1", "n2"]


def output_up_to_report(job):
    seen = ""
    for line in job.stdout:
        seen += line
        if line.startswith("report"):
            break
    return seen


def test_two_jobs_share_the_nodes_and_show_the_token_nowhere(slurm, tmp_path):
    command = slurm.on("login", "srun", "-N2", "--gres=gpu:1", *RUN, write(tmp_path / "main.py", SCRIPT))
    with started(command) as first, started(command) as second:
        jobs = first, second
        lines = list(map(output_up_to_report, jobs))
        reports = list(map(report, lines))
        assert [each["workers"] for each in reports] == [[["n1", 1, 1], ["n2", 1, 1]]] * 2
        assert sorted(gpu for each in reports for _, gpu in each["places"]) == ["0", "0", "1", "1"]
        address = re.search(rf"{ADDRESSES['n1']}:\d+", lines[0])[0]
        assert "0 of 2 CPUs vacant" in slurm.ask(*ASYNCLUSTER, "status", "--address", address)
        seen = [
            *lines,
            slurm.log(),
            *(part for pid in slurm.leftovers() for part in psutil.Process(pid).cmdline()),
        ]
        for code, job in enumerate(jobs):
            seen.append(job.communicate(f"{code}\n")[0])
            assert job.returncode == code
    token = tokens.find_token()
    assert not [text for text in seen if token in text or http.view_token(token) in text]


def test_scancel_leaves_nothing(slurm, tmp_path):
    with started(slurm.on("login", "srun", "-N2", *RUN, write(tmp_path / "main.py", SCRIPT))) as job:
        read_until(job, "report")
        slurm.ask("scancel", "1")
        assert job.wait(20) == 143  # well before Slurm's SIGKILL, which would make it 137


def test_the_error_names_the_node_that_did_not_join(slurm):
    only_on_n1 = ["sh", "-c", '[ "$SLURMD_NODENAME" = n2 ] || exec "$@"', "sh"]
    done = run(
        slurm.on("login", "srun", "-N2", *only_on_n1, *RUN, "--join-timeout", 1, os.devnull), check=False
    )
    assert done.returncode == 1 and "Error: n2 did not join within 1 s" in done.stderr


def test_the_example_batch_script_runs(slurm, tmp_path):
    path = {"PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])}
    script = write(tmp_path / "main.py", SCRIPT)
    slurm.ask("sbatch", ROOT / "deploy/slurm/example.sbatch", script, 0, cwd=tmp_path, env=path)
    eventually(
        lambda: "COMPLETED" in slurm.ask("scontrol", "show", "job", "1"), seconds=50, otherwise=slurm.log
    )
    assert report((tmp_path / "slurm-1.out").read_text()) == {
        "workers": [["n1", 2, 0], ["n2", 2, 0]],
        "places": [["n1", ""], ["n2", ""]],
    }


def test_a_batch_script_without_srun_gets_one_node_and_is_told(slurm, tmp_path):
    command = " ".join([*RUN, os.devnull])
    slurm.ask("sbatch", "-N2", "--wrap", command, cwd=tmp_path)
    eventually(
        lambda: "COMPLETED" in slurm.ask("scontrol", "show", "job", "1"), seconds=50, otherwise=slurm.log
    )
    printed = (tmp_path / "slurm-1.out").read_text()
    assert "put srun in front" in printed and "has 1 worker, 1 CPUs and 0 GPUs" in printed


DURABLE = """
    import multiprocessing, pathlib, signal, socket, sys, time
    from asyncluster import sync

    @sync.remote_class(max_restarts=1, wait=False)
    class Learner:
        steps = 0

        def step(self, marks):
            with multiprocessing.get_context("fork").Pool(1) as pool:  # which ends its child by SIGTERM
                pool.apply(int)
            (marks / socket.gethostname()).touch()
            while not (marks / "go").exists():
                time.sleep(0.01)
            self.steps += 1

    sync.connect()
    signal.signal(signal.SIGUSR1, lambda *_: print("warned", flush=True))
    calls = [Learner.options(name=name)().step(pathlib.Path(sys.argv[1])) for name in "ab"]
    while True:
        signal.pause()
"""


def test_scancel_lets_busy_actors_on_both_nodes_finish_their_calls_and_checkpoint(slurm, tmp_path):
    command = [*RUN, "--store", tmp_path / "store", write(tmp_path / "main.py", DURABLE), tmp_path]
    with started(slurm.on("login", "srun", "-N2", *command)) as job:
        address = read_until(job, rf"{ADDRESSES['n1']}:\d+")[0]
        eventually(lambda: (tmp_path / "n1").exists() and (tmp_path / "n2").exists())
        status = [*ASYNCLUSTER, "status", "--json", "--address", address]
        (script,) = json.loads(slurm.ask(*status))["clients"]
        slurm.ask("scancel", "--signal=USR1", "1")
        read_until(job, "warned")
        slurm.ask("scancel", "1")
        eventually(lambda: not psutil.pid_exists(script["pid"]))
        # Each node gets its signal from its own slurmd.
        eventually(lambda: [w["draining"] for w in json.loads(slurm.ask(*status))["workers"]] == [True, True])
        (tmp_path / "go").touch()
        assert job.wait(20) == 143 and "warned" not in job.stdout.read()
    with sync.SHA1Store(tmp_path / "store") as store:
        assert [store.get(name) for name in "ab"] == [{"steps": 1}] * 2


def test_in_an_interactive_shell_of_several_tasks_it_runs_alone_and_under_srun_on_all(slurm, tmp_path):
    script = write(
        tmp_path / "main.py",
        "from asyncluster import sync; sync.connect(); sync.remote_function(lambda: 1)()",
    )
    command = shlex.join([*RUN, str(script)])
    with terminal(slurm.on("login", "srun", "-N2", "-n4", "--pty", "bash", "--norc")) as user:
        for prefix, workers in ("", "1 worker"), ("srun --overlap -N2 -n2", "2 workers"):
            user.child.sendline(f"{prefix} {command}; echo code=$?")
            assert f"has {workers}," in user.until("code=0")
        user.finish("exit")
