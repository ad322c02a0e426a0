"""Sizes as people write them."""

import re
from typing import Any

from asyncluster._runtime import checks

_UNITS = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("i", 1024), ("", 1024))
}


def parse_size(name: str, value: Any, unit: int = 1) -> int:
    """Read a number of ``unit``, or a string such as "2GiB"."""
    if isinstance(value, str):
        match = re.fullmatch(r"\s*([0-9]+(?:\.[0-9]*)?|\.[0-9]+)\s*([a-z]*)\s*", value.lower())
        if not match or (match[2] and match[2] not in _UNITS):
            raise ValueError(f"{name} must be a size such as '512MiB' or '2GB', not {value!r}")
        value, unit = float(match[1]), _UNITS.get(match[2], unit)
    size = int(checks.amount(name, value) * unit)
    if not 0 < size < 1 << 63:
        raise ValueError(f"{name} must be more than 0 and less than 8 EiB, not {size} bytes")
    return size
