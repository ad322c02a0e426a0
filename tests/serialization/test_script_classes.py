"""A script's classes are the same at home, in an actor, and after coming back."""

import os
from pathlib import Path

import pytest
import script_classes
from support import run_script

SEEDS = range(int(os.environ.get("CLASS_SEEDS", "8")))
CHECK = """
import script_classes
from asyncluster import sync

@sync.remote_class
class Inspector:
    def describe(self, sample):
        return script_classes.describe(sample), sample

    def define(self, seed):
        space = vars(__import__("__main__"))
        exec(compile(script_classes.make_source(seed), "<cell>", "exec", dont_inherit=True), space)
        return [(script_classes.describe(each, has_hints=False), each) for each in space["SAMPLES"]]

def compare(here, there):
    for key in here | there:
        assert here.get(key) == there.get(key), f"{here['names']} {key}:\\n{here.get(key)}\\n{there.get(key)}"

with sync.connect():
    inspector = Inspector()
    for sample in SAMPLES * 3:
        there, returned = inspector.describe(sample)
        assert type(returned) is type(sample)
        compare(script_classes.describe(sample), there)
        compare(script_classes.describe(returned), there)
    for there, foreign in Inspector().define(SEED + 1000):
        compare(script_classes.describe(foreign, has_hints=False), there)
print("same")
"""


@pytest.mark.parametrize("seed", SEEDS)
def test_generated_classes(seed, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(script_classes.__file__).parent), prepend=os.pathsep)
    assert run_script(tmp_path, f"{script_classes.make_source(seed)}SEED = {seed}\n{CHECK}") == "same\n"


def test_members_of_an_enum_that_are_collections_keep_their_items(tmp_path):
    source = """
    import enum
    from asyncluster import sync

    class Settings(dict, enum.Enum):
        FAST = {"rate": 1}

    class Layers(list, enum.Enum):
        DEEP = [1, 2]

    class Actor:
        def read(self):
            return dict(Settings.FAST), list(Layers.DEEP)

    with sync.connect():
        print(sync.remote_class(Actor)().read())
    """
    assert run_script(tmp_path, source) == "({'rate': 1}, [1, 2])\n"


def test_annotations_bring_no_data_along_and_import_nothing_until_they_are_read(tmp_path):
    source = """
    from __future__ import annotations
    import sys, typing, wave
    from asyncluster import sync

    batch = [0] * 1000

    class Actor:
        def look(self, size: typing.Annotated[int, "batch"] = 0, sound: wave.Wave_read | None = None):
            before = "batch" in globals(), "wave" in sys.modules
            return before, typing.get_type_hints(self.look)["sound"]

    with sync.connect():
        print(sync.remote_class(Actor)().look())
    """
    assert run_script(tmp_path, source) == "((False, False), wave.Wave_read | None)\n"
