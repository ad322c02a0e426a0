"""Values that need pickle. Their arrays and tensors stay outside it, and so still share blocks."""

import io
import sys
import time
from collections.abc import Callable
from types import CodeType
from typing import Any, Protocol

import numpy

from asyncluster._serialization import definitions
from asyncluster._serialization.pickler import Pickler, is_ours
from asyncluster.errors import StoreError
from asyncluster.store import aliases, bytecode
from asyncluster.store.records import MIN_BUFFER_BYTES


class Items(Protocol):
    def item(self, value: Any, place: None) -> Any: ...
    def bytes_item(self, value: bytes) -> Any: ...
    def numeric_item(self, value: Any, place: None) -> Any: ...


def dumps(value: object, encoder: Items) -> bytes:
    stream = io.BytesIO()
    try:
        _StorePickler(stream, encoder).dump(value)
    except Exception as error:
        raise StoreError(
            f"cannot pickle the value: {error}; leave that part out, or give its holder a __getstate__"
        ) from error
    return stream.getvalue()


def loads(data: Any, build: Callable[[Any], Any]) -> Any:
    """``build`` turns an item of the manifest into its value."""

    class Unpickler(aliases.Unpickler):
        def persistent_load(self, item: Any) -> Any:
            return build(item)

        def find_class(self, module: str, name: str) -> Any:
            if (module, name) == ("cloudpickle.cloudpickle", "_builtin_type"):
                return bytecode.builtin_type
            return super().find_class(module, name)

    try:
        return Unpickler(io.BytesIO(data)).load()
    except StoreError:
        raise
    except Exception as error:
        raise StoreError(
            f"cannot unpickle the value: {type(error).__name__}: {error}; "
            "define or install its classes in this process, or read only its plain parts with keys="
        ) from error


def _is_the_scripts(definition: Any) -> bool:
    """That goes by name, as with torch.save, so that the next run gets its own class back."""
    found = getattr(sys.modules["__main__"], definitions.name_of(definition), None)
    return definition.__module__ == "__main__" and found is definition


class _StorePickler(Pickler):
    def __init__(self, stream: io.BytesIO, encoder: Items) -> None:
        super().__init__(stream, 5)
        self._encoder, self._began = encoder, time.monotonic()
        torch = sys.modules.get("torch")
        self._tensor_types = (torch.Tensor, torch.nn.Parameter) if torch else ()

    def persistent_id(self, obj: Any) -> Any:
        kind = type(obj)
        # torch pickles a tensor that has attributes as those and a bare tensor, which then comes here.
        if kind is numpy.ndarray or (kind in self._tensor_types and not vars(obj)):
            return self._encoder.numeric_item(obj, None)
        if kind is bytes and len(obj) >= MIN_BUFFER_BYTES:
            return self._encoder.bytes_item(obj)
        if kind is bytearray and len(obj) >= MIN_BUFFER_BYTES:
            return self._encoder.item(obj, None)
        return None

    def reduce_definition(self, obj: Any) -> Any:
        if obj is aliases.resolve:
            return NotImplemented
        if is_ours(obj) and definitions.is_named(obj):
            return aliases.resolve, (aliases.stable_name(obj),)
        return NotImplemented if _is_the_scripts(obj) else super().reduce_definition(obj)

    def is_copied(self, cls: type) -> bool:
        return not _is_the_scripts(cls) and super().is_copied(cls)

    def reduce_instance(self, obj: Any) -> Any:
        if type(obj) is definitions.ClassByName and definitions.is_named(obj.cls):
            return NotImplemented  # and so does a decorated one
        if is_ours(type(obj)) and hasattr(type(obj), "_reduce_for_store"):
            return obj._reduce_for_store(self._began)
        if type(obj) is CodeType:
            return bytecode.make_code, (bytecode.PYTHON, self.dispatch_table[CodeType](obj)[1])
        return super().reduce_instance(obj)
