"""The master's overview as Prometheus text."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

_STATES = ("pending", "starting", "alive", "restarting")
_ID_DIGITS = 12  # enough to tell actors apart, and not the key to their logs

# Each is a metric's name, the field that holds it, and its help. A name that ends in _total is a counter.
_WORKER_METRICS = (
    ("cpus", "total_cpus", "CPUs that the worker offers."),
    ("vacant_cpus", "vacant_cpus", "CPUs that no actor holds."),
    ("gpus", "total_gpus", "GPUs that the worker offers."),
    ("vacant_gpus", "vacant_gpus", "GPUs that no actor holds."),
    ("draining", "draining", "1 if the worker takes no more actors."),
    ("actors", "actors", "Actors on the worker."),
    ("cpu_cores", "cpu", "Cores that its actors used in the last second."),
    ("memory_bytes", "memory", "Resident memory of its actors."),
    ("host_memory_bytes", "host_memory", "Memory of its machine."),
    ("host_memory_used_bytes", "host_memory_used", "Memory of its machine that is not available."),
    ("log_bytes", "log_bytes", "Size of the logs that it keeps."),
    ("heartbeat_age_seconds", "silent_seconds", "Time since the master last heard from it."),
    ("calls_total", "calls", "Calls that its actors have finished."),
    ("call_errors_total", "errors", "Calls that raised."),
    ("call_seconds_total", "call_seconds", "Running time of the finished calls."),
)
_ACTOR_METRICS = (
    ("cpu_cores", "cpu", "Cores that the actor and its children used in the last second."),
    ("memory_bytes", "memory", "Resident memory of the actor and its children."),
    ("queued_calls", "queued", "Calls that have been made and have not started."),
    ("running_calls", "running", "Calls in progress."),
    ("running_seconds", "method_seconds", "Age of the oldest call in progress."),
    ("calls_total", "calls", "Calls that the actor has finished."),
    ("call_errors_total", "errors", "Calls that raised."),
    ("call_seconds_total", "call_seconds", "Running time of the finished calls."),
    ("restarts_total", "restarts", "Times that the actor has been restarted."),
)


def render(overview: dict[str, Any]) -> bytes:
    return generate_latest(_Overview(overview))


class _Overview(Collector):
    def __init__(self, overview: dict[str, Any]) -> None:
        self._overview = overview

    def collect(self) -> Iterator[Metric]:
        overview, counts = self._overview, self._overview["actor_counts"]
        for name, value, text in (
            ("workers", len(overview["workers"]), "Workers in the cluster."),
            ("clients", len(overview["clients"]), "Connected processes."),
            ("cpus", overview["total_cpus"], "CPUs that the workers offer."),
            ("vacant_cpus", overview["vacant_cpus"], "CPUs that no actor holds."),
            ("recently_failed_actors", counts.get("failed", 0), "Failures among the ended actors on record."),
            ("unlisted_actors", overview["unlisted_actors"], "Actors past the limit, which have no series."),
        ):
            yield GaugeMetricFamily(f"asyncluster_{name}", text, value)
        states = GaugeMetricFamily("asyncluster_actors", "Actors that have not ended.", labels=["state"])
        for state in _STATES:
            states.add_metric([state], counts.get(state, 0))
        yield states
        workers = [([worker["worker_id"]], worker) for worker in overview["workers"]]
        yield from _families("worker", _WORKER_METRICS, ["worker"], workers)
        actors = [
            ([a["job_id"][:_ID_DIGITS], a["class_name"], a["name"] or "", a["worker"] or ""], a)
            for a in overview["actors"]
            if a["state"] != "dead"
        ]
        yield from _families("actor", _ACTOR_METRICS, ["job_id", "class", "name", "worker"], actors)


def _families(
    subject: str,
    metrics: tuple[tuple[str, str, str], ...],
    labels: list[str],
    records: list[tuple[list[str], dict[str, Any]]],
) -> Iterator[Metric]:
    # A name may hold lone surrogates, which have no place in UTF-8.
    records = [([text.encode(errors="replace").decode() for text in texts], each) for texts, each in records]
    for name, key, text in metrics:
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(f"asyncluster_{subject}_{name}", text, labels=labels)
        for values, record in records:
            family.add_metric(values, float(record[key]))
        yield family
