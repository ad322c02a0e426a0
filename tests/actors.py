"""Actors for the tests. Jobs import this module, so it stays light."""

import asyncio
import os
import time

import asyncluster
from asyncluster import sync


def wait_for_file(path):
    while not os.path.exists(path):
        time.sleep(0.005)


@asyncluster.remote_class
class Probe:
    kind = "probe"

    def __init__(self, value=None):
        self.value = value
        self.notes = []

    def add_one(self, value):
        return value + 1

    def echo(self, value):
        return value

    def pid(self):
        return os.getpid()

    def note(self, entry, ballast=None):
        self.notes.append(entry)
        return len(self.notes)

    def run(self, function, *args, **kwargs):
        return function(*args, **kwargs)

    def run_on_self(self, function, *args):
        return function(self, *args)

    async def run_async(self, function, *args):
        return await function(self, *args)

    async def note_async(self, entry):
        self.notes.append(entry)
        await asyncio.sleep(0)

    def hold(self, gate):
        """Say that it has begun, then block until the gate is opened."""
        gate.mark_reached()
        wait_for_file(gate.opened)
        self.notes.append("held")
        return "released"

    def count_to(self, end):
        yield from range(end)

    def fail(self, error):
        raise error

    @property
    def doubled(self):
        return self.value * 2

    def __call__(self, *args):
        return ("called", *args)


BlockingProbe = sync.wrap(Probe)
FutureProbe = sync.wrap(Probe, wait=False)


class Gate:
    """Lets a test know that a method is running, and decide when it goes on."""

    def __init__(self, folder, name="gate"):
        self.reached_path = os.path.join(folder, f"{name}-reached")
        self.opened = os.path.join(folder, f"{name}-opened")

    def mark_reached(self):
        open(self.reached_path, "w").close()

    def is_reached(self):
        return os.path.exists(self.reached_path)

    def is_open(self):
        return os.path.exists(self.opened)

    def open(self):
        open(self.opened, "w").close()
