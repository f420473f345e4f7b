"""Says what a worker died of, from the dump that Python leaves in its log."""

from __future__ import annotations

import re
import signal
import sys
from contextlib import suppress
from pathlib import Path

import kopt

_NOT_THE_USERS = (sys.prefix, sys.base_prefix, str(Path(kopt.__file__).parent), "<")


def crash_in(log: Path) -> str | None:
    """Such as "Segmentation fault (SIGSEGV), at line 14 (`kernel[grid](x)`)". None if the log holds no dump."""
    with suppress(OSError):
        text = log.read_text(errors="replace")
        _, found, dump = text.rpartition("Fatal Python error: ")
        if found:
            cause = dump.partition("\n")[0]
            named = (each.name for each in signal.Signals if _words(signal.strsignal(each)) == _words(cause))
            return cause + "".join(f" ({name})" for name in named) + _place_in(dump)
        _, found, dump = text.rpartition("Stack (most recent call first):")  # as the limit on a kernel's time leaves it
        if found:
            return "Killed in a kernel that does not finish" + _place_in(dump)
    return None


def _words(text: str | None) -> str:
    return (text or "").replace("-", " ").lower()


def _place_in(dump: str) -> str:
    for file, number in re.findall(r'File "(.*)", line (\d+) in ', dump):
        if not file.startswith(_NOT_THE_USERS):
            text = Path(file).read_text(errors="replace").split("\n")[int(number) - 1].strip()
            where = "" if Path(file).name.startswith("kopt_task") else f" of {file}"
            return f", at line {number}{where} (`{text[:200]}`)"
    return ""
