import os
from pathlib import Path

import pytest
from legacy import Actor, listing, running
from support import eventually, write

import asyncluster
from asyncluster import sync
from asyncluster.compat import parl
from asyncluster.compat.parl import exceptions


def test_globs_and_folders_make_the_actors_working_folder(tmp_path, monkeypatch):
    for name in ("a.npy", "b.txt", "roms/deep/pong.bin", "odd[1].txt", "../shared/c.txt"):
        write(tmp_path / "project" / name, name)
    write(tmp_path / "project/.gitignore", "*.bin\n*.npy\n")
    (tmp_path / "project/roms/empty").mkdir()
    (tmp_path / "project/roms/loop").symlink_to(".")
    (tmp_path / "project/void").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    with running(1, connect=False) as master:
        parl.connect(
            master.address, distributed_files=["./*.npy", "roms", "void/", "odd[1].txt", "../shared/*"]
        )
        Path("a.npy").write_text("edited")
        actor = Actor()
        expected = ["a.npy", "odd[1].txt", "roms", "roms/deep", "roms/deep/pong.bin", "roms/empty", "void"]
        assert actor.run(listing) == expected
        for name in ("a.npy", "../shared/c.txt"):
            assert actor.run(lambda _, name: Path(name).read_text(), name) == name


def test_each_actor_writes_in_a_folder_of_its_own_that_does_not_outlast_it(tmp_path, monkeypatch):
    def make_output(_):
        os.mkdir("output")
        return Path.cwd()

    monkeypatch.chdir(tmp_path)
    with running(2):
        dropped, failed = Actor(), Actor()
        folders = [actor.run(make_output) for actor in (dropped, failed)]
        assert not os.listdir()
        with pytest.raises(exceptions.RemoteError):
            failed.divide()
        del dropped
        assert Actor().run(listing) == []
        eventually(lambda: not any(folder.exists() for folder in folders))
        native = sync.remote_class(Actor._original)()
        assert native.run(lambda _: (Path.cwd(), os.environ.get("XPARL"))) == (tmp_path, None)


def test_bad_patterns_are_refused_before_connecting(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with open("large.bin", "wb") as file:
        file.truncate(101 << 20)
    master = parl.Master(0)
    for kind, text, files in [
        (ValueError, r"'\*\.rom', which matches nothing", ["*.rom"]),
        (AssertionError, "absolute", [str(tmp_path / "large.bin")]),
        (AssertionError, "is a list", "large.bin"),
        (asyncluster.ResourceError, r"largest is large\.bin", ["*.bin"]),
    ]:
        with pytest.raises(kind, match=text):
            parl.connect(f"localhost:{master.port}", distributed_files=files)
    assert not parl.ClusterMonitor(f"localhost:{master.port}").data["clients"]
    master.exit()
