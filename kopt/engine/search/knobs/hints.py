"""What a run of the original showed about its knobs. It travels with every variant, as the file's last line."""

from __future__ import annotations

import re
from collections.abc import Mapping

Hints = Mapping[str, int | None]  # by knob: the value that an expression had, or None for one that moves no launch

_LEAD = "# Knobs as they ran: "
_UNUSED = "unused"


def hints_in(source: str) -> Hints:
    _, found, line = source.rpartition(f"\n{_LEAD}")
    pairs = re.findall(rf"([^\s=]+)=(\d+|{_UNUSED})", line.partition("\n")[0]) if found else ()
    return {knob: None if value == _UNUSED else int(value) for knob, value in pairs}


def with_hints(source: str, hints: Hints) -> str:
    listed = " ".join(f"{knob}={_UNUSED if value is None else value}" for knob, value in sorted(hints.items()))
    return f"{source.rstrip()}\n\n\n{_LEAD}{listed}\n" if hints else source
