"""`asyncluster profile`."""

import json
import signal
import sys
import time
from xml.etree import ElementTree

import pytest
from actors import BlockingProbe, FutureProbe, Gate
from click.testing import CliRunner
from support import ASYNCLUSTER, eventually, started

from asyncluster._worker import profiler
from asyncluster.cli import main, profiles


def planted():
    end = time.monotonic() + 0.05
    while time.monotonic() < end:
        pass


def train(gate):
    gate.mark_reached()
    while not gate.is_open():
        planted()


@pytest.fixture
def profile(blocking_cluster):
    flags = ["--seconds", "1", "--address", blocking_cluster.address]
    return lambda *words: CliRunner().invoke(main, ["profile", *map(str, words), *flags])


@pytest.fixture(params=["py-spy", "itself"])
def is_from_inside(request, monkeypatch):
    async def is_refused(*arguments):
        return False

    if request.param == "itself":
        monkeypatch.setattr(profiler, "_sample_from_outside", is_refused)
    return request.param == "itself"


def test_it_names_the_slow_function(profile, is_from_inside, tmp_path):
    gate = Gate(tmp_path)
    training = FutureProbe.options(name="learner")().run(train, gate)
    eventually(gate.is_reached)
    done = profile("learner", "-o", tmp_path / "profile.json")
    gate.open()
    training.result()

    assert ("sampled itself" in done.stderr) == is_from_inside
    assert done.stdout.splitlines()[1].split()[2:] == [
        "planted",
        f"(test_profiles.py:{planted.__code__.co_firstlineno})",
    ]
    saved = json.loads((tmp_path / "profile.json").read_text())
    (thread,) = saved["profiles"]
    _, heaviest = max(zip(thread["weights"], thread["samples"], strict=True))
    assert [saved["shared"]["frames"][n]["name"] for n in heaviest][1:] == ["train", "planted"]


def test_an_idle_actor_is_said_to_wait(profile, is_from_inside, tmp_path):
    actor = BlockingProbe.options(name="<idle>")()
    actor.pid()
    done = profile("<idle>", "-o", tmp_path / "flames.svg")
    assert "waiting for calls" in done.stdout.splitlines()[1]
    titles = [each.text for each in ElementTree.parse(tmp_path / "flames.svg").findall(".//{*}title")]
    assert titles[0].startswith("<idle> ") and any("waiting for calls" in title for title in titles)
    assert actor.add_one(1) == 2


@pytest.mark.system
def test_one_that_is_interrupted_makes_way_for_the_next(profile, is_from_inside, blocking_cluster):
    actor = BlockingProbe.options(name="learner")()
    actor.pid()
    words = "profile", "learner", "--seconds", 600, "--address", blocking_cluster.address
    with started([*ASYNCLUSTER, *words]) as first:
        eventually(lambda: blocking_cluster._service._workers[0]._profiler._busy)
        assert "another profile" in profile("learner").stderr
        first.send_signal(signal.SIGINT)
        first.wait()
    eventually(lambda: "waiting for calls" in profile("learner").stdout)
    eventually(lambda: "sampler.py" not in actor.run(lambda: str(sys._current_frames())))


def test_wrong_requests_are_refused_before_any_sampling(profile, tmp_path):
    assert "must end in .svg or .json" in profile("learner", "-o", tmp_path / "profile.png").stderr
    assert "there is no folder" in profile("learner", "-o", tmp_path / "missing" / "flames.svg").stderr
    assert "no actor is named 'learner'" in profile("learner").stderr


def test_a_box_of_the_flame_graph_lies_under_its_caller_and_is_as_wide_as_its_share():
    a, b, c = (profiles.Frame(name) for name in "abc")
    threads = {"MainThread": profiles.Stacks({(a,): 1, (a, b): 1, (c,): 2})}
    boxes = ElementTree.fromstring(profiles.flame_graph(threads, "all")).findall("{*}g")
    found = {box[0].text: [float(box[1].get(key)) for key in ("x", "y", "width")] for box in boxes}
    assert found == {
        "all: 100.0%": [0, 0, 1200],
        "a: 50.0%": [0, 18, 600],
        "b: 25.0%": [0, 36, 300],
        "c: 50.0%": [600, 18, 600],
    }
