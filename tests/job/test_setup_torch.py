"""`connect(setup=)` with the libraries that the guide names. Like torch, they are only in the dev extra."""

import re
from pathlib import Path

import pytest
from support import run_script

USE = """
from asyncluster import sync

@sync.remote_class
class Actor:
    def use(self):
        logger.info("kept")
        config = OmegaConf.create({"steps": "${double:4}"})
        return gymnasium.make("Short-v0").spec.max_episode_steps, config.steps, jax.tree.leaves(Pair(1, 2))

with sync.connect(setup=setup, echo=False):
    print(Actor().use(), "kept" in open("train.log").read())
"""


@pytest.mark.system
def test_the_guides_example(tmp_path):
    guide = (Path(__file__).parents[2] / "docs/guide.md").read_text()
    example = re.search(r"## Logging and setup.*?```python\n(.*?)\n\nsetup\(\)", guide, re.S)[1]
    assert run_script(tmp_path, f"{example}\n\nsetup()\n{USE}") == "(50, 8, [1, 2]) True\n"
