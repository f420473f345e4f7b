"""A run's progress on stderr: a live table on a terminal, and plain lines elsewhere."""

from __future__ import annotations

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TextIO

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from kopt import wording
from kopt.records import Measurement
from kopt.report.results import over_reference
from kopt.store import Loads, Spend

if TYPE_CHECKING:
    from kopt.engine.campaign.progress import Progress, TaskProgress

HEARTBEAT_S = 30
NEWS_INTERVAL_S = 2
STATUS_STYLES = {"searching": "cyan", "auditing": "cyan", "done": "green", "failed": "red", "unfit": "red"}
ATTENTION = ("searching", "auditing", "waiting")  # the order in which tasks keep their rows on a small screen


def describe_loads(loads: Loads) -> str:
    return ", ".join(f"{pool} {share:.0%}" for pool, share in loads.pools.items()) + " busy"


def describe_spend(spend: Spend) -> str:
    requests, tokens = wording.count(spend.calls, "request"), wording.count(spend.tokens, "token")
    return f"{requests}, {tokens}, {wording.dollars(spend.cost_usd)}"


def _standing(task: TaskProgress) -> tuple[str, str, str] | None:
    """The best latency, and its speed-ups over the strongest baseline and over eager: the search's until it is done."""
    if task.winner and task.status == "done":
        audit = task.winner.audit
        eager = over_reference(audit.speedup) if audit and not audit.disturbed else None
        return wording.latency(audit.latency_ms if audit else None), wording.brief(audit), wording.ratio(eager)
    if not task.best_latency_ms:
        return None
    if not task.baselines_ms:
        return wording.latency(task.best_latency_ms), "", ""
    speedup = Measurement(task.best_latency_ms, baselines_ms=task.baselines_ms).speedup
    return (
        wording.latency(task.best_latency_ms),
        wording.ratio(speedup["strongest"]),
        wording.ratio(over_reference(speedup)),
    )


def _status(task: TaskProgress) -> str:
    phase = f"{task.phase}, {wording.duration(task.phase_s)}" if task.phase_s >= 1 else task.phase
    if task.status == "waiting":
        return phase or "setting up"
    return f"{task.status} ({phase})" if phase else task.status


def _footer(progress: Progress) -> list[str]:
    loads = progress.loads
    lines = [f"{describe_loads(loads)}; {loads.trials_per_s:.1f} trials a second"] if loads.pools else []
    if progress.spend.calls or loads.requests_in_flight:
        lines.append(f"LLM: {describe_spend(progress.spend)}; {loads.requests_in_flight} in flight")
    return lines


