"""Kill, stop and drain a cluster's processes at random under concurrent callers, then check every call.

Actors append each call's id to their state. In the end each acknowledged id must be there exactly
once and in its caller's order, no call may hang, and no process may be left. Exits 1 otherwise.
"""

import argparse
import array
import asyncio
import contextlib
import json
import logging
import os
import random
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter

import numpy as np
import psutil

import asyncluster

ACTORS, CALLERS, WORKERS = 4, 3, 3
IDS_PER_CALLER = 10**9
HANG_SECONDS = 90
MARK = "ASYNCLUSTER_CHAOS_RUN"  # in the environment of every process of this run


@asyncluster.remote_class(n_cpu=0.5, max_restarts=-1, checkpoint_every=1, retry_calls=True)
class Diary:
    def __init__(self, deduplicate):
        from asyncluster._job.checkpoints import Checkpoints
        from asyncluster._job.durability import Durability

        self.ids, commit = array.array("q"), Checkpoints._commit

        async def commit_and_sometimes_die(*args):
            """The worst moment, between a commit and its replies, is too short to hit from outside."""
            outcome = await commit(*args)
            if random.random() < 0.01:
                os.kill(os.getpid(), signal.SIGKILL)
            return outcome

        Checkpoints._commit = commit_and_sometimes_die
        if not deduplicate:
            Durability.replay = lambda *_: False

    def write(self, call_id):
        self.ids.append(call_id)
        return len(self.ids) - 1

    def state_dict(self):
        return np.array(self.ids, np.int64)

    def load_state_dict(self, state):
        self.ids = array.array("q", state.tobytes())


async def call(number):
    """Write to every actor until standard input closes, and print each call's id and outcome."""
    await asyncluster.connect(echo=False)
    diaries = [await asyncluster.get_actor(f"diary-{index}") for index in range(ACTORS)]
    print("calling", flush=True)
    closed = asyncio.ensure_future(asyncio.to_thread(sys.stdin.read))

    async def write_to(diary):
        outcomes = []
        while not closed.done():
            first = number * IDS_PER_CALLER + len(outcomes)
            ids = range(first, first + random.choice([1, 1, 4, 16]))
            async with asyncio.timeout(HANG_SECONDS):
                results = await asyncio.gather(*map(diary.write, ids), return_exceptions=True)
            outcomes += [(i, r if type(r) is int else repr(r)) for i, r in zip(ids, results, strict=True)]
            await asyncio.sleep(0.01)
        return outcomes

    print(json.dumps(await asyncio.gather(*map(write_to, diaries))))


