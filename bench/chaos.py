"""Deal a cluster faults at random under concurrent callers, then check every call and every checkpoint.

Processes are killed, stopped and drained, the network is cut, the store fills up or goes away, and
temporary folders are cleaned. It exits 1 unless, in the end:

- no call to an exactly-once actor has failed or hung, and each has taken effect once, in its caller's order;
- every acknowledged checkpoint that should have been kept is there, and whole;
- the actors that may restart are alive, and the others have ended only for causes that the docs list;
- no call to a function with retries has failed or hung, but for a value that was lost with its worker;
- no process is left.

It needs Linux, with `unshare`, `ip` and `nft`.
"""

import argparse
import asyncio
import contextlib
import json
import logging
import os
import pickle
import random
import secrets
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import psutil
from chaos_actors import Diary, Tally, fill, total
from chaos_faults import CALLERS, PORT, Cluster

import asyncluster
from asyncluster._code import local

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import documented

DIARIES = 4
IDS_PER_CALLER = 10**9
STALL_SECONDS, HANG_SECONDS = 30, 90
MARK = "ASYNCLUSTER_CHAOS_RUN"  # in the environment of every process of this run
STORE_ERRORS = asyncluster.StoreError, asyncluster.NotConnectedError


async def connect():
    while True:
        with contextlib.suppress(asyncluster.NotConnectedError):
            return await asyncluster.connect(echo=False)
        await asyncio.sleep(0.1)


async def without_hanging(folder, awaitable):
    """Faults can follow each other too closely for any progress. So they pause, and then it has to end."""
    waited = asyncio.ensure_future(awaitable)
    await asyncluster.wait([waited], timeout=STALL_SECONDS)
    if waited.done():
        return waited.result()
    (mark := folder / f"stalled-{os.getpid()}-{id(waited)}").touch()
    try:
        return await asyncio.wait_for(waited, HANG_SECONDS)
    finally:
        mark.unlink()


async def call(folder, number):
    """Write to every diary until standard input closes, and keep a journal of the outcomes."""
    await connect()
    closed = asyncio.ensure_future(asyncio.to_thread(sys.stdin.read))

    async def write_to(index, diary):
        ids = range(number * IDS_PER_CALLER, number * IDS_PER_CALLER)
        while not closed.done():
            ids = range(ids.stop, ids.stop + random.choice([1, 1, 4, 16]))
            results = await without_hanging(
                folder, asyncio.gather(*map(diary.write, ids), return_exceptions=True)
            )
            outcomes = [(i, r if type(r) is int else repr(r)) for i, r in zip(ids, results, strict=True)]
            with open(folder / "journal", "ab", buffering=0) as journal:
                journal.write(f"{json.dumps([index, outcomes])}\n".encode())
            await asyncio.sleep(0.02)

    diaries = pickle.loads((folder / "diaries").read_bytes())
    await asyncio.gather(*(write_to(*each) for each in enumerate(diaries)))


