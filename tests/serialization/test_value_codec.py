import collections
import dataclasses
import enum
import errno
import threading

import numpy as np
import pyarrow
import pytest
from codec import over_the_wire, round_trip, wire_size
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from asyncluster import SerializationError
from asyncluster._serialization import values


def shape_of(value):
    """Equal for two values only if their types are equal throughout."""
    if isinstance(value, dict):
        return type(value), [(shape_of(key), shape_of(item)) for key, item in value.items()]
    if isinstance(value, set | frozenset):
        return type(value), sorted(repr(shape_of(item)) for item in value)
    if isinstance(value, list | tuple):
        return type(value), [*map(shape_of, value)]
    return type(value), repr(value)


class Text(str):
    pass


class Colour(enum.IntEnum):
    RED = 1


Pair = collections.namedtuple("Pair", "left right")

keys = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.sampled_from([2**63 - 1, 2**63, 2**64 - 1, 2**64, -(2**63), -(2**63) - 1, 10**400, Colour.RED])
    | st.floats()
    | st.complex_numbers()
    | st.text(st.characters())
    | st.sampled_from(["\ud800", "\ud83d\ude00", "\0"])
    | st.just(40_000).map("x".__mul__)
    | st.text().map(Text)
    | st.binary()
)
anything = st.recursive(
    keys | st.binary().map(bytearray) | st.frozensets(keys, max_size=3) | st.sets(keys, max_size=3),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.lists(inner, max_size=4).map(tuple)
        | st.builds(Pair, inner, inner)
        | st.dictionaries(keys | st.tuples(keys), inner, max_size=4)
        | st.dictionaries(keys, inner, max_size=4).map(collections.OrderedDict)
    ),
    max_leaves=10,
)


@given(st.lists(keys | anything, max_size=3).map(tuple), st.dictionaries(st.text(), anything, max_size=1))
def test_arguments_keep_their_exact_types(args, kwargs):
    payload, buffers = over_the_wire(*values.encode_arguments(args, kwargs))
    arrived = (payload, {}) if type(payload) is tuple else values.loads(payload, buffers)
    assert shape_of(arrived) == shape_of((args, kwargs))


def test_shared_and_circular_references_survive():
    shared, array = [1], np.arange(5000)
    value = {"a": shared, "b": shared, "arrays": (array, array)}
    value["self"] = value
    arrived = round_trip(value)
    assert arrived["a"] is arrived["b"]
    assert arrived["self"] is arrived
    assert arrived["arrays"][0] is arrived["arrays"][1]


LAYOUTS = {
    "as made": lambda array: array,
    "fortran": np.asfortranarray,
    "transposed": lambda array: array.T,
    "reversed": lambda array: np.flip(array) if array.ndim else array,
    "strided": lambda array: array[::2] if array.ndim else array,
    "broadcast large": lambda array: np.broadcast_to(array, (3000, *array.shape)),
    "large read-only": lambda array: np.broadcast_to(np.stack([array] * 3000), (3000, *array.shape)),
    "read-only": lambda array: np.broadcast_to(array, array.shape),
}


@given(
    arrays.arrays(
        arrays.nested_dtypes(max_leaves=3), arrays.array_shapes(min_dims=0, min_side=0, max_side=3)
    ),
    st.sampled_from(list(LAYOUTS)),
)
def test_arrays_of_any_dtype_and_layout_arrive_equal_and_writable(array, layout):
    sent = LAYOUTS[layout](array)
    arrived = round_trip(sent)
    assert type(arrived) is np.ndarray
    assert (arrived.dtype, arrived.shape) == (sent.dtype, sent.shape)
    assert arrived.tobytes() == sent.tobytes()
    assert arrived.flags.writeable and arrived.flags.aligned
    assert not np.shares_memory(arrived, sent)