def find_faults(written, outcomes):
    """Compare one actor's ids with the (id, position or error) of every call that was made to it."""
    faults = [f"id {each} is there {count} times" for each, count in Counter(written).items() if count > 1]
    faults += [
        f"id {each} was acknowledged at position {position}, and is not there"
        for each, position in outcomes
        if type(position) is int and written[position : position + 1] != [each]
    ]
    for caller in range(CALLERS):
        own = [each for each in written if each // IDS_PER_CALLER == caller]
        if own != sorted(own):
            faults.append(f"the ids of caller {caller} are out of order")
    return faults


class Cluster:
    def __init__(self, folder, port, rng):
        self.folder, self.port, self.rng = folder, port, rng
        self.started = []
        self.master = self.start_master()
        self.workers = [self.start("worker", "--cpu-num", 1) for _ in range(WORKERS)]

    def start(self, *arguments):
        with open(os.path.join(self.folder, "servers.log"), "a") as log:
            command = [sys.executable, "-m", "asyncluster", *map(str, arguments)]
            self.started.append(subprocess.Popen(command, stdout=log, stderr=log))
        return self.started[-1]

    def start_master(self):
        return self.start("master", "--port", self.port, "--store", os.path.join(self.folder, "store"))

    def some_job(self):
        """Warm jobs too, and a fork server now and then."""
        found = psutil.Process(self.rng.choice(self.workers).pid).children(recursive=True)
        return self.rng.choice(found[1:] * 5 + found[:1]) if found else None

    async def kill_job(self):
        if job := self.some_job():
            job.kill()

    async def stop_job(self):
        if job := self.some_job():
            await self.pause(job, self.rng.uniform(0.1, 2))

    async def kill_worker(self, number=signal.SIGKILL):
        self.workers.pop(self.rng.randrange(WORKERS)).send_signal(number)
        self.workers.append(self.start("worker", "--cpu-num", 1))

    async def drain_worker(self):
        await self.kill_worker(signal.SIGTERM)

    async def stop_worker(self):
        await self.pause(
            self.rng.choice(self.workers), self.rng.choice([0.5, 2, 2, 12])
        )  # 12 is past all hope

    async def kill_master(self):
        self.master.kill()
        self.master.wait()
        await asyncio.sleep(self.rng.uniform(0, 2))
        self.master = self.start_master()

    async def stop_master(self):
        await self.pause(self.master, self.rng.choice([0.5, 2, 2, 12]))

    async def pause(self, process, seconds):
        process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(seconds)
        process.send_signal(signal.SIGCONT)

    async def suffer(self, seconds):
        """Faults overlap, but one master is not killed twice."""
        kinds = [*3 * ["kill_job"], "stop_job", "kill_worker", "drain_worker", "stop_worker"]
        dealt, deadline = Counter(), time.monotonic() + seconds

        async def deal(kinds, pace):
            while time.monotonic() < deadline:
                for kind in self.rng.sample(kinds, len(kinds)):
                    await asyncio.sleep(self.rng.uniform(0, 2 * pace))
                    if time.monotonic() < deadline:
                        dealt[kind] += 1
                        with contextlib.suppress(psutil.NoSuchProcess):
                            await getattr(self, kind)()

        await asyncio.gather(deal(kinds, 1.5), deal(["kill_master", "stop_master"], 6))
        return dealt


def marked_processes():
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(MARK) == os.environ[MARK] and process.pid != os.getpid():
                found.append(process)
    return found


async def run(cluster, seconds, deduplicate):
    while True:
        with contextlib.suppress(asyncluster.NotConnectedError):
            await asyncluster.connect(echo=False)
            break
        await asyncio.sleep(0.1)
    diaries = await asyncluster.Group(Diary.options(name=f"diary-{n}")(deduplicate) for n in range(ACTORS))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    callers = [
        subprocess.Popen([sys.executable, __file__, "--caller", str(n)], **pipes) for n in range(CALLERS)
    ]
    cluster.started += callers
    for caller in callers:
        await asyncio.to_thread(caller.stdout.readline)
    dealt = await cluster.suffer(seconds)
    outputs = await asyncio.gather(*(asyncio.to_thread(each.communicate) for each in callers))
    if any(caller.returncode for caller in callers):
        return ["a call hung, or a caller failed"]
    by_caller = [json.loads(output) for output, _ in outputs]
    outcomes = [[tuple(each) for calls in by_caller for each in calls[index]] for index in range(ACTORS)]
    async with asyncio.timeout(HANG_SECONDS):
        states = await diaries.state_dict()
        restarts = sum([(await asyncluster.info(diary)).restarts for diary in diaries])
    errors = [result for calls in outcomes for _, result in calls if type(result) is not int]
    print(f"Faults: {', '.join(f'{kind} {count}' for kind, count in sorted(dealt.items()))}.")
    print(
        f"{sum(map(len, outcomes))} calls, {len(errors)} failed, {restarts} restarts.", *errors[:3], sep="\n"
    )
    await asyncluster.disconnect()
    return [
        fault
        for state, calls in zip(states, outcomes, strict=True)
        for fault in find_faults(state.tolist(), calls)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--no-deduplication", action="store_true", help="break the actors, to see the check fail"
    )
    parser.add_argument("--caller", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    logging.getLogger("asyncluster").setLevel(logging.ERROR)
    if arguments.caller is not None:
        return asyncluster.run(call(arguments.caller))
    with tempfile.TemporaryDirectory() as folder, socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        port = reservation.getsockname()[1]
        os.environ.update(
            {MARK: secrets.token_hex(), "ASYNCLUSTER_ADDRESS": f"127.0.0.1:{port}", "TMPDIR": folder}
        )
        cluster = Cluster(folder, port, random.Random(arguments.seed))
        try:
            faults = asyncluster.run(run(cluster, arguments.seconds, not arguments.no_deduplication))
            for worker in cluster.workers:  # one that has yet to join would not hear of a stop
                worker.terminate()
            cluster.start("stop")
            deadline = time.monotonic() + HANG_SECONDS
            while (left := marked_processes()) and time.monotonic() < deadline:
                time.sleep(0.2)
            faults += [f"a process is left: {process.cmdline()}" for process in left]
        finally:
            for process in cluster.started:
                process.kill()
                process.wait()
        with open(os.path.join(folder, "servers.log")) as log:
            text = log.read()
        if "Traceback" in text:
            faults.append(f"a server logged an exception:\n{text[text.index('Traceback') :][:3000]}")
    print(*faults[:10], sep="\n") if faults else print(
        "Every acknowledged id is there exactly once, in order."
    )
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
