"""What a release has stored opens in every later one."""

import shutil
import sys
from pathlib import Path

from support import run

HERE = Path(__file__).parent
SCRIPT = [sys.executable, HERE / "checkpointing_script.py"]


def test_the_first_releases_checkpoints_restore(tmp_path):
    store = shutil.copytree(HERE / "checkpoints-1", tmp_path / "store")
    with_code = ["with code"] if sys.version_info[:2] == (3, 11) else []
    assert run([*SCRIPT, "read", store, *with_code], cwd=HERE).stdout == "restored\n"
