"""What values the store takes, and how they come back."""

import argparse
import asyncio
import datetime
import enum
import pathlib
import sys
import threading
import zoneinfo
from collections import Counter, OrderedDict, defaultdict
from fractions import Fraction

import ml_dtypes
import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from stores import MIB, assert_books_balance, assert_same, noise, sha1_by_the_book, weights
from support import run_script

from asyncluster import StoreError, sync
from asyncluster.store import codec, values
from asyncluster.store.records import digest_of

ran = []


class Payload:
    def __reduce__(self):
        return ran.append, ("code",)


class Colour(enum.IntEnum):
    RED = 1


def state_dict():
    state = OrderedDict(weight=weights(0, 5000), bias=numpy.zeros(3))
    state._metadata = OrderedDict({"": {"version": 1}})
    return state


async def test_plain_values_come_back_bit_for_bit(store):
    big = weights(1, 3 * MIB).reshape(96, 64, 128)
    value = {
        "scalars": [None, True, 0, -1, 2**64, -(2**63) - 1, 10**5000, -0.0, float("nan"), 1 - 2j],
        "text": ["", "é\ud800", "long" * MIB, b"", b"\xff", noise(0, MIB + 1)],
        (1, "key"): {3: set(), 2.5: {1, "a", (2, b"c")}, None: (), b"k" * 2000: [[], {}]},
        "state": state_dict(),
        "numpy scalars": [
            numpy.float32(1.5),
            numpy.float64(2),
            numpy.bool_(1),
            numpy.str_(""),
            numpy.str_("ab"),
        ],
        "empty": [numpy.empty((0, 3)), numpy.array(7), numpy.empty(2, [])],
        "layouts": [big.T, big[::-1, :, ::2], numpy.broadcast_to(big[0, 0], (3000, 128)), big[5, 5, 5:9]],
        "dtypes": [
            numpy.arange(600).astype(dtype)
            for dtype in ("?", ">i4", "f2", "c16", "M8[ms]", "m8[s]", "U3", "S5")
        ],
        "records": numpy.ones(100_000, [("a", "u1"), ("b", "f4", (2, 2)), ("c", [("d", ">i2")])]),
    }
    got = await store.get(await store.add(value))
    assert_same(got, value)
    assert all(array.flags.writeable and array.flags.aligned for array in got["layouts"] + got["dtypes"])


leaves = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.complex_numbers()
    | st.text()
    | st.binary()
    | st.sets(st.integers() | st.text())
    | arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0, max_side=12))
)
nested = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.integers() | st.text(), inner)
    ),
    max_leaves=8,
)


def test_any_plain_value_round_trips_to_the_same_sha1(folder):
    with sync.SHA1Store(folder) as store:

        @settings(max_examples=30)
        @given(nested)
        def check(value):
            got = store.get(sha1 := store.add([value]))
            assert_same(got, [value])
            assert store.add(got, compress=False) == sha1

        check()


async def test_sha1s_follow_the_documented_encoding(local):
    ramp = numpy.arange(300_000, dtype="<i4")
    cases = [
        (None, [b"\x93\xc0\x90\xc0"], "fd24de554123f7e60821b2a1521e5304d2601b59"),
        (
            {"b": (1, 0.5), "a": {"y", "x"}},
            [
                b"\x93\x92\xa5entry\x00\x92"
                b"\x93\xa4dict\x92\xa1b\xa1a\x92\x93\xa5tuple\x01\xcb\x3f\xe0\0\0\0\0\0\0\x92\xa5entry\x01"
                b"\x92\xa3set\x92\xa1x\xa1y"
                b"\xc0"
            ],
            "dc19956c34e4d456af07259ec2f75d4ccd504644",
        ),
        (
            [ramp, ramp[:], numpy.array([1, 2], "u1")],
            [
                b"\x93\x92\xa5entry\x00\x93"
                b"\x92\xa4list\x93\x92\xa5entry\x01\x92\xa5entry\x01\x92\xa5entry\x02"
                b"\x94\xa5array\xa3<i4\x91\xce\x00\x04\x93\xe0\x92\x00\xce\x00\x12\x4f\x80"
                b"\x94\xa5array\xa3|u1\x91\x02\xc4\x02\x01\x02"
                b"\xc0",
                ramp.tobytes(),
            ],
            "917599733571fa0d18cec48a577584efb7bc8c0f",
        ),
    ]
    for value, parts, pinned in cases:
        assert await local.add(value) == sha1_by_the_book(*parts) == pinned


