"""Tensors, and the files that torch writes."""

import copy
import gc
import hashlib
import os
import zipfile

import pytest
import safetensors.torch
import torch
from stores import assert_same, file_of, sha1_by_the_book

from asyncluster import StoreError
from asyncluster.store import files, values


@pytest.fixture(scope="module", autouse=True)
def optimizers_loaded():
    """The first one imports much of torch, which would slow the collection after every later test."""
    torch.optim.SGD([torch.ones(1)])
    gc.collect()
    gc.freeze()


def model(seed=0, width=64):
    torch.manual_seed(seed)
    layers = (
        torch.nn.Linear(32, width),
        torch.nn.BatchNorm1d(width),
        torch.nn.Dropout(),
        torch.nn.Linear(width, 8),
    )
    return torch.nn.Sequential(*layers)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("compress", [True, False])
async def test_state_dicts_are_counted_and_come_back_equal(store, tmp_path, compress):
    for seed in (0, 1, 2, 3, 4, 5, 3, 4, 5):
        await store.add(model(seed).state_dict(), compress)
    assert sorted(each.ref_count for each in await store.list()) == [1, 1, 1, 2, 2, 2]
    state, tensor = model().state_dict(), torch.randn(300, 100)
    torch.save(state, path := tmp_path / "model.pt")
    for given, expected in [(path, state), (state, state), (tensor, tensor)]:
        assert_same(await store.get(await store.add(given, compress)), expected)


async def test_tensors_of_every_dtype_and_layout_come_back(local):
    big = torch.randn(64, 96, 100)
    names = "bool uint8 int16 int64 uint32 float16 bfloat16 float64 complex64 float8_e4m3fn float8_e5m2"
    value = {
        "dtypes": [big[0].abs().to(getattr(torch, name)) for name in names.split()],
        "shapes": [torch.tensor(1.5), torch.empty(0, 3), torch.empty(0, 3), big[3, 4, 5], big[1, :, 1]],
        "layouts": [big.permute(2, 0, 1), big[:, ::2], big[0, 0].expand(3000, 100), big[0].cfloat().conj()],
        "leaves": [
            torch.nn.Parameter(big[1]),
            torch.nn.Parameter(big[2], False),
            big[3].clone().requires_grad_(),
        ],
        "sparse": [
            torch.eye(300).to_sparse(),
            torch.sparse_coo_tensor([[0, 0]], [1.0, 2], check_invariants=True),
        ],
    }
    with torch.inference_mode():
        value["inference"] = torch.ones(500)
    for snapshot in (False, True):
        got = await local.get(await local.add(value, snapshot=snapshot))
        assert_same(got, value)
    assert [each.is_coalesced() for each in got["sparse"]] == [True, False]
    assert len(await local.list()) == 1
    assert not (await local.get(await local.add(value["leaves"][0] * 2))).requires_grad
    with pytest.raises(StoreError, match=r"value\[0\].*mkldnn"):
        await local.add([torch.ones(2).to_mkldnn()])


@pytest.mark.filterwarnings("ignore:Sparse CSR")
async def test_compressed_sparse_tensors_come_back(local):
    got = await local.get(await local.add(torch.eye(300).to_sparse_csr()))
    assert got.layout == torch.sparse_csr and torch.equal(got.to_dense(), torch.eye(300))


async def test_tied_weights_stay_tied_and_a_view_costs_its_own_bytes(local):
    weight = torch.nn.Parameter(torch.randn(100, 100))
    got = await local.get(
        await local.add([weight.detach(), weight.detach(), weight, weight.detach().clone()])
    )
    assert [each.data_ptr() == got[0].data_ptr() for each in got] == [True, True, True, False]
    assert (await local.stat(await local.add(torch.zeros(1000, 1000)[:, 0]))).size < 4100


async def test_a_tensors_sha1_follows_the_documented_encoding(local):
    manifest = (
        b"\x93\x93\xa6tensor\x00\x03\x91\x94\xa6tensor\xa8bfloat16\x91\xcd\x02\x00\x92\x00\xcd\x04\x00\xc0"
    )
    sha1 = await local.add(torch.nn.Parameter(torch.ones(512, dtype=torch.bfloat16)))
    assert sha1 == sha1_by_the_book(manifest, b"\x80\x3f" * 512) == "4db8e8c67903396899f825e51765af9585688ef1"


