"""``asyncluster submit``."""

import json
import os
import re
import signal

import pytest
from support import (
    ASYNCLUSTER,
    eventually,
    is_running,
    master_process,
    read_until,
    run,
    started,
    worker_process,
    write,
)
from wheels import make_wheel

pytestmark = pytest.mark.system

WAITING = """
    import os, sys, time
    from asyncluster import sync

    @sync.remote_class
    class Actor:
        def pid(self):
            return os.getpid()

    def wait_for_it():
        while not os.path.exists(sys.argv[1]):
            time.sleep(0.01)

    sync.connect()
    actor = Actor()
    print("waiting with", actor.pid())
    wait_for_it()
    print("still", actor.pid())
    sys.exit(3)
"""


@pytest.fixture
def master(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with master_process("--cpu-num", 2) as running:
        monkeypatch.setenv("ASYNCLUSTER_ADDRESS", running.address)
        yield running


def command(*words, **options):
    return run([*ASYNCLUSTER, *words], **options)


def runs():
    return {each["name"]: each for each in json.loads(command("status", "--json").stdout)["runs"]}


def test_it_runs_as_python_would_run_it(master, tmp_path):
    write(tmp_path / "project/helper.py", "WORD = 'helped'")
    source = """
        import asyncio, atexit, multiprocessing, os, sys, threading, time
        import asyncluster, helper

        @asyncluster.remote_class
        class Actor:
            def speak(self):
                print(helper.WORD)
                return Actor

        async def main():
            async with asyncluster.connect():
                await Actor().speak()

        def square(x):
            return x * x

        if __name__ == "__main__":
            atexit.register(lambda: (time.sleep(1.2), print("at exit")))
            asyncio.run(main())
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(square, [3]), sys.argv[1:], os.environ["GIVEN"])
    """
    write(tmp_path / "project/main.py", source)
    done = command("submit", "--follow", "--env", "GIVEN=a=b", "project/main.py", "--name", "$(x) y")
    assert re.search(r"^\(Actor \w+\) helped$", done.stdout, re.M)
    assert "9 ['--name', '$(x) y'] a=b\n" in done.stdout and "at exit\n" in done.stdout
    assert re.fullmatch(r"main-\d{4} has started on .*\nmain-\d{4} \w+ has finished\n", done.stderr)


@pytest.mark.parametrize(
    ("source", "code", "words"),
    [
        ("1 / 0", 1, r'\ATraceback.*\n  File ".*main.py", line 1'),
        ("def", 1, "SyntaxError"),
        ("import sys; sys.exit('why')", 1, "why"),
        ("import os; os._exit(7)", 7, "exited with code 7"),
        ("import os; os.abort()", 128 + signal.SIGABRT, "SIGABRT"),
    ],
)
def test_a_failure_has_its_code_and_shows_in_status(master, tmp_path, source, code, words):
    write(tmp_path / "main.py", source)
    done = command("submit", "--name", "job", "-f", "-m", "main", check=False)
    assert done.returncode == code and re.search(words, done.stdout + done.stderr)
    assert re.search(r"^\w+ +job +failed", command("status").stdout, re.M)


def test_it_is_known_by_name_and_kill_ends_its_actors_too(master, tmp_path):
    script = write(tmp_path / "main.py", WAITING)
    with started([*ASYNCLUSTER, "submit", "--name", "job", "--follow", script, "never"]) as submitter:
        actor = int(read_until(submitter, r"waiting with (\d+)")[1])
        submitter.send_signal(signal.SIGINT)
        read_until(submitter, "It goes on")
    assert "in wait_for_it" in command("stack", "job").stdout
    assert re.search("run job .*is taken", command("submit", "--name", "job", script, check=False).stderr)
    command("kill", "job")
    eventually(lambda: not is_running(actor))
    assert "waiting with" in command("logs", "job").stdout


def test_it_outlives_its_submitter_and_two_masters(tmp_path, monkeypatch):
    script = write(tmp_path / "project/main.py", WAITING)
    with master_process() as first, worker_process(first.address):
        monkeypatch.setenv("ASYNCLUSTER_ADDRESS", first.address)
        port = first.address.rpartition(":")[2]
        command("submit", "--name", "job", script, tmp_path / "go", cwd=script.parent)
        with started([*ASYNCLUSTER, "logs", "-f", "job"]) as follower:
            actor = read_until(follower, r"waiting with (\d+)")[1]
            first.kill(), first.wait()
            with master_process(port=port) as second:
                assert eventually(runs)["job"]["state"] == "alive"
                (tmp_path / "go").touch()
                read_until(follower, f"still {actor}")
                read_until(follower, "exited with code 3")
                second.kill()
        with master_process(port=port):
            assert eventually(runs)["job"]["exit_code"] == 3
            assert f"still {actor}" in command("logs", "job").stdout


def test_mistakes_are_refused_before_anything_starts(master, tmp_path):
    write(tmp_path / "main.py", "")
    for words, complaint in [
        (["missing.py"], "there is no file"),
        (["--files", "*.csv", "main.py"], "matches nothing"),
        (["--env", "NOT_SET_HERE", "main.py"], "is not set here"),
        (["--packages", "missing.txt", "main.py"], "cannot read"),
    ]:
        done = command("submit", *words, check=False)
        assert done.returncode and complaint in done.stderr and "Traceback" not in done.stderr
    assert not runs()


@pytest.mark.parametrize("target", [["main.py"], ["-m", "main"]])
def test_later_edits_reach_neither_it_nor_its_actors_and_results_land_in_the_folder(master, tmp_path, target):
    source = """
        import os, pathlib, time
        from asyncluster import sync

        def word():
            import model
            return model.WORD

        @sync.remote_class(n_cpu=0)
        class Actor:
            def save(self, *words):
                pathlib.Path("result").write_text(" ".join([*words, word(), sync.remote_function(word)()]))

        while not os.path.exists("go"):
            time.sleep(0.01)
        sync.connect()
        first = sync.remote_function(word)()
        sync.connect(files="go")
        Actor().save(word(), first)
    """
    write(tmp_path / "main.py", source)
    write(tmp_path / "model.py", "WORD = 'old'")
    command("submit", "--name", "job", *target)
    write(tmp_path / "main.py", "raise SystemExit(9)")
    write(tmp_path / "model.py", "WORD = 'edited'")
    (tmp_path / "go").touch()
    assert "has finished" in (done := command("logs", "-f", "job")).stderr, done.stdout
    assert (tmp_path / "result").read_text() == "old old old old"


def test_a_requirements_file_goes_with_it(master, tmp_path):
    source = """
        import os, sys, time
        from asyncluster import sync

        @sync.remote_function(packages="req.txt", n_cpu=0)
        def version():
            return __import__("sample").VERSION

        while not os.path.exists("go"):
            time.sleep(0.01)
        sync.connect()
        print("versions", version(), sync.remote_function(lambda: version())())
    """
    write(tmp_path / "project/main.py", source)
    file = write(tmp_path / "req.txt", f"--no-index\n{make_wheel(tmp_path / 'index', 'sample', '1')}")
    command("submit", "--name", "job", "project/main.py")
    file.unlink()
    (tmp_path / "go").touch()
    assert "versions 1 1" in command("logs", "-f", "job").stdout


@pytest.mark.parametrize("target", [["main.py"], ["-m", "main"]])
def test_sigint_interrupts_it_and_its_threads_and_exit_handlers_still_have_its_classes(
    master, tmp_path, target
):
    source = """
        import atexit, os, pickle, threading, time

        class Model:
            pass

        def save(who):
            print(who, "saved", type(pickle.loads(pickle.dumps(Model()))).__name__)

        atexit.register(save, "handler")
        threading.Thread(target=lambda: (threading.main_thread().join(), save("thread"))).start()
        print("pid", os.getpid())
        while True:
            time.sleep(0.01)
    """
    write(tmp_path / "main.py", source)
    with started([*ASYNCLUSTER, "submit", "-f", *target]) as submitter:
        os.kill(int(read_until(submitter, r"pid (\d+)")[1]), signal.SIGINT)
        for line in "^KeyboardInterrupt", "thread saved Model", "handler saved Model":
            read_until(submitter, line)
        assert submitter.wait() == 130


def test_our_own_variables_hold_when_they_are_given_with_env(master, tmp_path):
    source = """
        from asyncluster import sync

        print("namespace", sync.connect().namespace)
        sync.remote_function(lambda: 1 / 0)()
    """
    flags = "--env", "ASYNCLUSTER_NAMESPACE=pong", "--env", "ASYNCLUSTER_POST_MORTEM=1", "--name", "job"
    assert "logs -f pong/job" in command("submit", *flags, write(tmp_path / "main.py", source)).stdout
    with started([*ASYNCLUSTER, "logs", "-f", "/pong/job"]) as follower:
        read_until(follower, "namespace pong")
        read_until(follower, "has raised ZeroDivisionError")