def test_the_sha1_is_the_same_in_any_process_and_needs_no_torch(tmp_path):
    source = """
        import sys, numpy
        from asyncluster import sync
        members = {"a", "b", "c", ("d", b"x" * 2000), ("d", b"y" * 2000), b"z" * 3000, numpy.int8(1)}
        store = sync.SHA1Store("store")
        sha1 = store.add({"set": members, "w": numpy.arange(1000.0)})
        assert store.get(sha1)["set"] == members
        store.export(store.add(__file__), "exported")
        assert not {"torch", "aiohttp"} & set(sys.modules)
        print(sha1)
    """
    assert len({run_script(tmp_path, source, env={"PYTHONHASHSEED": seed}) for seed in "12"}) == 1


async def test_the_sha1_covers_types_order_and_ties_but_not_layout(local):
    a = numpy.arange(6.0).reshape(2, 3)
    different = [1, 1.0, True, [1], (1,), {1}, {1: 1, 2: 2}, {2: 2, 1: 1}, OrderedDict({1: 1, 2: 2})]
    different += [a, a.reshape(3, 2), a.view("i8"), [a, a], [a, a.copy()]]
    assert len({await local.add(value) for value in different}) == len(different)
    assert await local.add(numpy.asfortranarray(a)) == await local.add(a)
    padded = numpy.dtype([("a", "u1"), ("b", "i8")], align=True)
    dirty = numpy.full(32, 255, "u1").view(padded)
    dirty["a"] = dirty["b"] = 0
    assert await local.add(dirty) == await local.add(numpy.zeros(2, padded))


async def test_shared_circular_and_deep_containers_keep_their_shape(local):
    shared, deep = [weights(0, 4000)], []
    for _ in range(3 * sys.getrecursionlimit()):
        deep = [deep]
    value = {"a": shared, "b": (shared, shared[0]), "deep": deep}
    value["self"] = value
    got = await local.get(await local.add(value))
    assert got["self"] is got and got["a"] is got["b"][0] and got["a"][0] is got["b"][1]
    tuples = ()
    for _ in range(200):
        tuples = (tuples,)
    with pytest.raises(StoreError, match="nested more than 100 deep"):
        await local.add(tuples)


@pytest.mark.parametrize(
    "odd", [Fraction(1), defaultdict(int), Colour.RED, numpy.array([None]), numpy.ma.ones(2), len]
)
async def test_anything_else_is_an_error_that_names_its_place(local, odd):
    with pytest.raises(StoreError, match=r"value\['config'\]\[1\], which is a .*allow_pickle=True"):
        await local.add({"config": [0, odd]})
    assert await local.list() == []
    sha1 = await local.add({"config": [0, odd]}, allow_pickle=True)
    assert type((await local.get(sha1, allow_pickle=True))["config"][1]) is type(odd)


async def test_reading_runs_no_stored_code_without_allow_pickle(store, tmp_path):
    sha1 = await store.add({"w": weights(0), "trap": Payload()}, allow_pickle=True)
    for read in (store.get(sha1), store.get(sha1, keys=["trap"])):
        with pytest.raises(StoreError, match=r"pickled .*Payload.*allow_pickle=True"):
            await read
    assert_same(await store.get(sha1, keys=["w"]), {"w": weights(0)})
    assert await store.diff(sha1, sha1) == {}
    assert not ran


