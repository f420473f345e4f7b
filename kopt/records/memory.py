"""The cap on a call's peak memory."""

from __future__ import annotations

import re

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def cap_in_bytes(cap: str | int, leanest_bytes: int) -> int:
    """A share is of the leanest baseline's peak. Raises `ValueError`."""
    found = re.fullmatch(r"(\d{1,18}(?:\.\d+)?|\.\d+) *(?:(%)|([kmg]i?)?b?)", str(cap).strip().lower())
    if not found or not float(found[1]):
        raise ValueError(f"{cap!r} is neither a size above zero, such as 2GiB or 500MB, nor a share, such as 60%")
    return int(float(found[1]) * (leanest_bytes / 100 if found[2] else _UNITS[found[3] or ""]))
