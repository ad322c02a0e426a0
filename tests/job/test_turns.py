import random
from collections import deque

import pytest

from asyncluster._job.turns import Turns


@pytest.mark.parametrize("seed", range(30))
def test_members_start_several_callers_calls_in_one_order(seed):
    rng, size, callers = random.Random(seed), 3, "abc"
    turns, started = [Turns() for _ in range(size)], [[] for _ in range(size)]
    queued = [{caller: deque(range(1, 21)) for caller in callers} for _ in range(size)]
    inboxes, reached = [deque() for _ in range(size)], None
    for _ in range(20_000):
        rank, caller, roll = rng.randrange(size), rng.choice(callers), rng.random()
        if roll < 0.7 and turns[rank].is_save_due:
            started[rank].append(turns[rank].saved() or "save")
        elif roll < 0.7 and queued[rank][caller] and turns[rank].start(caller, queued[rank][caller][0]):
            started[rank].append((caller, queued[rank][caller].popleft()))
        elif 0.7 < roll < 0.95 and inboxes[rank]:
            if turn := inboxes[rank].popleft():
                turns[rank].pass_on(*turn[:2], saves=turn[2])
            else:
                reached.append(turns[rank].freeze())
        elif roll > 0.95 and (reached is None or len(reached) == size):
            news, reached = (
                ((), []) if reached is None else ((max(reached), caller, rng.random() < 0.2), None)
            )
            for inbox in inboxes:
                inbox.append(news)
    longest = max(started, key=len)
    assert all(each == longest[: len(each)] for each in started)
    assert "save" in longest and not any(queue for each in queued for queue in each.values())
