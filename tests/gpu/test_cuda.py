"""For a machine with an NVIDIA GPU and a CUDA build of torch: `pytest tests/gpu`. CI has neither."""

import os
import signal

import pytest
from actors import BlockingProbe
from support import eventually, free_port, run_script

from asyncluster import sync

pytestmark = pytest.mark.timeout(180)


@pytest.fixture(params=[(), ["torch"]], ids=["imported late", "preloaded"])
def gpu_cluster(request):
    with sync.LocalCluster(4, preload=request.param) as running:
        yield running


def device_count():
    import torch

    return torch.cuda.device_count()


def all_reduce(port):
    import torch
    from torch import distributed

    distributed.init_process_group("nccl", f"tcp://127.0.0.1:{port}", rank=0, world_size=1)
    try:
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).cuda())
        model(torch.ones(3, 4, device="cuda")).sum().backward()
        distributed.all_reduce(gradient := model.module.bias.grad)
        return gradient.item()
    finally:
        distributed.destroy_process_group()


def test_only_actors_that_ask_for_a_gpu_see_one_and_nccl_works_there(gpu_cluster):
    half = BlockingProbe.options(n_gpu=0.5)
    actors = sync.Group([half(), half(), BlockingProbe()])
    assert actors.run(device_count) == [1, 1, 0]
    (worker,) = gpu_cluster.client.status().workers
    assert worker.vacant_gpus == worker.total_gpus - 1
    assert actors[0].run(all_reduce, free_port()) == 3


def test_a_model_on_the_gpu_comes_back_there_after_a_crash(gpu_cluster):
    @sync.remote_class(n_gpu=1, max_restarts=1, checkpoint_every=1, retry_calls=True)
    class Learner:
        def __init__(self):
            import torch

            self.model = torch.nn.Linear(512, 512).cuda()

        def step(self):
            self.model.bias.data += 1
            return self.model.bias.device.type, self.model.bias

        def state_dict(self):
            return self.model.state_dict()

        def load_state_dict(self, state):
            self.model.load_state_dict(state)

    learner = Learner()
    _, before = learner.step()
    os.kill(sync.info(learner).pid, signal.SIGKILL)
    eventually(lambda: sync.info(learner).restarts)
    device, after = learner.step()
    assert device == "cuda" and after.equal(before + 1)


def test_cuda_tensors_arrive_on_the_cpu_from_calls_stores_and_tensor_servers(tmp_path):
    source = """
        import torch
        from asyncluster import sync
        from asyncluster.sync import paramserver

        class Doubler:
            def double(self, tensors):
                assert all(tensor.is_cpu for tensor in tensors)
                return [tensor.cuda() * 2 for tensor in tensors]

        large = torch.randn(2000, 2000, device="cuda")
        tensors = [large, large.T, large[::3, 5], large[:9].bfloat16(), large[0, 0], large[:0]]
        with sync.connect() as client:
            doubled = sync.remote_class(Doubler, n_gpu=1)().double(tensors)
            stored = client.store.get(client.store.add(tensors))
        assert all(new.equal(old.cpu() * 2) for new, old in zip(doubled, tensors))
        assert all(new.equal(old.cpu()) for new, old in zip(stored, tensors))
        params, sgd = {"w": torch.zeros(100_000, device="cuda")}, lambda given: torch.optim.SGD(given, 1)
        with paramserver.listen_and_serve(":0", params=params, optimizer=sgd) as server:
            print(paramserver.send(server.address, {"w": torch.ones(100_000, device="cuda")})["w"].unique())
    """
    assert run_script(tmp_path, source, timeout=170) == "tensor([-1.])\n"


def test_a_gang_needs_no_set_up_for_nccl_and_comes_back_after_a_crash(gpu_cluster):
    @sync.remote_class(n_gpu=1, max_restarts=1, retry_calls=True)
    class Rank:
        def __init__(self):
            import torch

            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
            torch.distributed.init_process_group("nccl")

        def count(self):
            import torch

            torch.distributed.all_reduce(ones := torch.ones(1, device="cuda"))
            return ones.item()

    size = min(int(gpu_cluster.client.status().workers[0].total_gpus), 4)
    ranks = sync.gang(Rank, size)
    assert ranks.count() == [size] * size
    os.kill(sync.info(ranks[-1]).pid, signal.SIGKILL)
    assert ranks.count() == [size] * size


def test_a_preloaded_module_may_ask_for_cuda(tmp_path, monkeypatch):
    (tmp_path / "asking.py").write_text("import torch; torch.cuda.is_available(), torch.cuda.device_count()")
    monkeypatch.syspath_prepend(tmp_path)
    with sync.LocalCluster(1, preload=["asking"]):
        assert BlockingProbe.options(n_gpu=1)().run(lambda: __import__("torch").ones(1).cuda().item()) == 1
