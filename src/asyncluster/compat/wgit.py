"""fairscale's ``SHA1_Store``, over `asyncluster.sync.SHA1Store`."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from asyncluster._runtime.io_thread import block
from asyncluster.errors import StoreError, UnknownObjectError
from asyncluster.store.database import FILE_NAME
from asyncluster.store.records import is_sha1
from asyncluster.sync.store import SHA1Store

__all__ = ["SHA1_Store"]

_WGIT_INDEX = "metadata.json"


class SHA1_Store:
    """Files and values in the folder ``path``, by SHA-1. ``init`` makes the store if there is none.

    It blocks, and needs no close. Reading may run pickled code, so open only stores that you trust.
    The remaining arguments tuned wgit's buffers and threads, and are ignored.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        init: bool = False,
        sha1_buf_size: int | None = None,
        tmp_dir: str = "",
        pgzip_threads: int | None = None,
        pgzip_block_size: int | None = None,
    ) -> None:
        self._path = Path(path).expanduser().absolute()
        is_there = (self._path / FILE_NAME).exists()
        if not is_there and _is_wgit_folder(self._path):
            raise StoreError(
                f"{self._path} holds a store that fairscale's wgit wrote, in another format, and has been "
                "left untouched. To move its contents, open it with fairscale, make a store in a new folder, "
                f"and call new.add(old.get(sha1)) for each SHA-1 in its {_WGIT_INDEX}"
            )
        if not is_there and not init:
            raise AssertionError(f"there is no store in {self._path}; pass init=True to make one")
        self._store = SHA1Store(path)
        self._json_dict: dict[str, Any] | None = None

    def add(self, file_or_obj: Any, compress: bool = True, name: str | None = None) -> str:
        """Store a file or a value, make one more reference to it, and return its SHA-1."""
        return self._store.add(file_or_obj, compress, name or None, allow_pickle=True)

    def get(self, sha1: str) -> Any:
        """Return the value. A file that ``torch.save`` wrote comes back loaded."""
        return self._store.get(_checked(sha1), allow_pickle=True)

    def delete(self, sha1: str) -> None:
        """Drop one reference. The last one takes the object with it."""
        self._store.delete(_checked(sha1))

    def size_info(self, sha1: str | None = None) -> tuple[int, int, int]:
        """Return the original, deduplicated and compressed bytes of one object, or of the whole store."""
        usage = block(self._store._inner._usage(_checked(sha1) if sha1 else None))
        return usage.original, usage.deduped, usage.stored

    def names(self, sha1: str) -> dict[str, int]:
        """Return how many of the object's references have each name."""
        return block(self._store._inner._name_counts(_checked(sha1)))

    @property
    @contextlib.contextmanager
    def _readonly_json_ctx(self) -> Iterator[None]:
        """Has ``_json_dict`` filled for the length of a ``with`` block."""
        self._load_json_dict()
        try:
            yield
        finally:
            self._json_dict = None

    def _load_json_dict(self) -> None:
        """Fill ``_json_dict`` with what wgit would have had in its index."""
        index: dict[str, Any] = {"created_on": time.ctime(block(self._store._inner._created()).timestamp())}
        for each in reversed(self._store.list()):
            with contextlib.suppress(UnknownObjectError):  # another process has just deleted it
                original, deduped, compressed = self.size_info(each.sha1)
                index[each.sha1] = {
                    "ref_count": each.ref_count,
                    "original_size": original,
                    "deduped_size": deduped,
                    "compressed_size": compressed,
                    "names": self.names(each.sha1),
                }
        self._json_dict = index


def _is_wgit_folder(folder: Path) -> bool:
    try:
        with open(folder / _WGIT_INDEX, "rb") as index:
            return b'"created_on"' in index.read(256)
    except OSError:
        return False


def _checked(sha1: object) -> str:
    """The store would take anything else for a name."""
    if not (isinstance(sha1, str) and is_sha1(sha1)):
        raise UnknownObjectError(f"{sha1!r} is not a SHA-1; give all 40 hex digits, as add returned them")
    return sha1
