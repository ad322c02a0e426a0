import re
import signal
import sys

import pytest
from support import ROOT, eventually, run, started, write

EXAMPLES = {path.name for path in (ROOT / "examples").glob("*.py")}
NEED_TORCH = {"parameter_server.py", "cartpole.py", "ddp.py"}  # tests/system runs these
LAST_LINES = {
    "add_one.py": r"2",
    "blocking.py": r"pi is about 3\.1[345]",
    "evolution.py": r"generation 40: distance 0\.00",
    "flaky_simulator.py": r"20 episodes, total return 2470",
    "sweep.py": r"1991 results and 9 errors: ActorDiedError CallTimeoutError ZeroDivisionError",
    "learner.py": r"weights: \[2\.0, -3\.0, 0\.5\]",
}


@pytest.mark.parametrize("name", sorted(EXAMPLES - NEED_TORCH))
@pytest.mark.system
def test_each_example_runs(name, tmp_path):
    done = run([sys.executable, ROOT / "examples" / name], cwd=tmp_path)
    own_output = re.sub(r"\(\w+ \w{8}\) .*\n", "", done.stdout)  # what actors print may come at any time
    assert re.fullmatch(LAST_LINES[name], own_output.splitlines()[-1]) and re.fullmatch(
        r"(evaluate .* 2000/2000 .*\n)?", done.stderr
    )


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.system
def test_the_sweep_goes_on_where_it_was_interrupted(number, tmp_path):
    source = (ROOT / "examples/sweep.py").read_text()
    noting = "def evaluate(seed):\n    print(seed, file=open('begun', 'a'))\n"
    script, begun = (
        write(tmp_path / "sweep.py", source.replace("def evaluate(seed):\n", noting)),
        tmp_path / "begun",
    )
    with started([sys.executable, script], cwd=tmp_path) as first:
        eventually(lambda: begun.exists() and len(begun.read_text().split()) > 1000)
        first.send_signal(number)
        first.stdout.read()
    before = set(begun.read_text().split())
    begun.unlink()
    assert re.search(LAST_LINES["sweep.py"], run([sys.executable, script], cwd=tmp_path).stdout)
    again = begun.read_text().split()
    assert before | set(again) == set(map(str, range(2000))) and len(again) == len(set(again))
    assert len(before.intersection(again)) < 100  # failures, and what had not been saved yet
