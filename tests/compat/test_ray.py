"""What is ours about the Ray layer. The system tests compare its behaviour with Ray's."""

import asyncio
import os
import sys

import pytest
from actors import BlockingProbe, Probe
from support import ASYNCLUSTER, run, run_script, write
from wheels import make_wheel

from asyncluster import sync
from asyncluster.compat import ray


@pytest.fixture
def job(blocking_cluster):
    with ray.init():
        yield


@ray.remote
class Adder:
    def add(self, first, second):
        return first + second


def test_ray_style_and_native_code_pass_refs_and_handles(job):
    adder, native = Adder.remote(), BlockingProbe.options(name="native")()
    from_ray = adder.add.remote(native.add_one.ref(1), sync.put(10))
    assert native.add_one(from_ray) == ray.get(native.add_one.ref(from_ray)) == 13
    assert native.run(lambda refs: refs[0].result(), [from_ray]) == 12
    assert native.run(lambda handle: ray.get(handle.add.remote(1, 2)), adder) == 3
    assert ray.get(ray.remote(lambda handle: handle.add_one(1)).remote(native)) == 2
    assert ray.get(ray.get_actor("native").add_one.remote(from_ray)) == 13
    assert ray.wait([mixed := native.add_one.ref(1)])[0] == [mixed] and sync.wait([from_ray.ref])[0]

    async def awaited():
        return await Probe().add_one(from_ray)

    assert asyncio.run(awaited()) == 13


def test_shutdown_leaves_a_connection_that_was_there_before(blocking_cluster):
    with ray.init(namespace="first"):
        kept = Adder.options(name="adder").remote()
    assert not ray.is_initialized() and BlockingProbe().add_one(1) == 2
    with ray.init():
        with pytest.raises(ValueError, match="no actor is named 'adder'"):
            ray.get_actor("adder")
        assert ray.get_actor("adder", "first") == kept
        assert sync.info(sync.get_actor("first/adder")).class_name == "Adder"


@pytest.mark.parametrize(
    ("use", "named"),
    [
        (lambda: ray.init("ray://head:10001"), "Ray Client"),
        (lambda: ray.init(runtime_env={"conda": "base"}), "conda"),
        (lambda: ray.init(runtime_env={"working_dir": "s3://bucket/code.zip"}), "s3://bucket/code.zip"),
        (lambda: Adder.options(label_selector={"zone": "a"}), "label_selector"),
        (lambda: ray.remote(_generator_backpressure_num_objects=1)(abs), "backpressure"),
        (lambda: ray.util.placement_group([{"CPU": 1}], lifetime="detached"), "lifetime"),
    ],
)
def test_what_is_not_covered_is_named(use, named):
    with pytest.raises(NotImplementedError, match=f"{named}.* is not covered"):
        use()
    assert not ray.is_initialized()


PROBING = """
    import importlib.util, multiprocessing, subprocess, sys
    import ray
    from ray.util.placement_group import placement_group
    from asyncluster import sync

    def find():
        import ray.util.queue
        return sys.modules["ray"].__name__

    if __name__ == "__main__":
        imports = "import ray.tune", "from ray import data", "from ray.util import collective"
        for statement in *imports, "ray.serve":
            try:
                exec(statement)
            except (ImportError, AttributeError) as error:
                print(isinstance(error, ImportError), str(error).split(" by ")[0])
        assert importlib.util.find_spec("ray.tune") is None
        ray.init(num_cpus=3)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            found = {find(), pool.apply(find)}
        found |= {ray.get(ray.remote(find).remote()), sync.remote_function(find)()}
        print(found, bool(importlib.util.find_spec("ray")), ray.cluster_resources()["CPU"], sys.argv[1:])
"""


@pytest.mark.system
@pytest.mark.parametrize(("flags", "cpus"), [((), 3), (("--cpu-num", 5), 5)])
@pytest.mark.parametrize("target", [("main.py",), ("-m", "main")])
def test_run_never_falls_through_to_an_installed_ray(tmp_path, flags, cpus, target):
    write(tmp_path / "main.py", PROBING)
    for module in "__init__", "tune", "data":
        write(tmp_path / f"site/ray/{module}.py", "raise SystemExit('this is the installed one')")
    command = [*ASYNCLUSTER, "run", "--ray", *flags, *target, "--ray"]
    done = run(command, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path / "site")})
    assert done.stdout.splitlines() == [
        "True ray.tune is not covered",
        "True ray.data is not covered",
        "True ray.util.collective is not covered",
        "False ray.serve is not covered",
        f"{{'asyncluster.compat.ray'}} True {cpus}.0 ['--ray']",
    ]
    assert ("resources are ignored" in done.stderr) == bool(flags)


@pytest.mark.system
def test_install_and_submit_on_a_standing_cluster(blocking_cluster, tmp_path):
    write(tmp_path / "library.py", "import ray\n@ray.remote\ndef where(): return ray.__name__\n")
    program = "import library, ray; ray.init('auto'); print(ray.get(library.where.remote()))"
    variables = {"ASYNCLUSTER_ADDRESS": blocking_cluster.address}
    script = f"import asyncluster.compat.ray; asyncluster.compat.ray.install(); {program}"
    assert run_script(tmp_path, script, env=variables) == "asyncluster.compat.ray\n"
    command = [*ASYNCLUSTER, "submit", "--ray", "--follow", write(tmp_path / "main.py", program)]
    assert run(command, cwd=tmp_path, env=variables).stdout == "asyncluster.compat.ray\n"


def test_install_comes_before_ray_itself(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", os)
    with pytest.raises(RuntimeError, match="imported already"):
        ray.install()


@pytest.mark.system
def test_pip(job, tmp_path):
    make_wheel(tmp_path, "sample", "7")
    packages = {"packages": [f"sample @ {next(tmp_path.glob('*.whl')).as_uri()}"], "pip_check": False}
    version = ray.remote(runtime_env={"pip": packages})(lambda: __import__("sample").VERSION)
    assert ray.get(version.remote()) == "7"


def test_a_class_takes_parameters_and_is_no_sequence():
    assert Adder[int] is Adder
    with pytest.raises(TypeError, match="not iterable"):
        iter(Adder)


def test_a_setup_hook_and_a_dynamic_number_of_results(blocking_cluster):
    @ray.remote(num_returns="dynamic")
    def letters():
        yield from os.environ["LETTERS"]

    with ray.init(runtime_env={"worker_process_setup_hook": lambda: os.environ.update(LETTERS="ab")}):
        assert ray.get(list(ray.get(letters.remote()))) == ["a", "b"]
