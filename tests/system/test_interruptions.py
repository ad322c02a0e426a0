"""Real Ctrl-Cs from another process, and finalisers at every allocation. Both once left locks held."""

import os

import pytest
from support import run_script

PRESSES = int(os.environ.get("CTRL_C_PRESSES", "10000"))
SECONDS = int(os.environ.get("FINALISER_SECONDS", "20"))

PRELUDE = """
    import asyncio, concurrent.futures, faulthandler, gc, os, subprocess, sys, threading, time
    import numpy as np
    import asyncluster
    from asyncluster import sync

    @sync.remote_class(n_cpu=0)
    class Actor:
        def echo(self, value=None):
            return value
        def count_to(self, end):
            yield from range(end)

    client = sync.connect()
    group, large = sync.Group([Actor(), Actor()]), np.ones(100_000)
    futures = sync.wrap(group, wait=False)
"""
PRESSING = """
    async def in_flight():
        await asyncio.gather(*[sync.unwrap(group[0]).echo([n]) for n in range(9)], sync.unwrap(group).echo())

    def on_a_bare_loop():
        loop = asyncio.new_event_loop()
        loop.set_exception_handler(lambda *_: None)
        try:
            loop.run_until_complete(in_flight())
        finally:
            asyncio._set_running_loop(None)  # asyncio's own clean-up may be what was interrupted

    faces = [
        lambda: group[0].echo(1),
        lambda: group[0].echo(large),
        lambda: group.echo(large),
        lambda: group.echo.each([1, [2]]),
        lambda: list(group.echo.map(range(8))),
        lambda: list(group[0].count_to(50)),
        lambda: futures[0].echo([1]).result(),
        lambda: sync.wait([each.echo() for each in futures]),
        lambda: concurrent.futures.wait([each.echo() for each in futures]),
        lambda: Actor.options(resources={"none": 0})() if time.time() % 1 < 0.1 else sync.info(group[0]),
        client.status,
        on_a_bare_loop,
    ]
    program = "import os, random, time\\nwhile os.read(0, 1): time.sleep(random.uniform(0, .002)); "
    program += "os.kill(os.getppid(), 2)"
    presser = subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, bufsize=0)
    swallowed = []  # Python drops an exception that is raised in a finaliser
    sys.unraisablehook = swallowed.append
    import logging, warnings
    logging.disable(logging.WARNING), warnings.simplefilter("ignore")
    stream, pressed = group[0].count_to(10**9), 0
    while pressed < int(sys.argv[1]):
        faulthandler.dump_traceback_later(30, exit=True)
        try:
            swallowed.clear()
            presser.stdin.write(b"x")
            while not any(each.exc_type is KeyboardInterrupt for each in swallowed):
                faces[pressed % len(faces)]()
            continue
        except KeyboardInterrupt:
            pass
        except RuntimeError as error:  # what threading.Event makes of a Ctrl-C as it wakes
            assert "unlocked lock" in str(error) and isinstance(error.__context__, KeyboardInterrupt)
        assert group.echo(pressed) == [pressed] * 2 and next(stream) == pressed and client.status().actors
        pressed += 1
    presser.stdin.close(), presser.wait()
    print(pressed)
"""
COLLECTING = """
    class Garbage:
        def __init__(self, number):
            self.me, self.number = self, number
        def __del__(self):
            finalised.append(futures[self.number % 2].echo(large if self.number % 3 else 1))

    async def awaited(actor):
        await asyncio.gather(*[actor.echo(n) for n in range(6)])

    def work(number):
        while time.monotonic() < end:
            Garbage(rounds[number])
            stream = [futures[number % 2].count_to(9).result()]
            stream.append(stream)
            group[number % 2].echo(large), group.echo([1]), client.status()
            asyncio.run(awaited(sync.unwrap(group[number % 2])))
            if number == 0:
                Actor() if rounds[0] % 20 == 0 else None
                while finalised:
                    finalised.pop().result()
            rounds[number] += 1

    end, rounds, finalised = time.monotonic() + int(sys.argv[1]), [0] * 4, []
    faulthandler.dump_traceback_later(int(sys.argv[1]) + 30, exit=True)
    gc.set_threshold(1)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        others = pool.map(work, [1, 2, 3])
        work(0), list(others)
    gc.collect()
    [each.result() for each in finalised], group.echo()
    print(min(rounds))
"""


@pytest.mark.timeout(600)
def test_no_ctrl_c_in_any_face_leaves_a_hang(tmp_path):
    assert run_script(tmp_path, PRELUDE + PRESSING, PRESSES, timeout=590) == f"{PRESSES}\n"


@pytest.mark.timeout(SECONDS + 60)
def test_finalisers_that_call_actors_at_any_allocation_leave_no_hang(tmp_path):
    assert int(run_script(tmp_path, PRELUDE + COLLECTING, SECONDS, timeout=SECONDS + 50)) > SECONDS