async def test_an_optimizer_step_during_an_add_is_an_error(local, monkeypatch):
    monkeypatch.setattr(values, "CALL_SECONDS", 60)
    net = model()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    net(torch.randn(4, 32)).sum().backward()
    before = copy.deepcopy(net.state_dict())
    plain, snapshot = local.add(net.state_dict()), local.add(net.state_dict(), snapshot=True)
    optimizer.step()
    with pytest.raises(StoreError, match=r"value\['0.weight'\] was changed in place"):
        await plain
    assert_same(await local.get(await snapshot), before)


async def test_training_resumes_bit_for_bit(store):
    def start(seed):
        net = model(seed)
        optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
        return net, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3)

    def train(net, optimizer, schedule):
        for _ in range(5):
            optimizer.zero_grad()
            net(torch.randn(16, 32)).square().mean().backward()
            optimizer.step()
            schedule.step()

    train(*(run := start(0)))
    await store.add({"parts": [part.state_dict() for part in run], "rng": torch.get_rng_state()}, name="run")
    train(*run)
    resumed, saved = start(1), await store.get("run")
    for part, state in zip(resumed, saved["parts"], strict=True):
        part.load_state_dict(state)
    torch.set_rng_state(saved["rng"])
    train(*resumed)
    assert_same([part.state_dict() for part in resumed], [part.state_dict() for part in run])


def save_legacy(protocol):
    return lambda value, path: torch.save(
        value, path, pickle_protocol=protocol, _use_new_zipfile_serialization=False
    )


