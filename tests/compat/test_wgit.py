import hashlib
import json
import os
import pickle
from fractions import Fraction
from pathlib import Path

import numpy
import pytest

from asyncluster import StoreError
from asyncluster.compat.wgit import SHA1_Store


def test_init_makes_the_store_and_the_folder_may_hold_the_user_s_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(AssertionError, match="init=True"):
        SHA1_Store("store")
    assert not os.listdir()
    os.mkdir("store")
    store = SHA1_Store(Path("store"), init=True, pgzip_threads=2)
    added = []
    for folder in (tmp_path, tmp_path / "store"):
        os.chdir(folder)
        Path("metadata.json").write_text(str(folder))
        added.append(store.add("metadata.json"))
        assert added[-1] == hashlib.sha1(bytes(folder)).hexdigest()
    for again in (store, SHA1_Store("."), SHA1_Store(".", init=True)):
        assert [again.get(sha1) for sha1 in added] == [bytes(tmp_path), bytes(tmp_path / "store")]
    for sha1 in added:
        store.delete(sha1)
    assert Path("metadata.json").read_text() == str(tmp_path / "store")


def test_it_allows_pickles(tmp_path):
    store = SHA1_Store(tmp_path, init=True)
    assert store.get(store.add({"rate": Fraction(1, 3)})) == {"rate": Fraction(1, 3)}


def test_only_a_known_and_whole_sha1_is_taken(tmp_path):
    store = SHA1_Store(tmp_path, init=True)
    sha1 = store.add({"step": 1}, name="policy")
    for method in (store.get, store.delete, store.size_info, store.names):
        for wrong in (sha1[:-1], "0" * 40, "policy", 7):
            with pytest.raises(ValueError):
                method(wrong)
    assert store.get(sha1) == {"step": 1}


def test_sizes_names_and_the_index(tmp_path):
    store = SHA1_Store(tmp_path, init=True)
    assert store.size_info() == (0, 0, 0)
    zeros = {"w": numpy.zeros(100_000)}
    (sha1,) = {store.add(zeros, name=name) for name in ("a", "b", "a", None, "")}
    original, deduped, compressed = store.size_info(sha1)
    assert original == 5 * deduped and deduped >= 800_000 > 10 * compressed
    assert store.names(sha1) == {"a": 2, "b": 1}
    plain = store.add({"w": numpy.ones(100_000)}, False)
    assert store.size_info(plain)[2] >= 800_000
    assert store.size_info()[0] == original + store.size_info(plain)[0]
    store._load_json_dict()
    assert list(store._json_dict) == ["created_on", sha1, plain]
    assert [store._json_dict[key]["ref_count"] for key in (sha1, plain)] == [5, 1]
    assert json.loads(json.dumps(store._json_dict)) == store._json_dict
    for count in 4, 3:
        store.delete(sha1)
        with store._readonly_json_ctx:
            assert store._json_dict[sha1]["ref_count"] == count
        assert store._json_dict is None


@pytest.mark.parametrize("init", [False, True])
def test_a_store_that_wgit_wrote_is_refused_and_left_untouched(tmp_path, init):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    data = pickle.dumps({"step": 1})
    sha1 = hashlib.sha1(data).hexdigest()
    (tmp_path / sha1[:2] / sha1[2:4]).mkdir(parents=True)
    (tmp_path / sha1[:2] / sha1[2:4] / sha1).write_bytes(data)
    index = {"created_on": "Mon Jan  2 03:04:05 2023", sha1: {"ref_count": 1}}
    (tmp_path / "metadata.json").write_text(json.dumps(index, indent=2))
    before = contents()
    with pytest.raises(StoreError, match=r"fairscale's wgit wrote.*To move its contents"):
        SHA1_Store(tmp_path, init=init)
    assert contents() == before
