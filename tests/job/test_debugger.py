"""`breakpoint()` in actors and functions, from a real terminal."""

import signal
import sys

import pytest
import requests
from actors import BlockingProbe, FutureProbe, Gate
from support import ASYNCLUSTER, eventually, read_until, run, started, write
from terminals import terminal

from asyncluster import ActorDiedError, sync

OPENING = """
    import asyncio, os, sys, threading, time
    import asyncluster
    from asyncluster import sync

    def halve(number):
        half = number // 2
        return half

    class Worker:
        def work(self, number):
            breakpoint()
            half = halve(number)
            return half

        async def wait(self, number):
            breakpoint()
            await asyncio.sleep(0.01)
            number += 1
            return number

        def fail(self, number):
            return 1 / halve(number)

    Blocking, Async = sync.remote_class(Worker), asyncluster.remote_class(Worker)
"""


@pytest.fixture
def script(blocking_cluster, tmp_path):
    def start(source, **env):
        path = write(tmp_path / "script.py", OPENING + source)
        env["ASYNCLUSTER_ADDRESS"] = blocking_cluster.address
        return terminal([sys.executable, path], env=env, cwd=tmp_path)

    return start


@pytest.fixture
def command(blocking_cluster):
    return lambda *words: [*ASYNCLUSTER, *words, "--address", blocking_cluster.address]


def test_printing_stepping_and_changing_a_variable(script):
    with script("""
    sync.connect()
    print("result", Blocking().work(8))
    """) as user:
        assert "Debugging Worker" in user.prompt()
        assert user.enter("p number, 'é'") == "(8, 'é')"
        assert "asyncluster/_job" not in user.enter("where")
        assert "def work(self, number):" in user.enter("list")
        assert "NameError" in user.enter("nothing")
        user.enter("!number = 20")
        while "--Call--" not in user.enter("step"):
            pass
        assert "halve()->10" in user.enter("return")
        assert "result 10" in user.finish("continue")


@pytest.mark.parametrize("method", ["work", "wait"])
def test_stepping_past_the_end_of_a_call_lets_it_go_and_it_can_stop_again(script, method):
    with script(f"""
    sync.connect()
    worker = Blocking()
    for number in 2, 4:
        print("result", worker.{method}(number))
    """) as user:
        for result in (1, 2) if method == "work" else (3, 5):
            shown = user.prompt()
            while "-> return" not in shown:
                shown = user.enter("next")
                assert "script.py" in shown
            user.child.sendline("next")
            if user.child.expect_exact([f"result {result}", "--Return--"]):  # not shown for a coroutine
                user.prompt()
                user.child.sendline("next")
                assert "(Pdb)" not in user.until(f"result {result}")
        user.finish()


def test_a_breakpoint_that_is_set_at_the_prompt_stops_later_calls(script):
    with script("""
    sync.connect()
    worker = Blocking()
    print("results", worker.work(2), worker.fail(4))
    """) as user:
        user.prompt()
        assert "Breakpoint 1" in user.enter("break halve")
        for number in "24":
            assert "halve()" in user.enter("continue")
            assert user.enter("p number") == number
        assert "results 1 0.5" in user.finish("continue")


def test_in_a_constructor_a_thread_a_generator_a_function_and_an_actor_of_an_actor(script):
    with script("""
    @sync.remote_class
    class Everywhere:
        def __init__(self, place="constructor"):
            breakpoint()
            pass

        def thread(self):
            thread = threading.Thread(target=stop, args=["thread"])
            thread.start()
            thread.join()

        def stream(self, place="generator"):
            yield 1
            breakpoint()
            yield 2

        def nested(self):
            return Blocking().work(6)

    def stop(place):
        breakpoint()
        pass

    sync.connect()
    actor = Everywhere()
    actor.thread()
    items = list(actor.stream())
    sync.remote_function(stop)("function")
    print("results", items, actor.nested())
    """) as user:
        user.prompt()
        for place in "constructor", "thread", "generator", "function":
            assert user.enter("p place") == repr(place)
            user.enter("continue")
        assert user.enter("p number") == "6"
        assert "results [1, 2] 3" in user.finish("continue")


