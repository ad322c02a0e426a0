"""Debugging from one host what runs on another."""

import contextlib
import sys
from types import SimpleNamespace

import pytest
from lan import Lan
from support import ASYNCLUSTER, master_process, read_until, run, started, worker_process, write
from terminals import terminal
from traces import read_runs

OPENING = """
    import socket, sys, time
    from asyncluster import sync

    @sync.remote_class
    class Learner:
        def learn(self, batch):
            host = socket.gethostname()
            breakpoint()
            total = sum(batch)
            return total

        def mean(self, batch):
            host = socket.gethostname()
            return sum(batch) / len(batch)
"""


@pytest.fixture
def site(tmp_path):
    with Lan({"head": "10.79.0.1", "far": "10.79.0.2"}).running() as lan, contextlib.ExitStack() as stack:
        master = stack.enter_context(master_process("--host", "0.0.0.0", prefix=lan.on("head")))
        stack.enter_context(worker_process(master.address, "--cpu-num", 2, prefix=lan.on("far")))
        yield SimpleNamespace(
            script=lambda source: lan.on(
                "head", sys.executable, write(tmp_path / "script.py", OPENING + source), master.address
            ),
            command=lambda *words: lan.on("head", *ASYNCLUSTER, *words, "--address", master.address),
        )


def test_a_breakpoint(site, tmp_path):
    script = site.script("""
    sync.connect(sys.argv[1])
    print("result", Learner().learn([1, 2]))
    """)
    with terminal(script, cwd=tmp_path) as user:
        user.prompt()
        assert user.enter("p host") == "'far'"
        while "-> return total" not in user.enter("next"):
            pass
        assert user.enter("p total") == "3"
        assert "result 3" in user.finish("continue")


def test_post_mortem(site, tmp_path):
    script = site.script("""
    sync.connect(sys.argv[1], post_mortem=True)
    try:
        Learner().mean([])
    except ZeroDivisionError:
        print("it was raised")
    """)
    with terminal(script, cwd=tmp_path) as user:
        assert "-> return sum(batch) / len(batch)" in user.prompt()
        assert user.enter("p host, batch") == "('far', [])"
        assert "it was raised" in user.finish("continue")


def test_attaching_to_a_detached_actor_whose_creator_has_gone(site, tmp_path):
    script = """
    sync.connect(sys.argv[1])
    Learner.options(name="learner", detached=True)().mean([1])
    """
    run(site.script(script), cwd=tmp_path)
    script = """
    sync.connect(sys.argv[1])
    print("result", sync.get_actor("learner").learn([3, 4]))
    """
    with (
        started(site.script(script), cwd=tmp_path) as caller,
        terminal(site.command("debug", "learner")) as user,
    ):
        user.prompt()
        assert user.enter("p host, batch") == "('far', [3, 4])"
        assert "def learn(self, batch):" in user.enter("list")
        user.finish("continue")
        read_until(caller, "result 7")


def test_a_profile_names_the_slow_function_and_the_timeline_shows_who_starves(site, tmp_path):
    script = site.script("""
    import select

    def planted():
        end = time.monotonic() + 0.05
        while time.monotonic() < end:
            pass

    @sync.remote_class(name="sampler")
    class Sampler:
        def sample(self):
            planted()
            return [1, 2]

    sync.connect(sys.argv[1])
    sampler, learner = Sampler(), Learner.options(name="learner")()
    learner.mean(sampler.sample())
    with sync.timeline("trace.json"):
        print("running")
        while not select.select([sys.stdin], [], [], 0)[0]:
            learner.mean(sampler.sample())
    """)
    with started(script, cwd=tmp_path) as process:
        read_until(process, "running")
        assert "planted" in run(site.command("profile", "sampler", "--seconds", 2)).stdout.splitlines()[1]
        process.stdin.close()
        assert process.wait(20) == 0
    runs = read_runs(tmp_path / "trace.json")
    assert [each.process.split()[0] for each in runs] == ["sampler", "learner"] * (len(runs) // 2)
    assert sum(each.seconds for each in runs[1::2]) < sum(each.seconds for each in runs[::2]) / 10
