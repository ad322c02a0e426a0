"""The causes of an actor's end that docs/failures.md lists."""

import functools
import re
from pathlib import Path


@functools.cache
def causes():
    """Return the words by which its table knows each."""
    table = (Path(__file__).parent.parent / "docs/failures.md").read_text().split("## What ends an actor")[1]
    first_cells = re.findall(r"^\| (.*?) \|", table.split("\n## ")[0], re.M)
    return [words for cell in first_cells for words in re.findall(r'"(.*?)"', cell)]


def is_listed(cause):
    return any(words in str(cause) for words in causes())
