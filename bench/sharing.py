"""How long `run --ssh` takes over three hosts, and an actor in a built environment. Needs root and sshd."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

TESTS = Path(__file__).parent.parent / "tests"
sys.path += [str(TESTS), str(TESTS / "system")]

from ssh_site import NODES, SshSite  # noqa: E402
from support import ASYNCLUSTER, read_until, run, started, write  # noqa: E402
from wheels import make_wheel  # noqa: E402

from asyncluster import sync  # noqa: E402

SCRIPT = """
    from asyncluster import sync

    @sync.remote_class
    class Actor:
        def one(self):
            return 1

    last = next(each for each in sync.connect().status().workers if each.hostname == "node3")
    print("result", Actor.options(on=last.worker_id)().one(), flush=True)
"""


@sync.remote_class
class Actor:
    def one(self):
        return 1


def time_ssh(folder):
    with SshSite(folder).running() as site:
        script, plain, ours = write(folder / "laptop/project/main.py", SCRIPT), [], []
        for _ in range(7):
            began = time.perf_counter()
            run(site.on("laptop", "ssh", "node1", "true"))
            plain.append((middle := time.perf_counter()) - began)
            with started(site.on("laptop", *ASYNCLUSTER, "run", "--ssh", ",".join(NODES), script)) as process:
                read_until(process, "result 1")
                ours.append(time.perf_counter() - middle)
                process.wait()
    print(f"ssh HOST true: {statistics.median(plain):.2f} s")
    print(f"run --ssh, to the first result: {statistics.median(ours):.2f} s")


def time_environments(folder):
    def first_answer(cls):
        time.sleep(0.2)  # for the next warm process
        began = time.perf_counter()
        with cls() as actor:
            actor.one()
            return (time.perf_counter() - began) * 1000

    packaged = Actor.options(packages=["--no-index", str(make_wheel(folder, "sample", "1"))])
    with sync.connect():
        print(f"the actor that builds the environment: {first_answer(packaged):.0f} ms")
        usual, built = zip(*((first_answer(Actor), first_answer(packaged)) for _ in range(30)), strict=True)
    print(f"a later one: {statistics.median(built):.1f} ms; without: {statistics.median(usual):.1f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        time_ssh(Path(temporary))
        time_environments(Path(temporary))