@pytest.mark.parametrize("save", [torch.save, save_legacy(2), save_legacy(4), safetensors.torch.save_file])
async def test_a_checkpoint_file_shares_blocks_with_its_weights_from_memory(local, tmp_path, save):
    state = {**model(width=9000).state_dict(), "half": torch.randn(5000).bfloat16()}
    save(state, path := tmp_path / "checkpoint")
    value = await local.add(state)
    before = (await local.usage()).deduped
    sha1 = await local.add(path)
    assert sha1 == hashlib.sha1(path.read_bytes()).hexdigest()
    assert (await local.usage()).deduped - before < 6000
    assert await local.diff(value, sha1, allow_pickle=True) == {}
    assert_same(await local.get(sha1, keys=["half"], allow_pickle=True), {"half": state["half"]})
    await local.export(sha1, tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == path.read_bytes()
    for size in (100, path.stat().st_size // 2, path.stat().st_size - 1):
        truncated = path.read_bytes()[:size]
        assert await local.get(await local.add(file_of(tmp_path, truncated))) == truncated


@pytest.mark.parametrize("save", [torch.save, save_legacy(2)])
async def test_a_file_is_never_unpickled_unless_that_is_allowed(store, tmp_path, save):
    sprung = tmp_path / "sprung"
    save({"module": model(), "trap": Trap(str(sprung))}, path := tmp_path / "whole.pt")
    sha1 = await store.add(path)
    for read in (store.get(sha1), store.diff(sha1, sha1)):
        with pytest.raises(StoreError, match="allow_pickle=True"):
            await read
    await store.export(sha1, tmp_path / "copy.pt")
    assert (tmp_path / "copy.pt").read_bytes() == path.read_bytes()
    assert not sprung.exists()
    assert_same((await store.get(sha1, allow_pickle=True))["module"].state_dict(), model().state_dict())
    assert sprung.exists()


async def test_a_value_is_exported_for_torch_and_for_safetensors(store, tmp_path):
    state = model().bfloat16().state_dict()
    await store.add(state, name="policy")
    await store.export("policy", tmp_path / "out.pt")
    await store.export("policy", tmp_path / "out.safetensors")
    assert_same(torch.load(tmp_path / "out.pt"), state)
    assert_same(
        sorted(safetensors.torch.load_file(tmp_path / "out.safetensors").items()), sorted(state.items())
    )


async def test_a_pickled_module_stays_bound_to_its_optimizer(local):
    net = model(width=2000)
    net[0].weight.tag = "kept"
    await local.add(net.state_dict())
    before = (await local.usage()).deduped
    sha1 = await local.add({"net": net, "sgd": torch.optim.SGD(net.parameters())}, allow_pickle=True)
    assert (await local.usage()).deduped - before < 10_000
    got = await local.get(sha1, allow_pickle=True)
    assert list(map(id, got["net"].parameters())) == list(map(id, got["sgd"].param_groups[0]["params"]))
    assert got["net"][0].weight.tag == "kept"
    assert_same(got["net"].state_dict(), net.state_dict())


async def test_a_torch_whose_weights_only_is_not_safe_is_warned_of_once(local, tmp_path, monkeypatch, caplog):
    torch.save({"w": torch.ones(2)}, tmp_path / "file.pt")
    sha1 = await local.add(tmp_path / "file.pt")
    files._warn_of_old_torch.cache_clear()
    for version, allow_pickle, warnings in (
        ("2.10.0", False, 0),
        ("2.9.1", True, 0),
        *[("2.9.1", False, 1)] * 2,
    ):
        monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
        assert (await local.get(sha1, allow_pickle=allow_pickle))["w"].sum() == 2
        assert caplog.text.count("CVE-2026-24747") == warnings


@pytest.mark.filterwarnings("ignore")
async def test_whatever_weights_only_reads_needs_no_pickle(local):
    optimizer, ones = torch.optim.SGD(model().parameters()), torch.arange(6.0).reshape(2, 3)
    value = [
        torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 6]).state_dict(),
        *(
            torch.Size([2, 3]),
            torch.device("cuda:1"),
            torch.bfloat16,
            torch.sparse_coo,
            torch.per_tensor_affine,
        ),
        *(
            torch.quantize_per_tensor(ones, 0.5, 1, kind)
            for kind in (torch.qint8, torch.qint32, torch.quint4x2)
        ),
        torch.quantize_per_channel(ones, torch.tensor([0.1, 0.2]), torch.tensor([0, 1]), 0, torch.quint8),
        torch.nn.Parameter(torch.empty(2, 3, device="meta").T),
        torch.nested.nested_tensor([ones[0], ones[1, :2]]),
        *(ones.untyped_storage(), ones.storage()),
    ]
    assert repr(await local.get(await local.add(value))) == repr(value)


@pytest.mark.parametrize(
    "dtype", [torch.float4_e2m1fn_x2, torch.uint4, torch.int1, torch.bits8, torch.bits16]
)
@pytest.mark.parametrize("snapshot", [False, True])
async def test_dtypes_of_less_than_a_byte(local, dtype, snapshot):
    plain = torch.arange(4000).to(torch.uint8 if dtype.itemsize == 1 else torch.int16).reshape(40, 100)
    got = await local.get(await local.add(plain.view(dtype).T, snapshot=snapshot))
    assert got.dtype == dtype and torch.equal(got.view(plain.dtype), plain.T)


async def test_float4_in_safetensors(local, tmp_path):
    plain = torch.arange(4000).to(torch.uint8).reshape(40, 100)
    await local.export(
        await local.add({"w": plain.view(torch.float4_e2m1fn_x2)}), path := tmp_path / "a.safetensors"
    )
    for got in safetensors.torch.load_file(path), await local.get(await local.add(path)):
        assert torch.equal(got["w"].view(torch.uint8), plain)


async def test_a_file_of_torchs_that_was_zipped_anew_is_loaded(local, tmp_path):
    torch.save({"w": torch.ones(3)}, tmp_path / "a.pt")
    with (
        zipfile.ZipFile(tmp_path / "a.pt") as old,
        zipfile.ZipFile(tmp_path / "b.pt", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in reversed(old.namelist()):
            new.writestr(name, old.read(name))
    assert_same(await local.get(await local.add(tmp_path / "b.pt")), {"w": torch.ones(3)})
