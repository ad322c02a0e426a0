"""``--ssh`` over real sshds."""

import os
import re
import shlex
import signal

import psutil
import pytest
from ssh_site import NODES, SshSite
from support import ASYNCLUSTER, ROOT, eventually, read_until, run, started, write

pytestmark = pytest.mark.timeout(120)

ALL = ",".join(NODES)

SCRIPT = """
    import socket, subprocess, sys
    from asyncluster import sync

    @sync.remote_class
    class Actor:
        def host(self):
            self.child = subprocess.Popen(["sleep", "600"], start_new_session=True)
            return socket.gethostname()

    workers = sync.connect().status().workers
    actors = [Actor.options(on=worker.worker_id)() for worker in workers]
    print("hosts", *sorted(actor.host() for actor in actors), flush=True)
    sys.exit(int(sys.argv[1] if sys.argv[1:] else input()))
"""


@pytest.fixture
def site(tmp_path_factory):
    with SshSite(tmp_path_factory.mktemp("ssh")).running() as running:
        running.script = write(running.folder / "laptop/project/main.py", SCRIPT)
        running.command = lambda *words: running.on("laptop", *ASYNCLUSTER, *words)
        yield running
        eventually(
            lambda: not running.leftovers(), otherwise=lambda: list(map(psutil.Process, running.leftovers()))
        )
        assert not os.listdir(running.folder / "tmp")


def test_the_readmes_command_runs_its_example(site):
    readme = (ROOT / "README.md").read_text()
    write(site.script.with_name("train.py"), re.search(r"```python\n(.*?)```", readme, re.S)[1])
    words = shlex.split(
        re.search(r"many machines.*?```sh\nasyncluster (.*?)\n", readme, re.S)[1], comments=True
    )
    done = run(site.command(*words), cwd=site.script.parent)
    assert done.stdout == "2\n[0, 1, 4, 9, 16, 25, 36, 49, 64, 81]\n"
    assert "has 4 workers" in done.stderr


def test_actors_run_on_every_host_with_tls_a_jump_host_and_a_noisy_login(site):
    site.config.write_text(site.config.read_text() + "Host node3\n  ProxyJump node1\n")
    (site.folder / "node2/.bashrc").write_text("printf 'Welcome\\n\\xff to node2'\n")
    run(site.command("certificates", folder := site.folder / "laptop/tls"))
    done = run(site.command("run", "--ssh", ALL, "--tls", folder, site.script, 7), check=False)
    assert (done.stdout, done.returncode) == ("hosts laptop node1 node2 node3\n", 7), done.stderr


def test_killing_the_launcher_leaves_nothing_and_no_command_line_had_the_token(site):
    with started(site.command("run", "--ssh", ALL, site.script)) as launcher:
        read_until(launcher, "hosts laptop node1 node2 node3")
        token = run(site.command("token")).stdout.strip()
        lines = [" ".join(psutil.Process(pid).cmdline()) for pid in site.leftovers()]
        assert any("ssh_worker" in line for line in lines) and not any(token in line for line in lines)
        assert not list(site.folder.glob("node*/.config"))
        launcher.kill()


def test_each_host_that_fails_is_named_with_its_reason(site):
    (site.folder / "node2/.ssh/authorized_keys").unlink()
    site.config.write_text(site.config.read_text() + "Host node3\n  HostKeyAlias stranger\n")
    done = run(site.command("run", "--ssh", f"{ALL},dead", site.script, 0), check=False)
    assert done.returncode == 1 and not done.stdout and "3 of 4 hosts failed" in done.stderr
    assert re.search(r"^node2: .*Permission denied.*\n.*ssh-copy-id", done.stderr, re.M)
    assert re.search(r"^node3: .*Host key verification failed.*\n.*`ssh node3`", done.stderr, re.M | re.S)
    assert re.search(r"^dead: .*No route to host", done.stderr, re.M)


def test_a_missing_install_and_another_python_are_named(site):
    def failure(python):
        return run(
            site.command("run", "--ssh", "node1", "--ssh-python", python, site.script), check=False
        ).stderr

    assert "node1: asyncluster is not installed for any of: ./no such/python\n" in failure("~/no such/python")
    other = os.environ["OTHER_PYTHON"]
    run([other, "-m", "venv", site.folder / "node1/venv"])
    run([site.folder / "node1/venv/bin/pip", "install", "--quiet", ROOT], timeout=100)
    assert re.search(r"node1: .* is Python 3\.\d+, and the cluster needs 3\.\d+", failure("venv/bin/python"))


def test_a_preload_that_is_missing_there_is_named(site):
    done = run(site.command("master", "--ssh", "node1", "--preload", "nosuch"), check=False)
    assert "Remedy: install that module there, or correct --preload" in done.stderr


def test_a_standing_master_outlives_a_host_and_takes_the_rest_along(site):
    with started(site.command("master", "--ssh", ALL, "--resources", "licence=2")) as master:
        address = read_until(master, r"worker --address (\S+)")[1]
        status = site.command("status", "--address", address)
        assert run(status).stdout.count("licence 2/2") == 3
        worker = next(
            p for p in map(psutil.Process, site.leftovers()) if p.cmdline()[-1].endswith("ssh_worker")
        )
        worker.kill()
        read_until(master, r"the worker on node\d has gone")
        eventually(lambda: run(status).stdout.count("licence 2/2") == 2)
        master.send_signal(signal.SIGINT)
        assert master.wait(20) == 0


def test_after_sigterm_actors_on_the_hosts_leave_a_last_checkpoint(site):
    script = """
    import sys, time
    from asyncluster import sync

    @sync.remote_class(name="counter", max_restarts=1, checkpoint_every=1000, restore=True)
    class Counter:
        count = 0

        def add(self):
            self.count += 1
            return self.count

    (far,) = (worker for worker in sync.connect().status().workers if worker.hostname == "node1")
    counter = Counter.options(on=far.worker_id)()
    print("count", counter.add(), flush=True)
    time.sleep(600)
    """
    command = site.command(
        "run", "--ssh", "node1", "--store", site.folder / "store", write(site.script, script)
    )
    for count in "12":
        with started(command) as launcher:
            assert read_until(launcher, r"count (\d)")[1] == count
            launcher.terminate()
            assert launcher.wait(30) == 128 + signal.SIGTERM
