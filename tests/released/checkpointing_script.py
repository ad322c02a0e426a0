"""`write FOLDER` checkpoints an actor whose state has every kind of thing that a pickle names us for.

`read FOLDER` restores it, and checks each part. The first release wrote checkpoints-1/ with this.
"""

import dataclasses
import enum
import functools
import os
import sys

import numpy as np
from checkpointed_project import Counter, Legacy, square

import asyncluster
from asyncluster import sync
from asyncluster.compat import parl, wgit


@dataclasses.dataclass
class Settings:
    rate: float
    layers: tuple


class Mode(enum.Enum):
    TRAIN = 1
    TEST = 2


class Diverged(Exception):
    pass


def code_by_value():
    """Stored bytecode runs only on the Python that wrote it."""

    class Local:
        def answer(self):
            return 42

    @functools.singledispatch
    def describe(value):
        return "thing"

    describe.register(str, lambda value: "text")
    return {
        "instance": Local(),
        "dispatcher": describe,
        "lambda": lambda number: number + 1,
    }


@sync.remote_class(n_cpu=0, max_restarts=1, checkpoint_every=1000, retry_calls=True)
class Trainer:
    def __init__(self):
        self.child = sync.wrap(Counter)(10)
        self.team = sync.Group(Counter(number) for number in (1, 2))
        self.step = 0

    def fill(self, stranger, folder):
        self.step, self.me, self.method = 7, self, self.get_step
        self.stranger, self.faces = stranger, [sync.unwrap(stranger), sync.wrap(stranger, wait=False)]
        self.decorated = Counter.options(n_cpu=0, env={"A": "b"}, max_restarts=2)
        self.settings, self.mode, self.error = Settings(0.5, (64, 64)), Mode.TEST, Diverged("nan")
        self.cached, self.partial, self.weights = square, functools.partial(square, 4), np.arange(2000.0)
        self.client, self.add_all, self.function = sync.connect(), sync.wrap(self.team).add, sync.kill
        self.stores = [asyncluster.SHA1Store(folder), sync.SHA1Store(folder)]

    def keep_code(self):
        self.kept = {**code_by_value(), "bound": sync.wrap(self.team[0]).add, "sent": self.team[1].add}

    def get_step(self):
        return self.step

    def check(self):
        assert self.me is self and self.method.__self__ is self and self.method() == 7
        assert self.child.add(1) == 11 and sync.wrap(self.team).add(1) == [2, 3]
        assert self.faces == [self.stranger] * 2 and repr(self.stranger).startswith("<actor Counter")
        assert self.faces[0] is sync.unwrap(self.stranger) and self.stranger is sync.wrap(self.stranger)
        assert sync.wrap(self.decorated)(5).add(1) == 6
        assert asyncluster.original(self.decorated) is asyncluster.original(Counter)
        assert (self.settings, self.mode) == (Settings(0.5, (64, 64)), Mode.TEST)
        assert type(self.error) is Diverged and self.error.args == ("nan",)
        assert self.cached is square and self.partial() == 16 and self.weights.sum() == 1999000
        assert self.client.address and self.add_all(0) == [2, 3] and self.function is sync.kill
        assert [type(store) for store in self.stores] == [asyncluster.SHA1Store, sync.SHA1Store]
        assert all("checkpointed" in repr(store) for store in self.stores)

    def check_code(self):
        assert (self.kept["dispatcher"](""), self.kept["lambda"](1)) == ("text", 2)
        assert self.kept["bound"](1) == 2 and self.kept["sent"](1).result() == 3
        assert self.kept["instance"].answer() == 42


def write(store, folder):
    os.mkdir(folder)
    stranger = sync.wrap(Counter)()
    with Trainer.options(name="trainer")() as trainer:
        trainer.fill(stranger, folder)
    with Trainer.options(name="code")() as trainer:
        trainer.keep_code()
    parl.connect(sync.connect().address)
    status = sync.connect().status()
    values = {
        "script class": Trainer,
        "legacy class": Legacy,
        "legacy actor": Legacy(),
        "monitor": parl.ClusterMonitor(sync.connect().address).get_data(),
        "legacy client": parl.get_global_client(),
        "legacy method": Legacy().double,
        "group": sync.Group([stranger]),
        "map": sync.Group([stranger]).add.map([1]),
        "status": status,
        "usage": store.usage(),
        "stat": store.stat("trainer"),
        "wgit": wgit.SHA1_Store(folder, init=True),
        "errors": [asyncluster.ActorDiedError("gone", job_id="1"), parl.exceptions.RemoteError("f", "text")],
    }
    store.add(values, name="values", allow_pickle=True)


def read(store, folder):
    Trainer.options(restore="trainer")().check()
    Trainer.options(restore="code")().check_code()
    parl.connect(sync.connect().address)
    values = store.get("values", allow_pickle=True)
    assert values["legacy class"]().double(2) == 4 and isinstance(values["legacy actor"], Legacy)
    assert values["script class"]().step == 0
    assert len(values["group"]) == 1 and values["status"].total_cpus == 4
    assert values["usage"].stored > 0 and values["stat"].names == ("trainer",)
    assert values["errors"][0].job_id == "1" and "text" in str(values["errors"][1])
    assert values["monitor"]["total_cpus"] == 4
    assert values["legacy client"].client_id and callable(values["legacy method"])
    assert "map of add" in repr(values["map"])
    assert type(values["wgit"]) is wgit.SHA1_Store
    print("restored")


if __name__ == "__main__":
    os.environ["ASYNCLUSTER_TOKEN"] = "not a secret"
    with sync.connect(cpu_num=4, store=os.path.abspath(sys.argv[2])) as client:
        {"write": write, "read": read}[sys.argv[1]](client.store, os.path.abspath("checkpointed"))
