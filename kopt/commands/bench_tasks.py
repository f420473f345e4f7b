"""`kopt bench --real TASK`: a search with no key, its trials a second, and where its time went."""

from __future__ import annotations

import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil

from kopt import wording
from kopt.api.session import run_tasks
from kopt.bench.timeline import Step, TaskTimes, Timeline, read_timeline
from kopt.commands.output import Document, say, table, warn
from kopt.config.load import load_settings
from kopt.config.settings import NO_LIBRARY
from kopt.source.tasks import load_tasks

_MILESTONES = ("searching", "first result", "all baselines", "search over", "ended")
_PARTS_SHOWN = 4


def bench_tasks(given: dict[str, Any], *, as_json: bool) -> int:
    """`given` holds settings. Returns the exit code."""
    exit_code, command_s = 0, None
    if len(given["tasks"]) == 1 and Path(given["tasks"][0], "campaign.db").exists():
        timeline = read_timeline(Path(given["tasks"][0]))
    else:
        chosen = {name: value for name, value in given.items() if value is not None}
        settings = load_settings(chosen | {"proposer": "builtin", "library": NO_LIBRARY}, None, as_flags=True)
        with tempfile.TemporaryDirectory(prefix="kopt-bench-") as folder:
            out = Path(given["out"] or folder).expanduser()
            result = run_tasks(load_tasks(settings.tasks, settings), settings, out)
            exit_code, command_s = result.exit_code, time.time() - psutil.Process().create_time()
            timeline = read_timeline(out)
        for record in result.tasks:
            if record.error:
                warn(f"kopt: {record.name}: {record.error}")
    if as_json:
        Document.print(asdict(timeline) | {"command_s": command_s, "exit_code": exit_code})
    else:
        say(_as_text(timeline, command_s))
    return exit_code


def _as_text(timeline: Timeline, command_s: float | None) -> str:
    whole = f"The run took {timeline.elapsed_s:.1f} s" + (f", and the command {command_s:.1f} s." if command_s else ".")
    rate = f"in {timeline.search_s:.1f} s of search: {timeline.trials_per_s:.2f} a second"
    counts = ("task", "trials", "a second", "rejected", "not compiled", "settings swept", *_MILESTONES)
    steps = ("step", "jobs", "median", "mean", "queued", "shared", "alone", "CPU", "largest parts")
    parts = [
        f"{wording.count(timeline.trials, 'trial')} {rate}. {whole}",
        "A trial is a whole candidate with its verdict. A swept setting is one kernel's time, and is no trial.\n"
        "The last five columns are seconds from the run's start.",
        table([counts, *map(_task_cells, timeline.tasks)], right=range(1, len(counts))),
        "Seconds a job. Of the mean, it queued for the device, shared it with other checks, or had it alone.",
        table([steps, *map(_step_cells, timeline.steps)], right=range(1, len(steps) - 1)),
    ]
    return "\n\n".join(parts)


def _task_cells(task: TaskTimes) -> tuple[str, ...]:
    counts = map(str, (task.rejected, task.failed_to_compile, task.settings_timed))
    marks = (f"{task.milestones_s[mark]:.1f}" if mark in task.milestones_s else "-" for mark in _MILESTONES)
    return task.task, str(task.trials), f"{task.trials_per_s:.2f}", *counts, *marks


def _step_cells(step: Step) -> tuple[str, ...]:
    seconds = (step.median_s, step.mean_s, step.queued_s, step.shared_s, step.alone_s, step.cpu_s)
    parts = [f"{name} {length_s:.2f}" for name, length_s in step.parts_s.items()][:_PARTS_SHOWN]
    return step.name, str(step.jobs), *(f"{each:.2f}" for each in seconds), ", ".join(parts)
