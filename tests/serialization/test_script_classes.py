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
