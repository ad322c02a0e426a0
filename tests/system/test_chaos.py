import sys

import pytest
from support import ROOT, run

pytestmark = pytest.mark.timeout(400)


def chaos(*flags):
    return run([sys.executable, ROOT / "bench/chaos.py", *flags], check=False, timeout=380)


def test_every_acknowledged_call_takes_effect_once_whatever_is_killed():
    done = chaos("--seconds", 40)
    assert done.returncode == 0 and "exactly once" in done.stdout, done.stdout + done.stderr
    assert "kill_master" in done.stdout and "kill_worker" in done.stdout


def test_the_check_fails_without_deduplication():
    done = chaos("--seconds", 20, "--no-deduplication")
    assert done.returncode == 1 and "is there 2 times" in done.stdout, done.stdout + done.stderr
