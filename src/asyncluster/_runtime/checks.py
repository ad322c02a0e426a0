"""Checks of the options that users pass, with errors that say what would do."""

import datetime
import math
import numbers
from collections.abc import Collection, Mapping
from typing import Any

MAX_OPTION_ITEMS = 200_000
MAX_OPTION_CHARACTERS = 7_000_000  # of up to four bytes each
_MAX_AMOUNT = 1e12


def amount(name: str, value: Any) -> float:
    """Return ``value``, a finite number that is not negative."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not (math.isfinite(value) and 0 <= float(value) <= _MAX_AMOUNT):
        raise ValueError(f"{name} must be a number from 0 to {_MAX_AMOUNT:g}, not {value!r}")
    return float(value)


def seconds(name: str, value: Any) -> float | None:
    """Return a time to wait, or None for no limit. A deadline that has passed is no error."""
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    if value is None or value == math.inf:
        return None
    return 0.0 if isinstance(value, int | float) and value < 0 else amount(name, value)


def timeout(name: str, value: Any) -> float | None:
    """Return how long a call may run, or None for no limit."""
    if (limit := seconds(name, value)) == 0:
        raise ValueError(f"{name} must be more than 0 seconds, or None for no limit, not {value!r}")
    return limit


def master_timeout(value: Any) -> float | None:
    """Return the seconds, or None for the master's own setting. Infinity becomes a very long time."""
    if value is None:
        return None
    limit = seconds("master_timeout", value)
    return _MAX_AMOUNT if limit is None else limit


def count(name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if not minimum <= int(value) < 1 << 63:
        raise ValueError(f"{name} must be at least {minimum} and below 2**63, not {value!r}")
    return int(value)


def size(name: str, texts: Collection[str]) -> None:
    """Refuse an option that would not fit in a message, and so cost this process its connection."""
    if len(texts) > MAX_OPTION_ITEMS or sum(map(len, texts)) > MAX_OPTION_CHARACTERS:
        raise ValueError(
            f"{name} may hold {MAX_OPTION_ITEMS:,} strings and {MAX_OPTION_CHARACTERS:,} characters in all; "
            "pass large data as an argument"
        )


def resources(value: Any) -> dict[str, float]:
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(name, str) and name for name in value):
        raise TypeError(f"resources must map names to amounts, as in {{'licence': 1}}, not {value!r}")
    size("resources", value)
    for name in value:
        if name.upper() in ("CPU", "GPU"):
            raise ValueError(
                f"{name!r} is not a custom resource; "
                "use n_cpu and n_gpu on actors, and cpu_num and gpus on workers"
            )
    return {str(name): amount(f"resources[{name!r}]", each) for name, each in value.items()}
