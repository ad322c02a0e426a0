import re
import sys

import pytest
from support import ROOT, descendants, eventually, read_until, run, run_script, started, write

from asyncluster import sync


@pytest.mark.timeout(240)
def test_cartpole_learns_draws_its_curve_and_resumes(tmp_path):
    def train(iterations):
        command = [sys.executable, ROOT / "examples/cartpole.py", "--iterations", iterations]
        return run(command, cwd=tmp_path, timeout=110).stdout

    first, second = train(2), train(12)
    assert second.startswith("resuming after iteration 2\niteration 3:")
    returns = [float(each) for each in re.findall(r"mean return (\d+)", first + second)]
    assert len(returns) == 12 and returns[-1] > 2 * returns[0]
    assert (tmp_path / "cartpole.png").read_bytes().startswith(b"\x89PNG")


def test_the_parameter_server_example_fits_its_line():
    done = run([sys.executable, ROOT / "examples/parameter_server.py"])
    assert (done.stdout, done.stderr) == ("after 100 steps: [[2.0, -3.0, 0.5]]\n", "")


@pytest.mark.timeout(240)
def test_the_first_example_of_restarts_goes_on_after_its_actor_and_then_its_script_is_killed(tmp_path):
    source = re.search(r"```python\n(.*?)```", (ROOT / "docs/restarts.md").read_text(), re.S)[1]
    command = [sys.executable, write(tmp_path / "train.py", source)]
    with started(command, cwd=tmp_path) as script, sync.SHA1Store(tmp_path / "runs") as store:

        def saved_step():
            return store.get("trainer", keys=["step"])["step"] if store.exists("trainer") else 0

        read_until(script, "from step 0")
        eventually(saved_step, seconds=60)
        max(descendants(script.pid), key=lambda each: each.memory_info().rss).kill()
        before = saved_step()
        eventually(lambda: saved_step() > before + 500, seconds=60)
        script.kill()
    first = int(run(command, cwd=tmp_path, timeout=150).stdout.split()[-1])
    assert before + 500 < first < 20_000
    assert run(command, cwd=tmp_path).stdout == "from step 20000\n"


@pytest.mark.timeout(120)
def test_a_hugging_face_folder_goes_into_the_store_comes_out_and_loads(tmp_path):
    source = """
        import torch, transformers
        from asyncluster import sync

        transformers.logging.disable_progress_bar()
        sizes = dict(hidden_size=64, num_hidden_layers=2, num_attention_heads=2, intermediate_size=99)
        model, ids = transformers.BertModel(transformers.BertConfig(**sizes)).eval(), torch.tensor([[1, 2]])
        model.save_pretrained("model", max_shard_size="1MB")
        store = sync.SHA1Store("store")
        store.export(store.add("model"), "copy")
        print(torch.equal(transformers.AutoModel.from_pretrained("copy")(ids)[0], model(ids)[0]))
    """
    assert run_script(tmp_path, source, timeout=110, env={"HF_HUB_OFFLINE": "1"}) == "True\n"
