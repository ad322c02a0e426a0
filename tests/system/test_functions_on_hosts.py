"""Functions and refs over hosts in network namespaces, which share no memory."""

import contextlib
import re
import signal
import sys
from types import SimpleNamespace

import pytest
from lan import Lan
from support import ROOT, master_process, read_until, run, started, worker_process, write

pytestmark = pytest.mark.timeout(120)

OPENING = """
    import asyncio, os, socket, sys, time
    import numpy as np
    import asyncluster
    from asyncluster import sync

    sync.connect(sys.argv[1])
"""


@pytest.fixture
def site(monkeypatch, tmp_path):
    monkeypatch.setenv("ASYNCLUSTER_SHARED_MEMORY", "0")
    addresses = {host: f"10.79.0.{number}" for number, host in enumerate(["head", "a", "b"], 1)}
    with Lan(addresses).running() as lan, contextlib.ExitStack() as stack:
        master = stack.enter_context(master_process("--host", "0.0.0.0", prefix=lan.on("head")))
        workers = {
            host: stack.enter_context(
                worker_process(
                    master.address, "--cpu-num", 1, "--resources", f"{host}=9", prefix=lan.on(host)
                )
            )
            for host in "ab"
        }

        def command(source):
            return lan.on(
                "head", sys.executable, write(tmp_path / "script.py", OPENING + source), master.address
            )

        yield SimpleNamespace(
            command=command,
            workers=workers,
            output=lambda source: run(command(source), cwd=tmp_path, timeout=100).stdout,
        )


def test_a_recursive_function(site):
    script = """
    @asyncluster.remote_function
    async def fib(n):
        if n < 2:
            return n, {socket.gethostname()}
        (a, here), (b, there) = await asyncio.gather(fib(n - 1), fib(n - 2))
        return a + b, here | there

    number, hosts = sync.wrap(fib)(8)
    print(number, *sorted(hosts))
    """
    assert site.output(script) == "21 a b\n"


def test_a_tree_reduction_over_refs(site):
    script = """
    full, add = sync.remote_function(np.full), sync.remote_function(np.add)
    level = [full.options(resources={"ab"[n % 2]: 1}).ref(1 << 18, n) for n in range(32)]
    while len(level) > 1:
        level = [add.ref(left, right) for left, right in zip(level[::2], level[1::2])]
    print(set(level[0].result().tolist()))
    """
    assert site.output(script) == "{496}\n"


def test_a_replay_buffer_that_holds_refs(site):
    script = """
    @sync.remote_class(n_cpu=0, resources={"b": 1})
    class Buffer:
        held = ()

        def add(self, refs):
            self.held = [*self.held, *refs][-10:]

    @sync.remote_class(n_cpu=0, resources={"a": 1})
    class Player:
        def play(self, buffer):
            for step in range(50):
                buffer.add([sync.put(np.full(1 << 16, step))])

    buffer = Buffer()
    with Player() as player:
        player.play(buffer)
    time.sleep(3)  # past the time for which a holder that has gone still counts
    print(*sync.remote_function(lambda batch: int(batch.mean())).map(buffer.held))
    """
    assert site.output(script).split() == list(map(str, range(40, 50)))


def test_grid_search_runs_on_both_workers(site):
    script = """
    import asyncluster.compat.joblib, joblib
    from sklearn import datasets, model_selection, svm

    def on_a(*_):
        time.sleep(0.2)
        return socket.gethostname() == "a"

    scoring = {"right": "accuracy", "on_a": lambda *args: float(on_a(*args))}
    grid = {"C": [0.001, 0.01, 1, 10], "gamma": [0.1, 1]}
    search = model_selection.GridSearchCV(svm.SVC(), grid, scoring=scoring, refit="right")
    with joblib.parallel_config(backend="asyncluster"):
        search.fit(*datasets.load_iris(return_X_y=True))
    print(search.best_score_ > 0.95, 0 < search.cv_results_["mean_test_on_a"].mean() < 1)
    """
    assert site.output(script) == "True True\n"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_worker_that_dies_or_freezes_takes_only_its_sole_copies(site, number, tmp_path):
    script = """
    on_a, on_b = (sync.remote_function(lambda f, x: f(x), resources={host: 1}) for host in "ab")
    copied, lonely = on_a.ref(np.ones, 1 << 18), on_a.ref(np.ones, 1 << 18)
    on_b(np.sum, copied), sync.wait([lonely])
    input("ready\\n")
    try:
        on_b(np.sum, lonely)
    except asyncluster.ValueLostError as error:
        print(copied.result().sum(), error)
    """
    with started(site.command(script), cwd=tmp_path) as client:
        read_until(client, "ready")
        site.workers["a"].send_signal(number)
        print(file=client.stdin, flush=True)
        read_until(client, "262144.0 .* its last copy was on worker a-")


def test_a_large_value_leaves_its_sender_twice_at_most_and_comes_to_each_host_once():
    counts = re.findall(
        r"(\S+) sent, (\S+) received", run([sys.executable, ROOT / "bench/spreading.py"]).stdout
    )
    assert float(counts[0][0]) <= 2 and [received for _, received in counts[1:]] == ["1.0"] * 4


def test_a_host_that_has_the_base_fetches_only_the_difference(site):
    script = """
    def read(state):
        with open("/sys/class/net/eth0/statistics/rx_bytes") as counter:
            return [each.tobytes()[-4096:] + str(each.sum()).encode() for each in state], int(counter.read())

    @sync.remote_class(resources={"a": 1})
    class Learner:
        def publish(self, state):
            self.ref = sync.put(state, base=getattr(self, "ref", None))
            return [self.ref]

    learner, reader = Learner(), sync.remote_function(read, resources={"b": 1})
    random, received = np.random.default_rng(0), 0
    state = [random.standard_normal(size, "f4") for size in (2_000_001, 500_000, 3)]
    for step in range(5):
        state[0][step::500] += 1e-6
        if step == 3:
            state[:2] = random.standard_normal(2_000_001, "f4"), state[1][:-1]
        before, (got, received) = received, reader(learner.publish(state)[0])
        print(got == read(state)[0], received - before < 500_000)
    """
    assert site.output(script).splitlines() == [f"True {step not in (0, 3)}" for step in range(5)]
