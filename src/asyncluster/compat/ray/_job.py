"""A Ray *job*: what `init` settles, and every process that is started under it inherits."""

import contextlib
import dataclasses
import functools
import logging
import os
import pkgutil
import secrets
import threading
from collections.abc import Callable, Mapping
from typing import Any, Self

import asyncluster
from asyncluster import sync
from asyncluster.compat.ray import _timeline
from asyncluster.compat.ray import runtime_env as environments
from asyncluster.compat.ray._importing import describe_gap

_SETUP = "ray.init"
_TUNING = frozenset(
    "cgroup_path configure_logging dashboard_host dashboard_port enable_resource_isolation include_dashboard "  # noqa: SIM905
    "labels local_mode logging_config logging_format logging_level object_spilling_directory "
    "object_store_memory system_reserved_cpu system_reserved_memory".split()
)

logger = logging.getLogger("asyncluster")


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    job_id: str
    namespace: str
    runtime_env: dict[str, Any]
    folders: environments.Folders
    setup_hook: Callable[[], object] | str | None


active: Job | None = None
_client: sync.Client | None = None
_cleanup = contextlib.ExitStack()
_starting = threading.RLock()  # several threads may be the first to use the cluster


def current() -> Job:
    """Return the job, which the first use of the cluster begins if `init` has not."""
    if active is None:
        init(ignore_reinit_error=True)
    assert active
    return active


def context() -> asyncluster.Context | None:
    """Return where this actor or function runs, or None in a script."""
    with contextlib.suppress(RuntimeError):
        return asyncluster.context()
    return None


def actor_id() -> str | None:
    """Return that of this actor, or None in a function or a script."""
    with contextlib.suppress(RuntimeError):
        asyncluster.this_actor()
        return asyncluster.context().job_id
    return None


def is_initialized() -> bool:
    return active is not None


class RayContext:
    """What `init` returns. Leaving ``with`` shuts down."""

    def __init__(self, client: sync.Client) -> None:
        self.dashboard_url = client.dashboard_url
        self.address_info = {"address": client.address, "gcs_address": client.address}

    def __getitem__(self, key: str) -> str:
        return self.address_info[key]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        shutdown()

    def disconnect(self) -> None:
        shutdown()


def init(
    address: str | None = None,
    *,
    num_cpus: float | None = None,
    num_gpus: int | None = None,
    resources: Mapping[str, float] | None = None,
    ignore_reinit_error: bool = False,
    log_to_driver: bool | None = None,
    namespace: str | None = None,
    runtime_env: Mapping[str, Any] | None = None,
    **others: Any,
) -> RayContext:
    """Join the cluster that `asyncluster.connect` would. The resources are for one that it starts."""
    global active, _client
    for name, value in others.items():
        if value is not None and not (name in _TUNING or name.startswith("_")):
            raise NotImplementedError(describe_gap(f"ray.init({name}=)"))
    if address and "://" in address:
        raise NotImplementedError(describe_gap(f"Ray Client, as in {address!r},"))
    address = None if address in ("auto", "local") else address
    with _starting, contextlib.ExitStack() as cleanup:
        if active:
            if not ignore_reinit_error:
                raise RuntimeError(
                    "ray.init has been called twice; pass ignore_reinit_error=True, or shut down"
                )
            return RayContext(client())
        fields = environments.checked(runtime_env, is_job=True)
        folders, hook = environments.Folders.of(fields), fields.pop("worker_process_setup_hook", None)
        if "py_modules" in fields:
            fields["py_modules"] = list(folders.modules)
        if folders.working_dir:
            fields["working_dir"] = folders.working_dir
        _client = sync.connect(
            address,
            files=folders.files or None,
            echo=False if log_to_driver is False else None,
            **_offer(address, num_cpus, num_gpus, resources),
        )
        cleanup.enter_context(_client)
        job_id = secrets.token_hex(4)
        job = Job(job_id, check_namespace(namespace) or _client.namespace or job_id, fields, folders, hook)
        asyncluster.add_setup(_SETUP, functools.partial(_enter, job))
        cleanup.callback(asyncluster.add_setup, _SETUP, None)
        if os.environ.get("RAY_PROFILING") == "1" and not context():
            cleanup.enter_context(_timeline.recording())
        _cleanup.push(cleanup.pop_all())
        active = job
        return RayContext(_client)


def check_namespace(namespace: str | None) -> str | None:
    if namespace is not None and not (isinstance(namespace, str) and namespace and "/" not in namespace):
        raise ValueError(
            f"a namespace is a string that is not empty and has no '/', unlike {namespace!r:.200}"
        )
    return namespace


def _offer(address: str | None, cpus: float | None, gpus: int | None, resources: Any) -> dict[str, Any]:
    if not (address or asyncluster.is_connected() or os.environ.get("ASYNCLUSTER_ADDRESS")):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        ids = None if gpus is None else visible[:gpus] if all(visible) else range(int(gpus))
        return {"cpu_num": "all" if cpus is None else cpus, "gpus": ids, "resources": resources}
    if cpus or gpus or resources:
        logger.warning(
            "asyncluster: ray.init's resources are ignored, as the cluster's workers have their own"
        )
    return {}


def client() -> sync.Client:
    global _client
    current()
    if _client is None:  # in a task's process
        _client = sync.connect()
    return _client


def _enter(job: Job) -> None:
    """In each process of the job, before its code."""
    global active
    active = dataclasses.replace(job, folders=job.folders.enter())
    asyncluster.add_setup(_SETUP, functools.partial(_enter, active))
    if hook := job.setup_hook:
        (pkgutil.resolve_name(hook) if isinstance(hook, str) else hook)()


def shutdown(*_: object, **__: object) -> None:
    """Undo `init`. The process stays connected if it was before."""
    global active
    with _starting:
        active = None
        _cleanup.close()