async def test_a_pickled_value_keeps_what_it_shares_and_still_deduplicates(store):
    array, items, blob = weights(0, 2 * MIB), [1], noise(0, MIB)
    await store.add([array, blob])
    before = (await store.usage()).deduped
    holder = argparse.Namespace(array=array, items=items, blob=blob, double=lambda x: 2 * x)
    sha1 = await store.add(
        {"holder": holder, "array": array, "items": items, "blob": blob}, allow_pickle=True
    )
    assert (await store.usage()).deduped - before < 3000
    got = await store.get(sha1, allow_pickle=True)
    assert got["holder"].array is got["array"] and got["holder"].items is got["items"]
    assert_same([got["array"], got["holder"].blob, got["holder"].double(2)], [array, blob, 4])
    assert list(await store.get(sha1, keys=["holder"], allow_pickle=True)) == ["holder"]
    with pytest.raises(StoreError, match=r"cannot pickle.*lock"):
        await store.add([threading.Lock()], allow_pickle=True)


def test_a_scripts_class_comes_back_as_the_next_runs_class(tmp_path):
    source = """
        import dataclasses
        from asyncluster import sync

        @dataclasses.dataclass
        class Config:
            rate: float

        store = sync.SHA1Store("store")
        print(store.exists("run") and store.get("run", allow_pickle=True) == Config(0.1))
        store.add(Config(0.1), name="run", allow_pickle=True)
    """
    assert [run_script(tmp_path, source) for _ in range(2)] == ["False\n", "True\n"]


async def test_keys_reads_only_those_entries(store):
    state = state_dict()
    state["large"] = weights(1, 3 * MIB)
    sha1 = await store.add(state)
    read = []
    store._progress = read.append
    del state["large"]
    assert_same(await store.get(sha1, keys=iter(["weight", "bias"])), state)
    assert sum(read) < 6000
    with pytest.raises(KeyError, match="no key 'nope'; it has 'weight', 'bias', 'large'"):
        await store.get(sha1, keys=["nope"])
    with pytest.raises(StoreError, match="dict"):
        await store.get(await store.add([1]), keys=[0])


@pytest.mark.parametrize("size", [40, 4000, 2 * MIB])
async def test_a_snapshot_lets_the_value_change_at_once(store, size):
    value = {"w": weights(0, size), "steps": [1]}
    adding = store.add(value, snapshot=True)
    value["w"] += 1
    value["steps"].append(2)
    assert_same(await store.get(await adding), {"w": weights(0, size), "steps": [1]})


@pytest.mark.parametrize("size", [40, 4000, 2 * MIB])
async def test_without_a_snapshot_a_change_is_an_error(local, folder, monkeypatch, size):
    monkeypatch.setattr(values, "CALL_SECONDS", 60)
    value = {"w": weights(0, size)}
    adding = local.add(value)
    value["w"] += 1
    with pytest.raises(StoreError, match=r"value\['w'\] was changed in place.*snapshot=True"):
        await adding
    assert await local.list() == []
    assert_books_balance(folder)


async def test_a_change_of_one_number_during_the_add_is_seen(store):
    array = weights(0, 2 * MIB)

    def change(size):
        array[1] += 1

    store._progress = change
    with pytest.raises(StoreError, match="changed in place"):
        await store.add(array)


async def test_a_value_too_long_to_look_at_in_the_call_is_left_to_a_thread(local, monkeypatch):
    value = {"numbers": list(range(1000)), "w": weights(0)}
    expected = await local.add(value)
    monkeypatch.setattr(values, "CALL_SECONDS", -1)
    assert await asyncio.create_task(local.add(value)) == expected


