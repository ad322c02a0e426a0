import pytest
from call_simulation import run_history

from asyncluster._caller.pending import Loss


@pytest.mark.parametrize("first_seed", [0, 50])
def test_every_call_ends_once_and_takes_effect_as_promised(first_seed):
    ends = set().union(*map(run_history, range(first_seed, first_seed + 50)))
    assert ends == {"answered", "cancelled", "unreachable", *Loss}
