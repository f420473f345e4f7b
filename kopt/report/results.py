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
from kopt.report.advice import next_steps
from kopt.source.fusion import kernel_summaries
from kopt.source.outline import outline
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
    if audit and audit.disturbed:
        return "The speed-up is unmeasured: other work disturbed the timing. Run `kopt eval` when the machine is quiet."
    if audit is None or audit.interval or audit.spread <= NOISY_SPREAD:  # an interval says more than the spread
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


def _claim(audit: Measurement | None) -> Document:
    """How far `speedup` can be trusted, and the timings that it is the geometric mean of."""
    points = [
        {
            "sizes": point.sizes,
            "shapes": point.shapes,
            "weight": point.weight,
            "latency_ms": point.latency_ms,
            "baselines_ms": point.baselines_ms,
            "speedup": point.speedup,
            "interval": point.interval,
        }
        for point in (audit.points if audit else ())
    ]
    return {
        "standing": audit.standing if audit else "unmeasured",
        "interval": audit and audit.interval,
        "points": points,
        "eager_tf32_ms": audit and audit.tf32_ms,
        "peak_bytes": audit and audit.peak_bytes,
        "baselines_bytes": audit.baselines_bytes if audit else {},
    }


def _kernels(reader: TaskReader, winner: Winner) -> list[Document]:
    """Those of the audited file, the costliest first."""
    summaries: dict[str, str] = {}
    for part in winner.plan:
        if candidate := part.trial and reader.trial(part.trial).candidate:
            summaries |= kernel_summaries(outline(candidate.source))
    return [
        # The file renames a kernel whose name the original has taken.
        asdict(kernel) | {"fuses": summaries.get(kernel.name) or summaries.get(kernel.name.rpartition("_")[0])}
        for kernel in sorted(winner.audit.kernels if winner.audit else (), key=lambda kernel: -kernel.time_ms)
    ]


def advice(reader: TaskReader, record: TaskRecord) -> list[str]:
    floor = record.info and record.winner and roofline(record.info, record.winner.main_ms(record.info))
    return next_steps(reader, record, floor["share"] if floor else 0.0)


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
        **_claim(winner.audit if winner else None),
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
        "ranges": [asdict(each) for each in info.workload.ranges] if info else [],
        "variants": [asdict(part) for part in winner.plan] if winner else [],
        "flops": (info and info.flops) or None,
        "roofline": roofline(info, winner.main_ms(info)) if info and winner else None,
        "operations": [
            dict(zip(("name", "calls", "time_ms"), row, strict=True)) for row in (info.op_times if info else ())
        ],
        "kernels": _kernels(reader, winner) if winner else [],
        "advice": advice(reader, record),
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
    return {
        "latency_ms": measurement.latency_ms,
        "baselines_ms": measurement.baselines_ms,
        "strongest_baseline": min(measurement.baselines_ms, key=measurement.baselines_ms.__getitem__),
        "speedup": measurement.speedup,
        **_claim(measurement),
        "error": measurement.error,
        "spread": measurement.spread,
        "modes": measurement.modes,
        "torch_only": measurement.torch_only,
    }


def over_reference(speedup: dict[str, float]) -> float:
    """The speed-up over eager PyTorch, or over the original for an operator."""
    return speedup["original" if "original" in speedup else "eager"]


def _proven(winner: Winner) -> dict[str, float]:
    """Its speed-ups, with 1 in the place of any that chance could explain."""
    eager, strongest = over_reference(winner.speedup), winner.speedup["strongest"]
    if winner.is_gain:
        return {"eager": eager, "strongest": strongest}
    is_doubtful = eager == strongest or (winner.audit and winner.audit.disturbed)
    return {"eager": 1.0 if is_doubtful else eager, "strongest": 1.0}


def totals(records: Sequence[TaskRecord]) -> Document:
    """Means are over the tasks with a result. fast_p is the share of all tasks whose speed-up is shown to be over p."""
    winners = [record.winner for record in records if record.winner]
    speedups = [winner.speedup for winner in winners]
    columns = {"eager": [*map(over_reference, speedups)], "strongest": [speedup["strongest"] for speedup in speedups]}
    counts = (sum(getattr(r.trials, name) for r in records) for name in ("accepted", "rejected", "duplicate"))
    return {
        "task_count": len(records),
        "with_result": len(speedups),
        "won": sum(winner.is_gain for winner in winners),
        "tied": sum(winner.trial is not None and winner.standing == "tie" for winner in winners),
        "unmeasured": sum(bool(winner.audit and winner.audit.disturbed) for winner in winners),
        "geomean_speedup": {name: statistics.geometric_mean(xs) if xs else None for name, xs in columns.items()},
        "fast_p": {
            name: {f"{p:g}": sum(_proven(each)[name] > p for each in winners) / max(len(records), 1) for p in FAST_P}
            for name in columns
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
    """A row a task. The campaign's own figures are columns too, so that the table stays rectangular."""
    overall = {f"geomean_speedup_{name}": value for name, value in document["geomean_speedup"].items()}
    overall |= {f"fast_{p}": share for p, share in document["fast_p"]["strongest"].items()}
    rows = [_csv_row(task) | overall | _csv_claim(task) for task in document["tasks"]]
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


def _csv_claim(task: Document) -> Document:
    low, high = task["interval"] or (None, None)
    return {"standing": task["best"] and task["standing"], "interval_low": low, "interval_high": high}


def _cell(value: Any) -> str:
    if isinstance(value, str):
        text = wording.printable(wording.shortened(value, 500))
        # A spreadsheet would run these as formulas.
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
    return "" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)
