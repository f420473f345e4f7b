"""What was won and where the file is: the end of `kopt run`, and the body of `kopt status`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from kopt import wording
from kopt.commands.output import table
from kopt.engine.campaign.progress import CampaignResult
from kopt.records import Measurement
from kopt.report import results
from kopt.report.progress import describe_loads, describe_spend
from kopt.store import Spend, TaskRecord, read_campaign

MOST_STEPS = 2


def describe_run(result: CampaignResult) -> str:
    lines = [describe_tasks(result.tasks, result.out, result.spend)]
    if result.loads.trials:
        lines.append(f"Pools:  {describe_loads(result.loads)}; {result.loads.trials_per_s:.2f} trials a second")
    if settings := result.loads.settings_timed:
        lines.append(f"Sweeps: {settings:,} settings of single kernels were timed as well; those are no trials")
    if (result.out / "report.html").exists():
        lines.append(f"Report: {result.out / 'report.html'}")
    return "\n".join(lines)


def describe_tasks(records: Sequence[TaskRecord], out: Path, spend: Spend) -> str:
    totals = results.totals(records)
    lines = _one(records[0], out) if len(records) == 1 else _many(records, totals, out)
    trials = totals["trials"]
    if trials["total"]:
        counts = ", ".join(f"{trials[kind]:,} {kind}" for kind in ("accepted", "rejected", "duplicate"))
        lines.append(f"Trials: {trials['total']:,} ({counts})")
    if spend.calls:
        lines.append(f"LLM:    {describe_spend(spend)}")
    return "\n".join(lines)


def _one(record: TaskRecord, out: Path) -> list[str]:
    winner, name = record.winner, wording.printable(record.name)
    state = "" if record.status == "done" else f" [{record.status}]"
    if winner is None:
        return [f"{name}: no result{state}"]
    audit = winner.audit
    figures = f"{wording.latency(winner.latency_ms)}, {wording.claim(audit)}" if audit else "its time is unmeasured"
    if winner.trial is None:
        strongest = f"{wording.baseline(winner.strongest)} ({wording.latency(winner.baselines_ms[winner.strongest])})"
        verdict = "nothing beat" if record.status == "done" else "nothing has yet been audited to beat"
        lines = [
            f"{name}: {verdict} the strongest baseline, {strongest}.{state}",
            f"Holds:  {wording.baseline(winner.baseline)}; {figures}",
        ]
        if record.best_latency_ms:
            lines.append(f"Best:   {wording.latency(record.best_latency_ms)} in the search, which no audit confirms")
    else:
        lines = [f"{name}: {figures}{state}"]
        facts = [f"trial {winner.trial} ({wording.printable(winner.origin)})"]
        facts += [f"one of {len(winner.parts)} variants"] if len(winner.parts) > 1 else []
        if audit:
            facts.append(f"verified with error {audit.error:.1e}, spread {audit.spread:.1%}")
            facts += ["a PyTorch rewrite with no kernel"] if audit.torch_only else []
        if record.task and record.task.precision != "reference":
            facts.append(f"at {record.task.precision} precision")
        lines.append(f"Winner: {', '.join(facts)}")
    lines += _details(audit) if audit else []
    if warning := results.noise_warning(audit):
        lines.append(f"Note:   {warning}")
    if record.status == "done" and not winner.is_gain:
        lines += [f"Next:   {step}" for step in _advice(record, out)[:MOST_STEPS]]
    return [*lines, f"File:   {out / record.name / 'best_operator.py'}"]


def _details(timing: Measurement) -> list[str]:
    points = timing.points if len(timing.points) > 1 and not timing.disturbed else ()
    lines = [f"Shape:  {wording.point(point)}" for point in points]
    lines += [] if timing.peak_bytes is None else [f"Memory: {wording.peak(timing)}"]
    return lines + ([] if timing.tf32_ms is None else [f"TF32:   {wording.tf32(timing.tf32_ms)}"])


def _advice(record: TaskRecord, out: Path) -> list[str]:
    with read_campaign(out) as campaign:
        return results.advice(campaign.task(record.name), record)


def _many(records: Sequence[TaskRecord], totals: results.Document, out: Path) -> list[str]:
    rows = [["task", "status", "latency", "vs strongest", "vs eager", "trials", "result"]]
    for record in records:
        figures, note = ["-", "-", "-"], wording.shortened(record.error.partition("\n")[0], 90)
        if winner := record.winner:
            eager = "-" if winner.standing == "unmeasured" else wording.ratio(results.over_reference(winner.speedup))
            figures = [wording.latency(winner.latency_ms if winner.audit else None), wording.brief(winner.audit), eager]
            verb = {"tie": "tied with", "unmeasured": "may beat", "slower": "is behind"}.get(winner.standing, "beat")
            note = (
                f"{f'{winner.origin} {verb}' if winner.trial else 'nothing beat'} {wording.baseline(winner.strongest)}"
            )
            note += " (noisy timing)" if results.noise_warning(winner.audit) else ""
        rows.append([record.name, record.status, *figures, f"{record.trials.total:,}", note])
    lines = [table(rows, right=(2, 3, 4, 5)), ""]
    if totals["with_result"]:
        mean = {name: wording.ratio(value) for name, value in totals["geomean_speedup"].items()}
        doubts = "".join(f", {totals[kind]} {kind}" for kind in ("tied", "unmeasured") if totals[kind])
        lines += [
            f"Won:    {totals['won']} of {wording.count(len(records), 'task')}{doubts}; "
            f"geometric mean {mean['strongest']} the strongest baseline, {mean['eager']} eager",
            f"Files:  {out / '<task>' / 'best_operator.py'}",
        ]
    return lines
