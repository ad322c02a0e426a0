"""Folders as objects."""

import itertools
import os
import shutil

import msgpack
import pytest
from stores import MIB, noise, safetensors_bytes, weights

from asyncluster import CorruptObjectError, StoreError
from asyncluster.store import listing


@pytest.fixture
def tree(tmp_path):
    (root := tmp_path / "tree").joinpath("a/empty").mkdir(parents=True)
    (root / "a/model.safetensors").write_bytes(safetensors_bytes({"w": weights(0)}))
    (root / "a/nothing").touch()
    (root / os.fsdecode(b"odd \xff\n\\name")).write_bytes(noise(0, MIB + 1))
    (root / "run").write_text("#!/bin/sh")
    (root / "run").chmod(0o755)
    (tmp_path / "blob").write_text("{}")
    (root / "config.json").symlink_to("../blob")
    return root


def describe(root):
    return {
        path.relative_to(root): path.is_file() and (path.read_bytes(), path.stat().st_mode & 0o100)
        for path in root.rglob("*")
    }


async def test_a_folder_comes_back_as_it_was(store, tree, tmp_path):
    sha1 = await store.add(tree, name="model")
    assert (await store.stat(sha1)).kind == "folder"
    await store.export("model", copy := tmp_path / "new/copy")
    assert describe(copy) == describe(tree) and not (copy / "config.json").is_symlink()
    assert await store.add(copy) == sha1 and await store.verify() == []
    got = await store.get(sha1)
    assert len(got) == 5 and got["a/nothing"] == b"" and got["a/model.safetensors"]["w"].shape == (MIB // 4,)
    assert await store.get(sha1, keys=["run"]) == {"run": b"#!/bin/sh"}
    with pytest.raises(KeyError, match=r"config\.json"):
        await store.get(sha1, keys=["config"])
    (copy / "run").chmod(0o644)
    shutil.rmtree(copy / "a/empty")
    assert await store.diff(sha1, await store.add(copy)) == {"a/empty": "removed", "run": "changed"}
    assert await store.get(await store.add(tree / "a/empty")) == {}


async def test_an_export_replaces_its_own_files_and_nothing_else(local, tree, tmp_path):
    sha1 = await local.add(tree)
    (target := tmp_path / "target").mkdir()
    (outside := tmp_path / "outside").mkdir()
    (target / "a").symlink_to(outside)
    (target / "run").symlink_to(tmp_path / "blob")
    await local.export(sha1, target)
    assert describe(target) == describe(tree) and not os.listdir(outside)
    assert (tmp_path / "blob").read_text() == "{}"
    (target / "a/notes").write_text("mine")
    before = describe(target)
    with pytest.raises(FileExistsError, match="a/notes"):
        await local.export(sha1, target)
    with pytest.raises(NotADirectoryError):
        await local.export(sha1, tmp_path / "blob")
    assert describe(target) == before


@pytest.mark.parametrize("path", [b"../out", b"/out", b"a/../../out", b"", b"a//b", b"a\0"])
def test_no_stored_path_can_leave_its_folder(path):
    with pytest.raises(CorruptObjectError, match="inside the folder"):
        listing.parse(msgpack.packb([[path, "file", "", 0]]), 1, 1)


async def test_what_a_folder_cannot_hold_is_named(local, tree, tmp_path):
    for make, reason in [
        (os.mkfifo, "Neither a file nor a folder"),
        (lambda path: path.symlink_to("missing"), "No such file"),
        (lambda path: path.symlink_to(".."), "leads back"),
    ]:
        make(tree / "a/odd")
        with pytest.raises(OSError, match=f"{reason}.*a/odd"):
            await local.add(tree)
        (tree / "a/odd").unlink()
    with pytest.raises(StoreError, match="is a store"):
        await local.add(tmp_path)
    local._progress = lambda _: (tree / "late").touch()
    with pytest.raises(StoreError, match="changed while"):
        await local.add(tree)
    assert await local.list() == []


@pytest.mark.parametrize("failing", range(6))
async def test_an_export_that_fails_half_way_leaves_the_old_files(local, tmp_path, monkeypatch, failing):
    for folder in "old", "new":
        (tmp_path / folder).mkdir()
        for name in "a", "b", ".c":
            (tmp_path / folder / name).write_text(folder)
    sha1, rename, renames = await local.add(tmp_path / "new"), os.rename, itertools.count()

    def rename_or_fail(*paths):
        if next(renames) == failing:
            raise PermissionError(13, "Permission denied")
        rename(*paths)

    monkeypatch.setattr(os, "rename", rename_or_fail)
    with pytest.raises(PermissionError):
        await local.export(sha1, tmp_path / "old")
    assert [each.read_text() for each in (tmp_path / "old").iterdir()] == ["old"] * 3
    (tmp_path / "new/.0123456789abcdef.part/new").mkdir(parents=True)  # as a killed export leaves it
    assert await local.add(tmp_path / "new") == sha1
    await local.export(sha1, tmp_path / "new")
    assert len(os.listdir(tmp_path / "new")) == 3
