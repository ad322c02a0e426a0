from collections import Counter

import call_simulation
import pytest
from simulation import simulate

from asyncluster._caller.pending import Loss


@pytest.mark.timeout(600)
@pytest.mark.parametrize("first", range(1000, 11_000, 2500))
def test_the_scheduler_keeps_its_invariants(first):
    seen = sum(map(simulate, range(first, first + 2500)), Counter())
    assert min(seen[kind] for kind in ("Restarting", "Holding", "Claim", "Forget", "Goodbye")) > 1000


@pytest.mark.timeout(300)
def test_thousands_of_histories_of_calls():
    assert len(set().union(*map(call_simulation.run_history, range(100, 3100)))) == 3 + len(Loss)
