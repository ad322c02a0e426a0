"""A cluster as tables in a terminal."""

from collections.abc import Iterable, Mapping
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.table import Table

from asyncluster.cli.jobs import printable
from asyncluster.status import ActorInfo, ClusterStatus

_URGENCY = ("failed", "restarting", "pending", "starting", "alive")
_RECENT_SECONDS = 60  # for so long the live table shows an actor that has failed


def make_console() -> Console:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000  # one row to a line, for grep
    return console


def snapshot_tables(address: str, snapshot: ClusterStatus) -> RenderableType:
    workers = (
        {
            "worker": worker.worker_id,
            "state": "draining" if worker.draining else "up",
            "address": worker.address,
            "pid": worker.pid,
            "vacant CPUs": f"{worker.vacant_cpus:g}/{worker.total_cpus:g}",
            "vacant GPUs": f"{worker.vacant_gpus:g}/{worker.total_gpus:g}",
            "vacant resources": ", ".join(
                f"{name} {worker.vacant_resources[name]:g}/{total:g}"
                for name, total in worker.resources.items()
            ),
        }
        for worker in snapshot.workers
    )
    clients = (
        {"client": client.client_id[:8], "host": client.hostname, "pid": client.pid, "script": client.script}
        for client in snapshot.clients
    )
    actors = (
        {
            "job": actor.job_id[:8],
            "class": _title(vars(actor)),
            "name": actor.name,
            "state": actor.state,
            "worker": actor.worker,
            "pid": actor.pid,
            "CPUs": f"{actor.n_cpu:g}",
            "GPUs": f"{actor.n_gpu:g}",
            "client": actor.client_id[:8],
            "restarts": _restarts(actor.restarts, actor.restart_cause),
        }
        for actor in snapshot.actors
        if actor.kind != "run"
    )
    runs = [
        {
            "job": run.job_id[:8],
            "name": run.name,
            "state": _outcome(run),
            "worker": run.worker,
            "pid": run.pid,
            "cause": _shortened(run.cause or "", 100) if run.exit_code != 0 else "",
        }
        for run in snapshot.runs
    ]
    return Group(
        _headline(address, snapshot.vacant_cpus, snapshot.total_cpus),
        _table("Workers", workers),
        _table("Clients", clients),
        *([_table("Submitted runs", runs)] if runs else []),
        *_gang_table([vars(gang) for gang in snapshot.gangs]),
        _table("Actors", actors),
    )


def live_tables(address: str, overview: dict[str, Any], height: int | None) -> RenderableType:
    """Show what is going on, with what needs attention first, in ``height`` lines if that is given."""
    workers = sorted(overview["workers"], key=lambda worker: -worker["cpu"])[: height and max(1, height // 4)]
    actors = [
        a
        for a in overview["actors"]
        if not a["cause"] or (a["failed"] and a["dead_seconds"] < _RECENT_SECONDS)
    ]
    actors.sort(key=lambda actor: _URGENCY.index(_state(actor)))
    waits = [printable(f"{wait['count']} waiting: {wait['reason']}") for wait in overview["waiting"][:3]]
    gangs = overview["gangs"][: height and 3]
    room = height and max(1, height - len(workers) - 2 * len(waits) - 8 - (len(gangs) + 3) * bool(gangs))
    worker_rows = (
        {
            "worker": worker["worker_id"],
            "state": "draining" if worker["draining"] else "up",
            "vacant CPUs": f"{worker['vacant_cpus']:g}/{worker['total_cpus']:g}",
            "actors": worker["actors"],
            **_load(worker),
        }
        for worker in workers
    )
    actor_rows = (
        {
            "job": actor["job_id"][:8],
            "actor": _shortened(actor["name"] or _title(actor), 24),
            "state": _state(actor) + (f" ({actor['restarts']} restarts)" if actor["restarts"] else ""),
            "queue": actor["queued"],
            "errors": actor["errors"],
            **_load(actor),
            "now": _doing(actor),
        }
        for actor in actors[:room]
    )
    return Group(
        _headline(address, overview["vacant_cpus"], overview["total_cpus"]),
        *waits,
        _table("Workers", worker_rows, len(overview["workers"])),
        *_gang_table(gangs, is_brief=True),
        _table("Actors", actor_rows, len(actors) + overview["unlisted_actors"]),
    )


def _gang_table(gangs: list[dict[str, Any]], *, is_brief: bool = False) -> list[RenderableType]:
    rows = (
        {
            "gang": gang["gang_id"][:8],
            "of": f"{gang['size']} x {gang['class_name']}",
            "name": gang["name"],
            "state": gang["state"],
            "workers": _shortened(
                ", ".join(dict.fromkeys(filter(None, gang["workers"]))), 30 if is_brief else 200
            ),
            "CPUs": f"{gang['n_cpu']:g}",
            "GPUs": f"{gang['n_gpu']:g}",
            "restarts": gang["restarts"],
            **({} if is_brief else {"why it waits": gang["waiting_for"]}),
        }
        for gang in gangs
    )
    return [_table("Gangs and reservations", rows)] if gangs else []


def _outcome(run: ActorInfo) -> str:
    if run.state != "dead":
        return "running" if run.state == "alive" else run.state
    return "ended" if run.exit_code is None else "failed" if run.exit_code else "finished"


def _title(actor: dict[str, Any]) -> str:
    rank = "" if actor["rank"] is None else f"[{actor['rank']}]"
    return f"{actor['class_name']}{'()' if actor['kind'] == 'function' else rank}"


def _headline(address: str, vacant: float, total: float) -> str:
    return f"Cluster at {address}: {vacant:g} of {total:g} CPUs vacant"


def _restarts(count: int, cause: str | None) -> str:
    return f"{count}, last as it {_shortened(cause, 60)}" if cause else str(count)


def _state(actor: dict[str, Any]) -> str:
    return "failed" if actor["failed"] else str(actor["state"])


def _doing(actor: dict[str, Any]) -> str:
    if actor["method"]:
        return f"{_shortened(actor['method'], 48)} {actor['method_seconds']:.1f} s"
    return _shortened(actor["cause"] or (actor["state"] == "restarting" and actor["restart_cause"]) or "", 60)


def _load(record: dict[str, Any]) -> dict[str, str]:
    return {
        "calls/s": f"{record['call_rate']:,.0f}",
        "CPU": f"{record['cpu']:.0%}",
        "MiB": f"{record['memory'] >> 20:,}",
    }


def _shortened(text: str, length: int) -> str:
    line = text.partition("\n")[0]
    return line if len(line) <= length else line[: length - 3] + "..."


def _table(title: str, rows: Iterable[Mapping[str, object]], total: int | None = None) -> RenderableType:
    table = Table(box=None, pad_edge=False, collapse_padding=total is not None)
    for row in rows:
        for column in () if table.columns else row:
            table.add_column(column, overflow="fold")
        table.add_row(*(printable("" if cell is None else str(cell)) for cell in row.values()))
    extent = f"{table.row_count} of {total}" if (total or 0) > table.row_count else table.row_count
    return Group(f"\n{title}: {extent}", table) if extent else f"\n{title}: none"
