"""``python=`` and ``packages=``."""

import asyncio
import os
import shutil
import subprocess
import sys

import numpy
import pytest
from actors import Probe
from support import is_running, soon, write
from wheels import make_wheel

import asyncluster
from asyncluster import ActorDiedError
from asyncluster._worker import environments


@pytest.fixture(autouse=True)
def index(tmp_path, monkeypatch):
    """Set before any cluster starts."""
    folder = tmp_path / "index"
    for version in "123456":
        make_wheel(folder, "sample", version)
    write(settings := tmp_path / "uv.toml", f"no-index = true\nfind-links = ['{folder}']\n")
    monkeypatch.setenv("UV_CONFIG_FILE", str(settings))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "cache"))
    return folder


def version():
    import sample

    return sample.VERSION


async def test_actors_and_functions_have_the_versions_that_they_ask_for(cluster):
    first, second = (Probe.options(packages=[f"sample=={number}"])() for number in (1, 2))
    function = asyncluster.remote_function(version, packages=["sample==3"])
    assert await asyncio.gather(first.run(version), second.run(version), function()) == ["1", "2", "3"]
    with pytest.raises(ModuleNotFoundError):
        await Probe().run(version)


async def test_what_connect_is_given_holds_for_descendants_and_their_commands(cluster):
    async def from_a_child(self):
        return await Probe().run(version), await asyncluster.remote_function(version)()

    await asyncluster.connect(packages=["sample==2"])
    actor = Probe()
    assert await actor.run_async(from_a_child) == ("2", "2")
    assert await actor.run(subprocess.check_output, ["sample"]) == b"2\n"
    with pytest.raises(ModuleNotFoundError):
        await Probe.options(packages=[])().run(version)


async def test_many_actors_build_it_once(cluster):
    actors = [Probe.options(packages=["sample"], n_cpu=0)() for _ in range(20)]
    assert len(set(await asyncio.gather(*(each.run(os.getppid) for each in actors)))) == 1


async def test_what_the_worker_has_is_not_installed_again_and_we_never_come_from_an_index(cluster, index):
    make_wheel(index, "asyncluster", "99")
    make_wheel(index, "needy", "1", requires=["numpy", "asyncluster>=50", "sample<3"])
    actor = Probe.options(packages=["needy", "asyncluster"])()
    files = await actor.run(lambda: (numpy.__file__, asyncluster.__file__, version()))
    assert files == (numpy.__file__, asyncluster.__file__, "2")


async def test_a_package_of_the_workers_is_hidden_and_not_touched(cluster, index):
    make_wheel(index, "pluggy", "99")
    assert await Probe.options(packages=["pluggy==99"])().run(lambda: __import__("pluggy").VERSION) == "99"
    assert await Probe().run(lambda: hasattr(__import__("pluggy"), "PluginManager"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_a_requirements_file_as_people_save_it(cluster, tmp_path, encoding):
    (file := tmp_path / "requirements.txt").write_bytes("sample==4  # café\r\n\r\n".encode(encoding))
    assert await Probe.options(packages=file)().run(version) == "4"


@pytest.mark.parametrize(
    ("wanted", "words"),
    [("sample==7", "sample==7"), ("not valid!", "parse"), ("cloudpickle==1.6", "cloudpickle")],
)
async def test_a_failure_has_the_installers_words_and_harms_no_other(cluster, index, wanted, words):
    make_wheel(index, "cloudpickle", "1.6")
    with pytest.raises(ActorDiedError, match=f"(?s)cannot be made. uv exited.*{words}"):
        await Probe.options(packages=[wanted])()
    with pytest.raises(ActorDiedError, match=words):
        await asyncluster.remote_function(version, packages=[wanted])()
    assert await Probe().add_one(1) == 2


async def test_another_interpreter_has_its_own_packages_first(cluster, tmp_path, index):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    for name in "pluggy", "asyncluster":
        shutil.unpack_archive(make_wheel(index, name, "98"), site, "zip")
    python = tmp_path / "venv/bin/python"

    def look():
        return sys.executable, __import__("pluggy").VERSION, asyncluster.__version__

    assert await Probe.options(python=python)().run(look) == (str(python), "98", asyncluster.__version__)
    both = Probe.options(python=python, packages=["sample==5"])()
    assert (await both.run(look))[1:] == ("98", asyncluster.__version__)
    assert await both.run(lambda: __import__("sample").VERSION) == "5"


async def test_a_python_that_will_not_do_is_named(cluster, tmp_path):
    old = write(tmp_path / "old", """#!/bin/sh\necho '["3.8", []]'""")
    old.chmod(0o700)
    for python, words in ("/no/python", "is no program"), ("true", "is no Python"), (old, "is Python 3.8"):
        with pytest.raises(ActorDiedError, match=words):
            await Probe.options(python=python)()


async def test_bad_options_are_refused_at_once(cluster):
    with pytest.raises(ValueError, match=r"takes a list.*cannot read 'numpy'"):
        Probe.options(packages="numpy")()
    with pytest.raises(ValueError, match="1 MiB"):
        Probe.options(packages="/dev/zero")()
    with pytest.raises(TypeError, match="takes a list"):
        Probe.options(packages={"numpy": "2"})
    with pytest.raises(TypeError, match="path of an interpreter"):
        asyncluster.connect(python=3.12)


async def test_the_idle_ones_are_limited_and_one_that_is_deleted_is_built_again(cluster, monkeypatch):
    async def use(number):
        async with Probe.options(packages=[f"sample=={number}"])() as actor:
            assert await actor.run(version) == str(number)
            return await actor.run(lambda: (sys.prefix, os.getppid()))

    monkeypatch.setattr(environments, "MAX_IDLE", 1)
    (old, server), kept = await use(1), await use(2)
    await soon(lambda: not (os.path.exists(old) or is_running(server)))
    assert await use(2) == kept
    shutil.rmtree(os.path.dirname(kept[0]))
    assert await use(2) != kept
