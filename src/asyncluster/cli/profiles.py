"""Samples of stacks as a table, a flame graph or a speedscope file."""

import html
import json
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import PurePath
from typing import NamedTuple

from asyncluster._wire.debugging import SAMPLES_PER_SECOND
from asyncluster.cli.jobs import printable

_MAIN = "MainThread"
_TOP = 15
_FRAME = re.compile(r"(.*?) \((.*?)(?::(\d+))?\)")
_OURS = re.compile(r"/asyncluster/(_[a-z]+|store|sync|compat|paramserver)/|/asyncluster/\w+\.py$")
_WAITING = re.compile(r"/(threading|queue|selectors|futures/thread)\.py$")
_WIDTH, _ROW, _LETTER = 1200, 18, 7.3  # pixels


class Frame(NamedTuple):
    function: str
    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        return f"{self.function} ({PurePath(self.file).name}:{self.line})" if self.file else self.function


IDLE, RUNTIME = Frame("(waiting for calls, or at an await)"), Frame("(receiving, replying and saving)")

Stacks = Counter[tuple[Frame, ...]]


def parse(text: str) -> dict[str, Stacks]:
    """Return each thread's stacks from the user's code on, the main one's first. Idle others are left out."""
    threads: dict[str, Stacks] = defaultdict(Counter, {_MAIN: Counter()})
    for line in text.splitlines():
        stack, _, count = line.rpartition(" ")
        thread, *parts = stack.split(";")
        frames = [Frame(m[1], m[2], int(m[3] or 0)) for m in map(_FRAME.fullmatch, parts) if m]
        if not (frames and count.isdecimal()):
            continue
        # py-spy knows no names for threads in a forked process.
        is_main = any(each.function == "run_job" and _OURS.search(each.file) for each in frames)
        if is_main:
            threads[_MAIN][_from_the_call_on(frames)] += int(count)
        elif not (_WAITING.search(frames[-1].file) or _is_runtime_thread(frames)):
            threads[thread.partition(": ")[2] or thread][tuple(frames)] += int(count)
    return threads


def _is_runtime_thread(frames: list[Frame]) -> bool:
    return any(_OURS.search(each.file) for each in [f for f in frames if not _WAITING.search(f.file)][:1])


def _from_the_call_on(frames: list[Frame]) -> tuple[Frame, ...]:
    frames = frames[[each.function for each in frames].index("run_job") :]
    first = next((n for n, each in enumerate(frames) if not _OURS.search(each.file)), len(frames))
    caller = frames[first - 1]
    if first < len(frames) and "/asyncluster/_job/" in caller.file:
        return tuple(frames[first:])
    return (IDLE,) if caller.function.endswith(("_run_until", "spin")) else (RUNTIME, *frames[first:])


def top_functions(threads: dict[str, Stacks]) -> Iterator[str]:
    """Shares are of the whole time, and our own functions count for the user's that has called them."""
    whole = threads[_MAIN].total() or 1
    for name, stacks in threads.items():
        own, total = Counter[Frame](), Counter[Frame]()
        for stack, count in stacks.items():
            theirs = [each for each in stack if not _OURS.search(each.file)]
            own[theirs[-1]] += count
            total.update(dict.fromkeys(theirs, count))
        yield f"   own   total  {'function' if name == _MAIN else f'in the thread {name}'}"
        for frame in sorted(
            dict(total.most_common(_TOP)) | dict(own.most_common(_TOP)), key=lambda f: (-own[f], -total[f])
        )[:_TOP]:
            yield f"{own[frame] / whole:6.1%}  {total[frame] / whole:6.1%}  {frame}"


def speedscope(threads: dict[str, Stacks], title: str) -> str:
    frames = dict.fromkeys(frame for stacks in threads.values() for stack in stacks for frame in stack)
    numbers = {frame: number for number, frame in enumerate(frames)}
    profiles = [
        {
            "type": "sampled",
            "name": name,
            "unit": "seconds",
            "startValue": 0,
            "endValue": stacks.total() / SAMPLES_PER_SECOND,
            "samples": [[numbers[frame] for frame in stack] for stack in stacks],
            "weights": [count / SAMPLES_PER_SECOND for count in stacks.values()],
        }
        for name, stacks in threads.items()
    ]
    listed = [{"name": each.function, "file": each.file, "line": each.line} for each in frames]
    schema = "https://www.speedscope.app/file-format-schema.json"
    return json.dumps({"$schema": schema, "name": title, "shared": {"frames": listed}, "profiles": profiles})


def flame_graph(threads: dict[str, Stacks], title: str) -> str:
    """Callers are above what they call. A box's tooltip has its whole name and its share."""
    widths = Counter[tuple[Frame, ...]]()
    for name, stacks in threads.items():
        for stack, count in stacks.items():
            path = (Frame(title if name == _MAIN else name), *stack)
            widths.update({path[:depth]: count for depth in range(1, len(path) + 1)})
    scale, whole = (
        _WIDTH / max(sum(each.total() for each in threads.values()), 1),
        threads[_MAIN].total() or 1,
    )
    next_left: dict[tuple[Frame, ...], float] = {(): 0.0}
    boxes = []
    for path, count in sorted(widths.items()):
        left = next_left[path] = next_left[path[:-1]]
        next_left[path[:-1]] += (width := count * scale)
        name, top = printable(str(path[-1])), _ROW * (len(path) - 1)
        label = html.escape(name[: max(0, int((width - 6) / _LETTER))])
        colour = f"hsl({zlib.crc32(path[-1].file.encode(errors='replace')) % 50},85%,70%)"
        boxes.append(
            f'<g><title>{html.escape(name)}: {count / whole:.1%}</title><rect x="{left:.1f}" y="{top}" '
            f'width="{width:.1f}" height="{_ROW}" fill="{colour}" stroke="white"/>'
            f'<text x="{left + 3:.1f}" y="{top + 13}">{label}</text></g>'
        )
    size = f"0 0 {_WIDTH} {_ROW * max(map(len, widths), default=1)}"
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="{size}" font-family="monospace" font-size="12">'
    return "\n".join([head, *boxes, "</svg>\n"])


WRITERS = {".svg": flame_graph, ".json": speedscope}
