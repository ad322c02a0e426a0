"""Copying a class: first an empty one, so that its members can refer to it, and then the members.

What its metaclass and its bases' ``__init_subclass__`` did to it at home is among the members.
"""

import abc
import contextlib
import enum
from types import CellType, GetSetDescriptorType, MemberDescriptorType, WrapperDescriptorType
from typing import Any

from cloudpickle import cloudpickle

from asyncluster._serialization import annotations, hooks, identities
from asyncluster._serialization.later import Later

_AT_CREATION = ("__slots__", "__dict__", "__class__", "__name__")  # assigning these means something else
_FOR_INSTANCES = ("_member_type_", "__new__", "__dataclass_fields__", "__setstate__", "__eq__", "__hash__")
_LEFT_OUT = ("_abc_impl", "__slotnames__", *annotations.LAZY)
_ATOMS = (str, int, float, bool, type(None))


def split(cls: type) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Return the arguments for `make`, and the state for `fill`."""
    if type(cls).__module__ == "_ctypes":
        raise TypeError(f"the ctypes class {cls.__name__} cannot be copied unless it is moved into a module")
    members = {name: each for name, each in vars(cls).items() if not _is_made_anew(cls, name, each)}
    if vars(cls).keys() & annotations.LAZY:
        members["__annotations__"] = annotations.of(cls)
    namespace = {name: members.pop(name) for name in _AT_CREATION if name in members}
    namespace["__module__"] = cls.__module__
    if "__orig_bases__" in members:  # which may refer to the class
        namespace["__orig_bases__"] = ()
    if not isinstance(cls, enum.EnumType):  # hooks read such settings as `name = "walk"`
        namespace |= {k: v for k, v in members.items() if type(v) in _ATOMS and not _is_special(k)}
    registered = abc._get_dump(cls)[0] if "_abc_impl" in vars(cls) else ()  # type: ignore[attr-defined]
    # Its instances may be among its members, or among its methods' globals.
    first = [Later(set_early, cls, name, members[name]) for name in _FOR_INSTANCES if name in members]
    arguments = type(cls), cls.__name__, cls.__bases__, namespace, hooks.tracker_id(cls), hooks.seen_by(cls)
    return arguments, (first, members, [each() for each in registered if each()])


def _is_made_anew(cls: type, name: str, member: Any) -> bool:
    if type(member) in (MemberDescriptorType, GetSetDescriptorType):
        return member.__objclass__ is cls and member.__name__ == name
    return name in _LEFT_OUT


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def make(
    metaclass: Any,
    name: str,
    bases: tuple[type, ...],
    namespace: dict[str, Any],
    tracker_id: str,
    seen: set[str],
) -> Any:
    with hooks.not_counted_twice(tracker_id, (metaclass, *bases)):
        cls = _create(metaclass, name, bases, namespace)
    hooks.note_seen(cls, seen)
    return cloudpickle._lookup_class_or_track(tracker_id, cls)


def _create(metaclass: Any, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> Any:
    """Hooks may fail for lack of members, or of the class's keywords, which Python does not keep."""
    cell = CellType(None)  # gets the class before ``__init_subclass__`` does
    namespace = {**namespace, "__classcell__": cell}
    with contextlib.suppress(Exception):
        prepared = metaclass.__prepare__(name, bases)
        for key, value in namespace.items():
            prepared[key] = value
        if isinstance(cls := metaclass(name, bases, prepared), metaclass):
            return cls
    with contextlib.suppress(Exception):
        if cell.cell_contents is None:
            _native(metaclass, "__new__")(metaclass, name, bases, namespace)
    if (cls := cell.cell_contents) is None:
        raise TypeError(f"the metaclass of {name} cannot make it again; move the class into a module")
    _native(metaclass, "__init__")(cls, name, bases, namespace)
    if isinstance(cls, abc.ABCMeta) and "_abc_impl" not in vars(cls):
        abc._abc_init(cls)  # type: ignore[attr-defined]
    return cls


def _native(metaclass: type, name: str) -> Any:
    """Return the metaclass's method, passing over all that are written in Python."""
    methods = (vars(each).get(name) for each in metaclass.__mro__)
    return next(each for each in methods if type(each) in (WrapperDescriptorType, type(type.__new__)))


def set_early(cls: type, name: str, member: object) -> None:
    if cls in identities.unfilled:
        _native(type(cls), "__setattr__")(cls, name, member)


def fill(cls: type, state: tuple[object, dict[str, Any], list[type]]) -> None:
    _, members, registered = state
    set_member, delete_member = _native(type(cls), "__setattr__"), _native(type(cls), "__delattr__")
    for name, member in list(vars(cls).items()):  # so that they are in the same order as at home
        if not (_is_special(name) or _is_made_anew(cls, name, member)):
            delete_member(cls, name)
    for name, member in members.items():
        set_member(cls, name, member)
    for subclass in registered:
        abc.ABCMeta.register(cls, subclass)  # type: ignore[arg-type]
