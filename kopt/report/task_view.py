"""What the page tells about one task, cut to a size that does not grow with the search."""

from __future__ import annotations

import difflib
import itertools
from dataclasses import dataclass

from kopt import wording
from kopt.records import Failure, Profile, Trial
from kopt.report import results
from kopt.report.charts import Chart, charts_of
from kopt.store import Audit, Payoff, Spend, TaskReader, TaskRecord

SAMPLED_TRIALS = 5000
LINEAGE_ENDS = 6  # steps shown at each end of a long lineage
MAX_PAYOFFS = 20
MAX_LINE = 240
MAX_COMPARED_LINES = 3000


@dataclass(frozen=True)
class Listing:
    lines: list[tuple[str, str]]  # a style ("add", "cut", "hunk" or ""), and the text
    omitted: int


@dataclass(frozen=True)
class TaskView:
    record: TaskRecord
    report: results.Document
    charts: list[Chart]
    lineage: list[Trial | int]  # from the seed on; a number stands for that many steps left out
    changes: Listing | None
    code: Listing | None
    origins: list[Payoff]
    llms: list[Payoff]
    spend_by_model: dict[str, Spend]
    examples: dict[str, Trial]  # the first failure of each cause
    failed_audits: list[Audit]
    profile: Profile | None


def view_of(reader: TaskReader, record: TaskRecord, max_lines: int) -> TaskView:
    sample = list(itertools.islice(reader.trials(), SAMPLED_TRIALS))
    # With no winner, the nearest miss is still worth seeing.
    number = record.winner and record.winner.trial
    shown = reader.trial(number) if number else next(iter(reader.top(1)), None)
    changes = code = None
    if shown and shown.candidate:
        code = _listing([("", line) for line in shown.candidate.source.splitlines()], max_lines)
        parent = reader.trial(shown.parents[0]).candidate if shown.parents else None
        changes = _listing(_diff(parent.source, shown.candidate.source), max_lines) if parent else None
    profiled = reader.profiled()
    return TaskView(
        record=record,
        report=results.task_report(reader, record),
        charts=charts_of(reader, record, sample),
        lineage=_lineage(reader, shown.number) if shown else [],
        changes=changes,
        code=code,
        origins=reader.payoffs("origin")[:MAX_PAYOFFS],
        llms=reader.payoffs("model")[:MAX_PAYOFFS],
        spend_by_model=reader.spend_by_model(),
        examples={str(t.failure.reason): t for t in reversed(sample) if t.failure and t.status == "rejected"},
        failed_audits=[audit for audit in reader.audits() if isinstance(audit.outcome, Failure)][-5:],
        profile=reader.profile(profiled[-1]) if profiled else None,
    )


def _lineage(reader: TaskReader, number: int) -> list[Trial | int]:
    newest: list[Trial] = []
    oldest: list[Trial] = []
    omitted = 0
    for trial in reader.lineage(number):
        (newest if len(newest) < LINEAGE_ENDS else oldest).append(trial)
        if len(oldest) > LINEAGE_ENDS:
            del oldest[0]
            omitted += 1
    return [*reversed(oldest), *([omitted] if omitted else []), *reversed(newest)]


def _diff(before: str, after: str) -> list[tuple[str, str]]:
    old, new = before.splitlines(), after.splitlines()
    if max(len(old), len(new)) > MAX_COMPARED_LINES:
        # Comparing takes quadratic time at worst, so start at the first change and stop in time.
        first = next((row for row, pair in enumerate(itertools.zip_longest(old, new)) if pair[0] != pair[1]), 0)
        start = max(first - 3, 0)
        old, new = old[start : start + MAX_COMPARED_LINES], new[start : start + MAX_COMPARED_LINES]
    styles = {"+": "add", "-": "cut", "@": "hunk"}
    lines = itertools.islice(difflib.unified_diff(old, new, lineterm=""), 2, None)
    return [(styles.get(line[:1], ""), line) for line in lines]


def _listing(lines: list[tuple[str, str]], limit: int) -> Listing:
    return Listing([(style, wording.shortened(text, MAX_LINE)) for style, text in lines[:limit]], len(lines[limit:]))
