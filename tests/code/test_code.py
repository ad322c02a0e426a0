import hashlib
import os
import sys

import msgpack
import pytest
from actors import Probe
from kernels import notebook_kernel
from support import master_process, run, run_script, worker_process, write

import asyncluster
from asyncluster import ResourceError
from asyncluster._code import bundle, collect

UNGUARDED = """
import asyncluster, dataclasses, enum, multiprocessing, os, pickle

with open("runs", "a") as runs:
    runs.write("x")
SCALE = 10

class Mode(enum.Enum):
    FAST = 1

@dataclasses.dataclass
class Point:
    x: int
    mode: Mode
    def scaled(self):
        return self.x * SCALE

class Failure(Exception):
    pass

def square(value):
    return value * value

@asyncluster.remote_class
class Actor:
    def echo(self, point):
        global SCALE
        SCALE, Point.touched = 0, True
        return pickle.loads(pickle.dumps(point)), isinstance(point, Point)
    def fail(self):
        raise Failure
    def squares(self):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            return pool.map(square, [2, 3])
    async def clone(self):
        return await Actor().squares()

async def main():
    async with asyncluster.connect(cpu_num=2):
        actor = Actor()
        point, same_there = await actor.echo(Point(2, Mode.FAST))
        assert same_there and type(point) is Point and point.mode is Mode.FAST
        assert point.scaled() == 20 and not hasattr(Point, "touched")
        try:
            await actor.fail()
        except Failure:
            print(await actor.clone())

asyncluster.run(main())
"""


@pytest.mark.parametrize("way", ["script", "-m", "-c", "stdin"])
def test_classes_from_an_unguarded_main_work_and_it_never_runs_again(tmp_path, way):
    write(tmp_path / "package" / "main.py", UNGUARDED)
    arguments = {
        "script": ["package/main.py"],
        "-m": ["-m", "package.main"],
        "-c": ["-c", UNGUARDED],
        "stdin": [],
    }
    done = run([sys.executable, *arguments[way]], cwd=tmp_path, input=UNGUARDED)
    assert (done.stdout, done.stderr, (tmp_path / "runs").read_text()) == ("[4, 9]\n", "", "x")


async def test_a_notebook_awaits_at_top_level_and_redefines_classes(tmp_path):
    async def cell(source):
        shown = []
        reply = await kernel.execute_interactive(
            source, timeout=30, output_hook=lambda out: shown.append(out["content"])
        )
        assert reply["content"]["status"] == "ok", reply["content"]
        return "".join(each.get("data", {}).get("text/plain", "") for each in shown)

    definition = "@asyncluster.remote_class\nclass Actor:\n    def version(self): return {}, type(self)"
    async with notebook_kernel(tmp_path) as (manager, kernel):
        await cell("import asyncluster\nclient = await asyncluster.connect(cpu_num=3)")
        await cell(definition.format(1))
        assert "<actor Actor" in await cell("old = await Actor()\nOld = asyncluster.original(Actor)\nold")
        await cell(definition.format(2))
        assert await cell("await old.version() == (1, Old), (await Actor().version())[0]") == "(True, 2)"
        await manager.interrupt_kernel()
        assert await cell("asyncluster.sync.wrap(old).version()[0]") == "1"
        await cell("def divide():\n    return 1 / 0\nawait asyncluster.set_attr(old, 'divide', divide)")
        failed = "call = old.divide()\nawait asyncluster.wait([call])\nstr(call.exception().__cause__)"
        assert "return 1 / 0" in await cell(failed)
        await cell("await asyncluster.disconnect()")


