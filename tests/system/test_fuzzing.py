import os
import re
import sys
from pathlib import Path

import pytest
from support import run

from asyncluster._wire import frames, handshake, message_codec, messages

SECONDS = int(os.environ.get("FUZZ_SECONDS", "20"))
SPEC = messages.JobSpec(1.0, 5, 1, {"a": "b"}, messages.LocalCode("/", ("/",), ""), None)
REF = messages.ActorRef("id", "A", ("m",), "async", 1, 1)
SEEDS = [
    b"\x03" + frames.encode((0, 1, "name", None, ()), [memoryview(b"abc"), memoryview(b"d")]) + b"abcd",
    b"\x07" + message_codec.encode_message(messages.Create(REF, SPEC, 0.5, {"x": 1.0}, None, False, None)),
    handshake.make_route("ab" * 16) + bytes(65),
    handshake.CHALLENGE.pack(handshake.MAGIC, handshake.PROTOCOL_VERSION, 0, b"") + bytes(33) + b"\x01",
]


@pytest.mark.timeout(SECONDS + 60)
@pytest.mark.parametrize("target", ["frames", "handshakes"])
def test_fuzzing_finds_nothing(tmp_path, target):
    for number, seed in enumerate(SEEDS):
        (tmp_path / str(number)).write_bytes(seed)
    flags = ["-seed=1", f"-max_total_time={SECONDS}", "-max_len=512", "-timeout=20"]
    command = [sys.executable, Path(__file__).with_name("fuzz.py"), target, tmp_path, *flags]
    # Started from here directly, it would inherit this process's peak memory and take that for its own.
    done = run(["timeout", "-s", "KILL", SECONDS + 40, *command], cwd=tmp_path, timeout=SECONDS + 50)
    assert int(re.search(r"Done (\d+) runs", done.stderr)[1]) > 1000
