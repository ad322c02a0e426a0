import inspect
import pickle
import sys

import pytest
from actors import Probe
from support import run

import asyncluster
from asyncluster import original, remote_class, sync


async def test_subclassing_a_decorated_class_subclasses_the_plain_one(cluster):
    class Child(Probe):
        def __init__(self):
            Probe.__init__(self, "set by the base")

        def add_one(self, value):
            return super().add_one(value) * 10, isinstance(self, Probe), self.value

    assert Child.__bases__ == (original(Probe),) and issubclass(Child, Probe)
    assert (
        Child().add_one(1) == await remote_class(n_cpu=0)(Child)().add_one(1) == (20, True, "set by the base")
    )


def test_a_decorated_class_still_reads_like_a_class():
    assert (Probe.__name__, Probe.kind, original(Probe)(3).doubled) == ("Probe", "probe", 6)
    assert str(inspect.signature(Probe)) == "(value=None)"
    assert (Probe | None) == (original(Probe) | None)
    assert original(pickle.loads(pickle.dumps(Probe))) is original(Probe)


def test_creating_an_actor_without_a_cluster_says_what_to_do():
    """In a new process: one that has lost a cluster is told of that instead."""
    program = "import asyncluster; asyncluster.remote_class(dict)()"
    said = run([sys.executable, "-c", program], check=False).stderr.splitlines()[-1]
    assert "NotConnectedError" in said and "call asyncluster.connect()" in said


@pytest.mark.parametrize(
    ("options", "kind", "text"),
    [
        ({"n_cpus": 1}, TypeError, "did you mean 'n_cpu'"),
        ({"num_cpus": 1}, TypeError, "use n_cpu"),
        ({"max_task_retries": 3}, TypeError, "use retry_calls=True, with max_restarts"),
        ({"n_cpu": -1}, ValueError, "n_cpu must be a number from 0"),
        ({"n_cpu": float("nan")}, ValueError, "n_cpu must be a number from 0"),
        ({"n_cpu": "1"}, TypeError, "n_cpu must be a number"),
        ({"n_gpu": 1.5}, ValueError, "whole number, or a fraction of one device"),
        ({"resources": {"cpu": 1}}, ValueError, "use n_cpu"),
        ({"resources": ["a"]}, TypeError, "must map names to amounts"),
        ({"max_memory": "lots"}, ValueError, "such as '512MiB'"),
        ({"max_memory": 0}, ValueError, "more than 0"),
        ({"env": {"A": 1}}, TypeError, r"use str\(\)"),
        ({"env": {"A=B": ""}}, ValueError, "cannot be set"),
        ({"max_concurrency": 0}, ValueError, "at least 1"),
        ({"name": ""}, ValueError, "1 to 256 characters"),
        ({"detached": "yes"}, TypeError, "True or False"),
    ],
)
def test_a_bad_option_is_refused_where_it_is_written(options, kind, text):
    for use in (remote_class, sync.remote_class, Probe.options):
        with pytest.raises(kind, match=text):
            use(**options)


@pytest.mark.parametrize(
    ("given", "size"),
    [
        (512, 512 << 20),
        (0.5, 1 << 19),
        ("2GiB", 2 << 30),
        (" 1.5 gb ", 1_500_000_000),
        ("3G", 3 << 30),
        ("7", 7 << 20),
    ],
)
def test_memory_sizes(given, size):
    assert Probe.options(max_memory=given)._asyncluster_options.max_memory == size


def test_only_classes_can_be_decorated():
    with pytest.raises(TypeError, match="is for classes, and len is a function; use remote_function"):
        remote_class(len)
    with pytest.raises(TypeError, match="expected a class, not 2; options go by keyword"):
        remote_class(2)


def test_importing_stays_light_and_every_public_name_exists():
    def loaded_by(statement):
        return set(
            run([sys.executable, "-c", f"import sys; {statement}; print(*sys.modules)"]).stdout.split()
        )

    heavy = {"torch", "aiohttp", "rich", "click", "cryptography"}
    assert not loaded_by("import asyncluster") & {*heavy, "numpy", "sqlite3"}
    assert not loaded_by("from asyncluster import *; from asyncluster.sync import *") & heavy
    assert asyncluster.ClusterError in asyncluster.ActorDiedError.__mro__


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("env", lambda: {"A": "x" * (8 << 20)}),
        ("env", lambda: dict.fromkeys(map(str, range(100_001)), "")),
        ("resources", lambda: {"x" * (8 << 20): 1}),
        ("restore", lambda: "x" * (8 << 20)),
    ],
)
def test_an_option_too_large_for_a_message_is_refused_at_once(name, make):
    with pytest.raises(ValueError, match=f"{name} may hold .* pass large data as an argument"):
        Probe.options(**{name: make()})
