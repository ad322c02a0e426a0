"""xparl's master and worker: native ones on the I/O thread, which serve from their construction."""

import contextlib
import os
import pickle
from typing import Any

from asyncluster import sync
from asyncluster._runtime import io_thread
from asyncluster._runtime.tasks import logger
from asyncluster._wire.addresses import tidy
from asyncluster._worker.pool import Pool
from asyncluster.compat.parl import _hosted
from asyncluster.compat.parl._client import MASTER_TIMEOUT
from asyncluster.compat.parl._monitor import View, summarise
from asyncluster.errors import NotConnectedError

HOST_VARIABLE = "ASYNCLUSTER_HOST"
WORKER_OPTIONS: dict[str, Any] = {"master_timeout": MASTER_TIMEOUT, "preload": [_hosted.__name__]}


def _host_from_environment() -> str | None:
    return tidy(os.environ.get(HOST_VARIABLE, "")) or None


def _port(given: Any) -> Any:
    """xparl took ports as text too."""
    return int(given) if isinstance(given, str) and given.strip().isdecimal() else given


class _Server:
    def __init__(self, native: sync.Master | sync.Worker) -> None:
        self._native = native.__enter__()

    def run(self) -> None:
        """Wait until it has ended. It serves whether or not this is called."""
        try:
            self._native.serve_forever()
        except NotConnectedError as error:
            logger.warning("asyncluster: %s", error)

    def exit(self) -> None:
        """End it, and its actors. Any thread may call this, any number of times."""
        self._native.__exit__()


class Master(_Server):
    """Listens on ``port``, on loopback unless ``$ASYNCLUSTER_HOST`` says otherwise.

    With a ``monitor_port`` it serves the monitor at ``monitor_url``, which is None without one.
    Either ``device`` takes workers and actors of both kinds.
    """

    def __init__(self, port: int | str, monitor_port: int | str | None = None, device: str = "cpu") -> None:
        if device not in ("cpu", "gpu"):
            raise ValueError(f"device is 'cpu' or 'gpu', not {device!r}")
        host = _host_from_environment() or "127.0.0.1"
        native = sync.Master(_port(port), host=host, monitor_port=_port(monitor_port))
        super().__init__(native)
        self.port = int(native.address.rpartition(":")[2])
        self.device = device
        self.monitor_url = native.monitor_url
        self._view = View(native.address)
        self._exited = False

    def exit(self) -> None:
        self._exited = True  # its port may go to another master
        super().exit()

    @property
    def cpu_num(self) -> int:
        """How many CPUs are vacant."""
        return int(summarise(self._status())["total_vacant_cpus"])

    @property
    def gpu_num(self) -> int:
        """How many GPUs are vacant."""
        return int(summarise(self._status())["total_vacant_gpus"])

    @property
    def worker_num(self) -> int:
        return len(self._status()["workers"])

    def _get_status(self) -> bytes:
        return pickle.dumps(self._status())

    def _status(self) -> dict[str, Any]:
        if not self._exited:
            with contextlib.suppress(NotConnectedError):
                return self._view.status()
        return {"workers": {}, "clients": {}, "client_jobs": {}}


class Worker(_Server):
    """Hosts actors on ``cpu_num`` CPUs, by default all, and on the GPUs in ``gpu``, as in ``"0,1"``."""

    def __init__(
        self,
        master_address: str,
        cpu_num: int | None = None,
        log_server_port: int | str | None = None,
        gpu: str = "",
    ) -> None:
        native = sync.Worker(
            master_address,
            cpu_num,
            gpus=gpu or (),
            host=_host_from_environment(),
            log_server_port=_port(log_server_port or 0),
            **WORKER_OPTIONS,
        )
        super().__init__(native)
        self.job_buffer = _JobBuffer(native._service._pool)  # type: ignore[attr-defined]


class _JobBuffer:
    """The processes that are waiting to become actors."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    def qsize(self) -> int:
        async def count() -> int:
            return len(self._pool.warm)

        return io_thread.block(count())

    def full(self) -> bool:
        return 0 < self._pool.size <= self.qsize()
