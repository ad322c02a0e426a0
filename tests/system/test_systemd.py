"""deploy/systemd: what systemd-analyze says of the units, and their commands as processes. Needs root."""

import os
import re
import sys

from lan import Lan, require
from support import ROOT, read_until, run, started, write


def unit(role):
    text = (ROOT / f"deploy/systemd/asyncluster-{role}.service").read_text()
    return text.replace("/opt/asyncluster/bin", os.path.dirname(sys.executable))


def test_systemd_finds_no_fault_with_the_units(tmp_path):
    require("systemd-analyze")
    paths = [write(tmp_path / f"asyncluster-{role}.service", unit(role)) for role in ("master", "worker")]
    assert "asyncluster" not in run(["systemd-analyze", "verify", *paths]).stderr


def test_the_units_commands_form_a_cluster(tmp_path):
    def start(role):
        line = re.search(r"^ExecStart=(.*)", unit(role).replace("\\\n", ""), re.MULTILINE)[1]
        return started(lan.on(role, "sh", "-c", f"exec {line}"), env=variables)

    variables = {
        "CREDENTIALS_DIRECTORY": str(write(tmp_path / "credentials/token", "a token").parent),
        "STATE_DIRECTORY": str(tmp_path / "state"),
        "LOGS_DIRECTORY": str(tmp_path / "logs"),
        "ASYNCLUSTER_ADDRESS": "10.80.0.1:8010",
        "WORKER_FLAGS": "--cpu-num 3",
    }
    with Lan({"master": "10.80.0.1", "worker": "10.80.0.2"}).running() as lan:
        with start("master") as master, start("worker"):
            read_until(master, "joined with 3 CPUs")
            example = lan.on("master", sys.executable, ROOT / "examples/add_one.py")
            assert run(example, env=variables | {"ASYNCLUSTER_TOKEN": "a token"}).stdout == "2\n"
