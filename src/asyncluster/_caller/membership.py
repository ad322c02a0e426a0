"""Which cluster a process belongs to, and how its children inherit that."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from asyncluster._runtime import namespaces
from asyncluster._wire import messages as m
from asyncluster._wire.addresses import Address
from asyncluster._wire.keeping import Place
from asyncluster._wire.tokens import Credentials
from asyncluster.status import ActorInfo, GangInfo

if TYPE_CHECKING:
    from asyncluster.store import SHA1Store

R = TypeVar("R", ActorInfo, GangInfo)
Echo = bool | Literal["stderr"]


@dataclass(eq=False)
class Membership:
    """What a process needs to join, and passes on to its children."""

    address: Address
    credentials: Credentials
    shipped: m.ShippedCode | None = None
    files: tuple[str, ...] = ()  # the patterns that went into it
    ships: bool = True  # false for a cluster that a script started, where every worker sees its files
    permanent: bool = False  # an actor belongs to its cluster, whether or not it is connected
    is_run: bool = False  # that actor is a submitted script
    frozen_cwd: str = ""  # in a run and its actors: the working folder as it was submitted
    echo: Echo = True
    post_mortem: bool = False
    namespace: str = ""
    environment: m.Environment = field(default_factory=m.Environment)
    master_timeout: float | None = None  # until the master has said
    has_store: bool = False
    own_worker: Place | None = None  # of a job, and of its children
    setup: Callable[[], object] | None = None  # only in the process that gave it to `connect`
    packed_setup: bytes | None = None
    store: SHA1Store | None = None  # once it has been asked for

    def __repr__(self) -> str:
        return f"<membership of {self.address}>"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "store": None, "setup": None}

    @property
    def is_script(self) -> bool:
        """Whether this process's output is read as that of a program, and not of one actor."""
        return self.is_run or not self.permanent

    @property
    def start_terms(self) -> tuple[object, ...]:
        """All that a process which is started now takes from this."""
        return self.shipped, self.packed_setup, self.post_mortem, self.namespace, self.environment

    def as_seen(self, record: R) -> R:
        """Return it with the name that leads to it from this namespace."""
        if self.namespace and record.name:
            return replace(record, name=namespaces.as_seen(self.namespace, record.name))
        return record

    def open_store(self) -> SHA1Store:
        from asyncluster.store.remote import cluster_store

        self.store = self.store or cluster_store(self.address, self.credentials, patience=60.0)
        return self.store


_membership: Membership | None = None


def inherit(membership: Membership | None) -> None:
    """Set the cluster that this process and its children join when they first need one."""
    global _membership
    _membership = membership
    # multiprocessing hands this on to its children under every start method, and to nobody else.
    multiprocessing.current_process()._config["asyncluster"] = membership  # type: ignore[attr-defined]


def inherited() -> Membership | None:
    config = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    return _membership or config.get("asyncluster")