def test_several_that_stop_at_once_take_turns(script):
    with script("""
    async def main():
        async with asyncluster.connect():
            print("results", await asyncio.gather(*(Async().work(number) for number in (2, 4, 6))))

    asyncio.run(main())
    """) as user:
        seen = set()
        for _ in range(3):
            assert user.prompt().count("Debugging") == 1
            seen.add(user.enter("p number"))
            user.child.sendline("continue")
        assert seen == {"2", "4", "6"}
        assert "results [1, 2, 3]" in user.finish()


@pytest.mark.parametrize(
    ("argument", "env"), [("post_mortem=True", {}), ("", {"ASYNCLUSTER_POST_MORTEM": "1"})]
)
def test_post_mortem_stops_once_where_it_was_raised_and_the_caller_still_gets_it(script, argument, env):
    with script(
        f"""
    sync.connect({argument})
    try:
        sync.remote_function(lambda: Blocking().fail(1))()
    except ZeroDivisionError:
        print("it was raised")
    """,
        **env,
    ) as user:
        shown = user.prompt()
        assert "ZeroDivisionError" in shown and "return 1 / halve(number)" in shown
        assert user.enter("p number") == "1"
        assert "it was raised" in user.finish("continue")


def test_ctrl_d_lets_it_go_on_and_quit_fails_the_call_alone(script):
    with script("""
    sync.connect()
    worker = Blocking()
    print("result", worker.work(8))
    try:
        worker.work(8)
    except Exception as error:
        print(type(error).__name__, worker.fail(4))
    """) as user:
        user.prompt()
        user.child.sendeof()
        assert "result 4" in user.prompt()
        assert "BdbQuit 0.5" in user.finish("quit")


@pytest.mark.system
def test_a_timeout_stands_still_and_then_runs_on(script):
    with script("""
    @sync.remote_class(timeout=1)
    class Timed:
        def plain(self, seconds):
            breakpoint()
            time.sleep(seconds)
            return "in time"

        async def waiting(self, seconds):
            await asyncio.sleep(0)
            breakpoint()
            await asyncio.sleep(seconds)
            return "in time"

    sync.connect()
    actor = Timed()
    for method in actor.plain, actor.waiting:
        for seconds in 0.001, 60:
            try:
                print(method(seconds))
            except asyncluster.CallTimeoutError:
                print("too late")
    """) as user:
        for outcome in ["in time", "too late"] * 2:
            user.prompt()
            if outcome == "in time":
                user.enter("time.sleep(1.2)")
            user.child.sendline("continue")
            user.until(outcome)
        user.finish()


@pytest.mark.system
def test_without_a_terminal_it_says_how_to_attach(blocking_cluster, command, tmp_path):
    path = write(
        tmp_path / "script.py", OPENING + "    sync.connect()\n    print('result', Blocking().work(8))"
    )
    with started([sys.executable, path], env={"ASYNCLUSTER_ADDRESS": blocking_cluster.address}) as process:
        job = read_until(process, r"has stopped in work at .*script.py:\d+, .* `asyncluster debug (\w+)`")[1]
        with terminal(command("debug", job)) as user:
            user.prompt()
            assert user.enter("p number") == "8"
            user.finish("continue")
        read_until(process, "result 4")


def stop(result):
    breakpoint()
    return result


def test_a_debugger_waits_for_a_stop_and_when_it_dies_the_actor_goes_on(command):
    actor = FutureProbe.options(name="learner")()
    actor.pid().result()
    with terminal(command("debug", "learner")) as user:
        user.until("Waiting for learner")
        call = actor.run(stop, 5)
        user.prompt()
        user.enter("break stop")
        user.child.kill(9)
        assert call.result() == 5


