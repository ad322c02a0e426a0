"""The values that a worker keeps: in memory up to a limit, and the least recently used on disk."""

import asyncio
import contextlib
import mmap
import os
import shutil
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from asyncluster._runtime.tasks import off_loop
from asyncluster._wire import keeping as k
from asyncluster._wire.buffers import Broadcast, snapshot
from asyncluster._wire.shm.receiver import InSlot
from asyncluster._worker.scratch import Scratch

MEMORY_SHARE = 0.3  # of the machine's, by default
SPARE_DISK_BYTES = 64 << 20  # left for the logs
SETTLE_SECONDS = 2.0


@dataclass(eq=False)
class _Item:
    value: k.Keep
    sizes: list[int]
    buffers: list[memoryview] | None  # None while it is only on disk
    size: int
    used: float
    slot: InSlot | None  # while it lies in its sender's shared memory, which that wants back
    shared: Broadcast | None = None  # so that readers who come together share one slot of ours


class Shelf:
    """A ``limit`` of None is found out when the first value comes."""

    def __init__(self, limit: int | None, scratch: Scratch) -> None:
        self.items: dict[bytes, _Item] = {}
        self.memory_bytes = self.disk_bytes = 0
        self._limit, self._scratch = limit, scratch
        self._in_memory: OrderedDict[bytes, _Item] = OrderedDict()  # the least recently used first
        self._unsettled: set[_Item] = set()
        self._turn = asyncio.Lock()

    @property
    def limit(self) -> int:
        if self._limit is None:
            import psutil

            self._limit = int(psutil.virtual_memory().total * MEMORY_SHARE)
        return self._limit

    async def add(self, value: k.Keep, buffers: Sequence[Any]) -> None:
        """Raises `OSError`, and keeps all the others, if there is room neither in memory nor on disk."""
        views = [memoryview(buffer) for buffer in buffers]
        sizes = [len(view) for view in views]
        size = sum(sizes)
        slot = buffers if isinstance(buffers, InSlot) else None
        item = _Item(replace(value, maker=""), sizes, views, size, time.monotonic(), slot)
        async with self._turn:
            if value.value_id in self.items:
                return
            if size > self.limit:
                await self._write(item)
            else:
                while self._in_memory and self.memory_bytes + size > self.limit:
                    await self._spill(next(iter(self._in_memory.values())))
                self.memory_bytes += size
                if views:
                    self._in_memory[value.value_id] = item
                    self._unsettled.add(item)
            self.items[value.value_id] = item

    def read(self, value_id: bytes) -> tuple[k.Keep, Broadcast]:
        """Raises `KeyError` if there is none, and `OSError` or `ValueError` if its file is damaged."""
        item = self.items[value_id]
        if value_id in self._in_memory:
            self._in_memory.move_to_end(value_id)
        if item.shared is None:
            item.shared = Broadcast(self._map(item) if item.buffers is None else item.buffers)
            self._unsettled.add(item)
        item.used = time.monotonic()
        return item.value, item.shared

    def remove(self, value_id: bytes) -> None:
        if item := self.items.pop(value_id, None):
            self._in_memory.pop(value_id, None)
            self._unsettled.discard(item)
            if item.buffers is None:
                self._delete(item)
            else:
                self.memory_bytes -= item.size

    async def settle(self) -> None:
        """Give back the shared memory of the values that have not been used for a while."""
        for item in [each for each in self._unsettled if time.monotonic() - each.used > SETTLE_SECONDS]:
            self._unsettled.discard(item)
            item.shared = None
            if item.slot and (borrowed := item.buffers):
                with contextlib.suppress(MemoryError):
                    own = await off_loop(lambda: [snapshot([view]) for view in borrowed])
                    item.buffers, item.slot = item.buffers and own, None

    async def _spill(self, item: _Item) -> None:
        value_id = item.value.value_id
        await self._write(item, keeps_buffers=True)
        if self._in_memory.pop(value_id, None):
            self.memory_bytes -= item.size
            item.buffers = item.shared = item.slot = None
        else:  # it has been freed meanwhile
            self._delete(item)

    async def _write(self, item: _Item, *, keeps_buffers: bool = False) -> None:
        buffers, path = item.buffers or (), self._path(item)

        def write() -> None:
            if (free := shutil.disk_usage(self._scratch.ensure()).free) < item.size + SPARE_DISK_BYTES:
                raise OSError(0, f"only {free >> 20:,} MiB are free")
            try:
                with open(path, "wb") as file:
                    file.writelines(buffers)
            except OSError:
                path.unlink(missing_ok=True)
                raise

        await off_loop(write, to_the_end=True)
        self.disk_bytes += item.size
        if not keeps_buffers:
            item.buffers = item.slot = None

    def _map(self, item: _Item) -> list[memoryview]:
        with open(self._path(item), "rb") as file:
            rest = memoryview(mmap.mmap(file.fileno(), sum(item.sizes), access=mmap.ACCESS_READ))
        views = []
        for size in item.sizes:
            views.append(rest[:size])
            rest = rest[size:]
        return views

    def _delete(self, item: _Item) -> None:
        self.disk_bytes -= item.size
        with contextlib.suppress(OSError):
            os.remove(self._path(item))

    def _path(self, item: _Item) -> Path:
        return self._scratch.path / f"{item.value.value_id.hex()}.value"
