"""Coverage-guided fuzzing of what the store parses: `python store_fuzz.py TARGET [libFuzzer flags]`."""

import io
import sys

import atheris

sys.modules["torch"] = None  # it would take up the time, and tensors are checked as arrays are

with atheris.instrument_imports(include=["asyncluster.store"]):
    from asyncluster import StoreError
    from asyncluster.store import codec, decoding, encoding, splitting
    from asyncluster.store.records import BLOCK_BYTES, Block, digest_of

splitting.MIN_BUFFER_BYTES = 4  # so that small inputs are cut too


def manifests(data):
    """Only StoreError may come out, and a value that is accepted can be stored again."""
    for keys in (None, ["a"]):
        try:
            manifest = decoding.Manifest(data, 4096)
            for _, memory in manifest.plan(keys, allow_pickle=False):
                memory[:] = bytes(len(memory))
            encoding.Encoder(manifest.build(), allow_pickle=False)
        except StoreError:
            pass
        except KeyError as error:
            assert keys and "has no key" in str(error)


def files(data):
    """Nothing may come out, and the blocks cover the file in order."""
    position = 0
    for start, size in splitting.split(io.BytesIO(data), len(data))[1]:
        assert start == position and 0 < size <= BLOCK_BYTES
        position += size
    assert position == len(data)


def blocks(data):
    """Any content comes back, and any stored bytes are either refused or right."""
    if len(data) > 3:
        (block,) = codec.encode({digest_of(data): data}, True)
        assert codec.decode(block).tobytes() == data
        try:
            codec.decode(Block(bytes(32), int.from_bytes(data[1:3], "little"), data[0], data[3:]))
        except codec.DamagedBlock:
            return
        raise AssertionError("a block with the wrong digest was accepted")


if __name__ == "__main__":
    atheris.Setup([sys.argv[0], *sys.argv[2:]], globals()[sys.argv[1]])
    atheris.Fuzz()
