"""Measure one worker with many real actors, and one real master with many simulated workers.

Each at a tenth of its size too, so that growth shows. Simulated workers and the simulated client
speak the real protocol over loopback, from this one process; their actors are only records.
"""

import argparse
import asyncio
import contextlib
import gc
import os
import secrets
import socket
import statistics
import subprocess
import sys
import time

import aiohttp
import msgpack
import psutil
from msgspec.structs import replace

import asyncluster
from asyncluster._code.local import local_code
from asyncluster._runtime import processes
from asyncluster._wire import http, message_codec, observing
from asyncluster._wire import messages as m
from asyncluster._wire.addresses import Address
from asyncluster._wire.tokens import Credentials
from asyncluster._wire.uplink import Uplink

ACTORS_PER_WORKER = 50
WINDOW = 1000  # creations in flight
WATCH_SECONDS = 25  # well past the heartbeat timeout


async def crowd(count):
    @asyncluster.remote_class(n_cpu=0)
    class Idle:
        def pid(self):
            return os.getpid()

    async with asyncluster.connect(cpu_num=2):
        began = time.perf_counter()
        group = await asyncluster.Group(Idle() for _ in range(count))
        pids = await group.pid()
        seconds = time.perf_counter() - began
        private = [psutil.Process(pid).memory_full_info().uss / 1e6 for pid in pids]
        await asyncluster.kill(group)
    assert len(set(pids)) == count
    return {
        "live actors on one worker": f"{count:,}",
        "until all have answered, s": f"{seconds:.1f}",
        "private memory of each, MB (median, most)": f"{statistics.median(private):.1f}, {max(private):.1f}",
    }


class Simulated:
    """A peer that joins again whenever it loses the master."""

    def __init__(self, address, token):
        self.uplink, self.losses = (
            Uplink(address, Credentials(token), 120, self.receive, lambda text: None),
            0,
        )

    async def run(self):
        def joined_again():
            self.losses += 1

        await self.uplink.keep_up(self.introduce, joined_again)


class SimulatedWorker(Simulated):
    def __init__(self, address, token, number):
        super().__init__(address, token)
        self.hello = m.WorkerHello(
            m.PYTHON_VERSION, f"node{number}", 1, "127.0.0.1", 1, ACTORS_PER_WORKER, True, (), {}
        )
        self.holdings, self.beats, self.report = [], 0, b""

    def introduce(self, master, previous_master):
        known = {"previous_master": previous_master, "previous_id": self.uplink.welcome.peer_id}
        welcome = master.ask(replace(self.hello, holdings=len(self.holdings), **known), m.Welcome)
        master.connection.send(self.report)
        return welcome

    def receive(self, start):
        assert isinstance(start, m.Start), start
        started = m.Started(start.job_id, 1, f"/var/log/asyncluster/{start.job_id}.log")
        self.holdings.append(m.Holding(start, started, True, None))
        self.uplink.peer.send_soon(started)
        self.uplink.peer.send_soon(m.Constructed(start.job_id))

    def beat(self):
        """Every actor is busy, so every heartbeat has new figures for all of them."""
        self.beats += 1
        figures = msgpack.packb(observing.ActorUsage(self.beats))
        changed = {holding.started.job_id: figures for holding in self.holdings}
        self.uplink.send(m.Heartbeat(msgpack.packb((observing.WorkerUsage(), changed))))


class SimulatedClient(Simulated):
    def __init__(self, address, token):
        super().__init__(address, token)
        self.info = asyncluster.ClientInfo(
            client_id=secrets.token_hex(16), hostname="client", pid=1, script=""
        )
        self.spec = m.JobSpec(1.0, None, 1000, {}, local_code(), None)
        self.requests, self.placed, self.to_create, self.ended = {}, {}, 0, 0
        self.unconfirmed = set()

    def introduce(self, master, previous_master):
        welcome = master.ask(m.ClientHello(m.PYTHON_VERSION, self.info, None, previous_master), m.Welcome)
        for job_id, request in self.requests.items():
            master.send_soon(m.Claim(request, self.placed[job_id], False))
            master.send_soon(m.Watch(job_id, self.placed[job_id].epoch))
        return welcome

    def create(self):
        if self.to_create:
            self.to_create -= 1
            ref = m.ActorRef(
                secrets.token_hex(16), "Simulator", ("reset", "step", "close"), "async", 100_000, 2 << 30
            )
            self.requests[ref.job_id] = m.Create(ref, self.spec, 0.0, {}, False, 300.0)
            self.uplink.peer.send_soon(self.requests[ref.job_id])

    def receive(self, message):
        if isinstance(message, m.Placed):
            self.placed[message.job_id] = message.incarnation
            self.unconfirmed.discard(message.job_id)
            self.create()
        elif isinstance(message, m.Ended):
            self.ended += 1


