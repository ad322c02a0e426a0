"""The ids by which every process knows a copied class for the same one, so that it is built only once.

cloudpickle alone would build it at each arrival, and overwrite the class that the receiver already has.
"""

import secrets
import weakref
from collections.abc import Callable
from typing import Any

_ids: weakref.WeakKeyDictionary[type, bytes] = weakref.WeakKeyDictionary()
_classes: weakref.WeakValueDictionary[bytes, type] = weakref.WeakValueDictionary()
unfilled: weakref.WeakSet[type] = weakref.WeakSet()

known_id = _ids.get  # of a class that has been sent or received


def id_of(cls: type) -> bytes:
    class_id = _ids.setdefault(cls, secrets.token_bytes(16))
    _classes[class_id] = cls
    return class_id


def find_whole(class_id: bytes) -> type | None:
    cls = _classes.get(class_id)
    return None if cls is None or cls in unfilled else cls


def find_or_make(
    class_id: bytes, make: Callable[..., type], args: tuple[Any, ...], qualname: str | None = None
) -> type:
    cls = _classes.get(class_id)
    if cls is None:
        cls = make(*args)
        vars(type)["__qualname__"].__set__(cls, qualname or cls.__qualname__)  # past its metaclass
        unfilled.add(cls)
        _ids[cls], _classes[class_id] = class_id, cls
    return cls
