"""Small values of the commonest types without pickle: an environment's step, a few scalars in a dict.

With many actors to a core, each call finds the processor's caches cold, and then costs as much as
the code that it touches. For these values, pickling and unpickling would be a third of that.
"""

import sys
from typing import Any

import msgpack

from asyncluster._wire import frames

MARK = b"\xc1"  # begins such a payload, and no pickle
MAX_ITEMS = 64
MAX_ITEM_BYTES = 1024

_TUPLE, _LIST, _DICT, _ARRAY, _SCALAR = range(5)
_ATOMS = frozenset({type(None), bool, int, float})
_NUMBERS = frozenset("?bBhHiIlLqQefdFD")  # numpy's type codes


class _NotSimple(Exception):
    pass


def dumps(value: object) -> bytes | None:
    """Return None for anything that only pickle would bring back exactly."""
    try:
        return MARK + frames.encode(tuple(_flatten((value,), set(), [MAX_ITEMS])))
    except (_NotSimple, OverflowError, RuntimeError):  # a huge integer; a dict that a thread is changing
        return None


def _flatten(items: Any, seen: set[int], room: list[int]) -> list[Any]:
    room[0] -= len(items)
    if room[0] < 0:
        raise _NotSimple
    flat = []
    for item in items:
        kind = type(item)
        if kind in _ATOMS or ((kind is str or kind is bytes) and len(item) <= MAX_ITEM_BYTES):
            flat.append(item)
            continue
        if id(item) in seen and kind is not tuple:  # shared, or in a circle
            raise _NotSimple
        seen.add(id(item))
        if kind is tuple or kind is list:
            flat.append((_TUPLE if kind is tuple else _LIST, _flatten(item, seen, room)))
        elif kind is dict:
            flat.append((_DICT, _flatten(item, seen, room), _flatten(item.values(), seen, room)))
        else:
            flat.append(_flatten_numbers(item, kind))
    return flat


def _flatten_numbers(item: Any, kind: type) -> tuple[Any, ...]:
    numpy = sys.modules.get("numpy")
    if numpy and (kind is numpy.ndarray or issubclass(kind, numpy.generic)):
        dtype = item.dtype
        if dtype.isbuiltin == 1 and dtype.char in _NUMBERS and item.nbytes <= MAX_ITEM_BYTES:
            if kind is dtype.type:
                return _SCALAR, dtype.char, item.tobytes()
            if kind is numpy.ndarray and item.flags.c_contiguous:
                return _ARRAY, dtype.char, item.tobytes(), item.shape
    raise _NotSimple


def loads(payload: bytes) -> Any:
    return _rebuild(msgpack.unpackb(payload[1:], use_list=False, unicode_errors="surrogatepass"))[0]


def _rebuild(flat: tuple[Any, ...]) -> list[Any]:
    items = []
    for item in flat:
        if type(item) is not tuple:
            items.append(item)
        elif (tag := item[0]) == _TUPLE:
            items.append(tuple(_rebuild(item[1])))
        elif tag == _LIST:
            items.append(_rebuild(item[1]))
        elif tag == _DICT:
            items.append(dict(zip(_rebuild(item[1]), _rebuild(item[2]), strict=True)))
        else:
            import numpy

            array: Any = numpy.ndarray(item[3] if tag == _ARRAY else (), item[1], bytearray(item[2]))
            items.append(array if tag == _ARRAY else array[()])
    return items
