"""Runs a command under Linux's `perf`, and reads its counters and samples.

The caller runs `command(argv, folder)`, the command wraps what matters in `counting(folder)`, and the caller then
calls `read(folder, estimate)`.
"""

from __future__ import annotations

import contextlib
import os
import re
import select
import shutil
import subprocess
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from kopt.hw.profilers import flame_graph
from kopt.records import Profile

_EVENTS = ("cycles", "instructions", "cache-references", "cache-misses")
_TOOLS = ("record", "stat")
_SAMPLES_A_SECOND = 1999  # off the beat of anything periodic
_HOT_SPOTS = 10
_REPLY_S = 10.0
_READ_S = 60.0
_FRAME = re.compile(r"\s+[0-9a-f]+ (?P<symbol>.+) \((?P<file>[^()]*(?:\(deleted\))?)\)")


def unavailable() -> str | None:
    """Why `perf` cannot sample here, as a sentence for a profile's note; None if it can."""
    if shutil.which("perf") is None:
        return "perf is not installed, so there are no counters or hot spots."
    probe = _perf("stat", "-e", "cpu-clock:u", "true")
    if probe.returncode == 0:
        return None
    if "paranoid" in probe.stderr or "ermission" in probe.stderr:
        return "perf may not watch processes here; it needs kernel.perf_event_paranoid at 2 or below."
    return f"perf does not run here: {' '.join(probe.stderr.split())[:200]}"


def command(argv: Sequence[str], folder: Path) -> list[str]:
    """`argv` under perf, which starts paused. `folder` must be empty, and writable for the command."""
    switches = {}
    for tool in _TOOLS:
        pipes = _pipes(folder, tool)
        for pipe in pipes:
            os.mkfifo(pipe)
        switches[tool] = ("--delay=-1", f"--control=fifo:{pipes[0]},{pipes[1]}")
    return [
        *("perf", "record", *switches["record"], "--quiet", "--no-buildid", "--no-buildid-cache"),
        *("-e", "cpu-clock", "-F", str(_SAMPLES_A_SECOND), "-g", "-o", str(folder / "samples"), "--"),
        *("perf", "stat", *switches["stat"], "-x", ";", "-e", ",".join(("task-clock", *_EVENTS))),
        *("-o", str(folder / "counters"), "--", *argv),
    ]


@contextlib.contextmanager
def counting(folder: Path) -> Iterator[None]:
    """Lets perf count while the block runs. It is harmless in a process that `command` did not start."""
    _tell(folder, b"enable\n")
    try:
        yield
    finally:
        _tell(folder, b"disable\n")
    with contextlib.suppress(OSError):
        (folder / "finished").touch()  # perf reports success even for a command that a signal has ended


def read(folder: Path, estimate: Profile) -> Profile:
    """Adds what perf saw to an estimate. Symbols are looked up now, so the kernels' cache must still exist."""
    if not (folder / "finished").exists():
        return estimate.noting("The run under perf ended early.")
    counters = folder / "counters"
    totals = parse_counters(counters.read_text(errors="replace")) if counters.is_file() else {}
    script = _perf("script", "--force", "-i", str(folder / "samples"), "-F", "ip,sym,dso")
    stacks = parse_stacks(script.stdout)
    if not stacks and not totals:
        return estimate.noting("perf recorded nothing.")
    note = ""
    if len(totals) < 2:
        note = "The processor's counters for IPC and cache misses could not all be read, as in most virtual machines."
    if estimate.totals:
        note += " Bytes and FLOPs a second follow from times, against the ceilings measured on this machine."
    leaves: Counter[str] = Counter()
    for stack, count in stacks.items():
        leaves[stack[-1]] += count
    return replace(
        estimate,
        tool="perf",
        totals=estimate.totals | totals,
        hot_spots=tuple((symbol, count / stacks.total()) for symbol, count in leaves.most_common(_HOT_SPOTS)),
        flame_graph=flame_graph.render(stacks) if stacks else "",
        note=note.strip(),
    )


def parse_counters(text: str) -> dict[str, float]:
    """Reads `perf stat -x ';'`. A processor with two kinds of core reports each event once for each kind."""
    counts: dict[str, float] = dict.fromkeys(_EVENTS, 0.0)
    for count, event in re.findall(r"^(\d+);[^;]*;(?:\w+/)?([a-z-]+)", text, re.MULTILINE):
        if event in counts:
            counts[event] += int(count)
    totals = {}
    if counts["cycles"] and counts["instructions"]:
        totals["ipc"] = counts["instructions"] / counts["cycles"]
    if counts["cache-references"]:
        totals["cache_miss_pct"] = 100 * counts["cache-misses"] / counts["cache-references"]
    return totals


def parse_stacks(text: str) -> Counter[tuple[str, ...]]:
    """Counts the call stacks that `perf script` prints, outermost frame first."""
    stacks: Counter[tuple[str, ...]] = Counter()
    for sample in text.split("\n\n"):
        frames = [match for line in sample.splitlines() if (match := _FRAME.fullmatch(line.rstrip()))]
        names = [_frame_name(frame["symbol"], frame["file"]) for frame in frames]
        if names:
            # Walking through code without frame pointers yields callers that belong to no file.
            callers = [name for name in names[:0:-1] if name != "[unknown]"]
            stacks[*callers, names[0]] += 1
    return stacks


def _frame_name(symbol: str, file: str) -> str:
    return symbol if symbol != "[unknown]" else f"[{Path(file).name.strip('[]')}]"


def _pipes(folder: Path, tool: str) -> tuple[Path, Path]:
    return folder / f"{tool}.control", folder / f"{tool}.reply"


def _tell(folder: Path, order: bytes) -> None:
    for tool in _TOOLS:
        control, reply = _pipes(folder, tool)
        # Without a reader, as when perf has died, a pipe fails to open instead of blocking.
        with (
            contextlib.suppress(OSError),
            open(os.open(reply, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as replies,
            open(os.open(control, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as orders,
        ):
            orders.write(order)
            if select.select([replies], [], [], _REPLY_S)[0]:
                replies.read(64)


def _perf(*arguments: str) -> subprocess.CompletedProcess[str]:
    argv = ["perf", *arguments]
    # Symbols come from this machine alone.
    env = {**os.environ, "LC_ALL": "C", "DEBUGINFOD_URLS": ""}
    try:
        return subprocess.run(argv, capture_output=True, text=True, errors="replace", env=env, timeout=_READ_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(argv, 1, "", str(error))
