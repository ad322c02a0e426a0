"""What can be checked without one. tests/gpu has the rest."""

import os

from actors import BlockingProbe

from asyncluster import sync

VARIABLES = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"


def visible():
    return [os.environ[name] for name in VARIABLES]


def test_rocms_variable_overrides_cudas_and_both_are_set(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "5")
    with sync.LocalCluster(3) as cluster:
        assert cluster.client.status().workers[0].total_gpus == 1
        options = {"n_gpu": 1}, {}, {"env": {"CUDA_VISIBLE_DEVICES": "7"}}
        assert [BlockingProbe.options(**each)().run(visible) for each in options] == [
            ["5"] * 2,
            [""] * 2,
            ["7"] * 2,
        ]


def test_preloading_starts_no_cuda_and_leaves_no_count_behind(tmp_path, monkeypatch):
    (tmp_path / "old_torch.py").write_text(
        """if True:
        import functools, os, sys, types

        count = functools.cache(lambda: len(os.environ["CUDA_VISIBLE_DEVICES"]))
        sys.modules["torch.cuda"] = types.SimpleNamespace(device_count=count)
        count()
        asks_nvml = os.getenv("PYTORCH_NVML_BASED_CUDA_CHECK")
        """
    )
    monkeypatch.syspath_prepend(tmp_path)

    def look():
        import old_torch

        return old_torch.asks_nvml, old_torch.count(), os.getenv("PYTORCH_NVML_BASED_CUDA_CHECK")

    with sync.LocalCluster(1, gpus=[0], preload=["old_torch"]):
        assert BlockingProbe.options(n_gpu=1)().run(look) == ("1", 1, None)


def test_a_gangs_members_keep_to_their_own_mig_instance_or_share():
    with sync.LocalCluster(4, gpus=["MIG-a", "MIG-b"]):
        with sync.gang(BlockingProbe.options(n_gpu=1), 2) as members:
            assert [each[0] for each in members.run(visible)] == ["MIG-a", "MIG-b"]
    with sync.LocalCluster(4, gpus=[0, 1]), sync.gang(BlockingProbe.options(n_gpu=0.5), 3) as members:
        assert [each[0] for each in members.run(visible)] == ["0", "0", "1"]
