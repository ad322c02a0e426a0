"""The tensor server with torch's tensors and optimizers."""

import asyncio
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from asyncluster.paramserver import _named, listen_and_serve, send
from asyncluster.sync import paramserver as blocking

ANY = "127.0.0.1:0"


@pytest.fixture(autouse=True)
def one_thread():
    """torch's threads spin while they wait for each other, which is slow on a loaded machine."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def sgd(params):
    return torch.optim.SGD(params, lr=0.1)


def new_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 300), torch.nn.Tanh(), torch.nn.Linear(300, 1))


def gradients(model, batch):
    model.zero_grad()
    torch.nn.functional.mse_loss(model(batch), batch.sin().sum(1, keepdim=True)).backward()
    return {name: p.grad for name, p in model.named_parameters()}


@pytest.mark.parametrize("options", [{}, {"momentum": 0.9, "weight_decay": 0.01}])
@pytest.mark.system
def test_two_trainers_over_two_shards_match_single_process_sgd(options):
    def optimizer(params):
        return torch.optim.SGD(params, lr=0.01, **options)

    def shard(params):
        return blocking.listen_and_serve(ANY, params=params, optimizer=optimizer, fan_in=2)

    def train(model, own_batches):
        for batch in own_batches:
            model.load_state_dict(blocking.send([first.address, second.address], gradients(model, batch)))

    alone, trainers, batches = new_model(), [new_model(), new_model()], torch.randn(100, 32, 8)
    named = list(alone.named_parameters())
    with shard(named[::2]) as first, shard(named[1::2]) as second, ThreadPoolExecutor(2) as pool:
        list(pool.map(train, trainers, batches.chunk(2, dim=1)))
    reference = optimizer(alone.parameters())
    for batch in batches:
        gradients(alone, batch)
        reference.step()
    assert first.steps == second.steps == 100
    assert (alone[0].weight - new_model()[0].weight).abs().max() > 0.01
    for found in (first.params | second.params, *(model.state_dict() for model in trainers)):
        torch.testing.assert_close(found, dict(alone.state_dict()), rtol=0, atol=1e-5)


async def test_tensors_of_any_dtype_and_layout_arrive_equal_and_writable():
    base = torch.randn(100, 100)
    sent = {
        "plain": base,
        "strided": base.T[::2],
        "bfloat16": base.bfloat16(),
        "conjugate": base.cfloat().conj(),
        "bool": base > 0,
        "scalar": torch.tensor(2.0),
        "empty": torch.zeros(0, 3),
        "in a graph": torch.nn.Parameter(base) * 2,
        "sparse": torch.eye(3).to_sparse(),
    }
    async with listen_and_serve(ANY, lambda v: v) as server:
        out = await send(server.address, sent)
    torch.testing.assert_close(out, sent, rtol=0, atol=0)
    assert not any(tensor.requires_grad for tensor in out.values())
    assert not torch.equal(out["plain"].add_(1), base)


def test_encoded_tensors_can_be_collected_in_a_cycle():
    """A traceback puts them in one."""
    cycle = [_named.encode({"plain": torch.ones(10000), "strided": torch.ones(200, 200).T})]
    cycle.append(cycle)
    del cycle
    assert gc.collect()


async def test_adam_skips_a_parameter_without_a_gradient_and_resumes_from_a_state_dict():
    def adam(params):
        return torch.optim.AdamW(params, lr=0.1)

    start = {"often": torch.ones(3), "seldom": torch.ones(3), "count": torch.tensor(7)}
    alone = {name: tensor.clone() for name, tensor in start.items()}
    reference, state = adam(alone.values()), None
    for step in range(4):
        grads = {"often": torch.randn(3), "seldom": torch.randn(3) if step % 2 == 0 else None}
        async with listen_and_serve(ANY, params=start, optimizer=adam) as server:
            if state:
                server.load_state_dict(state)
            out = await send(server.address, grads)
            with pytest.raises(ValueError, match="takes no gradient"):
                await send(server.address, {"count": torch.tensor(1)})
        state = server.state_dict()
        for name, grad in grads.items():
            alone[name].grad = grad
        reference.step()
        torch.testing.assert_close(out, alone)
    assert server.steps == 4


@pytest.mark.parametrize("held", [torch.zeros(3), np.zeros(3, np.float32)])
async def test_arrays_and_tensors_mix_and_the_parameter_decides_what_returns(held):
    async with listen_and_serve(ANY, params={"w": held}, optimizer=sgd, fan_in=2) as server:
        sends = (send(server.address, {"w": g}) for g in (torch.ones(3), np.full(3, 3, np.float32)))
        for out in await asyncio.gather(*sends):
            assert type(out["w"]) is type(held) and out["w"].tolist() == pytest.approx([-0.2] * 3)


async def test_sparse_gradients_and_large_half_precision_ones_are_averaged():
    params = {"sparse": torch.zeros(2, 2), "mixed": torch.zeros(2, 2), "half": torch.zeros(1).half()}
    eye, large = torch.eye(2), torch.tensor([60000.0]).half()
    async with listen_and_serve(ANY, params=params, optimizer=sgd, fan_in=2) as server:
        await asyncio.gather(
            send(server.address, {"sparse": eye.to_sparse(), "mixed": eye.to_sparse(), "half": large}),
            send(server.address, {"sparse": (3 * eye).to_sparse(), "mixed": 3 * eye, "half": large}),
        )
    torch.testing.assert_close(
        server.params, {"sparse": eye * -0.2, "mixed": eye * -0.2, "half": large * -0.1}
    )


@pytest.mark.parametrize(("dtype", "fan_in"), [(torch.float32, 1), (torch.bfloat16, 2)])
async def test_an_optimizer_may_assign_to_data_and_change_the_gradients(dtype, fan_in):
    class Clipping:
        def __init__(self, params):
            self.params = params

        def step(self):
            for p in self.params:
                p.grad.data = p.grad.clamp_(max=4) / 2
                p.data = p.data - p.grad

    start = torch.zeros(1 << 19, dtype=dtype)
    async with listen_and_serve(ANY, params={"w": start}, optimizer=Clipping, fan_in=fan_in) as server:
        for sent, expected in [(2, -1), (8, -3), (8, -5), (2, -6)]:
            gradient = start + sent
            outs = await asyncio.gather(*(send(server.address, {"w": gradient}) for _ in range(fan_in)))
            assert (outs[0]["w"] == expected).all() and (gradient == sent).all()


def test_tied_parameters_and_an_optimizer_over_other_tensors_are_refused():
    model = new_model()
    with pytest.raises(ValueError, match="'a' and 'b' are tied"):
        listen_and_serve(ANY, params={"a": model[0].bias, "b": model[0].bias.detach()}, optimizer=sgd)
    with pytest.raises(ValueError, match="not the server's"):
        listen_and_serve(ANY, params=model.named_parameters(), optimizer=lambda _: sgd(model.parameters()))
