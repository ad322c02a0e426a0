"""The blocking face of the store."""

from __future__ import annotations

import builtins
from collections.abc import Iterable
from typing import Any, Self

from asyncluster import store
from asyncluster._runtime.io_thread import block
from asyncluster.store.api import StrPath
from asyncluster.store.records import ObjectInfo, Usage


class SHA1Store:
    """See `asyncluster.SHA1Store`. It is open once it has been made, and closing it is optional."""

    def __init__(self, path: StrPath) -> None:
        self._inner = store.SHA1Store(path)
        block(self._inner.__aenter__())

    @classmethod
    def _of(cls, inner: store.SHA1Store) -> Self:
        """Return the blocking face of an async store. It does no I/O."""
        blocking = cls.__new__(cls)
        blocking._inner = inner
        return blocking

    def __repr__(self) -> str:
        return f"sync.{self._inner!r}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        block(self._inner.__aexit__())

    def add(
        self,
        path_or_value: Any,
        compress: bool = True,
        name: str | None = None,
        *,
        snapshot: bool = False,
        allow_pickle: bool = False,
        base: str | None = None,
    ) -> str:
        return block(
            self._inner.add(
                path_or_value, compress, name, snapshot=snapshot, allow_pickle=allow_pickle, base=base
            )
        )

    def get(self, ref: str, *, keys: Iterable[Any] | None = None, allow_pickle: bool = False) -> Any:
        return block(self._inner.get(ref, keys=keys, allow_pickle=allow_pickle))

    def export(self, ref: str, path: StrPath, *, allow_pickle: bool = False) -> None:
        block(self._inner.export(ref, path, allow_pickle=allow_pickle))

    def delete(self, ref: str) -> None:
        block(self._inner.delete(ref))

    def exists(self, ref: str) -> bool:
        return block(self._inner.exists(ref))

    def stat(self, ref: str) -> ObjectInfo:
        return block(self._inner.stat(ref))

    def list(self) -> builtins.list[ObjectInfo]:
        return block(self._inner.list())

    def history(self, name: str) -> builtins.list[ObjectInfo]:
        return block(self._inner.history(name))

    def diff(self, a: str, b: str, *, allow_pickle: bool = False) -> dict[str, str]:
        return block(self._inner.diff(a, b, allow_pickle=allow_pickle))

    def usage(self) -> Usage:
        return block(self._inner.usage())

    def prune(self, name: str, keep: int) -> int:
        return block(self._inner.prune(name, keep))

    def push(self, target: StrPath, names: Iterable[str] | None = None, *, recheck: bool = False) -> int:
        return block(self._inner.push(target, names, recheck=recheck))

    def pull(self, source: StrPath, names: Iterable[str] | None = None, *, recheck: bool = False) -> int:
        return block(self._inner.pull(source, names, recheck=recheck))

    def gc(self) -> int:
        return block(self._inner.gc())

    def verify(self) -> builtins.list[str]:
        return block(self._inner.verify())