async def until(condition):
    """Return the seconds that it took."""
    began = time.perf_counter()
    async with asyncio.timeout(300):
        while not condition():
            await asyncio.sleep(0.01)
    return time.perf_counter() - began


async def beat_forever(workers):
    while True:
        began = time.monotonic()
        for twentieth in range(20):
            for worker in workers[twentieth::20]:
                worker.beat()
            await asyncio.sleep(began + (twentieth + 1) / 20 - time.monotonic())


async def poll_dashboard(url, times):
    async with aiohttp.ClientSession() as web:
        while True:
            began = time.perf_counter()
            with contextlib.suppress(aiohttp.ClientError):
                async with web.get(url, raise_for_status=True) as response:
                    await response.read()
                times.append(time.perf_counter() - began)
            await asyncio.sleep(1)


def reserve_port(stack):
    reservation = stack.enter_context(socket.socket())
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    return reservation.getsockname()[1]


async def simulate(count):
    token, actors, polls = secrets.token_hex(), count * ACTORS_PER_WORKER, []
    with contextlib.ExitStack() as stack:
        port, monitor_port = reserve_port(stack), reserve_port(stack)

        def start_master():
            command = [
                sys.executable,
                "-m",
                "asyncluster",
                "master",
                f"--port={port}",
                f"--monitor-port={monitor_port}",
            ]
            environment = {**os.environ, "ASYNCLUSTER_TOKEN": token}
            process = subprocess.Popen(
                command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        def spawn(coroutine):
            stack.callback(asyncio.create_task(coroutine).cancel)

        async def join(peer):
            await peer.uplink.join(peer.introduce, seconds=60)
            stack.callback(peer.uplink.close)
            spawn(peer.run())

        master, address = start_master(), Address("127.0.0.1", port)
        workers = [SimulatedWorker(address, token, number) for number in range(count)]
        client = SimulatedClient(address, token)
        await asyncio.gather(*map(join, [client, *workers]))
        spawn(beat_forever(workers))
        process = psutil.Process(master.pid)
        client.to_create, cpu_before = actors, sum(process.cpu_times()[:2])
        for _ in range(WINDOW):
            client.create()
        placing = await until(lambda: len(client.placed) == actors)
        spawn(
            poll_dashboard(f"http://127.0.0.1:{monitor_port}/cluster?token={http.view_token(token)}", polls)
        )
        cpu_each = (sum(process.cpu_times()[:2]) - cpu_before) / actors
        process.cpu_percent()
        await asyncio.sleep(WATCH_SECONDS)
        load, memory, poll = process.cpu_percent(), process.memory_info().rss, statistics.median(polls)
        false_deaths = sum(worker.losses for worker in workers)
        for worker in workers:  # real ones would each do this on a machine of their own
            worker.report = b"".join(map(message_codec.encode_message, worker.holdings))
            await asyncio.sleep(0)
        master.kill()
        master.wait()
        client.unconfirmed = set(client.requests)
        start_master()
        recovery = await until(lambda: not client.unconfirmed or client.ended)
        assert not client.ended and {worker.losses for worker in workers} <= {0, 1}
    return {
        "simulated workers, actors": f"{count:,}, {actors:,}",
        "placements a second": f"{actors / placing:,.0f}",
        "the master's CPU time for each, heartbeats included, µs": f"{cpu_each * 1e6:.0f}",
        f"false deaths in {WATCH_SECONDS} s of dashboard polling": f"{false_deaths}",
        "the master meanwhile: share of a core, memory": f"{load:.0f}%, {memory / 1e6:.0f} MB",
        "one dashboard poll, s": f"{poll:.2f}",
        "from starting a new master until all are registered, s": f"{recovery:.1f}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--actors", type=int, default=1000, help="real ones, on one worker; 0 to leave that out"
    )
    parser.add_argument("--workers", type=int, default=2000, help="simulated ones; 0 to leave that out")
    arguments = parser.parse_args()
    processes.raise_descriptor_limit()
    gc.disable()  # thousands of peers in one process would spend their time in it
    print("| | N | 10 N |\n|---|--:|--:|")
    for measure, size in (crowd, arguments.actors), (simulate, arguments.workers):
        small, large = [asyncluster.run(measure(each)) if each else {} for each in (size // 10, size)]
        for title in large:
            print(f"| {title} | {small.get(title, '')} | {large[title]} |", flush=True)


if __name__ == "__main__":
    main()
