"""The actors of the chaos run."""

import array
import os
import random
import signal
import time

import numpy as np

import asyncluster

durable = asyncluster.remote_class(n_cpu=0.25, max_restarts=-1, retry_calls=True)


@asyncluster.remote_function(n_cpu=0.25, retries=-1)
def fill(number):
    return np.full(1 << 13, number)


@asyncluster.remote_function(n_cpu=0.25, retries=-1)
async def total(first, others):
    return int(first.sum() + sum([(await ref).sum() for ref in others]))


@durable
class Diary:
    """Appends each call's id to its state."""

    def __init__(self, deduplicate):
        from asyncluster._job.checkpoints import Checkpoints
        from asyncluster._job.durability import Durability

        self.ids, commit = array.array("q"), Checkpoints._commit

        async def commit_and_sometimes_die(*args):
            """The worst moment, between a commit and its replies, is too short to hit from outside."""
            outcome = await commit(*args)
            if isinstance(outcome, str) and random.random() < 0.01:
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


@durable
class Tally:
    def __init__(self, run):
        self.run, self.count = run, 0

    def bump(self):
        self.count += 1
        return self.count

    def train(self, stop_file):
        while not os.path.exists(stop_file):
            self.bump()
            asyncluster.checkpoint_here()
            time.sleep(0.1)
        return self.count