async def test_relative_paths_mean_what_they_mean_in_the_script(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    await Probe().run(os.mkdir, "made")
    assert (tmp_path / "made").is_dir()


async def test_an_importable_class_uses_its_modules_own_globals(cluster):
    assert await Probe().run_on_self(lambda self: self.echo.__globals__ is vars(sys.modules["actors"]))


@pytest.fixture
def project(tmp_path):
    files = {
        "project/package/__init__.py": "",
        "project/package/sub/model.py": """
            import os
            from asyncluster import sync

            @sync.remote_class(n_cpu=0)
            class Model:
                def report(self, nested=True):
                    import elsewhere
                    from .. import late
                    texts = [open(path).read() for path in ("data/d\u00e9j\u00e0 vu.csv", "../shared/a.txt")]
                    assert os.path.isdir("data/empty") and os.access("data/tool.sh", os.X_OK)
                    assert not nested or Model().report(False)[1:] == (late.EDIT, elsewhere.NAME, *texts)
                    return os.getcwd(), late.EDIT, elsewhere.NAME, *texts
        """,
        "project/data/d\u00e9j\u00e0 vu.csv": "rows",
        "project/data/tool.sh": "",
        "library/elsewhere.py": "NAME = 'library'",
        "shared/a.txt": "text",
    }
    for name, text in files.items():
        write(tmp_path / "home" / name, text)
    (tmp_path / "home/project/data/empty").mkdir()
    (tmp_path / "home/project/data/tool.sh").chmod(0o755)
    return tmp_path / "home/project"


def test_code_and_files_reach_a_worker_that_cannot_see_them_once_per_content(project, tmp_path):
    source = """
        import os, sys
        from asyncluster import sync
        sys.path.append(os.path.abspath("../library"))
        import elsewhere
        from package.sub.model import Model

        files = ["data", "../shared/*.txt"]
        for edit, options in [("first", {"files": files}), ("first", {"files": files}), ("second", {})]:
            with open("package/late.py", "w") as file:
                file.write(f"EDIT = {edit!r}")
            sync.connect(sys.argv[1], **options)
            print(*Model().report())
    """
    # A worker that takes itself for another machine. tests/system has one that really sees nothing.
    write(
        tmp_path / "site/sitecustomize.py",
        "import asyncluster._code.local as m; m._boot_id = lambda: 'other'",
    )
    with (
        master_process() as master,
        worker_process(master.address, env={"PYTHONPATH": str(tmp_path / "site")}),
    ):
        lines = [line.split() for line in run_script(project, source, master.address).splitlines()]
    assert [line[1:] for line in lines] == [
        [edit, "library", "rows", "text"] for edit in ("first", "first", "second")
    ]
    folders = [line[0] for line in lines]
    assert folders[0] == folders[1] != folders[2] and str(project) not in folders


def test_a_package_missing_on_the_worker_is_named_with_the_worker(tmp_path):
    write(tmp_path / "site-packages/only_here.py", "class Thing: pass")
    source = """
        import sys
        sys.path.append("site-packages")
        from asyncluster import SerializationError, sync
        from only_here import Thing

        with sync.connect() as client:
            try:
                sync.remote_class(Thing)()
            except SerializationError as error:
                print(str(error).replace(client.status().workers[0].worker_id, "W"))
    """
    assert "on worker W: ModuleNotFoundError: No module named 'only_here'; install it" in run_script(
        tmp_path, source
    )


def selected(folder, monkeypatch, patterns):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(collect, "_imported_from_elsewhere", list)
    return {os.path.relpath(path) for path in collect.select(patterns).files}


def test_environments_repositories_and_ignored_files_are_skipped(tmp_path, monkeypatch):
    shipped = {"a.py", "pkg/b.py", "pkg/kept_pb2.py", "assets/x.bin", "weights/w.bin", "secret.env"}
    skipped = {
        *("env/pyvenv.cfg", "env/lib/c.py", "env/c.bin", "conda/conda-meta/d.py", ".git/e.py", "build/f.py"),
        *(
            "pkg/g_pb2.py",
            "pkg/local.py",
            "notes.txt",
            "assets/x.log",
            "assets/clone/.git/HEAD",
            "assets/__pycache__/h",
        ),
    }
    for name in shipped | skipped:
        write(tmp_path / name, "")
    rules = "\ufeffbuild/\r\n*_pb2.py\r\n!kept_pb2.py\r\n*.log\r\nweights/\r\n*.env\r\n!\r\n"
    (tmp_path / ".gitignore").write_bytes(rules.encode())
    write(tmp_path / "pkg/.asynclusterignore", "/local.py")
    (tmp_path / "pkg/loop").symlink_to(tmp_path)
    (tmp_path / "assets/dangling").symlink_to("nowhere")
    os.mkfifo(tmp_path / "assets/pipe")
    assert selected(tmp_path, monkeypatch, ["assets", "weights", "secret.env", "[ae]*/*.bin"]) == shipped


def test_past_the_size_limit_the_largest_files_are_listed(tmp_path, monkeypatch):
    for name, size in {"small.bin": 1, "large.bin": 60 << 20, "huge.bin": 5 << 30}.items():
        with open(tmp_path / name, "wb") as file:
            file.truncate(size)
    with pytest.raises(ResourceError, match=r"limit of 100 MiB.* huge\.bin \(5120\.0 MiB\), large\.bin"):
        selected(tmp_path, monkeypatch, "*.bin")


async def test_a_pattern_that_matches_nothing_is_an_error_even_where_nothing_is_shipped():
    with pytest.raises(ValueError, match=r"'nothing/\*\.csv', which matches nothing"):
        await asyncluster.connect(files=["nothing/*.csv"])


@pytest.mark.parametrize("name", ["../escaped", "a/../../escaped", "{}/escaped"])
def test_unpacking_never_leaves_its_folder(tmp_path, name):
    data = msgpack.packb([(name.format(tmp_path), False, b"")])
    (tmp_path / "inside").mkdir()
    with pytest.raises(ValueError, match="leads out of its folder"):
        bundle.unpack(data, hashlib.sha256(data).hexdigest(), tmp_path / "inside")
    assert [path.name for path in tmp_path.rglob("*")] == ["inside"]


def test_a_script_may_use_functools_and_every_start_method_in_an_actor(tmp_path):
    source = """
        import dataclasses, functools, multiprocessing
        from asyncluster import sync

        @functools.cache
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

        @functools.singledispatch
        def kind(value): return "other"
        kind.register(int, lambda value: "int")

        @dataclasses.dataclass
        class Result:
            value: int

        def initialise(value):
            global OFFSET
            OFFSET = value

        def shift(value):
            return Result(value + OFFSET)

        @sync.remote_class
        class Actor:
            @functools.cached_property
            def lazy(self): return fibonacci(80), kind(1), kind("")
            @functools.lru_cache(4)
            def cached(self): return self.cached.cache_info().maxsize
            @functools.singledispatchmethod
            def twice(self, value): return None
            @twice.register
            def _(self, value: int): return 2 * value
            def pooled(self, method):
                with multiprocessing.get_context(method).Pool(1, initialise, [10]) as pool:
                    return pool.map(shift, [1])

        with sync.connect():
            actor = Actor()
            assert actor.lazy == (23416728348467685, "int", "other")
            assert (actor.cached(), actor.twice(2), actor.twice("")) == (4, 4, None)
            print([actor.pooled(method) for method in ("fork", "spawn", "forkserver")] == [[Result(11)]] * 3)
    """
    assert run_script(tmp_path, source) == "True\n"


def test_requirements_files_go_with_the_modules(tmp_path, monkeypatch):
    wanted = ["req.txt", "requirements/gpu.txt", "project/dev-requirements.txt"]
    for name in [*wanted, "frequencies.txt", "project/requests.txt", "requirements-old.txt"]:
        write(tmp_path / name, "six")
    write(tmp_path / ".asynclusterignore", "*-old.txt")
    write(tmp_path / "project/reqs.txt", "#" * (collect.MAX_REQUIREMENTS_BYTES + 1))
    monkeypatch.chdir(tmp_path)
    files = collect.select([], tmp_path / "project").files
    assert {path for path in files if path.is_relative_to(tmp_path)} == {tmp_path / name for name in wanted}
