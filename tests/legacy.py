"""A cluster and an actor, set up as an xparl script would."""

import contextlib
import os
import threading
import time
from pathlib import Path

from asyncluster.compat import parl


@contextlib.contextmanager
def running(cpu_num, *, connect=True, master_options=None, **worker_options):
    master = parl.Master(port=0, **master_options or {})
    thread = threading.Thread(target=master.run)
    thread.start()
    master.address = f"localhost:{master.port}"
    with contextlib.ExitStack() as teardown:
        teardown.callback(thread.join)
        teardown.callback(master.exit)
        master.worker = parl.Worker(master.address, cpu_num, **worker_options)
        teardown.callback(master.worker.exit)
        teardown.callback(parl.disconnect)
        if connect:
            parl.connect(master.address)
        yield master


def wait_for_file(path):
    while not os.path.exists(path):
        time.sleep(0.005)


class Unbuildable:
    def __reduce__(self):
        return int, ("not a number",)


class Plain:
    kind = "plain"

    def __init__(self, value=0, *, fail=False, gate=None, **attributes):
        if gate:
            wait_for_file(gate)
        if fail:
            raise ValueError("no such level")
        self.value = value
        self._hidden = [1]
        vars(self).update(attributes)

    def add_one(self, value):
        return value + 1

    def echo(self, /, *args, **kwargs):
        return args, kwargs

    def run(self, function, *args):
        return function(self, *args)

    def pid(self):
        return os.getpid()

    def wait_for(self, path):
        wait_for_file(path)
        self.value = "done"
        return "opened"

    def divide(self):
        return 1 / 0

    def grow(self, mebibytes):
        self.ballast = b"x" * (mebibytes << 20)
        return self.ballast

    @property
    def doubled(self):
        return 2 * self.value


@parl.remote_class
class Actor(Plain):
    pass


@parl.remote_class(wait=False)
class Eager(Plain):
    pass


@parl.remote_class
class Outer:
    def inner(self):
        local = Actor(5)
        return os.environ["XPARL"], type(local) is Actor is Actor._original, local.pid() == os.getpid()


@parl.remote_class
class Talker:
    def __init__(self, number):
        self.number = number
        print(f"built {number}")

    def talk(self):
        print(f"said {self.number}")


def listing(_):
    return sorted(str(path) for path in Path().rglob("*") if path.suffix != ".py")
