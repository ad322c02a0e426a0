import re
import sys

import pytest
from support import ROOT, run


@pytest.mark.timeout(240)
def test_cartpole_learns_draws_its_curve_and_resumes(tmp_path):
    def train(iterations):
        command = [sys.executable, ROOT / "examples/cartpole.py", "--iterations", iterations]
        return run(command, cwd=tmp_path, timeout=110).stdout

    first, second = train(2), train(12)
    assert second.startswith("resuming after iteration 2\niteration 3:")
    returns = [float(each) for each in re.findall(r"mean return (\d+)", first + second)]
    assert len(returns) == 12 and returns[-1] > 2 * returns[0]
    assert (tmp_path / "cartpole.png").read_bytes().startswith(b"\x89PNG")


def test_the_parameter_server_example_fits_its_line():
    done = run([sys.executable, ROOT / "examples/parameter_server.py"])
    assert (done.stdout, done.stderr) == ("after 100 steps: [[2.0, -3.0, 0.5]]\n", "")
