"""A campaign's results as plain data: optimization_report.json, summary.json and summary.csv."""

from __future__ import annotations

import csv
import io
import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, TypeVar

from kopt import wording
from kopt.records import Measurement, TaskInfo
from kopt.store import CampaignReader, Loads, Spend, TaskReader, TaskRecord, TrialCounts, Winner

T = TypeVar("T")
Document = dict[str, Any]

MAX_GENERATIONS = 2000
MAX_STAGES = 200
NOISY_SPREAD = 0.25
FAST_P = (1.0, 1.1, 1.5, 2.0, 5.0)
UNDER_WAY = ("waiting", "searching", "auditing")


def to_json(document: Any) -> str:
    return json.dumps(_finite(document), indent=2, default=str) + "\n"


def _finite(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def thinned(items: Sequence[T], limit: int) -> list[T]:
    """At most `limit` evenly spread items, the first and the last among them."""
    if len(items) <= limit:
        return list(items)
    return [items[index * (len(items) - 1) // (limit - 1)] for index in range(limit)]


def trial_counts(counts: TrialCounts) -> Document:
    return {"total": counts.total, **asdict(counts)}


def pool_loads(loads: Loads) -> Document:
    return {**asdict(loads), "trials_per_s": loads.trials_per_s, "bottleneck": loads.bottleneck}


def roofline(info: TaskInfo, latency_ms: float) -> Document | None:
    """The least time that the reference's work needs at the device's measured peaks, and how near the result is."""
    floors = {
        "compute": 1e3 * info.flops / info.peak_flops if info.peak_flops else 0.0,
        "memory": 1e3 * info.bytes_moved / info.peak_bandwidth if info.peak_bandwidth else 0.0,
    }
    bound = max(floors, key=floors.__getitem__)
    if not floors[bound]:
        return None
    # The arithmetic inside an operator's own kernels is not counted, so what binds it is unknown.
    return {"bound": bound if info.flops else None, "floor_ms": floors[bound], "share": floors[bound] / latency_ms}


def noise_warning(audit: Measurement | None) -> str | None:
    if audit is None or audit.spread <= NOISY_SPREAD:
        return None
    return f"The timing was noisy (spread {audit.spread:.0%}). Run `kopt eval` when the machine is quiet."


def _best(winner: Winner) -> Document:
    audit = winner.audit
    return {
        "trial": winner.trial,
        "origin": winner.origin,
        "latency_ms": winner.latency_ms,
        "error": audit.error if audit else 0.0,
        "spread": audit.spread if audit else None,
        "modes": audit.modes if audit else (),
        "torch_only": bool(audit and audit.torch_only),
    }


def task_result(record: TaskRecord) -> Document:
    """One task in brief. Where it has no result, the figures are null."""
    winner, info = record.winner, record.info
    return {
        "task": record.name,
        "status": record.status,
        "device": info and info.device.kind,
        "precision": record.task and record.task.precision,
        "elapsed_s": record.elapsed_s,
        "best": winner and _best(winner),
        "baselines_ms": winner.baselines_ms if winner else info and info.baselines_ms,
        "strongest_baseline": winner.strongest if winner else info and info.strongest,
        "speedup": winner and winner.speedup,
        "search_best_latency_ms": record.best_latency_ms,
        "trials": trial_counts(record.trials),
        "llm": asdict(record.spend),
        "file": f"{record.name}/best_operator.py" if winner else None,
        "ended_by": record.ended_by or None,
        "detail": record.error or None,
        "exit_code": record.exit_code,
    }


def task_report(reader: TaskReader, record: TaskRecord) -> Document:
    """optimization_report.json."""
    info, winner = record.info, record.winner
    stages = reader.stages()
    skipped = sum(stage.skipped for stage in stages)
    return task_result(record) | {
        "path": record.path,
        "kind": record.task and record.task.kind,
        "hardware": info and asdict(info.device),
        "mode": info.mode if info and record.task and record.task.kind == "module" else None,
        "tolerance": info and info.tolerance,
        "roofline": roofline(info, winner.latency_ms) if info and winner else None,
        "generations": [asdict(generation) for generation in thinned(reader.generations(), MAX_GENERATIONS)],
        "stages": {
            "executed": len(stages) - skipped,
            "skipped": skipped,
            "steps": [asdict(stage) for stage in stages[:MAX_STAGES]],
        },
        "failures": {str(reason): count for reason, count in reader.failures().items()},
        "notes": list(dict.fromkeys([*(info.warnings if info else ()), *record.notes])),
    }


def evaluation(measurement: Measurement) -> Document:
    """What `kopt eval` says of an accepted candidate."""
    as_winner = Winner(None, "", measurement.latency_ms, measurement.baselines_ms)
    return {
        "latency_ms": measurement.latency_ms,
        "baselines_ms": measurement.baselines_ms,
        "strongest_baseline": as_winner.strongest,
        "speedup": as_winner.speedup,
        "error": measurement.error,
        "spread": measurement.spread,
        "modes": measurement.modes,
        "torch_only": measurement.torch_only,
    }


def over_reference(speedup: dict[str, float]) -> float:
    """The speed-up over eager PyTorch, or over the original for an operator."""
    return speedup["original" if "original" in speedup else "eager"]


def totals(records: Sequence[TaskRecord]) -> Document:
    """Means are over the tasks with a result. fast_p is the share of all tasks whose speed-up is over p."""
    speedups = [record.winner.speedup for record in records if record.winner]
    columns = {"eager": [*map(over_reference, speedups)], "strongest": [speedup["strongest"] for speedup in speedups]}
    counts = (sum(getattr(r.trials, name) for r in records) for name in ("accepted", "rejected", "duplicate"))
    return {
        "task_count": len(records),
        "with_result": len(speedups),
        "won": sum(record.winner is not None and record.winner.trial is not None for record in records),
        "geomean_speedup": {name: statistics.geometric_mean(xs) if xs else None for name, xs in columns.items()},
        "fast_p": {
            name: {f"{p:g}": sum(x > p for x in xs) / max(len(records), 1) for p in FAST_P}
            for name, xs in columns.items()
        },
        "trials": trial_counts(TrialCounts(*counts)),
        "llm": asdict(sum((record.spend for record in records), Spend())),
    }


def summary(campaign: CampaignReader, records: Sequence[TaskRecord]) -> Document:
    """summary.json."""
    runs = campaign.runs()
    # A run that found nothing left to do says nothing about the pools.
    worked = [run for run in runs if run.loads.trials] or runs
    return totals(records) | {
        "runs": len(runs),
        "elapsed_s": sum(run.updated_at - run.started_at for run in runs),
        "strategy": runs[-1].settings.get("strategy") if runs else None,
        "seed": runs[-1].settings.get("seed") if runs else None,
        "loads": pool_loads(worked[-1].loads if worked else Loads()),
        "tasks": [task_result(record) for record in records],
    }


def summary_csv(document: Document) -> str:
    """A row a task. The campaign's own figures are the last columns, so that the table stays rectangular."""
    overall = {f"geomean_speedup_{name}": value for name, value in document["geomean_speedup"].items()}
    overall |= {f"fast_{p}": share for p, share in document["fast_p"]["strongest"].items()}
    rows = [_csv_row(task) | overall for task in document["tasks"]]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(rows[0] if rows else ["task"])
    writer.writerows([_cell(value) for value in row.values()] for row in rows)
    return text.getvalue()


def _csv_row(task: Document) -> Document:
    best, speedup, llm = task["best"] or {}, task["speedup"], task["llm"]
    return {
        **{name: task[name] for name in ("task", "status", "device", "precision")},
        "origin": best.get("origin"),
        "latency_ms": best.get("latency_ms"),
        "speedup_eager": speedup and over_reference(speedup),
        "speedup_strongest": speedup and speedup["strongest"],
        "strongest_baseline": task["strongest_baseline"],
        "error": best.get("error"),
        "trials": task["trials"]["total"],
        **{name: task["trials"][name] for name in ("accepted", "rejected", "duplicate")},
        "llm_calls": llm["calls"],
        **{name: llm[name] for name in ("input_tokens", "output_tokens", "cost_usd")},
        "elapsed_s": task["elapsed_s"],
        "detail": task["detail"],
    }


def _cell(value: Any) -> str:
    if isinstance(value, str):
        text = wording.printable(wording.shortened(value, 500))
        # A spreadsheet would run these as formulas.
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
    return "" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)