def find_wrong_calls(written, outcomes):
    """Compare one diary's ids with the (id, position or error) of the calls whose callers saw them end."""
    faults = [f"id {each} is there {count} times" for each, count in Counter(written).items() if count > 1]
    for each, position in outcomes:
        if type(position) is not int:
            faults.append(f"id {each} failed with {position}")
        elif written[position : position + 1] != [each]:
            faults.append(f"id {each} was acknowledged at position {position}, and is not there")
    by_caller = defaultdict(list)
    for each in written:
        by_caller[each // IDS_PER_CALLER].append(each)
    return faults + [
        f"the ids of caller {n} are out of order" for n, own in by_caller.items() if own != sorted(own)
    ]


class Run:
    def __init__(self, cluster, store):
        self.cluster, self.store = cluster, store
        self.faults, self.ends, self.is_over = [], 0, False
        self.rounds = Counter()
        self.acknowledged, self.saved_counts = set(), Counter()

    async def save(self, counter, run):
        """A restart may undo the bump before the checkpoint is taken, but none that was saved."""
        count, saved = await counter.bump(), self.saved_counts[run]
        if count <= saved:
            self.faults.append(f"a count went back to {count}, although {saved} had been saved")
        with contextlib.suppress(*STORE_ERRORS):
            self.acknowledged.add(sha1 := await asyncluster.checkpoint(counter))
            self.saved_counts[run] = (await self.store.get(sha1))["count"]

    async def keep_saving(self, counter):
        while not self.is_over:
            await without_hanging(self.cluster.folder, self.save(counter, "later"))
            await asyncio.sleep(0.2)

    async def keep_losing_actors(self):
        while not self.is_over:
            try:
                async with Tally.options(max_restarts=0)("mortal") as mortal:
                    while not self.is_over:
                        await without_hanging(self.cluster.folder, mortal.bump())
                        await asyncio.sleep(0.2)
            except asyncluster.ActorDiedError as error:
                self.ends += 1
                if not documented.is_listed(error):
                    self.faults.append(f"the docs do not list this: {error}")

    async def keep_calling_functions(self):
        async def one_round():
            assert [each[0] for each in await fill.map(range(8))] == list(range(8))
            first, second = fill.ref(1), fill.ref(2)
            assert await total(first, [second, asyncluster.put(await fill(4))]) == 7 << 13

        while not self.is_over:
            try:
                await without_hanging(self.cluster.folder, one_round())
                self.rounds["whole"] += 1
            except asyncluster.ValueLostError as error:
                self.rounds["lost"] += 1
                if "worker" not in str(error):
                    self.faults.append(f"a value was lost without its worker: {error}")
            await asyncio.sleep(0.2)

    async def keep_checking(self, actors):
        while not self.is_over:
            for actor in actors:
                assert (info := await asyncluster.info(actor)).state != "dead", info.cause
            await asyncio.sleep(2)

    async def keep_pruning(self, names):
        wanted = asyncio.Event()
        self.cluster.on_prune = wanted.set
        while await wanted.wait() and not self.is_over:
            wanted.clear()
            with contextlib.suppress(*STORE_ERRORS):
                await self.store.prune(random.choice(names), 0)

    async def check_store(self, names, states):
        for sha1 in self.acknowledged:
            if not await self.store.exists(sha1):
                self.faults.append(f"the checkpoint {sha1} is lost")
        for name, state in zip(names, states, strict=True):
            if (await self.store.get(name)).tolist() != state.tolist():
                self.faults.append(f"the newest checkpoint of {name} is not its state")
        self.faults += [f"{sha1} is damaged" for sha1 in await self.store.verify()]

    async def go(self, count, deduplicate):
        cluster, folder = self.cluster, self.cluster.folder
        async with Tally.options(name="archive")("earlier") as earlier:
            for _ in range(2):
                await self.save(earlier, "earlier")
        with local.hidden():  # so that their code is shipped, into the folders that are cleaned
            exact = Diary.options(checkpoint_every=1)
            diaries = await asyncluster.Group(
                exact.options(name=f"diary-{n}" if n % 2 else None)(deduplicate) for n in range(DIARIES)
            )
            archive = await Tally.options(name="archive", keep_checkpoints=10**6)("later")
            trainer = await Tally("training")
        infos = [await asyncluster.info(diary) for diary in diaries]
        names = [each.name or f"asyncluster/actors/{each.job_id}" for each in infos]
        (folder / "diaries").write_bytes(pickle.dumps(list(diaries)))
        for _ in range(CALLERS):
            cluster.start_caller()
        sidelines = asyncio.gather(
            trainer.train(str(folder / "stop")),
            self.keep_saving(archive),
            self.keep_losing_actors(),
            self.keep_calling_functions(),
            self.keep_pruning(names),
            self.keep_checking(diaries),
        )
        suffering = asyncio.ensure_future(cluster.suffer(count))
        (await asyncio.wait([suffering, sidelines], return_when=asyncio.FIRST_COMPLETED))[0].pop().result()
        self.is_over = True
        cluster.on_prune()
        (folder / "stop").touch()
        async with asyncio.timeout(HANG_SECONDS):
            await sidelines
            await asyncio.gather(*(asyncio.to_thread(each.communicate) for each in cluster.callers))
            states = await diaries.state_dict()
            restarts = sum([(await asyncluster.info(each)).restarts for each in (*diaries, archive, trainer)])
            await self.check_store(names, states)
        if any(caller.returncode for caller in cluster.callers):
            self.faults.append("a call hung, or a caller failed")
        outcomes = defaultdict(list)
        for index, batch in map(json.loads, (folder / "journal").read_text().splitlines()):
            outcomes[index] += batch
        for index, state in enumerate(states):
            self.faults += find_wrong_calls(state.tolist(), outcomes[index])
        kinds = ", ".join(f"{kind} {number}" for kind, number in sorted(cluster.dealt.items()))
        print(f"{cluster.dealt.total()} faults: {kinds}.")
        print(
            f"{sum(map(len, outcomes.values()))} calls, {len(self.acknowledged)} checkpoints on request, "
            f"{restarts} restarts, and {self.ends} ends of actors that may not restart. "
            f"{self.rounds.total()} rounds of functions, of which {self.rounds['lost']} lost a value. "
            f"The faults paused {cluster.pauses} times for a call that had waited {STALL_SECONDS} s."
        )


async def run(cluster, count, deduplicate):
    client = await connect()
    chaos = Run(cluster, client.store)
    try:
        await chaos.go(count, deduplicate)
    except Exception:
        await asyncio.to_thread(cluster.command("status").wait)
        with contextlib.suppress(asyncluster.NotConnectedError):
            for actor in (await asyncio.wait_for(client.status(), STALL_SECONDS)).actors:
                if actor.state in ("starting", "restarting"):
                    await asyncio.to_thread(cluster.command("stack", actor.job_id).wait)
        print((cluster.folder / "servers.log").read_text()[-8000:])
        raise
    await asyncluster.disconnect()
    return chaos.faults


def marked_processes():
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(MARK) == os.environ[MARK] and process.pid != os.getpid():
                found.append(process)
    return found


def stop(cluster):
    """Return what is wrong once the cluster has been stopped."""
    for worker in cluster.workers:  # one that has yet to join would not hear of a stop
        worker.terminate()
    cluster.command("stop")
    deadline = time.monotonic() + HANG_SECONDS
    while (left := marked_processes()) and time.monotonic() < deadline:
        time.sleep(0.2)
    faults = [f"a process is left: {process.cmdline()}" for process in left]
    text = (cluster.folder / "servers.log").read_text()
    if "Traceback" in text:
        faults.append(f"a server or a caller logged an exception:\n{text[text.index('Traceback') :][:3000]}")
    return faults


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--faults", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--no-deduplication", action="store_true", help="break the actors, to see the check fail"
    )
    parser.add_argument("--caller", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    logging.getLogger("asyncluster").setLevel(logging.ERROR)
    if arguments.caller:
        return asyncluster.run(call(Path(arguments.caller[0]), int(arguments.caller[1])))
    script = os.path.abspath(__file__)
    if MARK not in os.environ:
        isolated = ["unshare", "--map-root-user", "--net", "--mount", sys.executable, script, *sys.argv[1:]]
        os.chdir(os.path.dirname(script))
        os.execvpe("unshare", isolated, {**os.environ, MARK: secrets.token_hex()})
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(ASYNCLUSTER_ADDRESS=f"127.0.0.1:{PORT}", TMPDIR=folder)
        caller_command = sys.executable, script, "--caller", folder
        cluster = Cluster(Path(folder), random.Random(arguments.seed), caller_command)
        with contextlib.closing(cluster):
            faults = asyncluster.run(run(cluster, arguments.faults, not arguments.no_deduplication))
            faults += stop(cluster)
    print(*faults[:10] or ["Every call took effect exactly once, and no checkpoint was lost."], sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
