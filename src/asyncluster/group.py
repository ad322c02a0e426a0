"""Groups: several actors that are called as one."""

import functools
import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, Generic, Self, overload

from asyncluster._caller import handles, mapping, refs
from asyncluster._caller.fanout import Gathering
from asyncluster._caller.gang_calls import GangCall, is_gang
from asyncluster._caller.handles import Handle
from asyncluster._caller.introspection import Computed, Described
from asyncluster._caller.outcomes import IS_METHOD
from asyncluster._caller.waiters import ASYNC, BLOCKING, FUTURES
from asyncluster._runtime import checks, io_thread
from asyncluster._runtime.type_variables import T_co
from asyncluster._serialization import values
from asyncluster._wire import calls


class Group(Generic[T_co]):
    """A sequence of handles, with the face that they have. Like a handle, it has no public names.

    ``group.method(...)`` calls every member and lists the results; ``group.method`` also has
    ``each``, ``map``, ``ref`` and ``options``. Awaiting the group waits for the constructors. ``async with``,
    or ``with`` for blocking handles, stops the members on leaving.
    """

    __slots__ = ("_asyncluster_face", "_asyncluster_members")

    _asyncluster_members: tuple[Any, ...]
    _asyncluster_face: str

    __doc__ = Computed(lambda self: self[0].__doc__ if len(self) else Group.__doc__, __doc__)
    __signature__ = Computed(lambda self: _class_of(self).signature("__call__"))

    def __init__(self, handles: Iterable[T_co]) -> None:
        if isinstance(handles, Handle) or not isinstance(handles, Iterable):
            raise TypeError(
                f"Group takes a list of handles, as in Group(Cls() for _ in range(4)), not {handles!r}"
            )
        members: tuple[Any, ...] = tuple(handles)
        for member in members:
            if not isinstance(member, Handle):
                raise TypeError(f"a group's members are handles, such as `Cls()` returns, not {member!r}")
        faces = {member._asyncluster_face for member in members}
        if len(faces) > 1:
            raise TypeError("a group's handles must all have one face; convert them with sync.wrap or unwrap")
        _fill(self, members, faces.pop() if faces else ASYNC)

    def __repr__(self) -> str:
        return f"<Group of {list(self._asyncluster_members)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return with_members, (self._asyncluster_members, self._asyncluster_face)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *_class_of(self).public_names()]

    def __len__(self) -> int:
        return len(self._asyncluster_members)

    def __iter__(self) -> Iterator[T_co]:
        return iter(self._asyncluster_members)

    @overload
    def __getitem__(self, index: slice) -> "Group[T_co]": ...
    @overload
    def __getitem__(self, index: int) -> T_co: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return with_members(self._asyncluster_members[index], self._asyncluster_face)
        return self._asyncluster_members[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith(handles.PROBES):
            raise AttributeError(name)
        members = self._asyncluster_members
        if self._asyncluster_face is ASYNC or not members or name in handles.link_of(members[0]).ref.methods:
            return _Method(self, name)
        read = _wait_for(call_all(self, calls.GET, name, (), {}))
        return _Method(self, name) if read[0] is IS_METHOD else read

    def __setattr__(self, name: str, value: object) -> None:
        if self._asyncluster_face is ASYNC:
            raise AttributeError(
                f"an assignment cannot be awaited; use `await asyncluster.set_attr(group, {name!r}, value)`"
            )
        _wait_for(call_all(self, calls.SET, name, (value,), {}))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _Method(self, "__call__")(*args, **kwargs)

    def __await__(self) -> Generator[Any, None, Self]:
        links = [handles.link_of(member) for member in self._asyncluster_members]
        try:
            for link in links:
                yield from link.handle(ASYNC).__await__()
        except Exception:
            for link in links:  # where one constructor has failed, the same news from the others is noise
                if link.constructed:
                    link.constructed._mark_seen()
            raise
        return self

    async def __aenter__(self) -> Self:
        try:
            return await self
        except BaseException as error:
            await self.__aexit__(type(error), error, None)
            raise

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await handles.await_endings(handles.leave_block(self, error))

    def __enter__(self) -> Self:
        if self._asyncluster_face is ASYNC and len(self):
            raise TypeError("this group's handles are async; use `async with`")
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        handles.wait_for_endings(handles.leave_block(self, error))


class _Method:
    """A name on a group: call it, use `each` or `map`, or await it to read that attribute of all."""

    _extras: calls.Extras = None

    __doc__ = Computed(lambda self: _class_of(self._group).docstring(self._name), __doc__)
    __signature__ = Computed(lambda self: _class_of(self._group).signature(self._name))

    def __init__(self, group: Group, name: str) -> None:
        self._group, self._name = group, name

    def __repr__(self) -> str:
        return f"<{self._name!r} of a group of {len(self._group)}: call it, or await it>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call every member with the same arguments, which are serialised once."""
        return self._give(
            _gathering(self._group, self._extras).call_all(calls.CALL, self._name, (args, kwargs))
        )

    def __await__(self) -> Generator[Any, None, Any]:
        read = yield from call_all(self._group, calls.GET, self._name, (), {}).__await__()
        return self if read and read[0] is IS_METHOD else read

    def __get__(self, instance: object, owner: object = None) -> Self:
        """As for a handle's `Method`."""
        return self

    def __getattr__(self, name: str) -> str:
        if name in ("__name__", "__qualname__"):
            return self._name
        if name.startswith("_"):
            raise AttributeError(name)
        raise AttributeError(
            f"there is no .{name} here; use group.{self._name}(...), or its .each, .map or .ref"
        )

    def options(self, **options: Any) -> "_Method":
        """Return the method with a ``timeout`` of its own, for each member's call."""
        method = _Method(self._group, self._name)
        method._extras = handles.call_options(options) or self._extras
        return method

    def ref(self, /, *args: Any, **kwargs: Any) -> list[refs.Ref]:
        """Call every member with the same arguments, and return a `Ref` for each result at once."""
        if is_gang(members := self._group._asyncluster_members):
            made = (call := GangCall(self._group, FUTURES, members, self._extras)).by_ref()
            call.call_all(calls.CALL, self._name, (args, kwargs))
            return made
        peers = [handles.link_of(member).channel.peers[0] for member in self._group]
        encode = functools.cache(lambda: values.encode_arguments(args, kwargs, peers))
        return [handles.send_for_ref(member, self._name, self._extras, encode) for member in self._group]

    def each(self, /, *columns: Iterable[Any], **keyword_columns: Iterable[Any]) -> Any:
        """Call member ``i`` with item ``i`` of every argument, and list the results."""
        members = self._group._asyncluster_members
        positional = [self._column(f"argument {n}", column) for n, column in enumerate(columns, 1)]
        named = {key: self._column(repr(key), column) for key, column in keyword_columns.items()}
        arguments = (
            (tuple([column[i] for column in positional]), {key: named[key][i] for key in named})
            for i in range(len(members))
        )
        return self._give(_gathering(self._group, self._extras).call_each(self._name, arguments))

    def map(
        self,
        /,
        *iterables: Iterable[Any],
        ordered: bool = True,
        in_flight: int = 2,
        return_exceptions: bool = False,
        progress: bool | str = False,
        timeout: float | None = None,
        resume: str | None = None,
    ) -> mapping.Results:
        """Like the built-in `map`, each item going to a member that has fewer than ``in_flight``.

        The input is read as it is needed. The first failure is raised and cancels the rest, unless
        ``return_exceptions``. ``progress`` shows a bar; a string is its label. ``timeout`` is for each item.
        With ``resume``, results are kept in the cluster's store under that name, and a later run computes
        only the others.
        """
        results = mapping.plan(
            self._name,
            iterables,
            {
                "ordered": ordered,
                "return_exceptions": return_exceptions,
                "progress": progress,
                "resume": resume,
            },
            _members=self._group._asyncluster_members,
            _in_flight=checks.count("in_flight", in_flight),
            _extras=self._extras if timeout is None else handles.call_options({"timeout": timeout}),
        )
        if not len(self._group):
            raise ValueError("the group is empty, so there is nobody to map over")
        return results

    def _column(self, what: str, column: Iterable[Any]) -> Sequence[Any]:
        size = len(self._group)
        if not isinstance(column, Iterable):
            raise TypeError(
                f"each takes one value for each actor, but {what} is {column!r}; use [x] * {size}"
            )
        items = column if type(column) is list else list(itertools.islice(column, size + 1))
        if len(items) != size:
            count = len(items) if len(items) < size else "more"
            raise ValueError(
                f"the group has {size} actors, but {what} has {count} items; for any number, use map"
            )
        return items

    def _give(self, call: Any) -> Any:
        return _wait_for(call) if self._group._asyncluster_face is BLOCKING else call


def with_members(members: Iterable[Handle], face: str) -> Group:
    """Return a group of these actors that has ``face``."""
    group = Group.__new__(Group)
    known = handles.known_face(face)
    _fill(group, tuple(handles.link_of(member).handle(known) for member in members), known)
    return group


def members_of(target: object) -> Sequence[Any]:
    """Return the handles of a group, or the one handle."""
    return target._asyncluster_members if isinstance(target, Group) else [target]


def call_all(group: Group, operation: int, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Send the same call to every member, and return one future."""
    return _gathering(group).call_all(operation, name, (args, kwargs))


def _class_of(group: Group) -> Described:
    """The first member stands for all."""
    return group[0]._asyncluster_class if len(group) else Described("", (), None)


def _fill(group: Group, members: tuple[Handle, ...], face: str) -> None:
    object.__setattr__(group, "_asyncluster_members", members)
    object.__setattr__(group, "_asyncluster_face", face)


def _gathering(group: Group, extras: calls.Extras = None) -> Gathering:
    if group._asyncluster_face is BLOCKING:
        io_thread.check_may_block()
    members = group._asyncluster_members
    return (GangCall if is_gang(members) else Gathering)(group, group._asyncluster_face, members, extras)


def _wait_for(call: Any) -> Any:
    try:
        return call.result()
    finally:
        call.cancel()  # after Ctrl-C
        del call
