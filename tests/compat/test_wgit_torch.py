import os
from pathlib import Path

import pytest
import torch

from asyncluster.compat.wgit import SHA1_Store


def counts(store):
    store._load_json_dict()
    assert "created_on" in store._json_dict
    return {key: entry["ref_count"] for key, entry in store._json_dict.items() if key != "created_on"}


@pytest.mark.parametrize("compress", [True, False])
def test_files_state_dicts_and_tensors_are_counted_and_come_back(tmp_path, monkeypatch, compress):
    monkeypatch.chdir(tmp_path)
    store = SHA1_Store(Path("sha1_store"), init=True)
    os.chdir("sha1_store")
    modules = [torch.nn.Linear(30, 20 + n) for n in range(3)]
    expected = {}
    for n, module in enumerate(modules):
        torch.save(module, f"checkpoint_{n}.pt")
        for each in (Path(f"checkpoint_{n}.pt"), module.state_dict(), module.weight.data):
            (sha1,) = {store.add(each, compress) for _ in range(n + 1)}
            expected[sha1] = n + 1
    assert counts(store) == expected and len(expected) == 9

    file, state, tensor = list(expected)[-3:]
    loaded, got = torch.load("checkpoint_2.pt", weights_only=False), store.get(file)
    assert type(got) is type(loaded) is torch.nn.Linear
    for each in (got.state_dict(), store.get(state)):
        torch.testing.assert_close(each, loaded.state_dict(), rtol=0, atol=0)
    assert torch.equal(store.get(tensor), loaded.weight)

    for sha1, count in list(expected.items()):
        for _ in range(count):
            store.delete(sha1)
        del expected[sha1]
        assert counts(store) == expected
        for method in (store.delete, store.get):
            with pytest.raises(ValueError):
                method(sha1)
    assert len(list(Path().glob("checkpoint_*.pt"))) == 3