class PlainLines:
    """Says what has changed, and something every half minute."""

    def __init__(self, stream: TextIO) -> None:
        self._stream: TextIO | None = stream
        self._told: dict[str, tuple[str, float | None, float]] = {}  # a task's status and best, and when
        self._phases: dict[str, str] = {}  # the last that was told of
        self._timed: set[str] = set()  # the tasks whose baselines were told of
        self._beat_s = 0.0

    def __call__(self, progress: Progress) -> None:
        lines = list(progress.notices)
        beat = progress.elapsed_s - self._beat_s >= HEARTBEAT_S
        for task in progress.tasks:
            status, best, when = self._told.get(task.name, ("waiting" if len(progress.tasks) > 1 else "", None, 0.0))
            if task.name not in self._timed and task.status in ("searching", "auditing") and task.baselines_ms:
                self._timed.add(task.name)
                times = ", ".join(f"{name} {wording.latency(ms)}" for name, ms in task.baselines_ms.items())
                lines.append(f"{task.name}: baselines: {times}")
            news = best != task.best_latency_ms and progress.elapsed_s - when >= NEWS_INTERVAL_S
            # A queue of a hundred tasks is no news, and nor is a phase that is over at once.
            is_setting_up = task.phase_s >= NEWS_INTERVAL_S and not task.is_queued
            if is_setting_up and self._phases.get(task.name) != task.phase:
                self._phases[task.name], news = task.phase, True
            if status != task.status or news or (beat and (task.status == "searching" or is_setting_up)):
                self._told[task.name] = task.status, task.best_latency_ms, progress.elapsed_s
                lines.append(self._line(task))
        if beat:
            self._beat_s = progress.elapsed_s
            lines += filter(None, ["; ".join(_footer(progress))])
        for line in lines:
            self._write(f"[{progress.elapsed_s:5.0f} s] {wording.printable(line)}")

    def _line(self, task: TaskProgress) -> str:
        parts = [_status(task)]
        if standing := _standing(task):
            if task.status == "done":
                parts.append(f"{standing[0]}, against the strongest baseline {standing[1]}")
            else:
                parts.append(f"best {standing[0]}" + f" ({standing[1]} the strongest baseline)" * bool(standing[1]))
        parts += [wording.count(task.trials.total, "trial")] if task.trials.total else []
        parts += [f"{wording.duration(task.time_left_s)} left"] if task.time_left_s is not None else []
        return f"{task.name}: {', '.join(parts)}"

    def _write(self, line: str) -> None:
        try:
            if self._stream:
                print(line, file=self._stream, flush=True)
        except OSError:
            self._stream = None  # a closed pipe must not end a search that may run for days


def live_view(progress: Progress, height: int) -> Group:
    def attention(task: TaskProgress) -> int:
        return ATTENTION.index(task.status) if task.status in ATTENTION else len(ATTENTION)

    room = max(height - 6, 1)
    shown, hidden = list(progress.tasks), []
    if len(shown) > room:
        ranked = sorted(shown, key=attention)
        shown, hidden = ranked[:room], ranked[room:]
    paying = bool(progress.spend.calls)

    table = Table(box=None, header_style="dim", pad_edge=False, padding=(0, 1))
    table.add_column("task", overflow="ellipsis", no_wrap=True, max_width=32)
    table.add_column("status", no_wrap=True)
    for title in ("best", "vs strongest", "vs eager", "trials", *(["spend"] if paying else []), "left"):
        table.add_column(title, justify="right", no_wrap=True)
    for task in shown:
        ms, over_strongest, over_eager = _standing(task) or ("-", "-", "-")
        cost = task.spend.cost_usd
        table.add_row(
            Text(wording.printable(task.name)),
            Text(_status(task), STATUS_STYLES.get(task.status, "yellow")),
            ms,
            Text(over_strongest, "bold green" if task.winner and task.winner.is_gain else ""),
            over_eager,
            f"{task.trials.total:,}",
            *([f"{task.spend.tokens:,} tok" if cost is None else wording.dollars(cost)] if paying else []),
            "-" if task.time_left_s is None else wording.duration(task.time_left_s),
        )
    pools, *spend = _footer(progress) or ["setting up"]
    lines = [Text(line, "dim") for line in (f"{wording.duration(progress.elapsed_s)}: {pools}", *spend)]
    if hidden:
        counts = Counter(task.status for task in hidden)
        lines.insert(0, Text("and " + ", ".join(f"{count} {status}" for status, count in counts.items()), "dim"))
    return Group(table, *lines)


@contextlib.contextmanager
def show_progress() -> Iterator[Callable[[Progress], None]]:
    console = Console(stderr=True, force_jupyter=False)
    if not sys.stderr.isatty() or console.is_dumb_terminal:
        yield PlainLines(sys.stderr)
        return
    live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False)

    def show(progress: Progress) -> None:
        with contextlib.suppress(OSError):  # the terminal may have gone away
            for notice in progress.notices:
                console.print(Text(wording.printable(notice)), soft_wrap=True)
            live.update(live_view(progress, console.height), refresh=True)

    live.start()
    try:
        yield show
    finally:
        with contextlib.suppress(OSError):
            live.stop()
