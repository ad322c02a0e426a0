"""An actor's state: its ``state_dict()``, or else what pickle would take of it."""

import contextlib
import copyreg
import inspect
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from asyncluster._caller import handles
from asyncluster._caller.link import Link
from asyncluster._wire.messages import ActorRef

Place = tuple[int, tuple[str, ...]]  # a position among the given actors of one class, and their names or ids


@dataclass
class Relations:
    """The actors that this one begins with. In a state, handles to them are known by their places here."""

    itself: ActorRef | None = None
    given: list[Link] = field(default_factory=list)  # to the constructor
    children: list[Link] = field(default_factory=list)  # that the constructor has created

    def given_like(self, class_name: str) -> list[Link]:
        return [link for link in self.given if link.ref.class_name == class_name]


_instance: Any = None
_relations = Relations()
_is_from_other_run = False


def the_actor() -> Any:
    """Stands for the actor within its own state."""
    return _instance


def the_child(index: int, ref: ActorRef, face: str) -> Any:
    """Stands for an actor that the constructor created. That one has ended with its creator."""
    named = [link for link in _relations.children if link.ref.name == ref.name] if ref.name else []
    for link in named or _relations.children[index : index + 1]:
        if link.ref.class_name == ref.class_name:
            return link.handle(face)
    return the_other(ref, face, False)


def the_other(ref: ActorRef, face: str, goes_by_name: bool, place: Place | None = None) -> Any:
    """Stands for any other handle."""
    if _is_from_other_run and (link := _given_instead(ref, place)):
        return link.handle(face)
    if goes_by_name or (_is_from_other_run and ref.name):
        return handles.handle_by_name(ref, face)
    return handles.handle_for(ref, face)


def the_own_handle(ref: ActorRef, face: str) -> Any:
    return handles.handle_for(_relations.itself or ref, face)


def _given_instead(ref: ActorRef, place: Place | None) -> Link | None:
    """Those that were given both times are themselves. The rest of one class are matched in order."""
    for link in _relations.given:
        if _identity(link.ref) == _identity(ref):
            return link
    if place is None:
        return None
    (position, earlier), before = place, set(place[1])
    today = {_identity(link.ref): link for link in _relations.given_like(ref.class_name)}
    new = [today[each] for each in today if each not in before]
    position -= sum(each in today for each in earlier[:position])
    return new[position] if position < len(new) else None


def _identity(ref: ActorRef) -> str:
    return ref.name or ref.job_id


def _reducer(relations: Relations) -> Callable[[Link, str], tuple[Any, ...]]:
    known: dict[str, tuple[str, ...]] = {}  # by class, so that the pickle has each once

    def reduce(link: Link, face: str) -> tuple[Any, ...]:
        ref = link.ref
        if link in relations.children:
            return the_child, (relations.children.index(link), ref, face)
        if relations.itself and ref.job_id == relations.itself.job_id:
            return the_own_handle, (ref, face)
        if ref.class_name not in known:
            known[ref.class_name] = tuple(
                _identity(each.ref) for each in relations.given_like(ref.class_name)
            )
        given = known[ref.class_name]
        place = (given.index(_identity(ref)), given) if _identity(ref) in given else None
        return the_other, (ref, face, link.goes_by_name, place)

    return reduce


@contextlib.contextmanager
def standing_for(instance: Any, relations: Relations, *, is_from_other_run: bool = False) -> Iterator[None]:
    """Within the block, references to ``instance`` and its ``relations`` mean those of whoever loads them."""
    global _instance, _relations, _is_from_other_run
    _instance, _relations, _is_from_other_run, kind = instance, relations, is_from_other_run, type(instance)
    table: Any = copyreg.dispatch_table
    usual = table.get(kind)

    def reduce(other: Any) -> Any:
        if other is instance:
            return the_actor, ()
        return usual(other) if usual else other.__reduce_ex__(5)

    table[kind], setting = reduce, handles.reduce_for_checkpoint.set(_reducer(relations))
    try:
        yield
    finally:
        _instance, _relations, _is_from_other_run = None, Relations(), False
        handles.reduce_for_checkpoint.reset(setting)
        del table[kind]
        if usual:
            table[kind] = usual


def _has_state_dict(instance: object) -> bool:
    methods = [getattr(type(instance), name, None) for name in ("state_dict", "load_state_dict")]
    if any(map(inspect.iscoroutinefunction, methods)):
        raise TypeError("state_dict and load_state_dict run between calls, and cannot be `async def`")
    return all(methods)


def capture(instance: Any) -> Any:
    if _has_state_dict(instance):
        return instance.state_dict()
    if isinstance(instance, list | dict | set | deque | bytearray) and not hasattr(instance, "__setstate__"):
        raise TypeError("the actor is itself a container; give its class state_dict and load_state_dict")
    return instance.__getstate__()


def restore(instance: Any, state: Any) -> None:
    kind: Any = type(instance)
    if _has_state_dict(instance):
        instance.load_state_dict(state)
    elif hasattr(kind, "__setstate__"):
        instance.__setstate__(state)
    else:
        attributes, slots = state if type(state) is tuple and len(state) == 2 else (state, None)
        if not (isinstance(attributes, dict | None) and isinstance(slots, dict | None)):
            raise TypeError(
                f"cannot restore a {type(state).__name__} into {kind.__name__}, which takes a dict of "
                "attributes; give the class state_dict and load_state_dict"
            )
        if kind.__getstate__ is object.__getstate__ and hasattr(instance, "__dict__"):
            vars(instance).clear()  # a __getstate__ may count on the constructor for what it leaves out
        if attributes:
            vars(instance).update(attributes)
        for name, value in (slots or {}).items():
            object.__setattr__(instance, name, value)
