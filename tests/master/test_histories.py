from collections import Counter

from simulation import simulate


def test_seeded_histories_with_crashes_partitions_and_new_masters_keep_the_invariants():
    """tests/system runs 10,000 more."""
    seen = sum(map(simulate, range(200)), Counter())
    rarer = "Saved", "Ping", "Redirect", "Reclaim", "discarded", "taken back"
    assert min(seen[kind] for kind in (*rarer, "whole gang", "restarted gang", "in a slot")) > 10
