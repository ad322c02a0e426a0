"""A cluster's state in the shapes that xparl gave it. It asks the master without joining."""

import contextlib
import itertools
import json
import os
import time
from collections import Counter
from typing import Any
from urllib.parse import urlsplit

from asyncluster._runtime.io_thread import block
from asyncluster._wire import addresses, tokens
from asyncluster._wire.inquiries import Inquirer
from asyncluster._wire.tokens import Credentials
from asyncluster.errors import NotConnectedError

_FRESH_SECONDS = 0.1
_GIB = 1 << 30
_BLANKS = str.maketrans("01", " \t")

_looks = itertools.count()


class View:
    def __init__(self, master_address: str, credentials: Credentials | None = None) -> None:
        address = addresses.parse_address(master_address)
        self._inquirer = Inquirer(address, credentials or tokens.find_credentials())

    def status(self) -> dict[str, Any]:
        """Return ``workers`` by address, ``clients`` by id, and ``client_jobs``."""
        # The master reuses a recent answer to the same search. Scripts look right after they act, so
        # each look is a search of its own that, being blank, matches every actor.
        search = f"{os.getpid():b}{next(_looks):032b}".translate(_BLANKS)
        overview = json.loads(block(self._inquirer.overview(search)))
        jobs: dict[str, dict[str, str]] = {client["client_id"]: {} for client in overview["clients"]}
        running: Counter[str] = Counter()
        for actor in sorted(overview["actors"], key=lambda actor: -actor["age_seconds"]):
            if actor["log_url"]:
                jobs.setdefault(actor["client_id"], {})[actor["job_id"]] = urlsplit(actor["log_url"]).netloc
                running[actor["client_id"]] += actor["state"] != "dead"
        clients = {
            client["client_id"]: {
                "client_hostname": client["hostname"],
                "file_path": os.path.dirname(client["script"]),
                "actor_num": running[client["client_id"]],
            }
            for client in overview["clients"]
        }
        # xparl gave the name Master to the first worker on the master's machine.
        listed = sorted(overview["workers"], key=lambda worker: not self._is_beside_master(worker))
        workers = {worker["address"]: _describe(worker) for worker in listed}
        if listed and self._is_beside_master(listed[0]):
            workers[listed[0]["address"]]["hostname"] = "Master"
        return {"workers": workers, "clients": clients, "client_jobs": jobs}

    def _is_beside_master(self, worker: dict[str, Any]) -> bool:
        host = addresses.parse_address(worker["address"]).host
        return addresses.is_loopback(host) or self._inquirer.master.host in (host, worker["hostname"])


def _describe(worker: dict[str, Any]) -> dict[str, Any]:
    described = {
        "hostname": worker["hostname"],
        "used_memory": round(worker["host_memory_used"] / _GIB, 2),
        "vacant_memory": round((worker["host_memory"] - worker["host_memory_used"]) / _GIB, 2),
    }
    for kind in ("cpus", "gpus"):
        described[f"vacant_{kind}"] = vacant = int(worker[f"vacant_{kind}"])
        described[f"used_{kind}"] = int(worker[f"total_{kind}"]) - vacant
    return described


def summarise(status: dict[str, Any]) -> dict[str, Any]:
    """Return `ClusterMonitor.data` for what `View.status` gave."""
    workers = list(status["workers"].values())
    data = {**status, "workers": workers, "clients": list(status["clients"].values())}
    for kind in ("cpus", "gpus"):
        data[f"total_vacant_{kind}"] = vacant = sum(worker[f"vacant_{kind}"] for worker in workers)
        data[f"total_{kind}"] = vacant + sum(worker[f"used_{kind}"] for worker in workers)
    return data


class _LiveData(dict[str, Any]):
    """Brought up to date by being read, so that it needs no thread and no closing."""

    def __init__(self, view: View) -> None:
        super().__init__(summarise(view.status()))
        self._view = view
        self._taken = time.monotonic()

    def refresh(self) -> None:
        with contextlib.suppress(NotConnectedError):  # the last that was seen stays
            self.update(summarise(self._view.status()))
        self._taken = time.monotonic()

    def __getitem__(self, key: str) -> Any:
        if time.monotonic() - self._taken > _FRESH_SECONDS:
            self.refresh()
        return super().__getitem__(key)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _Json(str):
    """JSON text that can also be indexed by key, as the dict that PARL 2.2.1 returns here is."""

    def __getitem__(self, key: Any) -> Any:
        return json.loads(self)[key] if isinstance(key, str) else super().__getitem__(key)


class ClusterMonitor:
    """Watches the cluster at ``master_address``. ``gpu_cluster`` is ignored: GPUs are always counted."""

    def __init__(self, master_address: str, gpu_cluster: bool = False) -> None:
        self._data = _LiveData(View(master_address))

    @property
    def data(self) -> dict[str, Any]:
        """``workers``, ``clients``, ``client_jobs``, and the total and vacant CPUs and GPUs, as of now."""
        self._data.refresh()
        return self._data

    def get_data(self) -> str:
        """Return `data` as JSON."""
        return _Json(json.dumps(self.data))
