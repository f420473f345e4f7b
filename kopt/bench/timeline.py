"""Where a run's time went, from its kopt.log: each task's trials and milestones, and each kind of step's seconds."""

from __future__ import annotations

import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from kopt.errors import InputError
from kopt.records import Reason

Event = dict[str, Any]

_STEPS = {
    "Preload": "import the libraries",
    "Survey": "load the task",
    "Prepare": "check the task",
    "TryShape": "try a shape",
    "TimeBaselines": "build and time baselines",
    "CompileBaselines": "build late baselines",
    "MakeSeeds": "make {plan} seeds",
    "Start": "start a runner",
    "Sweep": "sweep",
}
_JUDGED = {"source": "judge a new source", "variant": "judge a knob variant", "audit": "audit"}


@dataclass(frozen=True)
class TaskTimes:
    task: str
    trials: int
    rejected: int
    failed_to_compile: int
    settings_timed: int  # by sweeps, of single kernels; they are no trials
    search_s: float
    trials_per_s: float
    set_up_s: dict[str, float]  # by phase
    milestones_s: dict[str, float]  # from the run's start


@dataclass(frozen=True)
class Step:
    """All times but the median are means over its jobs."""

    name: str
    jobs: int
    median_s: float
    mean_s: float
    queued_s: float  # for the device, or its memory
    shared_s: float  # on the device, beside other checks
    alone_s: float  # with the device to itself
    cpu_s: float
    parts_s: dict[str, float]  # a compile's dry run, or the commands that a candidate's process obeyed


@dataclass(frozen=True)
class Timeline:
    elapsed_s: float
    search_s: float  # in which some task was searching
    trials: int
    trials_per_s: float
    tasks: tuple[TaskTimes, ...]
    steps: tuple[Step, ...]


def read_timeline(out: Path) -> Timeline:
    """Of the campaign's latest run."""
    events = _latest_run(out / "kopt.log")
    by_task, by_step = defaultdict[str, list[Event]](list), defaultdict[str, list[Event]](list)
    for event in events:
        by_task[event.get("task", "")].append(event)
        if event["event"] == "job":
            by_step[_step_of(event)].append(event)
    tasks = tuple(_task_times(name, own) for name, own in by_task.items() if name)
    search_s, reached_s = 0.0, 0.0
    for start_s, length_s in sorted((task.milestones_s.get("searching", 0.0), task.search_s) for task in tasks):
        search_s += max(0.0, start_s + length_s - max(start_s, reached_s))
        reached_s = max(reached_s, start_s + length_s)
    trials, steps = sum(task.trials for task in tasks), tuple(_step(*each) for each in by_step.items())
    return Timeline(events[-1]["at_s"], search_s, trials, trials / search_s if search_s else 0.0, tasks, steps)


def _latest_run(path: Path) -> list[Event]:
    """Each with `at_s`, its time from the run's start."""
    events: list[Event] = []
    with suppress(FileNotFoundError), path.open("rb") as lines:
        for line in lines:
            with suppress(ValueError):  # a power cut or a full disk tore it
                event = json.loads(line)
                if event["event"] == "run_started":
                    events = []
                events.append(event | {"at_s": datetime.fromisoformat(event["timestamp"]).timestamp()})
    if not events:
        raise InputError(f"{path} is missing or empty, so there is no run to tell of")
    return [event | {"at_s": event["at_s"] - events[0]["at_s"]} for event in events]


def _task_times(name: str, events: Sequence[Event]) -> TaskTimes:
    named = defaultdict[str, list[Event]](list)
    for event in events:
        named[event["event"]].append(event)
    trials = named["trial"]
    accepted = [trial for trial in trials if trial["status"] == "accepted"]
    marks = {
        "searching": named["set_up"][:1],
        "first result": accepted[:1],
        "all baselines": named["baselines"][-1:],
        "search over": [*named["search_closed"][:1], *trials[-1:]],
        "ended": named["task_ended"][-1:],
    }
    milestones_s = {mark: max(each["at_s"] for each in found) for mark, found in marks.items() if found}
    last_s: float = events[-1]["at_s"]
    search_s = max(0.0, milestones_s.get("search over", last_s) - milestones_s.get("searching", last_s))
    return TaskTimes(
        task=name,
        trials=len(trials),
        rejected=sum(trial["status"] == "rejected" for trial in trials),
        failed_to_compile=sum(trial["reason"] == Reason.COMPILE_ERROR for trial in trials),
        settings_timed=sum(sweep["settings"] for sweep in named["sweep"]),
        search_s=search_s,
        trials_per_s=len(trials) / search_s if search_s else 0.0,
        set_up_s=named["set_up"][0]["seconds"] if named["set_up"] else {},
        milestones_s=milestones_s,
    )


def _step_of(job: Event) -> str:
    kind: str = job["kind"]
    if kind == "Judge":
        return _JUDGED.get(job.get("subject", ""), "judge")
    if kind == "Compile":
        subject = "knob settings" if job.get("for_sweep") else "a source"
        return f"compile {subject}" if job.get("new") else f"compile {subject}, with no new kernel"
    return _STEPS.get(kind, kind).format(plan=job.get("plan", "the"))


def _step(name: str, jobs: Sequence[Event]) -> Step:
    def mean(key: str) -> float:
        return statistics.fmean(job.get(key, 0.0) for job in jobs)

    parts = Counter[str]()
    for job in jobs:
        parts.update(job.get("commands", {}) | ({"dry run": job["dry_run_s"]} if "dry_run_s" in job else {}))
    return Step(
        name=name,
        jobs=len(jobs),
        median_s=statistics.median(job["total_s"] for job in jobs),
        mean_s=mean("total_s"),
        queued_s=mean("queued_s"),
        shared_s=mean("shared_s"),
        alone_s=mean("exclusive_s"),
        cpu_s=mean("cpu_s"),
        parts_s={part: total / len(jobs) for part, total in parts.most_common()},
    )
