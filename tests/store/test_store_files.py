"""Files in and out."""

import hashlib
import io
import os
import pickle
import stat

import numpy
import pytest
import safetensors.numpy
from stores import MIB, assert_books_balance, assert_same, file_of, noise, safetensors_bytes, weights
from support import run_script

from asyncluster import StoreError
from asyncluster.store import files


def arrays():
    return {
        "a": weights(0, MIB + 4000),
        "tiny": numpy.arange(3),
        "none": numpy.ones((0, 2)),
        "b": weights(1, 8000),
    }


def as_arrays(loaded):
    return {key: numpy.asarray(value) for key, value in loaded.items()}


def npz():
    numpy.savez(stream := io.BytesIO(), **arrays())
    return stream.getvalue()


@pytest.mark.parametrize("compress", [True, False])
async def test_any_file_is_accepted_and_comes_back_unchanged(store, tmp_path, compress):
    whole = safetensors_bytes(arrays())
    lying = whole.replace(b"[0, 1052576]", b"[9, 9052576]")
    odd = [b"", b"x", npz(), npz()[:-9], whole[:-1], whole + b"\n", lying, b"PK\3\4", pickle.dumps(print)]
    for content in [*odd, noise(0, 2 * MIB), bytes(5 * MIB + 1)]:
        sha1 = await store.add(str(file_of(tmp_path, content, "é ' \n;$.pt")), compress)
        assert sha1 == hashlib.sha1(content).hexdigest()
        assert_same(await store.get(sha1), content)
        await store.export(sha1, tmp_path / "ü out")
        assert (tmp_path / "ü out").read_bytes() == content
        info = await store.stat(sha1)
        assert (info.kind, info.size) == ("file", len(content))


async def test_a_safetensors_file_shares_blocks_with_the_same_arrays_from_memory(store, tmp_path):
    safetensors.numpy.save_file(arrays(), path := tmp_path / "model.safetensors")
    value = await store.add(arrays())
    before = (await store.usage()).deduped
    sha1 = await store.add(path)
    assert (await store.usage()).deduped - before < 1000
    assert_same(sorted(as_arrays(await store.get(sha1)).items()), sorted(arrays().items()))
    assert await store.diff(sha1, value) == {}
    await store.delete(value)
    await store.export(sha1, tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == path.read_bytes()
    read = []
    store._progress = read.append
    assert_same(as_arrays(await store.get(sha1, keys=["b"])), {"b": arrays()["b"]})
    assert sum(read) < 10_000


async def test_a_value_is_exported_as_safetensors(store, tmp_path):
    value = {"flag": numpy.ones(3, bool), **arrays(), "ü": weights(2, 8000).reshape(40, 50).T}
    await store.export(await store.add(value), tmp_path / "out.safetensors")
    assert_same(
        sorted(safetensors.numpy.load_file(tmp_path / "out.safetensors").items()), sorted(value.items())
    )
    for unfit in ([1], {"a": {"b": numpy.ones(1)}}, {1: numpy.ones(1)}, {"a": numpy.ones(1, ">f4")}):
        with pytest.raises(StoreError, match=r"export it as \.pt"):
            await store.export(await store.add(unfit), tmp_path / "bad.safetensors")
    with pytest.raises(ValueError, match=r"\.pt or \.safetensors"):
        await store.export(await store.add(value), tmp_path / "bad.txt")
    assert not list(tmp_path.glob("bad*"))


def test_without_torch_safetensors_load_as_arrays(tmp_path):
    file_of(tmp_path, safetensors_bytes(arrays()), "model")
    source = """
        import sys
        sys.modules["torch"] = None
        from asyncluster import sync
        store = sync.SHA1Store("store")
        print(repr(store.get(store.add("model"))["tiny"]))
        try:
            store.export(store.add([1]), "out.pt")
        except sync.StoreError as error:
            print(error)
    """
    first, second = run_script(tmp_path, source).splitlines()
    assert first == "array([0, 1, 2])" and "needs torch" in second


async def test_what_is_not_a_file_is_refused(local, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path, error in [("missing", FileNotFoundError), (".", (OSError, StoreError)), ("pipe", OSError)]:
        with pytest.raises(error, match=tmp_path.name):
            await local.add(tmp_path / path)
    with pytest.raises(ValueError, match="empty"):
        await local.add("")
    with pytest.raises(ValueError, match="snapshot"):
        await local.add(tmp_path / "missing", snapshot=True)


async def test_a_file_that_changes_while_it_is_added_is_refused(store, tmp_path):
    path = file_of(tmp_path, noise(0, 100))

    def append(size):
        with open(path, "ab") as file:
            file.write(b"more")

    store._progress = append
    with pytest.raises(StoreError, match="changed while it was being added"):
        await store.add(path)
    assert await store.list() == []


async def test_an_export_replaces_a_file_whole_and_keeps_its_links_and_mode(local, folder, tmp_path):
    sha1 = await local.add(file_of(tmp_path, b"new"))
    target = file_of(tmp_path, b"old and longer", "target")
    target.chmod(0o600)
    (tmp_path / "link").symlink_to(target)
    await local.export(sha1, tmp_path / "link")
    assert (target.read_bytes(), stat.S_IMODE(target.stat().st_mode)) == (b"new", 0o600)
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        await local.export(sha1, tmp_path / "pipe")
        assert pipe.read() == b"new"
    for path, error in [(tmp_path / "no" / "folder", FileNotFoundError), (tmp_path, IsADirectoryError)]:
        with pytest.raises(error, match=f"{path.name}'"):
            await local.export(sha1, path)
    with pytest.raises(StoreError, match="part of a store"):
        await local.export(sha1, folder / "store.sqlite")
    assert not list(tmp_path.rglob("*.part"))


async def test_a_second_file_with_the_same_sha1_is_refused(local, folder, tmp_path, monkeypatch):
    """The store compares BLAKE3 digests, so a SHA-1 that ignores its input stands in for a collision."""

    class Colliding:
        def update(self, data):
            pass

        def hexdigest(self):
            return "38762cf7f55934b34d179ae6a4c80cadccbb7f0a"

    first, second = noise(1, 200_000), noise(2, 200_000)
    paths = file_of(tmp_path, first), file_of(tmp_path, second)
    monkeypatch.setattr(files.hashlib, "sha1", Colliding)
    sha1 = await local.add(paths[0])
    with pytest.raises(StoreError, match="SHA-1 collision"):
        await local.add(paths[1])
    assert await local.get(sha1) == first
    assert (await local.stat(sha1)).ref_count == 1
    assert_books_balance(folder)


async def test_a_safetensors_file_with_a_very_long_header_is_loaded(local, tmp_path):
    content = safetensors_bytes({"a": weights(0, 4000), "b" * (17 << 20): weights(1, 4000)})
    got = await local.get(await local.add(file_of(tmp_path, content)), keys=["a"])
    assert got["a"].tolist() == weights(0, 4000).tolist()
