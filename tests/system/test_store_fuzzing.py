import io
import os
import re
import sys
from argparse import Namespace
from collections import Counter, OrderedDict
from datetime import UTC, datetime
from pathlib import Path

import numpy
import pytest
import safetensors.numpy
import torch
from support import run

from asyncluster.store import catalog, codec, listing
from asyncluster.store.encoding import Encoder
from asyncluster.store.records import Block

SECONDS = int(os.environ.get("FUZZ_SECONDS", "5"))


def manifests():
    ordered = OrderedDict(a=numpy.ones(2, [("x", "u1", (2,))]), b=numpy.zeros(300, "f4"))
    ordered._metadata = {}
    plain = {"a": [2**70, 1j, {1, "b"}, (b"x" * 1024, None)], 2: numpy.datetime64(1, "s")}
    plain[3] = [
        Counter("a"),
        Namespace(a=Path("b")),
        bytearray(2),
        frozenset({1}),
        datetime(2020, 1, 2, tzinfo=UTC),
        range(2),
    ]
    return [
        Encoder(value, allow_pickle=True).manifest for value in (ordered, plain, {"a": torch.ones(1), 1: len})
    ]


def files():
    yield safetensors.numpy.save({"a": numpy.ones(3), "b": numpy.ones((1, 2), "u2")})
    for options in ({}, {"_use_new_zipfile_serialization": False}):
        for protocol in (2, 4):
            torch.save(
                [torch.ones(3), torch.ones(2)], file := io.BytesIO(), pickle_protocol=protocol, **options
            )
            yield file.getvalue()


def blocks():
    numbers = numpy.random.default_rng(0).standard_normal(600)
    for content in (numbers.astype("f4").tobytes(), numbers.astype("f2").tobytes(), bytes(99)):
        (block,) = codec.encode({b"": content}, True)
        yield content
        yield bytes([block.codec]) + block.size.to_bytes(2, "little") + bytes(block.data)


def differences():
    old = numpy.random.default_rng(0).standard_normal(600).astype("f4")
    for new in old * numpy.float32(1.00001), numpy.where(old > 2, 0, old):
        yield old[:300].tobytes() + new[:300].tobytes()
        yield codec.encode_difference(
            b"", new.tobytes(), Block(bytes(32), 2400, codec.RAW, old.tobytes())
        ).data


def listings():
    yield listing.pack(
        [listing.Entry("a/b", "file", "torch", range(2)), listing.Entry("c", "folder", "", range(0))]
    )
    yield b"".join(catalog._frame(bytes(8), row) for row in [("packs", "a", [1]), ("refs", 1, None)])


@pytest.mark.timeout(SECONDS + 60)
@pytest.mark.parametrize("seeds", [manifests, files, blocks, differences, listings])
def test_fuzzing_the_store_finds_nothing(tmp_path, seeds):
    for number, seed in enumerate(seeds()):
        (tmp_path / str(number)).write_bytes(seed)
    flags = ["-seed=1", f"-max_total_time={SECONDS}", "-max_len=3000", "-timeout=20"]
    command = [sys.executable, Path(__file__).with_name("store_fuzz.py"), seeds.__name__, tmp_path, *flags]
    # Started from here directly, it would inherit this process's peak memory and take that for its own.
    done = run(["timeout", "-s", "KILL", SECONDS + 40, *command], cwd=tmp_path, timeout=SECONDS + 50)
    assert int(re.search(r"Done (\d+) runs", done.stderr)[1]) > 300
