"""Ray programs, on Ray itself and on asyncluster. Ray probes outside addresses, so all get only loopback."""

import os
import sys
import tempfile
from pathlib import Path

import pytest
from lan import Lan, require
from support import master_process, run, worker_process, write

pytestmark = pytest.mark.timeout(600)

PROGRAMS = Path(__file__).with_name("ray_programs")
OURS = "-m", "asyncluster", "run", "--ray"


@pytest.fixture
def python():
    assert "RAY_PYTHON" in os.environ, (
        "set $RAY_PYTHON to a Python that has Ray; `make system-test` makes one"
    )
    return Path(os.environ["RAY_PYTHON"])


def run_alone(*command, **variables):
    """The PID namespace takes with it whatever Ray leaves running."""
    require("unshare", "ip")
    alone = "unshare", "--net", "--pid", "--kill-child", "--mount-proc"
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short, since Ray's sockets lie in it
        variables |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": folder}
        shell = "sh", "-c", 'ip link set lo up && "$@"', "sh"
        return run([*alone, *shell, *command], cwd=PROGRAMS, env=variables, timeout=580).stdout


@pytest.mark.parametrize("runtime", [(), OURS], ids=["ray", "asyncluster"])
def test_behaviour(python, runtime):
    flags = "-c", os.devnull, "--noconftest", "-p", "no:cacheprovider", "--tb=short", "--show-capture=no"
    output = run_alone(python, *runtime, "-m", "pytest", *flags, "behaviour.py", RAY_PROFILING="1")
    assert " passed" in output and "skipped" not in output


@pytest.mark.parametrize("has_ray", [True, False], ids=["beside Ray", "without Ray"])
@pytest.mark.parametrize("program", ["evotorch_search.py", "tianshou_envs.py", "torchrl_collecting.py"])
def test_libraries(python, program, has_ray, tmp_path):
    if not has_ray:
        for entry in next(python.parents[1].glob("lib/*/site-packages")).iterdir():
            if entry.name.partition("-")[0] != "ray":
                (tmp_path / entry.name).symlink_to(entry)
        python = sys.executable
    probe = "import importlib.util; print(bool(importlib.util.find_spec('ray')))"
    assert run([python, "-c", probe], env={"PYTHONPATH": str(tmp_path)}).stdout == f"{has_ray}\n"
    assert "sound" in run_alone(python, *OURS, program, PYTHONPATH=str(tmp_path)).splitlines()


ON_HOSTS = """
    import socket, ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    ray.init(runtime_env={"working_dir": "../work", "py_modules": ["../libraries/toolbox"]})

    @ray.remote
    def look(child=None):
        import toolbox
        found = socket.gethostname(), open("data.txt").read(), toolbox.ray.util.get_node_ip_address()
        return [found, *(ray.get(look.options(scheduling_strategy=child).remote()) if child else ())]

    nodes = sorted(ray.nodes(), key=lambda node: node["NodeManagerHostname"])
    first, second = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes)
    print(ray.get(look.options(scheduling_strategy=first).remote(second)))
    print(ray.get(look.options(resources={"node:10.81.0.3": 0.01}).remote())[0][0])
    group = ray.util.placement_group([{"CPU": 1}] * 2, "STRICT_SPREAD")
    inside = look.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group))
    print(sorted(each[0][0] for each in ray.get([inside.remote(), inside.remote()])))
"""


def test_folders_and_placement_over_hosts(tmp_path):
    home = tmp_path / "home"
    write(home / "work/data.txt", "shipped")
    write(home / "libraries/toolbox/__init__.py", "import ray")
    script = write(
        home / "project/main.py", f"import asyncluster.compat.ray as r; r.install()\nif 1:{ON_HOSTS}"
    )
    blind = "unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', home
    with (
        Lan({"head": "10.81.0.1", "a": "10.81.0.2", "b": "10.81.0.3"}).running() as lan,
        master_process("--host", "0.0.0.0", prefix=lan.on("head")) as master,
        worker_process(master.address, "--cpu-num", 1, prefix=lan.on("a", *blind)),
        worker_process(master.address, "--cpu-num", 1, prefix=lan.on("b", *blind)),
    ):
        variables = {"ASYNCLUSTER_ADDRESS": master.address}
        done = run(lan.on("head", sys.executable, script), cwd=script.parent, env=variables)
    assert done.stdout.splitlines() == [
        "[('a', 'shipped', '10.81.0.2'), ('b', 'shipped', '10.81.0.3')]",
        "b",
        "['a', 'b']",
    ]