def _samples():
    floats = weights(0)
    sparse = floats * (numpy.random.default_rng(1).random(len(floats)) < 0.05)
    return {
        "float32": (floats, 0.84),
        "bfloat16": ((floats.view("u4") >> 16).astype("u2"), 0.68),
        "float16": (floats.astype("f2"), 0.88),
        "float64": (numpy.random.default_rng(0).standard_normal(MIB // 8), 0.9),
        "upcast bfloat16": (floats.view("u4") & 0xFFFF0000, 0.35),
        "upcast float16": (floats.astype("f2").astype("f4"), 0.5),
        "sparse": (sparse + 0, 0.15),
        "zeros": (numpy.zeros(MIB, "u1"), 0.01),
        "token ids": (numpy.random.default_rng(0).integers(0, 30_000, MIB // 8), 0.26),
        "text": (numpy.frombuffer(b"step %d loss 0.25\n" * 9000 % tuple(range(9000)), "u1"), 0.25),
        "noise": (numpy.frombuffer(noise(0, MIB), "u1"), 1),
    }


def test_each_kind_of_data_gets_a_codec_that_suits_it():
    ratios = {}
    for kind, (array, limit) in _samples().items():
        for content in (array.tobytes()[:7], array.tobytes()[:1029], array.tobytes()[:-3], array.tobytes()):
            (block,) = codec.encode({digest_of(content): content}, True)
            assert codec.decode(block).tobytes() == content
        ratios[kind] = len(block.data) / len(content), limit
    assert not {kind: ratio for kind, (ratio, limit) in ratios.items() if ratio > limit}


async def test_the_titles_of_fields_are_not_lost_in_silence(store):
    titled = numpy.ones(3, [(("Reward", "r"), "f4")])
    with pytest.raises(StoreError, match="allow_pickle"):
        await store.add([titled])
    (got,) = await store.get(await store.add([titled], allow_pickle=True), allow_pickle=True)
    assert got.dtype == titled.dtype and got["Reward"].tolist() == [1, 1, 1]


async def test_everyday_types_need_no_pickle(local):
    zones = datetime.UTC, datetime.timezone(datetime.timedelta(hours=1), "A"), zoneinfo.ZoneInfo("UTC"), None
    shared = argparse.Namespace(lr=0.1, out=pathlib.Path("a/b"), counts=Counter("aab"), data=bytearray(2000))
    value = {
        "times": [datetime.datetime(2020, 1, 2, 3, 4, 5, 6, zone, fold=1) for zone in zones],
        "others": (datetime.date.max, datetime.time(1, 2), datetime.timedelta(-1, 2, 3), range(1, 9, 2)),
        pathlib.PureWindowsPath("c:/a"): [frozenset({frozenset({1}), 2}), bytearray(b"a"), shared, shared],
    }
    got = await local.get(await local.add(value))
    assert repr(got["times"]) == repr(value["times"])
    assert_same(got, value)
    *_, first, second = got[pathlib.PureWindowsPath("c:/a")]
    assert first is second and type(first.counts) is Counter
    for name in "bfloat16", "float8_e4m3fn", "int4":
        array = numpy.arange(3000).astype(getattr(ml_dtypes, name)).reshape(-1, 2).T
        assert_same(await local.get(await local.add([array, array[0, 1]])), [array, array[0, 1]])


async def test_a_diff_is_linear_in_depth_and_in_shared_containers(local):
    def nested(leaf, width, depth):
        for _ in range(depth):
            leaf = [leaf] * width
        return {"v": leaf}

    wide, other_wide, deep, other_deep = [
        await local.add(nested({"x": leaf}, *shape)) for shape in [(2, 200), (1, 30_000)] for leaf in (1, 2)
    ]
    assert await local.diff(wide, await local.add(nested({"x": 1}, 2, 200) | {"n": 1})) == {"n": "added"}
    changes = await local.diff(wide, other_wide)
    assert changes["v." + "0." * 200 + "x"] == "changed" and len(changes) < 20 * 200
    assert await local.diff(deep, other_deep) == {"v." + "0." * 30_000 + "x": "changed"}
