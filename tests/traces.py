"""Reading a timeline, and checking it against the Trace Event Format."""

import json
from collections import defaultdict
from itertools import pairwise
from types import SimpleNamespace

REQUIRED = {
    "M": {"name": str, "pid": int, "args": dict},
    "X": {"name": str, "cat": str, "pid": int, "tid": int, "ts": float, "dur": float},
    "b": {"name": str, "cat": str, "pid": int, "id2": dict, "ts": float},
    "e": {"name": str, "cat": str, "pid": int, "id2": dict, "ts": float},
}


def read_spans(path):
    """Return all spans in the order of their beginnings. Times are in seconds."""
    events = json.loads(path.read_text())["traceEvents"]
    processes, begun, threads, spans = {}, {}, defaultdict(list), []
    for event in events:
        assert all(type(event[key]) is kind for key, kind in REQUIRED[event["ph"]].items()), event
        key = event["pid"], event.get("cat"), event.get("id2", {}).get("local")
        if event["name"] == "process_name" and event["ph"] == "M":
            processes[event["pid"]] = event["args"]["name"]
        elif event["ph"] == "X":
            threads[event["tid"]].append(event)
            spans.append(event | {"method": event["name"]})
        elif event["ph"] == "b":
            assert begun.setdefault(key, event) is event
        elif event["ph"] == "e":
            first = begun.pop(key)
            spans.append(first | {"dur": event["ts"] - first["ts"], "method": first["args"]["method"]})
    assert not begun and all(span["dur"] >= 0 for span in spans)
    for row in threads.values():  # a viewer drops those that overlap without nesting
        assert all(one["ts"] + one["dur"] <= other["ts"] + 1e-3 for one, other in pairwise(row))
    return [
        SimpleNamespace(
            process=processes[span["pid"]],
            kind=span["cat"],
            method=span["method"],
            began=span["ts"] / 1e6,
            ended=(span["ts"] + span["dur"]) / 1e6,
            seconds=span["dur"] / 1e6,
            args=span["args"],
        )
        for span in sorted(spans, key=lambda span: span["ts"])
    ]


def read_runs(path):
    return [span for span in read_spans(path) if span.kind == "running"]
