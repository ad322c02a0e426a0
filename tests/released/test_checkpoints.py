"""What a release has stored opens in every later one."""

import asyncio
import contextlib
import functools
import importlib
import pickletools
import pkgutil
import re
import shutil
import sys
import types
import typing
from pathlib import Path

import numpy as np
import pytest
from support import run

import asyncluster
from asyncluster import StoreError, sync
from asyncluster._serialization.definitions import is_definition, is_named
from asyncluster._wire.frames import Parser
from asyncluster.paramserver._parameters import _Parameter
from asyncluster.store import aliases, bytecode, pickles

HERE = Path(__file__).parent
SCRIPT = [sys.executable, HERE / "checkpointing_script.py"]


def test_the_first_releases_checkpoints_restore_and_their_bytecode_runs_on_no_other_python(tmp_path):
    with sync.SHA1Store(shutil.copytree(HERE / "checkpoints-1", tmp_path / "store")) as store:
        assert store.get("code", keys=["step"]) == {"step": 0}
    done = run([*SCRIPT, "read", tmp_path / "store"], cwd=HERE, check=False)
    is_refused = "StoreError: the value holds a function or a class that another minor version" in done.stderr
    assert (done.returncode, is_refused) == ((0, False) if sys.version_info[:2] == (3, 11) else (1, True))


def test_no_code_of_this_python_is_taken_for_anothers():
    waiting = [
        compile(Path(module.__file__).read_text(), "", "exec") for module in (asyncio.tasks, typing, re)
    ]
    while waiting:
        code = waiting.pop()
        waiting += [each for each in code.co_consts if isinstance(each, types.CodeType)]
        assert bytecode._is_well_formed(code.co_code)
        assert not bytecode._is_well_formed(code.co_code + bytes(2))


def test_todays_checkpoints_restore_and_name_nothing_that_may_move(tmp_path, monkeypatch):
    run([*SCRIPT, "write", "store"], cwd=tmp_path)
    assert run([*SCRIPT, "read", "store"], cwd=tmp_path).stdout == "restored\n"
    stored = []
    monkeypatch.setattr("asyncluster.store.pickles.loads", lambda data, _: stored.append(bytes(data)))
    with sync.SHA1Store(tmp_path / "store") as store:
        for name in ("trainer", "code", "values"):
            store.get(name, allow_pickle=True)
    texts = {text for data in stored for _, text, _ in pickletools.genops(data) if isinstance(text, str)}
    public = {line.replace(".", ":") for line in (HERE / "surface.txt").read_text().splitlines()}
    ours = {text for text in texts if re.match(r"asyncluster[.:]", text)}
    assert {text for text in ours if text.replace(".", ":") not in public} == {"asyncluster.store.aliases"}
    assert not any(b"not a secret" in data for data in stored)


def test_none_of_our_classes_and_functions_is_stored_under_the_name_of_its_module():
    for found in pkgutil.walk_packages(asyncluster.__path__, "asyncluster."):
        is_for_a_tool = found.name in ("asyncluster.__main__", "asyncluster.mypy")
        module = None if is_for_a_tool else importlib.import_module(found.name)
        for value in vars(module).values() if module else ():
            if (
                is_definition(value)
                and value.__module__ == found.name
                and value is not aliases.resolve
                and is_named(value)
            ):
                with contextlib.suppress(StoreError):
                    data = pickles.dumps(value, None)
                    assert pickles.loads(data, None) is value
                    assert data == pickles.dumps(Named(aliases.stable_name(value)), None)


class Named:
    def __init__(self, name):
        self.__reduce_ex__ = lambda _: (aliases.resolve, (name,))


def test_a_part_of_the_runtime_is_refused_by_name(tmp_path):
    with (
        sync.SHA1Store(tmp_path) as store,
        pytest.raises(StoreError, match=r"holds a Parser.*leave that part"),
    ):
        store.add({"parser": Parser}, allow_pickle=True)


def test_decorators_methods_and_an_optimizers_arrays_can_be_stored(tmp_path):
    with sync.SHA1Store(tmp_path) as store:
        value = [asyncluster.remote_class(n_cpu=2), sync.SHA1Store.add, np.ones(3).view(_Parameter)]
        decorator, method, array = store.get(store.add(value, allow_pickle=True), allow_pickle=True)
    assert asyncluster.original(decorator(dict)) is dict and method is sync.SHA1Store.add and array.sum() == 3


def test_another_pythons_code_is_refused_and_the_plain_parts_can_be_read(tmp_path, monkeypatch):
    with sync.SHA1Store(tmp_path) as store:
        with monkeypatch.context() as patch:
            patch.setattr(bytecode, "PYTHON", "3.0")
            sha1 = store.add({"schedule": lambda step: step, "step": 7}, allow_pickle=True)
        with pytest.raises(StoreError, match=r"^the value holds a function.*read it with 3\.0"):
            store.get(sha1, allow_pickle=True)
        assert store.get(sha1, keys=["step"]) == {"step": 7}


def test_every_alias_leads_somewhere():
    assert all(callable(aliases.resolve(name)) for name in aliases._TABLE)


def test_what_can_be_sent_can_be_stored(tmp_path):
    class Odd(Exception):
        def __init__(self, left, right):
            super().__init__(left + right)

    class Local:
        @functools.lru_cache(maxsize=2)  # noqa: B019
        def twice(self, number):
            return 2 * number

        @functools.cached_property
        def answer(self):
            return 42

    with sync.SHA1Store(tmp_path) as store:
        value = [Local(), Odd("a", "b"), asyncluster.remote_class(Local)]
        local, error, decorated = store.get(store.add(value, allow_pickle=True), allow_pickle=True)
    assert (local.twice(2), local.answer, error.args) == (4, 42, ("ab",))
    assert asyncluster.original(decorated) is Local
