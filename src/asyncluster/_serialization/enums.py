"""The members of an enum that is copied. They are among its class's members, and are made as those are."""

import copyreg
import enum
from collections import deque
from typing import Any

from asyncluster._serialization import identities

_MUTABLE: tuple[Any, ...] = list, dict, set, bytearray, deque  # whose ``__new__`` leaves them empty


def reduce_member(member: Any) -> tuple[Any, ...]:
    cls: Any = type(member)
    make, args = cls._member_type_.__reduce_ex__(member, 2)[:2]  # as the int or str that it also is
    if make is copyreg.__newobj__:  # type: ignore[attr-defined]
        args = args[1:]
    is_named = cls._member_map_.get(member._name_) is member  # unlike a combination of flags
    arguments = cls, member._name_, None if is_named else member._value_, args
    contents = [(kind, kind(member)) for kind in _MUTABLE if isinstance(member, kind)]
    return find_or_make, arguments, (object.__getstate__(member), contents), None, None, fill


def find_or_make(cls: Any, name: str | None, value: object, args: tuple[Any, ...]) -> Any:
    if cls not in identities.unfilled:
        return cls._member_map_[name] if name in cls._member_map_ else cls(value)
    member = cls._member_type_.__new__(cls, *args)
    vars(member)["_name_"] = name  # for its hash
    return member


def fill(member: enum.Enum, filling: tuple[Any, list[Any]]) -> None:
    state, contents = filling
    if "_value_" not in vars(member):
        for kind, items in contents:
            kind.__init__(member, items)
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        vars(member).update(attributes)
        for name, value in slots.items():
            object.__setattr__(member, name, value)
