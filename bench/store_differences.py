"""Differences on a real fine-tune: `python bench/store_differences.py`. See docs/store.md."""

import argparse
import copy
import random
import statistics
import tempfile
from pathlib import Path

import torch
import transformers
from store import Torch, on_disk, remove, size_of, table, timed

import asyncluster
from asyncluster import SHA1Store

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
FIRST_STEP, VERSIONS, KEEP = 5, 50, 5
RUNS = {
    "float32, 20 steps at 2e-5": (torch.float32, 20, 2e-5),
    "bfloat16, the same": (torch.bfloat16, 20, 2e-5),
    "bfloat16, one step at 1e-6": (torch.bfloat16, 1, 1e-6),
}


def fine_tune(every, rate):
    """Yield the float32 weights and AdamW's state, from `FIRST_STEP` on. The labels are random."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    chance, tokenizer = random.Random(0), transformers.AutoTokenizer.from_pretrained(MODEL)
    words = [word for word in sorted(tokenizer.vocab) if word.isalpha() and word.isascii()]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=2).train()
    optimizer, steps = torch.optim.AdamW(model.parameters(), rate), FIRST_STEP
    while True:
        for _ in range(steps):
            batch = tokenizer([" ".join(chance.choices(words, k=12)) for _ in range(4)], return_tensors="pt")
            optimizer.zero_grad()
            model(**batch, labels=torch.randint(2, (4,))).loss.backward()
            optimizer.step()
        steps = every
        yield model.state_dict(), optimizer.state_dict()["state"]


def versions(dtype, every, rate):
    for state, _ in fine_tune(every, rate):
        yield {key: tensor.to(dtype, copy=True) for key, tensor in state.items()}


async def second_sizes(folder, first, second):
    """Return the growth of the folder by each of the two, over the raw size."""
    sizes = [0]
    for state in first, second:
        async with SHA1Store(folder / "store") as store:
            await store.add(state, name="run")
        sizes.append(on_disk(folder / "store"))
    remove(folder / "store")
    return sizes[1] / size_of(first), (sizes[2] - sizes[1]) / size_of(first)


async def speeds(folder, first, second, rounds):
    """Return the ratios to torch for adding and getting the second."""
    peer, ratios = Torch(folder / "torch"), ([], [])
    for _ in range(rounds):
        async with SHA1Store(folder / "store") as store:
            await store.add(first, name="run")
            ratios[0].append(
                (await timed(peer.add(second)))[0] / (await timed(store.add(second, name="run")))[0]
            )
            got = await store.get("run")
            assert all(torch.equal(got[key], second[key]) for key in second)
            del got
            await peer.get()
            ratios[1].append((await timed(peer.get()))[0] / (await timed(store.get("run")))[0])
        remove(folder / "store")
        remove(peer.path)
    return [f"{statistics.median(each):.2f}x ({min(each):.2f} to {max(each):.2f})" for each in ratios]


async def second_version(folder, options):
    rows = []
    for label, run in RUNS.items():
        states = versions(*run)
        pair = next(states), next(states)
        layers = [{key: each[key] for key in each if "word_embeddings" not in key} for each in pair]
        sizes = *await second_sizes(folder, *pair), (await second_sizes(folder, *layers))[1]
        rows.append([label, *(f"{each:.3f}" for each in sizes), *await speeds(folder, *pair, options.rounds)])
    moments = (
        {(n, key): copy.deepcopy(each[key]) for n, each in adam.items() if n for key in each}
        for _, adam in fine_tune(20, 2e-5)
    )
    sizes = await second_sizes(folder, next(moments), next(moments))
    rows.append(["AdamW's moments, 20 steps", f"{sizes[0]:.3f}", "", f"{sizes[1]:.3f}", "", ""])
    columns = ["first", "second", "without the embeddings", "add against torch", "get against torch"]
    table("bytes on disk, over raw", columns, rows)


async def whole_run(folder, options):
    rows = []
    for label, run in RUNS.items():
        async with SHA1Store(folder / "all") as every, SHA1Store(folder / "last") as last:
            for _, state in zip(range(VERSIONS), versions(*run), strict=False):
                await every.add(state, name="run")
                await last.add(state, name="run")
                await last.prune("run", KEEP)
        sizes = on_disk(folder / "all"), on_disk(folder / "last")
        rows.append([label, f"{size_of(state) / 1e6:.0f}", *(f"{size / 1e6:,.0f}" for size in sizes)])
        remove(folder / "all")
        remove(folder / "last")
    table("MB", ["one version, raw", f"all {VERSIONS}", f"with `prune(keep={KEEP})` after each"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".", help="a folder on the disk to measure")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--quick", action="store_true", help=f"leave out the {VERSIONS} versions")
    options = parser.parse_args()
    for part in [second_version] if options.quick else [second_version, whole_run]:
        with tempfile.TemporaryDirectory(dir=options.folder, prefix="store-bench-") as folder:
            asyncluster.run(part(Path(folder), options))
