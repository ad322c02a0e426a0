import sys

import pytest
from support import ROOT, run

pytestmark = pytest.mark.timeout(400)


def chaos(*flags):
    return run([sys.executable, ROOT / "bench/chaos.py", *flags], check=False, timeout=380)


def test_no_call_and_no_checkpoint_is_lost_whatever_happens():
    done = chaos("--faults", 150)
    assert done.returncode == 0 and "exactly once" in done.stdout, done.stdout + done.stderr
    for kind in "kill_master", "cut_master", "cut_master_one_way", "fill_store", "hide_store", "kill_caller":
        assert f"{kind} " in done.stdout


def test_the_check_fails_without_deduplication():
    done = chaos("--faults", 50, "--no-deduplication")
    assert done.returncode == 1 and "is there 2 times" in done.stdout, done.stdout + done.stderr
