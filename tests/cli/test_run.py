"""``asyncluster run`` alone, and as tasks that are given srun's variables. tests/system has a real Slurm."""

import asyncio
import contextlib
import json
import os
import pty
import signal
import subprocess

import psutil
import pytest
from click.testing import CliRunner
from support import ASYNCLUSTER, descendants, eventually, is_running, read_until, run, soon, started, write

from asyncluster import sync
from asyncluster._wire import http, tokens
from asyncluster.cli import main
from asyncluster.cli.script import Script

RUN = [*ASYNCLUSTER, "run"]


@pytest.mark.system
def test_a_laptops_script_runs_unchanged_with_its_arguments_input_and_exit_code(tmp_path):
    source = """
        import os, sys
        from asyncluster import sync

        @sync.remote_class(n_cpu=1000)
        class Greedy:
            def echo(self, value):
                return value

        with sync.connect() as client:
            print(sys.argv[1:], input(), client.status().workers[0].pid == os.getppid())
            print(Greedy().echo(client.store.get(client.store.add([1]))), "ASYNCLUSTER_TOKEN" in os.environ)
        sys.exit(7)
    """
    script = write(tmp_path / "my script.py", source)
    elsewhere = {"ASYNCLUSTER_ADDRESS": "127.0.0.1:1"}
    done = run([*RUN, script, "-m", "--help", "--", "a b"], input="typed\n", env=elsewhere, check=False)
    assert done.stdout == "['-m', '--help', '--', 'a b'] typed True\n[1] False\n", done.stderr
    assert done.returncode == 7
    assert "has 1 worker" in done.stderr and "Dashboard: http://127.0.0.1:" in done.stderr
    assert "token" not in done.stderr


def test_a_module_gets_the_cluster_that_the_flags_describe(tmp_path):
    source = """
        import asyncluster
        from asyncluster import sync

        with sync.connect() as client:
            (worker,) = client.status().workers
            print(worker.total_cpus, worker.resources)
            client.store.add({"step": 1}, name="kept")
            try:
                sync.remote_class(dict, n_cpu=4)().keys()
            except asyncluster.ResourceError as error:
                print(error)
    """
    write(tmp_path / "package/train.py", source)
    flags = ["--cpu-num", 3, "--resources", "licence=2", "--store", "store", "--token-file", "token"]
    write(tmp_path / "token", "not the usual one")
    printed = run([*RUN, *flags, "-m", "package.train"], cwd=tmp_path).stdout
    assert printed.startswith("3.0 {'licence': 2.0}\n") and "can never be placed" in printed
    with sync.SHA1Store(tmp_path / "store") as store:
        assert store.get("kept") == {"step": 1}


COUNTING = """
    import signal
    from asyncluster import sync

    @sync.remote_class(name="counter", max_restarts=1)
    class Counter:
        count = 0

    sync.connect()
    counter = Counter()
    counter.count = 41
    print("ready")
    signal.pause()
"""


@pytest.mark.system
def test_sigterm_ends_the_script_and_drains_the_worker_into_the_store(tmp_path):
    with started([*RUN, "--store", tmp_path / "store", write(tmp_path / "main.py", COUNTING)]) as process:
        read_until(process, "ready")
        below = descendants(process.pid)
        process.terminate()
        assert process.wait(30) == 128 + signal.SIGTERM
        assert not any(map(is_running, below))
    with sync.SHA1Store(tmp_path / "store") as store:
        assert store.get("counter") == {"count": 41}


def test_the_script_gets_each_signal_once_and_does_not_outlive_a_killed_run(tmp_path):
    source = """
        import signal
        numbers = [signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2]
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        print("ready")
        while True:
            print("got", signal.sigwait(numbers).name)
    """
    with started([*RUN, write(tmp_path / "main.py", source)], start_new_session=True) as process:
        read_until(process, "ready")
        # The process that tells `run` which signals the script got too starts just after the script.
        children = psutil.Process(process.pid).children
        eventually(lambda: any("sigpending" in " ".join(child.cmdline()) for child in children()))
        # A second copy of the first signal of a pair would come before the other.
        for to_all, to_one in [(signal.SIGINT, signal.SIGUSR1), (signal.SIGHUP, signal.SIGUSR2)]:
            os.killpg(process.pid, to_all)
            assert process.stdout.readline() == f"got {to_all.name}\n"
            process.send_signal(to_one)
            assert process.stdout.readline() == f"got {to_one.name}\n"
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == "got SIGINT\n"
        below = descendants(process.pid)
        process.kill()
        eventually(lambda: not any(map(is_running, below)), otherwise=lambda: below)


