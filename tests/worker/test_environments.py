"""``python=`` and ``packages=``."""

import asyncio
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata

import numpy
import pytest
from actors import FutureProbe, Probe
from support import eventually, is_running, master_process, run, soon, worker_process, write
from wheels import install, make_wheel

import asyncluster
from asyncluster import ActorDiedError, sync
from asyncluster._worker import environments, requirements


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


def make_venv(folder):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    (site,) = folder.glob("venv/lib/*/site-packages")
    return folder / "venv/bin/python", site


def version():
    import sample

    return sample.VERSION


@pytest.mark.system
async def test_actors_and_functions_have_the_versions_that_they_ask_for(cluster):
    first, second = (Probe.options(packages=[f"sample=={number}"])() for number in (1, 2))
    function = asyncluster.remote_function(version, packages=["sample==3"])
    assert await asyncio.gather(first.run(version), second.run(version), function()) == ["1", "2", "3"]
    with pytest.raises(ModuleNotFoundError):
        await Probe().run(version)


@pytest.mark.system
async def test_what_connect_is_given_holds_for_descendants_and_their_commands(cluster):
    async def from_a_child(self):
        return await Probe().run(version), await asyncluster.remote_function(version)()

    await asyncluster.connect(packages=["sample==2"])
    actor = Probe()
    assert await actor.run_async(from_a_child) == ("2", "2")
    assert await actor.run(subprocess.check_output, ["sample"]) == b"2\n"
    with pytest.raises(ModuleNotFoundError):
        await Probe.options(packages=[])().run(version)


@pytest.mark.system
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
    [
        ("sample==7", "sample==7"),
        ("not valid!", "parse"),
        ("cloudpickle==1.6", "asyncluster itself needs cloudpickle>="),
    ],
)
async def test_a_failure_has_the_installers_words_and_harms_no_other(cluster, index, wanted, words):
    make_wheel(index, "cloudpickle", "1.6")
    with pytest.raises(ActorDiedError, match=f"(?s)cannot be made. uv exited.*{words}"):
        await Probe.options(packages=[wanted])()
    with pytest.raises(ActorDiedError, match=words):
        await asyncluster.remote_function(version, packages=[wanted])()
    assert await Probe().add_one(1) == 2


async def test_another_interpreter_has_its_own_packages_first(cluster, tmp_path, index):
    python, site = make_venv(tmp_path)
    for name in "pluggy", "asyncluster":
        shutil.unpack_archive(make_wheel(index, name, "98"), site, "zip")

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


@pytest.mark.system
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


@pytest.mark.system
async def test_it_comes_before_the_pythonpath_of_the_worker_and_the_creator(tmp_path, index, monkeypatch):
    def versions():
        return __import__("sample").VERSION, __import__("other").VERSION

    shutil.unpack_archive(make_wheel(index, "other", "7"), folder := tmp_path / "lib", "zip")
    shutil.copytree(install(index, "sample", "1"), folder, dirs_exist_ok=True)
    monkeypatch.setenv("PYTHONPATH", str(folder))
    monkeypatch.syspath_prepend(folder)
    python, site = make_venv(tmp_path)
    shutil.unpack_archive(make_wheel(index, "sample", "3"), site, "zip")
    async with asyncluster.LocalCluster(cpu_num=1):
        for options, expected in ({}, "1"), ({"packages": ["sample==2"]}, "2"), ({"python": python}, "3"):
            assert await Probe.options(n_cpu=0, **options)().run(versions) == (expected, "7")


@pytest.mark.system
async def test_an_interpreters_packages_are_looked_at_again_when_they_change(cluster, tmp_path, index):
    python, site = make_venv(tmp_path)
    write(site / "early.pth", "import sample")  # so that warm processes have it, as they have numpy
    for number in "1", "22":
        shutil.unpack_archive(make_wheel(index, "sample", number), site, "zip")
        assert await Probe.options(python=python)().run(version) == number
    shutil.unpack_archive(make_wheel(index, "cloudpickle", "1.6"), site, "zip")
    with pytest.raises(ActorDiedError, match=r"has cloudpickle 1\.6, and asyncluster needs cloudpickle>="):
        await Probe.options(python=python)()


@pytest.mark.system
async def test_a_frozen_list_may_pin_what_jobs_do_not_import_and_name_our_source(cluster, index):
    make_wheel(index, "click", "8.1.7")
    actor = Probe.options(packages=["click==8.1.7", "-e /not/here/asyncluster"])()
    assert await actor.run(lambda: __import__("click").VERSION) == "8.1.7"


@pytest.mark.system
def test_all_that_a_job_imports_is_constrained():
    source = "import sys, asyncluster._job.forkserver, asyncluster.store.remote; print(*sys.modules)"
    imported = set(run([sys.executable, "-c", source]).stdout.split())
    ours = {
        re.match(r"[\w-]+", line)[0] for line in metadata.requires("asyncluster") if "extra ==" not in line
    }
    assert {"cloudpickle", "uvloop"} <= imported & ours <= requirements.JOBS_IMPORT
    assert requirements.oldest_versions().keys() == requirements.JOBS_IMPORT


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_only_our_own_editable_lines_are_dropped(encoding):
    ours = [
        "-e /src/asyncluster",
        "--editable=file:///src/asyncluster/[uv]  # us",
        "-e git+x@1#egg=asyncluster",
    ]
    others = ["-e /src/asyncluster/examples", "-e /src/my-asyncluster", "-e /src/asyncluster-extras", "six"]
    kept = requirements.without_ourselves("\r\n".join(ours + others).encode(encoding))
    assert kept.decode().strip().splitlines() == others


@pytest.mark.system
def test_a_slow_build_is_told_of_once_and_ends_with_a_killed_worker(tmp_path, caplog):
    system = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    write(tmp_path / "slow/pyproject.toml", system)
    pid = tmp_path / "pid"
    write(
        tmp_path / "slow/backend.py",
        f"import os, time; os.symlink(str(os.getpid()), '{pid}'); time.sleep(100)",
    )
    with master_process() as master, worker_process(master.address) as worker, sync.connect(master.address):
        actors = [FutureProbe.options(packages=[str(tmp_path / "slow")], n_cpu=0)() for _ in range(3)]
        eventually(lambda: pid.is_symlink() and "builds its environment" in caplog.text)
        worker.kill()
        eventually(lambda: not is_running(int(os.readlink(pid))))
        for actor in actors:
            sync.kill(actor)
    assert caplog.text.count("builds its environment") == 1
