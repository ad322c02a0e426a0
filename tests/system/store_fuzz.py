"""Coverage-guided fuzzing of what the store parses: `python store_fuzz.py TARGET [libFuzzer flags]`."""

import io
import os
import sys

import atheris

sys.modules["torch"] = None  # it would take up the time, and tensors are checked as arrays are

with atheris.instrument_imports(include=["asyncluster.store"]):
    from asyncluster import StoreError
    from asyncluster.store import catalog, codec, decoding, encoding, lineage, listing, splitting
    from asyncluster.store.records import BLOCK_BYTES, Block, digest_of

splitting.MIN_BUFFER_BYTES = 4  # so that small inputs are cut too


def manifests(data):
    """Only StoreError may come out, and a value that is accepted can be stored again."""
    for keys in (None, ["a"]):
        try:
            manifest = decoding.Manifest(data, 4096)
            lineage.of_value(manifest, 0, [1024] * 4)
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
    splitting.is_for_torch(io.BytesIO(data))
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


def differences(data):
    """As for blocks, with the first half as the base of the second."""
    old, new = data[: len(data) // 2], data[(len(data) + 1) // 2 :]
    if old:
        base = Block(digest_of(old), len(old), codec.RAW, old)
        if block := codec.encode_difference(digest_of(new), new, base):
            assert codec.decode(block._replace(base=base)).tobytes() == new
        try:
            codec.decode(
                Block(bytes(32), 2400, codec.DIFFERENCE, data, Block(b"", 2400, codec.RAW, bytes(2400)))
            )
        except codec.DamagedBlock:
            return
        raise AssertionError("a block with the wrong digest was accepted")


def listings(data):
    """No path leaves its folder; and as a catalog, the same bytes give rows or gaps."""
    assert all(row is None or len(row) == 3 for row in catalog.parse(data))
    try:
        for entry in listing.parse(data, 1, 3):
            assert os.path.normpath(f"/in/{entry.path}") == f"/in/{entry.path}"
    except StoreError:
        pass


if __name__ == "__main__":
    atheris.Setup([sys.argv[0], *sys.argv[2:]], globals()[sys.argv[1]])
    atheris.Fuzz()
