"""The options as type checkers see them. `options` reads them, and a test keeps the two in step."""

import os
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import TypedDict


class MethodKeywords(TypedDict, total=False):
    timeout: float | None


class MapKeywords(MethodKeywords, total=False):
    """Without ``return_exceptions``, which changes the type of the results."""

    ordered: bool
    in_flight: int | None
    progress: bool | str
    resume: str | None


class _CommonKeywords(MethodKeywords, total=False):
    n_cpu: float
    n_gpu: float
    resources: Mapping[str, float] | None
    max_memory: float | str | None
    env: Mapping[str, str] | None
    placement_timeout: float | None
    on: object  # since a blocking handle has the type of its class
    python: str | os.PathLike[str] | None
    packages: Sequence[str] | set[str] | str | os.PathLike[str] | None


class FunctionKeywords(_CommonKeywords, total=False):
    retries: float  # for math.inf
    retry_on: type[BaseException] | Sequence[type[BaseException]] | set[type[BaseException]]
    max_calls: int | None
    max_idle: float


class ClassKeywords(_CommonKeywords, total=False):
    max_concurrency: int
    name: str | None
    detached: bool
    counted: bool
    get_if_exists: bool
    prefetch: int
    max_restarts: float  # for math.inf
    checkpoint_every: int | timedelta | None
    keep_checkpoints: int
    restore: str | bool | None
    retry_calls: bool
    max_pending_calls: int
    max_pending_bytes: float | str
