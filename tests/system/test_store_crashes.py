"""The store under kill -9 and full disks. store_crashes.py has the scenarios, and checks each outcome."""

import json
import re
import sys
from pathlib import Path

import pytest
from support import run

SCENARIOS = Path(__file__).with_name("store_crashes.py")


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    library = tmp_path_factory.mktemp("shim") / "faults.so"
    run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("store_faults.c"), "-ldl"])
    return {"LD_PRELOAD": str(library)}


def scenario(folder, *arguments, prefix=(), env=None):
    return json.loads(
        run([*prefix, sys.executable, SCENARIOS, *arguments], cwd=folder, env=env, timeout=170).stdout
    )


@pytest.mark.timeout(180)
@pytest.mark.parametrize(
    ("operation", "fault", "file_system"),
    [
        *((operation, "kill", "ext4") for operation in ("create", "add", "delete", "gc", "rebase", "pull")),
        *((operation, "full", "ext4") for operation in ("add", "delete", "gc", "rebase")),
        ("difference", "kill", "ext4"),
        ("add", "kill", "nfs4"),
    ],
)
def test_a_failure_at_every_write_sync_and_removal_loses_nothing(
    tmp_path, shim, operation, fault, file_system
):
    assert scenario(tmp_path, "every_step", operation, fault, file_system, env=shim) > 20


@pytest.mark.parametrize("operation", ["upgrade", "repair"])
def test_an_upgrade_and_a_repair_can_be_killed_at_any_point(tmp_path, shim, operation):
    assert scenario(tmp_path, "every_step_from_format_1", operation, env=shim) > 20


def test_data_is_durable_before_it_is_referred_to_and_goes_in_the_reverse_order(tmp_path, shim):
    """A kill keeps the page cache, so only the order of the syncs shows what a power cut would leave."""
    logs = scenario(tmp_path, "order_of_writes", env=shim)
    kinds = {r"\S+\.pack": "pack", r"/store.packs$": "packs", r"\S+-wal": "log", r"\S+\.part": "part"}

    def steps(name):
        text = logs[name]
        for pattern, kind in kinds.items():
            text = re.sub(pattern, kind, text, flags=re.MULTILINE)
        lines = [line for line in text.splitlines() if not re.search("reserve|drafts|catalog", line)]
        return ", ".join(line for line, after in zip(lines, [*lines[1:], ""], strict=True) if line != after)

    assert steps("add").endswith("write pack, sync pack, sync packs, write log, sync log")
    assert steps("small") == "write log, sync log" and logs["small"].count("sync") == 1
    moving = "write pack, sync pack, sync packs, write log, sync log, unlink pack"
    assert steps("delete").startswith(f"write log, sync log, {moving}")
    assert steps("export").endswith("write part, sync part, rename /exported, sync ")


@pytest.mark.timeout(180)
def test_200_random_kills_of_concurrent_writers_lose_nothing_acknowledged(tmp_path):
    outcomes = scenario(tmp_path, "random_kills", 200)
    assert outcomes["added"] > 30 and outcomes["deleted"] > 30


@pytest.mark.parametrize("file_system", ["ext4", "nfs4"])
def test_a_full_or_read_only_disk_can_still_be_read_and_a_full_one_freed(tmp_path, file_system):
    mounted = 'mount -t tmpfs -o size=8m none "$0" && cd "$0" && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mounted, tmp_path]
    full, read_only = scenario(tmp_path, "small_disk", file_system, prefix=prefix)
    assert "No space left on device; free some space" in full
    assert "check that the folder is writable" in read_only
