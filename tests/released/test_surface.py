from pathlib import Path

from surface import surface

RECORDED = set(Path(__file__).with_name("surface.txt").read_text().splitlines())


def test_nothing_public_has_been_dropped_or_changed():
    """Programs that were written against a release rely on every line. None is ever taken out."""
    assert sorted(RECORDED - surface()) == []


def test_all_that_is_public_has_been_recorded():
    """Add the lines that this lists to surface.txt."""
    assert sorted(surface() - RECORDED) == []
