"""Push, pull and replicas against SeaweedFS, on a host that has no way out. store_s3.py has the scenarios."""

import json
import sys
from pathlib import Path

import pytest
from lan import Lan, require
from support import run, started

pytestmark = pytest.mark.timeout(180)

SCENARIOS = Path(__file__).with_name("store_s3.py")
ACCESS = {
    "AWS_ACCESS_KEY_ID": "key",
    "AWS_SECRET_ACCESS_KEY": "secret",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:8333",
    "NO_PROXY": "127.0.0.1",
}


@pytest.fixture
def on_host(tmp_path_factory):
    """One server at a time can run on a machine: its Unix sockets have fixed names."""
    require("weed")
    folder = tmp_path_factory.mktemp("s3")
    keys = [{"accessKey": "key", "secretKey": "secret"}]
    identity = {"name": "tests", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = "-ip=127.0.0.1 -master.telemetry=false -master.volumeSizeLimitMB=500 -volume.max=20"
    server = f"exec weed server -dir=. -s3 -s3.config=s3.json {flags} >log 2>&1"
    with (
        Lan({"host": "10.80.0.1"}).running() as lan,
        started(lan.on("host", "sh", "-c", server), cwd=folder) as weed,
    ):
        try:
            run(
                lan.on("host", "weed", "shell", "-master=127.0.0.1:9333"),
                input="s3.bucket.create -name runs\n",
                timeout=90,
            )
            run(
                lan.on("host", sys.executable, SCENARIOS, "wait_for_server"),
                env=ACCESS,
                cwd=folder,
                timeout=90,
            )
            yield lambda *command: lan.on("host", *command)
        finally:
            weed.kill()


@pytest.mark.parametrize(
    "scenario", ["wiped_master", "long_listings_throttling_and_two_pushers", "killed_copies", "wrong_access"]
)
def test_with_a_real_server(on_host, tmp_path, scenario):
    done = run(on_host(sys.executable, SCENARIOS, scenario), env=ACCESS, cwd=tmp_path, timeout=170)
    assert done.stdout.endswith("done\n")
