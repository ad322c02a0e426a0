"""The project as users get it. Needs git, a C compiler, a package index, and $OTHER_PYTHON."""

import os
import sys
import zipfile

import pytest
from support import ROOT, master_process, run, write

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run([sys.executable, "-m", "build", "--outdir", folder, ROOT], timeout=300)  # through the sdist
    (built,) = folder.glob("*-py3-none-any.whl")
    return built


def install(python, what, folder):
    run([python, "-m", "venv", folder / "env"], timeout=120)
    run([folder / "env/bin/pip", "install", "--quiet", what], timeout=500)
    return folder / "env/bin"


def check_demo(scripts, folder):
    assert "area comes to 1.51" in run([scripts / "asyncluster", "demo"], cwd=folder).stdout
    assert "No module named 'torch'" in run([scripts / "python", "-c", "import torch"], check=False).stderr


def test_the_demo_runs_from_a_git_url(tmp_path):
    check_demo(install(sys.executable, f"git+{ROOT.as_uri()}", tmp_path), tmp_path)


def test_the_demo_runs_from_the_wheel_on_another_python_which_cannot_join_ours(wheel, tmp_path):
    assert "asyncluster/py.typed" in zipfile.ZipFile(wheel).namelist()
    scripts = install(os.environ["OTHER_PYTHON"], wheel, tmp_path)
    check_demo(scripts, tmp_path)
    theirs = run(
        [scripts / "python", "-c", "import sys; print('%d.%d' % sys.version_info[:2], end='')"]
    ).stdout
    with master_process() as master:
        refused = run([scripts / "asyncluster", "worker", "--address", master.address], check=False).stderr
        assert (
            "runs Python {}.{} and this process runs Python {}".format(*sys.version_info[:2], theirs)
            in refused
        )
        assert "0 of 0 CPUs" in run([scripts / "asyncluster", "status", "--address", master.address]).stdout


def test_gpus_are_found_through_nvml(tmp_path):
    """Against a stand-in for NVIDIA's library with three cards, the first in two MIG instances."""
    source = """
        #include <stdio.h>
        int nvmlInitWithFlags(unsigned flags) { return 0; }
        int nvmlShutdown(void) { return 0; }
        int nvmlDeviceGetCount_v2(unsigned *count) { *count = 3; return 0; }
        int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *card) { *card = index + 1; return 0; }
        int nvmlDeviceGetMigMode(long card, unsigned *now, unsigned *next) {
            *now = card == 1;
            return 3 * (card == 3);
        }
        int nvmlDeviceGetMaxMigDeviceCount(long card, unsigned *count) { *count = 7; return 0; }
        int nvmlDeviceGetMigDeviceHandleByIndex(long card, unsigned n, long *part) {
            *part = 10 + n;
            return 6 * (n > 1);
        }
        int nvmlDeviceGetUUID(long part, char *id, unsigned size) { return !sprintf(id, "MIG-%ld", part); }
    """
    run(["cc", "-shared", "-fPIC", "-o", tmp_path / "libnvidia-ml.so.1", write(tmp_path / "nvml.c", source)])
    program = """if True:
        import os
        from asyncluster import sync
        class Actor:
            def devices(self): return os.environ["CUDA_VISIBLE_DEVICES"]
        print(sync.connect().status().workers[0].total_gpus, sync.remote_class(Actor, n_gpu=3)().devices())
    """
    assert (
        run([sys.executable, "-c", program], env={"LD_LIBRARY_PATH": str(tmp_path)}).stdout
        == "4.0 MIG-10,MIG-11,1\n"
    )
