"""The chaos run's cluster, and all that is done to it. It needs network and mount namespaces of its own."""

import asyncio
import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
from collections import Counter

import psutil

PORT, WORKERS, CALLERS = 8010, 3, 3

# Faults of one kind of part come one after another, and those of different ones overlap.
# Each stream has its mean pause in seconds, and the faults that it deals in every round.
STREAMS = [
    (0.7, ["kill_job"] * 4 + ["clean_temporary_folder", "prune"] * 2 + ["kill_caller"]),
    (2.0, ["stop_job", "kill_worker", "drain_worker"]),
    (4.0, ["stop_worker", "cut_worker"]),
    (5.0, ["fill_store", "hide_store"]),
    (6.0, ["kill_master", "stop_master", "cut_master", "cut_master_one_way"]),
]


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


class Cluster:
    """``caller_command`` is given each new caller's number. ``on_prune`` is set to whoever can prune."""

    def __init__(self, folder, rng, caller_command):
        self.folder, self.rng, self.disk = folder, rng, folder / "disk"
        self.started, self.callers, self.dealt = [], [], Counter()
        self.on_prune, self.pauses = None, 0
        self._caller_command, self._numbers = caller_command, itertools.count()
        self._store_in_place, self._pausing = asyncio.Lock(), asyncio.Lock()
        self.disk.mkdir()
        run("ip", "link", "set", "lo", "up")
        run("mount", "-t", "tmpfs", "-o", "size=128m", "none", self.disk)
        self.master = self.start_master()
        self.workers = [self.start_worker() for _ in range(WORKERS)]

    def close(self):
        for process in self.started:
            process.kill()
            process.wait()
        run("umount", "--lazy", self.disk)

    def start(self, *command, **options):
        with open(self.folder / "servers.log", "a") as log:
            self.started.append(subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, **options))
        return self.started[-1]

    def command(self, *arguments):
        return self.start(sys.executable, "-m", "asyncluster", *arguments)

    def start_master(self):
        return self.command("master", "--host", "0.0.0.0", "--port", PORT, "--store", self.disk / "store")

    def start_worker(self):
        """Each reaches the master at an address of its own, so that it can be cut off alone."""
        host = f"127.0.1.{next(self._numbers) % 250 + 1}"
        worker = self.command("worker", "--address", f"{host}:{PORT}", "--cpu-num", 1, "--drain-seconds", 5)
        worker.host = host
        return worker

    def start_caller(self):
        self.callers.append(self.start(*self._caller_command, next(self._numbers), stdin=subprocess.PIPE))

    async def suffer(self, count):
        async def deal(pace, kinds):
            while True:
                for kind in self.rng.sample(kinds, len(kinds)):
                    await asyncio.sleep(self.rng.uniform(0, 2 * pace))
                    await self.let_stalled_calls_end()
                    if self.dealt.total() >= count:
                        return
                    # One whose fork server is killed as it starts gives up.
                    self.workers = [
                        each if each.poll() is None else self.start_worker() for each in self.workers
                    ]
                    self.dealt[kind] += 1
                    try:
                        await getattr(self, kind)()
                    except psutil.NoSuchProcess:
                        self.dealt[kind] -= 1

        await asyncio.gather(*itertools.starmap(deal, STREAMS))

    async def let_stalled_calls_end(self):
        def is_stalled():
            return any(
                psutil.pid_exists(int(mark.name.split("-")[1])) for mark in self.folder.glob("stalled-*")
            )

        async with self._pausing:
            self.pauses += is_stalled()
            while is_stalled():
                await asyncio.sleep(0.2)

    # Processes

    async def some_job(self):
        """Warm jobs too, and a fork server now and then."""
        while not (found := psutil.Process(self.rng.choice(self.workers).pid).children(recursive=True)):
            await asyncio.sleep(0.1)
        return self.rng.choice(found[1:] * 5 + found[:1])

    async def kill_job(self):
        (await self.some_job()).kill()

    async def stop_job(self):
        await self.pause(await self.some_job(), self.rng.uniform(0.1, 2))

    async def kill_worker(self, number=signal.SIGKILL):
        self.workers.pop(self.rng.randrange(WORKERS)).send_signal(number)
        self.workers.append(self.start_worker())

    async def drain_worker(self):
        await self.kill_worker(signal.SIGTERM)

    async def stop_worker(self):
        await self.pause(self.rng.choice(self.workers), self.some_seconds())

    async def kill_caller(self):
        with self.callers.pop(self.rng.randrange(CALLERS)) as caller:
            caller.kill()
        self.start_caller()

    async def kill_master(self):
        self.master.kill()
        self.master.wait()
        await asyncio.sleep(self.rng.uniform(0, 2))
        async with self._store_in_place:  # or it would begin an empty one
            self.master = self.start_master()
            while not psutil.Process(self.master.pid).net_connections():
                await asyncio.sleep(0.05)

    async def stop_master(self):
        await self.pause(self.master, self.some_seconds())

    async def pause(self, process, seconds):
        process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(seconds)
        process.send_signal(signal.SIGCONT)

    def some_seconds(self):
        return self.rng.choice([0.5, 2, 2, 12])  # 12 is past the heartbeat's limit

    # The network

    async def cut_master(self):
        await self.drop("master", [f"tcp dport {PORT}", f"tcp sport {PORT}"])

    async def cut_master_one_way(self):
        await self.drop("master", [self.rng.choice([f"tcp dport {PORT}", f"tcp sport {PORT}"])])

    async def cut_worker(self):
        host = self.rng.choice(self.workers).host
        ways = [f"ip daddr {host} tcp dport {PORT}", f"ip saddr {host} tcp sport {PORT}"]
        await self.drop("worker", self.rng.sample(ways, self.rng.randint(1, 2)))

    async def drop(self, table, packets):
        rules = "".join(f"{each} drop; " for each in packets)
        run("nft", f"table ip {table} {{ chain in {{ type filter hook input priority 0; {rules} }}; }}")
        await asyncio.sleep(self.rng.choice([1, 3, 7, 10, 13]))
        run("nft", f"delete table ip {table}")

    # Files

    async def fill_store(self):
        with contextlib.suppress(OSError), open(self.disk / "fill", "wb", buffering=0) as file:
            while True:
                file.write(bytes(1 << 20))
        await asyncio.sleep(self.rng.uniform(0.2, 3))
        os.remove(self.disk / "fill")

    async def hide_store(self):
        async with self._store_in_place:
            (self.disk / "store").rename(self.disk / "away")
            await asyncio.sleep(self.rng.uniform(0.2, 3))
            (self.disk / "away").rename(self.disk / "store")

    async def clean_temporary_folder(self):
        is_thorough = self.rng.random() < 0.5
        for folder in self.folder.glob("asyncluster-*"):
            if is_thorough:
                shutil.rmtree(folder, ignore_errors=True)
            for parent, _, names in os.walk(folder):
                for name in names:
                    with contextlib.suppress(FileNotFoundError):
                        os.remove(os.path.join(parent, name))

    async def prune(self):
        self.on_prune()