@pytest.mark.parametrize(
    "value",
    [
        np.array([{"a": 1}, None], dtype=object),
        np.ma.array(np.arange(3000), mask=np.arange(3000) % 2),
        np.rec.array([(1, 2.0)] * 3000, dtype=[("a", "i4"), ("b", "f8")]),
        np.arange(3000).astype("datetime64[s]"),
        np.arange(3000, dtype=">f8"),
        np.arange(3, dtype=np.longlong),
        np.arange(3, dtype=np.longdouble),
        np.float32(1.5),
    ],
    ids=lambda value: f"{type(value).__name__}-{value.dtype}",
)
def test_unusual_arrays(value):
    arrived = round_trip(value)
    assert (type(arrived), arrived.dtype.type, arrived.dtype) == (type(value), value.dtype.type, value.dtype)
    assert arrived.tolist() == value.tolist()


def test_a_small_view_of_a_large_array_costs_its_own_bytes():
    assert wire_size(np.zeros((1000, 1000))[:10, :10]) < 1200


def test_a_small_slice_of_an_arrow_table_costs_its_own_bytes():
    numbers = list(range(100_000))
    columns = {"number": numbers, "text": list(map(str, numbers)), "list": [[each] for each in numbers]}
    table = pyarrow.table(columns)
    for part in (table.slice(500, 10), table["text"][500:510], table.to_batches()[0].slice(500, 10)):
        assert round_trip(part).equals(part) and wire_size(part) < 3000


def test_more_arrays_than_a_frame_has_buffers(monkeypatch):
    monkeypatch.setattr("asyncluster._serialization.wire_pickler.MAX_BUFFERS", 4)
    sent = [np.full(2000, index) for index in range(10)]
    assert len(values.dumps(sent)[1]) == 4
    assert [array[-1] for array in round_trip(sent)] == list(range(10))


def test_what_cannot_be_sent_is_named():
    @dataclasses.dataclass
    class Holder:
        inside: object

    with pytest.raises(SerializationError, match=r"type _thread\.lock"):
        values.dumps({"deep": [Holder(threading.Lock())]})


def test_a_class_that_arrives_again_is_neither_changed_nor_built_twice():
    built = []

    class Base:
        def __init_subclass__(cls):
            built.append(cls)

    class Derived(Base):
        version = 1

    wire = over_the_wire(*values.dumps(Derived()))
    Derived.version, hook = 2, vars(Base)["__init_subclass__"]
    assert type(values.loads(*wire)) is Derived
    assert (Derived.version, built) == (2, [Derived])
    assert vars(Base)["__init_subclass__"] is hook


class Odd(Exception):
    __slots__ = ("code",)

    def __init__(self, code, *, where):
        super().__init__(f"{code} at {where}")
        self.code, self.where = code, where


class Missing(FileNotFoundError):
    def __init__(self, path):
        super().__init__(errno.ENOENT, "gone", path)


def test_exceptions_are_rebuilt_without_their_constructors():
    odd, missing, group = round_trip(
        [Odd(3, where="x"), Missing("f"), ExceptionGroup("g", [Odd(1, where="y")])]
    )
    assert (type(odd), str(odd), odd.code, odd.where) == (Odd, "3 at x", 3, "x")
    assert (type(missing), missing.errno, missing.filename) == (Missing, errno.ENOENT, "f")
    assert str(group.exceptions[0]) == "1 at y"


@pytest.mark.parametrize("code", "?bBhHiIlLqQefdFD")
def test_small_arrays_and_scalars_lose_nothing(code):
    array = np.arange(6).astype(code).reshape(2, 3)
    value = (
        array,
        array[0, 1],
        np.array(1, code),
        array[:0],
        [1.5, "\udc80"],
        {(1, None): b"", "info": {}},
        (),
    )
    payload, buffers = values.dumps(value)
    arrived = values.loads(payload, buffers)
    assert repr(arrived) == repr(value)
    assert list(map(type, arrived)) == list(map(type, value)) and arrived[0].flags.writeable
    assert arrived[0].flags.aligned and arrived[1].dtype == code
