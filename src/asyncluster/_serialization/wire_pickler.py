"""The pickler for calls and results. Each is used again, as making one costs more than a small value does."""

import copyreg
import io
import pickle
from collections.abc import Sequence
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

from asyncluster._serialization import definitions, identities, numbers, shared_classes
from asyncluster._serialization.later import Later
from asyncluster._serialization.parcels import Carried
from asyncluster._serialization.pickler import Pickler
from asyncluster._serialization.shared_classes import SharedClasses
from asyncluster._wire.frames import MAX_BUFFERS

_MAX_NAMED_TYPES = 8
_PLUMBING = "builtins", "dataclasses", "functools", "types", "typing"
_CLOUDPICKLES_REDUCERS = Pickler.dispatch_table.maps[0]

# Looking a function up by its name costs, at each end, as much as all the rest of a small value. So every
# pickle begins by putting these into the memo, by their extension codes, and the pickler starts with them.
_COMMONEST = (
    numbers.make_array,
    numbers.make_small_array,
    numbers.make_scalar,
    numbers.make_small_tensor,
    shared_classes.find,
)
_CODES = dict(enumerate(_COMMONEST, 0x61630000))
for _code, _function in _CODES.items():
    copyreg.add_extension(_function.__module__, _function.__name__, _code)
_OPENING = b"".join(pickle.EXT4 + code.to_bytes(4, "little") + pickle.MEMOIZE + pickle.POP for code in _CODES)
_opened = pickle.Pickler(io.BytesIO())
_opened.memo = {id(each): (index, each) for index, each in enumerate(_COMMONEST)}
_FIRST_MEMO = _opened.memo  # which is quicker to copy than a dict


class WirePickler(Pickler):
    """After a `dump`, ``pieces`` and ``buffers`` hold the value. ``peers`` are who will get it."""

    dispatch_table = copyreg.dispatch_table  # cloudpickle's is slow to say that it lacks a type
    dump = pickle.Pickler.dump

    def __init__(self) -> None:
        self.pieces: list[Any] = [_OPENING]
        self.buffers: list[memoryview] = []
        buffers = self.buffers

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            view = buffer.raw()
            if len(view) < numbers.MIN_BUFFER_BYTES or len(buffers) == MAX_BUFFERS - 1:
                return True
            buffers.append(view)
            return False

        super().__init__(SimpleNamespace(write=self.pieces.append), 5, stays_inside)
        self.memo = _FIRST_MEMO
        self.peers: Sequence[SharedClasses] = ()
        self.latest: object = None  # that was begun, and so is to blame for a failure
        self.types: list[type] = []
        self.copied: list[Any] = []  # classes and functions
        self.carried: list[Carried] = []
        self._ties: dict[Any, Any] = {}

    def reset(self) -> None:
        """Forget the value. This will do only if it had no buffers, and nothing was copied or carried."""
        self.memo = _FIRST_MEMO
        del self.pieces[1:]
        self.types.clear()
        self._ties.clear()
        self.latest, self.peers = None, ()

    def reducer_override(self, obj: Any) -> Any:
        """Called for each object that is not of a basic built-in type."""
        kind = type(obj)
        if reduce := numbers.reducers.get(kind):
            self.latest = obj
            return reduce(obj, self._ties)
        if definitions.is_definition(obj):
            return self.reduce_definition(obj)
        if kind is CodeType:
            return definitions.reduce_code(obj)
        if issubclass(kind, Carried):
            self.carried.append(obj)
            return obj.reduce_in_parcel()
        self.latest = obj
        if reduce := _CLOUDPICKLES_REDUCERS.get(kind):
            return reduce(obj) if (reduced := self.reduce_instance(obj)) is NotImplemented else reduced
        if kind not in self.types and len(self.types) < _MAX_NAMED_TYPES and not _is_plumbing(kind):
            self.types.append(kind)
        if reduce := numbers.reducer_for(kind):
            return reduce(obj, self._ties)
        return self.reduce_instance(obj)

    def reduce_definition(self, obj: Any) -> Any:
        if self.peers and isinstance(obj, type) and (class_id := identities.known_id(obj)):
            for peer in self.peers:
                if class_id not in peer.known:
                    break
            else:
                return shared_classes.find, (class_id,)
        reduced = super().reduce_definition(obj)
        if reduced is not NotImplemented and len(reduced) > 2 and isinstance(obj, type | FunctionType):
            self.copied.append(obj)
        return reduced

    def dump_globals_for_inspection(self) -> bool:
        """Add further pickles, for as long as that works, and return whether there are any.

        The value does without them, so a name that only an annotation has must not make it fail.
        """
        first = whole = len(self.pieces)
        buffers, sent = len(self.buffers), set()
        try:
            for definition in self.copied:  # which grows meanwhile
                space = id(getattr(definition, "__globals__", None))
                for name, value in definitions.globals_for_inspection(definition).items():
                    if (space, name) not in sent:
                        sent.add((space, name))
                        self.dump(Later(definitions.add_global, definition, name, value))
                        whole, buffers = len(self.pieces), len(self.buffers)
        except Exception:
            del self.pieces[whole:], self.buffers[buffers:]
        return whole > first


def _is_plumbing(kind: type) -> bool:
    return kind.__module__ in _PLUMBING or kind is Later or kind is definitions.ClassByName
