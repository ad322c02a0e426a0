"""How many CPUs, and which GPUs, this process may use."""

import contextlib
import ctypes
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from asyncluster._wire.forking import GPU_VARIABLES


def count_cpus(root: Path = Path("/")) -> int:
    """Return the CPUs that affinity and cgroup quotas allow, and at least one."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.floor(min([allowed, *_cgroup_quotas(root)])))


def _cgroup_quotas(root: Path) -> Iterator[float]:
    """Yield the quota, in CPUs, of our cgroup and of each one above it."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in memberships:
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        for level in (Path(group), *Path(group).parents):
            folder = root / "sys/fs/cgroup" / controllers / level.relative_to("/")
            # Missing files, and "max" in version 2, both mean that there is no quota.
            with contextlib.suppress(OSError, ValueError):
                if controllers:
                    quota, period = (
                        (folder / f"cpu.cfs_{part}_us").read_text() for part in ("quota", "period")
                    )
                else:
                    quota, period = (folder / "cpu.max").read_text().split()
                if int(quota) > 0:
                    yield int(quota) / int(period)


def find_gpus(named: str | Iterable[int | str] | None) -> tuple[str, ...]:
    """Return ids as CUDA takes them: those named, else the visible ones, else all that NVML sees."""
    if named is None:
        visible = next((os.environ[name] for name in GPU_VARIABLES if name in os.environ), None)
        if visible is None:
            return _list_with_nvml()
        # CUDA stops at the first id that is not valid, which is how "-1" and "NoDevFiles" hide all.
        ids = [part.strip() for part in visible.split(",")] + [""]
        return tuple(dict.fromkeys(ids[: next(i for i, gpu in enumerate(ids) if not _is_gpu_id(gpu))]))
    if not isinstance(named, Iterable):
        raise TypeError(f"gpus= takes device ids, such as [0, 1] or '0,1', not {named!r}")
    parts = named.split(",") if isinstance(named, str) else named
    gpus = tuple(text for part in parts if (text := str(part).strip()))
    if not all(map(_is_gpu_id, gpus)) or len(set(gpus)) < len(gpus):
        raise ValueError(
            f"gpus= takes distinct device numbers or UUIDs, such as [0, 1] or '0,1', not {named!r}"
        )
    return gpus


def _is_gpu_id(text: str) -> bool:
    return text.isdecimal() or text.startswith(("GPU-", "MIG-"))


def _list_with_nvml() -> tuple[str, ...]:
    try:
        ctypes.CDLL("libnvidia-ml.so.1")  # far quicker than importing the bindings to find it missing
    except OSError:
        return ()
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            return tuple(
                gpu for index in range(pynvml.nvmlDeviceGetCount()) for gpu in _parts_of(pynvml, index)
            )
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:  # the library without a driver
        return ()


def _parts_of(nvml: Any, index: int) -> list[str]:
    """A card in MIG mode can be used only through its instances."""
    try:
        card = nvml.nvmlDeviceGetHandleByIndex(index)
        is_split = nvml.nvmlDeviceGetMigMode(card)[0] == nvml.NVML_DEVICE_MIG_ENABLE
    except nvml.NVMLError:  # it has no such mode
        is_split = False
    if not is_split:
        return [str(index)]
    found = []
    for number in range(nvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        with contextlib.suppress(nvml.NVMLError):  # there is none with that number
            found.append(nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, number)))
    return found
