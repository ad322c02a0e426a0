"""Everything that needs torch."""

import random
import warnings

import numpy as np
import pytest
import torch
from actors import Probe
from codec import round_trip, wire_size

import asyncluster
from asyncluster._serialization import values

DTYPES = sorted(
    {d for d in vars(torch).values() if isinstance(d, torch.dtype) and not str(d).startswith("torch.q")},
    key=str,
)


@pytest.mark.parametrize("count", [6, 12_000])
@pytest.mark.filterwarnings("ignore:ComplexHalf support")
def test_every_dtype_arrives_bit_for_bit(count):
    assert {torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.complex128} <= set(DTYPES)
    for dtype in DTYPES:
        bits = torch.randint(
            0, 2 if dtype is torch.bool else 256, (count * dtype.itemsize,), dtype=torch.uint8
        )
        arrived = round_trip(bits.view(dtype).view(2, -1))
        assert (arrived.dtype, arrived.shape) == (dtype, (2, count // 2))
        assert torch.equal(arrived.view(-1).view(torch.uint8), bits)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.tensor(1.5),
        lambda: torch.empty(0, 3),
        lambda: torch.randn(90, 70).T,
        lambda: torch.randn(90, 70)[3:4, 5],
        lambda: torch.randn(90, 70, dtype=torch.bfloat16)[::2, 1::3],
        lambda: torch.randn(1, 70).expand(90, 70),
        lambda: torch.randn(2, 3, 40, 40).to(memory_format=torch.channels_last),
        lambda: torch.randn(5, dtype=torch.complex64).conj(),
        lambda: torch.randn(5, dtype=torch.complex64).conj().imag,
    ],
)
def test_every_layout_arrives_equal_compact_and_writable(make):
    sent = make()
    arrived = round_trip(sent)
    assert torch.equal(arrived, sent) and arrived.is_contiguous()
    before = sent.clone()
    arrived.add_(1)
    assert torch.equal(sent, before)


def test_sparse_quantized_meta_and_subclassed_tensors():
    class Tagged(torch.Tensor):
        pass

    dense = torch.eye(3)
    tagged = dense.as_subclass(Tagged)
    tagged.tag = "kept"
    with warnings.catch_warnings(action="ignore"):
        sent = [
            dense.to_sparse(),
            torch.quantize_per_tensor(dense, 0.5, 0, torch.qint8),
            dense.to("meta"),
            tagged,
        ]
        sparse, quantized, meta, subclassed = round_trip(sent)
    assert sparse.is_sparse and torch.equal(sparse.to_dense(), dense)
    assert quantized.is_quantized and torch.equal(quantized.dequantize(), dense)
    assert meta.is_meta and meta.shape == (3, 3)
    assert (type(subclassed), subclassed.tag, subclassed.tolist()) == (Tagged, "kept", dense.tolist())


def test_a_small_view_of_a_large_tensor_costs_its_own_bytes():
    assert wire_size(torch.zeros(1000, 1000)[:10, :10]) < 1000


def test_leaves_keep_requires_grad_and_nothing_keeps_a_graph():
    leaf, parameter = torch.ones(3, requires_grad=True), torch.nn.Parameter(torch.ones(3))
    product = leaf * parameter
    product.sum().backward()
    leaf, parameter, product = round_trip((leaf, parameter, product))
    assert leaf.requires_grad and leaf.is_leaf and leaf.grad is None
    assert type(parameter) is torch.nn.Parameter and parameter.requires_grad and parameter.grad is None
    assert not product.requires_grad and product.grad_fn is None


def test_tied_weights_stay_tied_and_other_overlaps_part():
    model = torch.nn.Sequential(torch.nn.Embedding(100, 100), torch.nn.Linear(100, 100, bias=False))
    model[1].weight = model[0].weight
    state = model.state_dict()
    assert wire_size(state) < 42_000
    arrived, row = round_trip((state, state["0.weight"][0]))
    arrived["0.weight"].zero_()
    assert not arrived["1.weight"].any() and row.any()
    assert arrived._metadata == state._metadata


def zero_tensor(*shape):
    return torch._efficientzerotensor(shape)


def test_tensors_without_memory_arrive_as_zeros_and_untied(tmp_path):
    sent = [zero_tensor(4), zero_tensor(4), zero_tensor(6)[2:], zero_tensor(5000)]
    store = asyncluster.sync.SHA1Store(tmp_path)
    for arrived in (round_trip(sent), store.get(store.add(sent))):
        arrived[0].add_(1)
        assert [each.sum().item() for each in arrived] == [4, 0, 0, 0]


@pytest.mark.parametrize("size", [0, 8])
def test_a_tensor_whose_storage_was_freed_or_shrunk_is_refused(size):
    tensor = torch.ones(100)
    tensor.untyped_storage().resize_(size)
    with pytest.raises(asyncluster.SerializationError, match="storage"):
        round_trip(tensor)


def test_a_tensor_may_arrive_while_torch_is_intercepted():
    encoded = values.dumps(torch.ones(3))
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        assert values.loads(*encoded).shape == (3,)
    with torch.device("meta"):
        assert values.loads(*encoded).tolist() == [1, 1, 1]
    assert torch.func.grad(lambda w: (w * values.loads(*encoded)).sum())(torch.zeros(3)).tolist() == [1, 1, 1]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_tensors_and_attributes_do_not_take_the_short_way():
    class Scaled(torch.Tensor):
        __slots__ = ("scale",)

    scaled, noted = torch.ones(2).as_subclass(Scaled), torch.ones(2)
    scaled.scale, noted.note = 3, "kept"
    nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
    scaled, noted, nested = round_trip([scaled, noted, nested])
    assert (scaled.scale, noted.note, [len(each) for each in nested.unbind()]) == (3, "kept", [2, 3])


def test_torchs_odd_modules_and_compiled_functions_travel():
    cudnn, compiled = torch.backends.cudnn, torch.compile(lambda x: x + 1, backend="eager")
    assert round_trip(cudnn) is cudnn
    assert round_trip(compiled)(torch.ones(2)).tolist() == [2, 2]


def test_sending_leaves_a_tensor_resizable():
    sent = torch.zeros(4)
    arrived = round_trip(sent)
    assert sent.resize_(100).shape == arrived.resize_(100).shape == (100,)


@pytest.mark.system
async def test_preloaded_jobs_have_their_own_random_state_and_thread_counts():
    def draw():
        return random.random(), np.random.random(), torch.rand(1).item()

    async with asyncluster.LocalCluster(cpu_num=4, preload=["numpy.random", "torch"]):
        one, three = Probe(), Probe.options(n_cpu=3)()
        assert all(a != b for a, b in zip(await one.run(draw), await three.run(draw), strict=True))
        assert [await actor.run(lambda: torch.get_num_threads()) for actor in (one, three)] == [1, 3]


@pytest.mark.system
async def test_a_method_may_use_a_data_loader_and_return_a_model():
    def train():
        loader = torch.utils.data.DataLoader(torch.arange(10), batch_size=5, num_workers=2)
        return [batch.tolist() for batch in loader], torch.nn.Linear(2, 1, dtype=torch.bfloat16)

    async with asyncluster.LocalCluster(cpu_num=2):
        batches, model = await Probe.options(n_cpu=2)().run(train)
    assert batches == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]
    assert model(torch.ones(2, dtype=torch.bfloat16)).requires_grad
