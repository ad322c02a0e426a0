"""The store beside torch.save and safetensors: `python bench/store.py [PART ...]`. See docs/store.md."""

import argparse
import asyncio
import os
import platform
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import zlib
from pathlib import Path

import numpy
import psutil
import safetensors
import safetensors.torch
import torch

import asyncluster
from asyncluster import SHA1Store
from asyncluster.store import index, records
from asyncluster.store.encoding import Encoder
from asyncluster.store.records import Checkpoint
from asyncluster.store.remote import RemoteBackend
from asyncluster.store.server import StoreServer

MODEL = "distilbert/distilbert-base-uncased"
LAST_LAYER = "distilbert.transformer.layer.5."


def load_model(path):
    if path is None:
        from huggingface_hub import hf_hub_download

        path = hf_hub_download(MODEL, "model.safetensors")
    return {key: tensor.clone() for key, tensor in safetensors.torch.load_file(path).items()}


def size_of(state):
    return sum(tensor.nbytes for tensor in state.values())


def on_disk(path):
    return sum(each.stat().st_blocks * 512 for each in ([path] if path.is_file() else path.rglob("*")))


def fsync(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())


def table(title, columns, rows):
    print(f"| {title} | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for row in rows:
        print(f"| {' | '.join(row)} |")
    print(flush=True)


async def timed(awaitable):
    start = time.perf_counter()
    result = await awaitable
    return time.perf_counter() - start, result


class Stalls:
    """The longest that the loop took to come back to a task that sleeps for a millisecond."""

    async def __aenter__(self):
        self.longest = 0.0
        self._task = asyncio.create_task(self._watch())
        await asyncio.sleep(0)
        return self

    async def __aexit__(self, *exc_info):
        await asyncio.sleep(0.002)
        self._task.cancel()

    async def _watch(self):
        while True:
            self.longest = max(self.longest, (await timed(asyncio.sleep(0.001)))[0] - 0.001)


class Growth:
    """How far this process's resident memory rose."""

    def __enter__(self):
        self.bytes, self._before, self._done = 0, psutil.Process().memory_info().rss, threading.Event()
        self._thread = threading.Thread(target=self._watch)
        self._thread.start()
        return self

    def __exit__(self, *exc_info):
        self._done.set()
        self._thread.join()

    def _watch(self):
        while not self._done.wait(0.01):
            self.bytes = max(self.bytes, psutil.Process().memory_info().rss - self._before)


class Torch:
    def __init__(self, path):
        self.path = path

    async def add(self, state):
        torch.save(state, self.path)
        fsync(self.path)

    async def get(self):
        return torch.load(self.path)


class Safetensors(Torch):
    async def add(self, state):
        safetensors.torch.save_file(state, self.path)
        fsync(self.path)

    async def get(self):
        # It maps the file, and reads nothing until the tensors are used.
        return {key: tensor.clone() for key, tensor in safetensors.torch.load_file(self.path).items()}


class Ours(Torch):
    compress = True

    async def add(self, state):
        async with SHA1Store(self.path) as store:
            await store.add(state, self.compress, "model")

    async def get(self):
        async with SHA1Store(self.path) as store:
            return await store.get("model")


class Uncompressed(Ours):
    compress = False


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    os.sync()


async def speed(folder, options):
    state, kinds = load_model(options.model), (Ours, Torch, Safetensors, Uncompressed)
    seconds = {(kind, step): [] for kind in kinds for step in ("add", "get")}
    for _ in range(options.rounds):
        for kind in kinds:
            saver = kind(folder / kind.__name__)
            seconds[kind, "add"].append((await timed(saver.add(state)))[0])
            await saver.get()  # so that all of them read from the page cache
            took, got = await timed(saver.get())
            seconds[kind, "get"].append(took)
            assert all(torch.equal(got[key], state[key]) for key in state)
            del got
            remove(saver.path)
    rows = []
    for step in ("add", "get"):
        rates = [size_of(state) / 1e6 / statistics.median(seconds[kind, step]) for kind in kinds]
        ratios = [
            theirs / ours for ours, theirs in zip(seconds[Ours, step], seconds[Torch, step], strict=True)
        ]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        rows.append(
            [f"{step}, MB/s", *(f"{r:,.0f}" for r in rates), f"**{rates[0] / rates[1]:.2f}x**", spread]
        )
    table(
        "speed",
        ["store", "torch", "safetensors", "store, compress=False", "store against torch", "range"],
        rows,
    )


async def size(folder, options):
    state, kinds, rows = load_model(options.model), (Ours, Torch, Safetensors), []
    halved = {key: tensor.bfloat16() for key, tensor in state.items()}
    for label, weights in (("float32", state), ("bfloat16", halved)):
        savers = [kind(folder / f"{kind.__name__}-{label}") for kind in kinds]
        for saver in savers:
            await saver.add(weights)
        rows.append([label, *(f"{on_disk(each.path) / size_of(weights):.3f}" for each in savers)])
    ours = Ours(folder / "Ours-float32")
    one = on_disk(ours.path)
    for _ in range(9):
        for key in filter(lambda key: key.startswith(LAST_LAYER), state):
            state[key] += 1e-4 * torch.randn_like(state[key])
        await ours.add(state)
    rows.append(["10 checkpoints, last layer trained", f"{on_disk(ours.path) / one:.2f}x one", "10x", "10x"])
    table("bytes on disk", ["store", "torch", "safetensors"], rows)


def fill(store, values):
    """Enter small values as `add` would, but in one transaction, which takes seconds instead of minutes."""
    with store._backend.storage.database.writing() as db:
        db.execute("PRAGMA cache_size = -1000000")  # until it is closed below
        for value in values:
            encoder = Encoder(value, allow_pickle=False)
            contents = [encoder.manifest, bytes(encoder.sources[0].view(0, 2000))]
            places = {
                records.digest_of(each): index.Place(
                    len(each), 0, len(each), zlib.crc32(each), None, None, each
                )
                for each in contents
            }
            head, rows = len(encoder.manifest), records.pack_table((d, p.size) for d, p in places.items())
            record = records.Record.with_manifest("value", head, rows)
            index.add_ref(db, index.add_object(db, record, places, 0.0), None, 0.0, 0)
    store._backend.storage.database.close()


async def scale(folder, options):
    def small(number):
        return {"step": number, "w": numpy.random.default_rng(number).standard_normal(500, numpy.float32)}

    counts = (1000, options.objects)
    stores = [SHA1Store(folder / str(count)) for count in counts]
    for store, count in zip(stores, counts, strict=True):
        fill(store, map(small, range(count)))
    os.sync()
    seconds = [[], []]
    for number in range(options.objects, options.objects + 500):
        for store, times in zip(stores, seconds, strict=True):
            times.append((await timed(store.add(small(number))))[0])
    few, many = map(statistics.mean, seconds)
    row = ["mean ms", f"{few * 1e3:.2f}", f"{many * 1e3:.2f}", f"**{many / few:.2f}x**"]
    table("one add of 2 kB", [*(f"at {count:,} objects" for count in counts), "ratio"], [row])


def large_file(folder, options):
    """Return the path and size of the large file: by default, weights in which no two blocks are alike."""
    if not (path := options.large):
        chunk = numpy.random.default_rng(0).standard_normal(1 << 18, numpy.float32)
        with open(path := folder / "large", "wb") as file:
            for number in range(5 << 10):
                chunk[0] = number
                file.write(chunk)
        fsync(path)
    return path, path.stat().st_size


async def memory(folder, options):
    state, store, rows = load_model(options.model), SHA1Store(folder / "store"), []
    large, large_size = large_file(folder, options)

    async def measure(label, start, size):
        with Growth() as growth:
            async with Stalls() as stalls:
                took, result = await timed(start())
        rows.append(
            [label, f"{growth.bytes / 1e6:.0f}", f"{stalls.longest * 1e3:.0f}", f"{size / took / 1e6:.0f}"]
        )
        return result

    sha1 = await measure("add the model", lambda: store.add(state), size_of(state))
    await measure(
        "export it as safetensors", lambda: store.export(sha1, folder / "m.safetensors"), size_of(state)
    )
    sha1 = await measure(f"add a {large_size / 2**30:g} GiB file", lambda: store.add(large), large_size)
    await measure("export it", lambda: store.export(sha1, folder / "copy"), large_size)
    assert (folder / "copy").stat().st_size == large_size
    table("", ["more memory, MB", "longest stall, ms", "MB/s"], rows)


async def serve(folder, descriptor):
    """Serve one connection until standard input ends, and report the longest stall and the memory."""
    with Growth() as growth:
        async with StoreServer(folder) as server, Stalls() as stalls:
            sock = socket.socket(fileno=descriptor)
            sock.setblocking(False)
            server.adopt(sock)
            await asyncio.to_thread(sys.stdin.read)
    print(f"{stalls.longest * 1e3:.0f} {growth.bytes / 1e6:.0f}")


async def remote(folder, options):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ours, theirs = socket.create_connection(listener.getsockname()), listener.accept()[0]
    for sock in (ours, theirs):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    command = [sys.executable, __file__, "--folder", folder / "served", "--serve", str(theirs.fileno())]
    server = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=[theirs.fileno()]
    )
    theirs.close()

    async def dial():
        ours.setblocking(False)
        return ours

    random, rows = numpy.random.default_rng(0), []
    async with SHA1Store(folder / "local") as near, SHA1Store._over(RemoteBackend(dial)) as far:
        for label, count, repeats in (("4 kB", 1000, 300), ("10 MB", 2_500_000, 11)):
            commits, gets = ([], []), ([], [])
            for step in range(repeats):
                state = {"step": step, "w": random.standard_normal(count, numpy.float32)}
                for store, commit, get in zip((near, far), commits, gets, strict=True):
                    commit.append((await timed(store._commit(state, "a", Checkpoint(2, 0, keep=2))))[0])
                    took, got = await timed(store.get("a"))
                    get.append(took)
                    assert got["step"] == step and (got["w"] == state["w"]).all()
            for what, times in ((f"add {label} and prune, ms", commits), (f"get {label}, ms", gets)):
                rows.append([what, *(f"{statistics.median(each) * 1e3:.1f}" for each in times)])
        large, large_size = large_file(folder, options)
        took, _ = await timed(far.add(large))  # the server checks its SHA-1
    stall, growth = server.communicate()[0].decode().split()
    rows.append([f"add a {large_size / 2**30:g} GiB file, MB/s", "", f"{large_size / took / 1e6:.0f}"])
    rows += [["the server's longest stall, ms", "", stall], ["the server's memory grew by, MB", "", growth]]
    table("", ["in a folder", "over loopback"], rows)


PARTS = {part.__name__: part for part in (speed, size, scale, memory, remote)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--model", help=f"a copy of {MODEL}'s model.safetensors (default: download it)")
    parser.add_argument("--folder", default=".", help="a folder on the disk to measure")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--objects", type=int, default=100_000)
    parser.add_argument("--large", type=Path, help="the large file (default: 5 GiB of random weights)")
    parser.add_argument("--serve", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return asyncluster.run(serve(options.folder, options.serve))
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    for name in options.parts or PARTS:
        with tempfile.TemporaryDirectory(dir=options.folder, prefix="store-bench-") as folder:
            asyncluster.run(PARTS[name](Path(folder), options))
    print(
        f"Python {platform.python_version()}, torch {torch.__version__}, "
        f"safetensors {safetensors.__version__}."
    )


if __name__ == "__main__":
    main()
