import re
import sys

import pytest
from support import ROOT, run

EXAMPLES = {path.name for path in (ROOT / "examples").glob("*.py")}
NEED_TORCH = {"parameter_server.py", "cartpole.py"}  # tests/system runs these
LAST_LINES = {
    "add_one.py": r"2",
    "blocking.py": r"pi is about 3\.1[345]",
    "evolution.py": r"generation 40: distance 0\.00",
    "flaky_simulator.py": r"20 episodes, total return 2470",
    "learner.py": r"weights: \[2\.0, -3\.0, 0\.5\]",
}


@pytest.mark.parametrize("name", sorted(EXAMPLES - NEED_TORCH))
@pytest.mark.system
def test_each_example_runs(name):
    done = run([sys.executable, ROOT / "examples" / name])
    own_output = re.sub(r"\(\w+ \w{8}\) .*\n", "", done.stdout)  # what actors print may come at any time
    assert re.fullmatch(LAST_LINES[name], own_output.splitlines()[-1]) and done.stderr == ""
