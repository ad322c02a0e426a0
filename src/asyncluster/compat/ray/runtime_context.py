"""What a script, a task or an actor can learn about itself."""

from typing import Any

import asyncluster
from asyncluster.compat.ray import _job, _nodes, _options
from asyncluster.compat.ray._groups import Id
from asyncluster.compat.ray._handles import ActorHandle, handle_of
from asyncluster.compat.ray._importing import describe_gap, not_covered_in
from asyncluster.compat.ray.runtime_env import RuntimeEnv, merged

__all__ = ["RuntimeContext", "get_runtime_context"]


def get_gpu_ids() -> list[Any]:
    context = _job.context()
    return [int(gpu) if gpu.isdecimal() else gpu for gpu in context.gpus] if context else []


def get_runtime_context() -> "RuntimeContext":
    _job.current()
    return RuntimeContext()


class RuntimeContext:
    def __getattr__(self, name: str) -> Any:
        raise AttributeError(describe_gap(f"RuntimeContext.{name}"))

    def get_job_id(self) -> str:
        return _job.current().job_id

    def get_node_id(self) -> str:
        """A script on a machine without a worker counts as being on the first."""
        context = _job.context()
        return context.worker if context else (_nodes.local_worker() or _nodes.workers()[0]).worker_id

    def get_worker_id(self) -> str:
        return _job.client().client_id

    def get_task_id(self) -> str | None:
        """Calls have no ids of their own, so this is that of the process."""
        return context.job_id if (context := _job.context()) else None

    def get_actor_id(self) -> str | None:
        return _job.actor_id()

    def get_actor_name(self) -> str | None:
        return _options.assigned().actor_name or ("" if self.get_actor_id() else None)

    def get_assigned_resources(self) -> dict[str, float]:
        return dict(_options.assigned().resources)

    def get_accelerator_ids(self) -> dict[str, list[str]]:
        return {"GPU": [str(gpu) for gpu in get_gpu_ids()]}

    def get_placement_group_id(self) -> str | None:
        return group.id.hex() if (group := _options.assigned().group) else None

    @property
    def job_id(self) -> Id:
        return Id(self.get_job_id())

    @property
    def node_id(self) -> Id:
        return Id(self.get_node_id())

    @property
    def actor_id(self) -> Id | None:
        return Id(found) if (found := self.get_actor_id()) else None

    @property
    def namespace(self) -> str:
        return _job.current().namespace

    @property
    def gcs_address(self) -> str:
        return _job.client().address

    @property
    def runtime_env(self) -> RuntimeEnv:
        return RuntimeEnv(**merged(_job.current().runtime_env, _options.assigned().runtime_env))

    @property
    def current_actor(self) -> ActorHandle:
        return handle_of(asyncluster.this_actor())

    @property
    def was_current_actor_reconstructed(self) -> bool:
        return bool(asyncluster.context().restarts)


__getattr__ = not_covered_in(__name__)
