"""Digests of a call's arguments that are the same in every run of a script, as their pickles are not."""

import functools
import hashlib
import inspect
import pickle
import sys
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from asyncluster._caller.handles import Handle, link_of
from asyncluster._caller.refs import Ref
from asyncluster._serialization import definitions
from asyncluster.errors import ClusterError, SerializationError


def identify(function: Any) -> object:
    """Return a callable's name with the values that it is bound to. Only a lambda is known by its code."""
    if isinstance(function, functools.partial):
        return identify(function.func), function.args, function.keywords
    if isinstance(function, MethodType):
        return function.__name__, function.__self__
    if type(function := inspect.unwrap(function)) is not FunctionType or function.__name__ == "<lambda>":
        return function
    return function.__name__, [cell.cell_contents for cell in function.__closure__ or ()]


class ArgumentKeys:
    def __init__(self, subject: object) -> None:
        self._refs: dict[bytes, str] = {}  # as the same one may go with every item
        self._title = ""
        self._title = self.digest((subject,))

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

    def _digest_ref(self, ref: Ref) -> str:
        ref._wait(None)
        return ref._id.hex() if ref.has_failed else self._digest(ref.result())  # its item will fail too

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
            return self._refs.get(obj._id) or self._refs.setdefault(obj._id, self._digest_ref(obj))
        if isinstance(obj, Handle):
            if (name := link_of(obj).ref.name) is None:
                raise TypeError(f"{link_of(obj).ref} has no name by which a later run could know it")
            return "actor", name
        if callable(obj) and (original := getattr(obj, definitions.ORIGINAL, None)):
            return "remote", definitions.name_of(original)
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
