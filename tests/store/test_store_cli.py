import contextlib
import hashlib
import json
import os
import pty
import socket
import subprocess

import pytest
from click.testing import CliRunner
from stores import (
    CREDENTIALS,
    MIB,
    file_of,
    flip_a_bit,
    noise,
    pack_files,
    safetensors_bytes,
    serving,
    weights,
)
from support import ASYNCLUSTER

from asyncluster import sync
from asyncluster._runtime.io_thread import block
from asyncluster.cli import main


def command(*arguments, fails=False):
    result = CliRunner().invoke(main, ["store", *map(str, arguments)], catch_exceptions=False)
    assert bool(result.exit_code) == fails, result.output
    return result.output


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ASYNCLUSTER_STORE", raising=False)


@pytest.fixture(params=["local", "remote"])
def where(request, folder, monkeypatch):
    if request.param == "local":
        yield "--store", folder
        return
    monkeypatch.setenv("ASYNCLUSTER_TOKEN", CREDENTIALS.token)
    server = serving(folder)
    yield "--address", block(server.__aenter__()).address
    block(server.__aexit__(None, None, None))


def test_the_life_of_a_checkpoint(where, folder, tmp_path):
    def as_json(*arguments):
        return json.loads(command(*where, *arguments, "--json"))

    contents = [safetensors_bytes({"a": weights(0), "b": weights(seed, 9000)}) for seed in (1, 2, 3)]
    paths = [file_of(tmp_path, content, f"~step é {n}").name for n, content in enumerate(contents)]
    sha1s = [hashlib.sha1(content).hexdigest() for content in contents]
    assert command("add", *where, "--name", "run", *paths[:2]) == "".join(
        f"{sha1}  {path}\n" for sha1, path in zip(sha1s, paths[:2], strict=False)
    )
    assert as_json("add", paths[2], "--name", "run", "--no-compress") == [
        {"sha1": sha1s[2], "path": paths[2]}
    ]
    assert [each["sha1"] for each in as_json("log", "run")] == sha1s[::-1]
    assert as_json("ls")[0].keys() == {"sha1", "kind", "ref_count", "size", "names", "created"}
    assert command(*where, "ls").splitlines()[1].split()[:3] == [sha1s[2][:12], "file", "1"]
    assert command(*where, "diff", sha1s[0][:6].upper(), "run") == "changed  b\n"
    assert as_json("du")["original"] == sum(map(len, contents))
    assert "100.0%" in command(*where, "du")

    command(*where, "get", sha1s[0][:4], "out")
    assert "--force" in command(*where, "get", "run", "out", fails=True)
    assert (tmp_path / "out").read_bytes() == contents[0]
    command(*where, "get", "run", "out", "--force")
    assert (tmp_path / "out").read_bytes() == contents[2]

    assert "no object is named 'typo'" in command(*where, "rm", "run", "typo", fails=True)
    assert as_json("rm", "run") == [{"sha1": sha1s[2], "ref_count": 0}]
    assert as_json("prune", "run", "--keep", 1) == {"dropped": 1}
    assert as_json("gc").keys() == {"freed"}
    assert command(*where, "verify") == "The store is sound.\n"
    flip_a_bit(pack_files(folder)[0], 5000)
    assert f"damaged  {sha1s[1]}" in command(*where, "verify", fails=True)


def test_mistakes_get_a_message(folder, monkeypatch):
    assert "--store DIR" in command("ls", fails=True)
    assert "not both" in command("ls", "--store", "a", "--address", "127.0.0.1:1", fails=True)
    monkeypatch.setenv("ASYNCLUSTER_STORE", str(folder))
    assert "there is no store in" in command("ls", fails=True)
    assert "does not exist" in command("add", "missing", fails=True)
    assert not folder.exists()
    with sync.SHA1Store(folder) as store:
        twins = [store.add([number], name="\x1b[2J") for number in (133, 200)]  # the first four digits agree
        store.add([0], name=twins[0][:5])
    assert "\x1b" not in command("ls")
    assert "give more digits" in command("rm", twins[0][:4], fails=True)
    assert "no SHA-1 begins" in command("rm", "0000000", fails=True)
    assert "no object is named" in command("log", "typo", fails=True)
    assert "no object is named" in command("prune", "typo", "--keep", 1, fails=True)
    assert ".pt or .safetensors" in command("get", twins[0], "out", fails=True)
    assert twins[0] not in command("rm", twins[0][:5])  # a name comes before a prefix


def test_a_terminal_gets_a_progress_bar(folder, tmp_path):
    path = file_of(tmp_path, noise(0, 2 * MIB), "[model]")
    ours, theirs = pty.openpty()
    arguments = [*ASYNCLUSTER, "store", "add", "--store", folder, path.name]
    environment, shown = {**os.environ, "TERM": "xterm", "COLUMNS": "100"}, b""
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=theirs, env=environment) as process:
        os.close(theirs)
        with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while data := terminal.read(4096):
                shown += data
        assert process.stdout.read().endswith(b"  [model]\n")
    assert b"[model]" in shown and b"2.1/2.1 MB" in shown


def test_a_file_can_go_to_standard_output(folder, tmp_path, capfd):
    sha1 = command("add", "--store", folder, file_of(tmp_path, b"content")).split()[0]
    command("get", "--store", folder, sha1, "-")
    assert capfd.readouterr().out == "content"


def test_standard_output_may_be_a_socket_or_a_file_that_others_write_to(folder, tmp_path):
    sha1 = command("add", "--store", folder, file_of(tmp_path, b"content")).split()[0]
    get = [*ASYNCLUSTER, "store", "get", "--store", folder, sha1, "-"]
    ours, theirs = socket.socketpair()
    with ours, theirs:
        subprocess.run(get, stdout=theirs, check=True)
        assert ours.recv(100) == b"content"
    with open(tmp_path / "joined", "wb", buffering=0) as file:
        subprocess.run(get, stdout=file, check=True)
        file.write(b", more")
    assert (tmp_path / "joined").read_bytes() == b"content, more"


def test_an_rm_that_fails_half_way_says_what_it_dropped(folder, tmp_path):
    sha1 = command("add", "--store", folder, "--name", "run", file_of(tmp_path, b"content")).split()[0]
    said = command("rm", "--store", folder, "run", "run", fails=True)
    assert f"{sha1}  references left: 0" in said and "no object is named 'run'" in said


def test_folders_copies_and_repair(where, tmp_path):
    (tmp_path / "model").mkdir()
    file_of(tmp_path / "model", b"{}", "config.json")
    sha1 = command("add", "model", "--name", "run", *where).split()[0]
    command("add", "model/config.json", "--base", sha1[:6], *where)
    assert command("push", "copy", "run", *where) == "Versions copied: 1\n"
    assert command("pull", "copy", "--store", "new") == "Versions copied: 1\n"
    assert "is sound" in command("repair", *where)
    os.remove("new/store.sqlite")
    assert "store repair" in command("ls", "--store", "new", fails=True)
    assert "Objects: 1" in command("repair", "--store", "new")
    command("get", "run", "out", "--store", "new")
    assert "--force" in command("get", "run", "out", *where, fails=True)
    assert (tmp_path / "out/config.json").read_text() == "{}"
