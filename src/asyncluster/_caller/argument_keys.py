"""Digests of a call's arguments that are the same in every run of a script, as their pickles are not."""

import hashlib
import pickle
import sys
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from asyncluster._caller.handles import Handle, link_of
from asyncluster._caller.refs import Ref
from asyncluster._serialization import definitions
from asyncluster.errors import ClusterError, SerializationError


class ArgumentKeys:
    def __init__(self, title: str) -> None:
        self._title = title
        self._refs: dict[bytes, str] = {}  # as the same one may go with every item

    def digest(self, args: tuple[Any, ...]) -> str:
        try:
            return self._digest((self._title, args))
        except ClusterError:
            raise
        except Exception as error:
            raise SerializationError(
                f"resume knows an item by its arguments, and cannot compare these ({error}); "
                "map over plain values, such as seeds or paths, and make the rest in the function"
            ) from error

    def _digest(self, value: object) -> str:
        hasher = hashlib.sha256()
        _Pickler(self, hasher).dump(value)
        return hasher.hexdigest()[:32]

    def describe(self, obj: Any) -> object:
        """Return what stands for ``obj``, or None if its pickle will do."""
        kind, torch = type(obj), sys.modules.get("torch")
        if kind in (set, frozenset):
            return "set", *sorted(map(self._digest, obj))
        if kind is FunctionType and not definitions.is_importable(obj):
            cells = [cell.cell_contents for cell in obj.__closure__ or ()]
            return obj.__qualname__, obj.__code__, obj.__defaults__, obj.__kwdefaults__, cells
        if kind is CodeType:
            return obj.co_code, obj.co_consts, obj.co_names
        if kind is FunctionType or isinstance(obj, type | ModuleType):
            return getattr(obj, "__module__", ""), definitions.name_of(obj)
        if kind is Ref:
            return self._refs.get(obj._id) or self._refs.setdefault(obj._id, self._digest(obj.result()))
        if isinstance(obj, Handle):
            return "actor", link_of(obj).ref.class_name, link_of(obj).ref.name
        if torch and isinstance(obj, torch.Tensor):
            numbers = obj.detach().cpu().resolve_conj().reshape(-1).contiguous()
            return str(obj.dtype), tuple(obj.shape), numbers.view(torch.uint8).numpy()
        return None


class _Pickler(pickle.Pickler):
    def __init__(self, keys: ArgumentKeys, hasher: Any) -> None:
        super().__init__(
            SimpleNamespace(write=lambda data: hasher.update(data.raw() if hasattr(data, "raw") else data)), 5
        )
        self.fast = True  # without a memo, equal strings are alike whether or not they are one object
        self._keys = keys

    def persistent_id(self, obj: Any) -> object:
        return self._keys.describe(obj)