@pytest.mark.system
@pytest.mark.parametrize("how", ["Ctrl-C", "kill", "end of input"])
def test_a_debugger_that_goes_takes_its_breakpoints_along(command, how):
    def later():
        return 6

    actor = FutureProbe.options(name="learner")()
    call = actor.run(stop, 5)
    setting = f"break {__file__}:{later.__code__.co_firstlineno + 1}"
    if how == "end of input":
        assert "Breakpoint 1" in run(command("debug", "learner"), input=f"{setting}\ncontinue\n").stdout
    else:
        with terminal(command("debug", "learner")) as user:
            user.prompt()
            user.enter(setting)
            stopped = actor.run(later)
            assert "later()" in user.enter("continue")
            user.child.sendline("continue")
            user.until("Waiting for learner")
            assert stopped.result(20) == 6
            user.child.kill(signal.SIGKILL if how == "kill" else signal.SIGINT)
    assert (call.result(20), actor.run(later).result(20)) == (5, 6)


@pytest.mark.system
def test_so_does_a_creator_that_ends(script):
    with script("""
    sync.connect()
    print("result", Blocking.options(name="kept", detached=True)().work(2))
    """) as user:
        user.prompt()
        user.enter("break halve")
        user.enter("continue")
        assert "result 1" in user.finish("continue")
    assert sync.get_actor("kept").fail(4) == 0.5


@pytest.mark.system
def test_a_debugger_that_goes_during_a_step_lets_the_actor_go_on(command, tmp_path):
    def slow(actor, gate):
        breakpoint()
        actor.hold(gate)
        return 6

    call = FutureProbe.options(name="learner")().run(slow, BlockingProbe(), gate := Gate(tmp_path))
    with terminal(command("debug", "learner")) as user:
        while "-> actor.hold" not in user.prompt():
            user.child.sendline("next")
        user.child.sendline("next")
        eventually(gate.is_reached)
    gate.open()
    assert call.result(20) == 6


@pytest.mark.system
def test_clear_asks_the_user_and_interact_is_refused(command):
    call = FutureProbe.options(name="learner")().run(stop, 5)
    shown = run(command("debug", "learner"), input="break stop\nclear\ny\nbreak\ninteract\np result\n").stdout
    assert "Clear all breaks? (Pdb) (Pdb) *** an actor has no console" in shown and "(Pdb) 5\n" in shown
    assert call.result() == 5


@pytest.mark.system
def test_commands_can_be_piped_in_and_the_stop_shows_on_the_dashboard(blocking_cluster, command):
    call = FutureProbe.options(name="learner")().run(stop, 5)
    overview = blocking_cluster.client.dashboard_url.replace("/?", "/cluster?")
    eventually(lambda: "run (in the debugger)" in requests.get(overview).text)
    assert "(Pdb) 6\n" in run(command("debug", "learner"), input="p result + 1\n").stdout
    assert call.result() == 5


@pytest.mark.system
def test_the_debugger_hears_that_the_actor_has_ended(command):
    call = FutureProbe.options(name="learner")().run(stop, 5)
    with terminal(command("debug", "learner")) as user:
        user.prompt()
        run(command("kill", "learner"))
        user.child.sendline("p result")
        user.until("The actor has ended")
    with pytest.raises(ActorDiedError):
        call.result()


@pytest.mark.parametrize("name", ["debug", "profile", "kill"])
def test_the_view_token_is_not_enough(blocking_cluster, command, name):
    actor = BlockingProbe.options(name="learner")()
    view_token = blocking_cluster.client.dashboard_url.partition("token=")[2]
    done = run(command(name, "learner"), env={"ASYNCLUSTER_TOKEN": view_token}, check=False)
    assert done.returncode == 1 and "token" in done.stderr
    assert actor.add_one(1) == 2


def test_pythonbreakpoint_0_turns_it_off(blocking_cluster):
    assert BlockingProbe.options(env={"PYTHONBREAKPOINT": "0"})().run(stop, 5) == 5


def test_a_wrong_post_mortem_is_refused():
    with pytest.raises(TypeError, match="post_mortem must be True or False"):
        sync.connect(post_mortem="yes")
