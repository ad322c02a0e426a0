"""Stored bytecode, which only the minor version of Python that made it may run: it would crash another."""

import dis
import sys
import types
from typing import Any

from asyncluster.errors import StoreError

PYTHON = "{}.{}".format(*sys.version_info)


def make_code(python: str, fields: tuple[Any, ...]) -> types.CodeType:
    if python != PYTHON:
        raise _refusal(f"Python {python}", python)
    return types.CodeType(*fields)


def builtin_type(name: str) -> Any:
    """Stands in for cloudpickle's, through which the first release stored code without naming its Python."""
    return _make_unlabelled_code if name == "CodeType" else getattr(types, name)


def _make_unlabelled_code(*fields: Any) -> types.CodeType:
    if not _is_well_formed(next(field for field in fields if isinstance(field, bytes))):
        raise _refusal("another minor version of Python", "the one that stored it")
    return types.CodeType(*fields)


def _is_well_formed(code: bytes) -> bool:
    """Versions number their instructions differently, and leave different gaps for caches after them."""
    offsets = [offset for offset, *_ in dis._unpack_opargs(code)]  # type: ignore[attr-defined]
    used = [offset for offset in range(0, len(code), 2) if code[offset] != dis.opmap["CACHE"]]
    opcodes = {code[offset] for offset in used}
    return offsets == used and dis.opmap["RESUME"] in opcodes and opcodes <= set(dis.opmap.values())


def _refusal(writer: str, reader: str) -> StoreError:
    return StoreError(
        f"the value holds a function or a class that {writer} stored with its code, which "
        f"Python {PYTHON} cannot run; read it with {reader}, or read only its plain parts with keys="
    )
