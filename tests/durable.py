"""Actors that keep their state, and a cluster of real processes to lose."""

import contextlib
import os
import signal
import socket

from actors import wait_for_file
from support import master_process, soon, worker_process

import asyncluster


@asyncluster.remote_class(max_restarts=-1)
class Diary:
    def __init__(self, *entries):
        self.entries = list(entries)

    def write(self, entry):
        self.entries.append(entry)
        return len(self.entries)

    def write_and_hold(self, entry, gate):
        self.entries.append(entry)
        gate.mark_reached()
        wait_for_file(gate.opened)
        return len(self.entries)

    def crash(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def run(self, function, *args):
        return function(self, *args)

    def read(self):
        yield from self.entries


ExactDiary = Diary.options(checkpoint_every=1, retry_calls=True)


async def reach(actor, **fields):
    """Wait until `info` has these fields, and return it."""

    async def reached():
        info = await asyncluster.info(actor)
        return all(getattr(info, name) == value for name, value in fields.items()) and info

    return await soon(reached)


async def crash(actor, number=signal.SIGKILL):
    """Kill the actor's process, and wait until it is back."""
    info = await reach(actor, state="alive")
    os.kill(info.pid, number)
    return await reach(actor, state="alive", restarts=info.restarts + 1)


class Processes(contextlib.ExitStack):
    """A master with a store, which can be started again at its address, and workers."""

    def __init__(self, folder, *flags):
        super().__init__()
        self._flags = ("--store", folder / "store", *flags)
        # Bound but not listening: the port stays ours while no master has it.
        reservation = self.enter_context(socket.socket())
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        self._port = reservation.getsockname()[1]
        self.address = f"127.0.0.1:{self._port}"

    def start_master(self):
        self.master = self.enter_context(master_process(*self._flags, port=self._port))

    def kill_master(self):
        self.master.kill()
        self.master.wait()

    def start_worker(self, *flags, cpus=2, **options):
        return self.enter_context(worker_process(self.address, "--cpu-num", cpus, *flags, **options))