async def test_a_signal_that_the_loop_reports_twice_reaches_the_script_once(tmp_path):
    source = """
        import signal, sys
        numbers = [signal.SIGINT, signal.SIGUSR1]
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        with open(sys.argv[1], "a", buffering=1) as heard:
            print("ready", file=heard)
            while signal.sigwait(numbers) == signal.SIGINT:
                print("interrupted", file=heard)
    """
    heard = write(tmp_path / "heard", "")
    script = Script([str(write(tmp_path / "main.py", source)), str(heard)], {})
    await soon(heard.read_text)
    for pid in script.pid, script._sentinel.pid:  # as a terminal does
        os.kill(pid, signal.SIGINT)
    await soon(lambda: "interrupted" in heard.read_text())
    for number in signal.SIGINT, signal.SIGINT, signal.SIGUSR1:
        script.pass_on(number)
    assert await asyncio.wait_for(script.wait(), 20) == 0
    assert heard.read_text() == "ready\ninterrupted\n"


def test_only_a_terminal_is_shown_the_view_token():
    ours, theirs = pty.openpty()
    with open(ours) as terminal, open(theirs) as screen:
        subprocess.run([*RUN, os.devnull], stderr=screen, check=True)
        assert terminal.readline().endswith(f"/?token={http.view_token(tokens.find_token())}\n")


@pytest.fixture
def srun(tmp_path):
    """Starts tasks of a two-node step. Its `scontrol` knows the first node's address."""
    write(tmp_path / "bin/scontrol", "#!/bin/sh\necho NodeAddr=127.0.0.1 NodeHostName=x").chmod(0o755)
    with contextlib.ExitStack() as stack:

        def start(rank, *arguments, **more):
            variables = {
                "PATH": str(tmp_path / "bin"),
                "SLURM_JOB_ID": "5",
                "SLURM_STEP_ID": "0",
                "SLURM_STEP_NODELIST": "n[0-1]",
                "SLURM_STEP_NUM_NODES": "2",
                "SLURM_STEP_NUM_TASKS": "2",
                "SLURM_CPUS_ON_NODE": "1",
                "SLURM_PROCID": str(rank),
                "SLURMD_NODENAME": f"n{rank}",
            }
            return stack.enter_context(started([*RUN, *arguments], env=variables | more))

        yield start
    assert not list(tokens.default_token_path().parent.glob("slurm-*"))


def outcome(process):
    return process.stdout.read(), process.wait()


@pytest.mark.system
def test_tasks_form_one_cluster_with_what_each_was_given(srun, tmp_path):
    source = """
        import json, sys
        from asyncluster import sync
        print(json.dumps(sorted([w.total_cpus, w.total_gpus] for w in sync.connect().status().workers)))
        sys.exit(3)
    """
    script = write(tmp_path / "main.py", source)
    second, first = srun(1, script, CUDA_VISIBLE_DEVICES="2,3"), srun(0, script)
    printed, code = outcome(first)
    assert (json.loads(printed.splitlines()[-1]), code) == ([[1, 0], [1, 2]], 3)
    assert outcome(second) == ("", 0)


@pytest.mark.system
def test_a_task_that_cannot_start_ends_the_others_wait(srun):
    for culprit, arguments, reason in [
        (0, ["absent.py"], "there is no script 'absent.py'"),
        (1, ["--preload", "no_such_module", os.devnull], "cannot preload 'no_such_module'"),
    ]:
        tasks = [srun(rank, *(arguments if rank == culprit else [os.devnull])) for rank in (0, 1)]
        printed, code = outcome(tasks[1 - culprit])
        assert code == 1 and f"Error: n{culprit} could not start: " in printed and reason in printed
        assert tasks[culprit].wait() == 1


@pytest.mark.parametrize(
    ("rank", "variables", "expected"),
    [
        (0, {"PATH": ""}, "the nodes of n[0-1] other than n0 did not join"),
        (1, {}, "n1 heard nothing from the first task within 0.1 s"),
        (0, {"SLURM_STEP_NUM_TASKS": "4"}, "use --ntasks-per-node=1"),
    ],
)
def test_a_step_that_cannot_form_says_why(srun, rank, variables, expected):
    printed, code = outcome(srun(rank, "--host", "127.0.0.1", "--join-timeout", 0.1, os.devnull, **variables))
    assert code == 1 and expected in printed and printed.count("\n") == 1


@pytest.mark.parametrize("host", ["-oProxyCommand=x", "a;b", "$(id)", "`id`", "me@-x", "a|b", "%h", ","])
def test_a_host_name_is_never_an_option_or_for_a_shell(host):
    done = CliRunner().invoke(main, ["run", f"--ssh={host}", "script.py"])
    assert done.exit_code == 2 and "Invalid value for '--ssh'" in done.stderr


def test_beside_a_running_cluster_it_points_to_submit(tmp_path):
    script = write(tmp_path / "main.py", "print('ran')")
    done = run([*ASYNCLUSTER, "run", script], env={"ASYNCLUSTER_ADDRESS": "127.0.0.1:1"})
    assert done.stdout == "ran\n" and "`asyncluster submit` uses the one at 127.0.0.1:1" in done.stderr
    assert (
        "asyncluster submit" in CliRunner().invoke(main, ["run", "--address=127.0.0.1:1", str(script)]).stderr
    )
