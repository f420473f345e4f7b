"""What was won and where the file is: the end of `kopt run`, and the body of `kopt status`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from kopt import wording
from kopt.commands.output import table
from kopt.engine.campaign.progress import CampaignResult
from kopt.report import results
from kopt.report.progress import describe_loads, describe_spend
from kopt.store import Spend, TaskRecord


def describe_run(result: CampaignResult) -> str:
    lines = [describe_tasks(result.tasks, result.out, result.spend)]
    if result.loads.trials:
        lines.append(f"Pools:  {describe_loads(result.loads)}; {result.loads.trials_per_s:.2f} trials a second")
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


def gains(speedup: dict[str, float], baselines_ms: dict[str, float]) -> str:
    strongest = min(baselines_ms, key=baselines_ms.__getitem__)
    text = f"{wording.ratio(speedup['strongest'])} {wording.baseline(strongest)}"
    if len(baselines_ms) > 1:
        text += ", the strongest baseline"
    return text if strongest in speedup else f"{text}; {wording.ratio(speedup['eager'])} eager PyTorch"


def _one(record: TaskRecord, out: Path) -> list[str]:
    winner, name = record.winner, wording.printable(record.name)
    state = "" if record.status == "done" else f" [{record.status}]"
    if winner is None:
        return [f"{name}: no result{state}"]
    if winner.trial is None:
        strongest = f"{wording.baseline(winner.strongest)} ({wording.latency(winner.latency_ms)})"
        verdict = "nothing beat" if record.status == "done" else "nothing has yet been audited to beat"
        lines = [f"{name}: {verdict} the strongest baseline, {strongest}. The file holds that baseline.{state}"]
        if record.best_latency_ms:
            lines.append(f"Best:   {wording.latency(record.best_latency_ms)} in the search, which no audit confirms")
    else:
        lines = [f"{name}: {wording.latency(winner.latency_ms)}, {gains(winner.speedup, winner.baselines_ms)}{state}"]
        facts = [f"trial {winner.trial} ({wording.printable(winner.origin)})"]
        if winner.audit:
            facts.append(f"verified with error {winner.audit.error:.1e}, spread {winner.audit.spread:.1%}")
            facts += ["a PyTorch rewrite with no kernel"] if winner.audit.torch_only else []
        if record.task and record.task.precision != "reference":
            facts.append(f"at {record.task.precision} precision")
        lines.append(f"Winner: {', '.join(facts)}")
        if warning := results.noise_warning(winner.audit):
            lines.append(f"Note:   {warning}")
    return [*lines, f"File:   {out / record.name / 'best_operator.py'}"]


def _many(records: Sequence[TaskRecord], totals: results.Document, out: Path) -> list[str]:
    rows = [["task", "status", "latency", "vs strongest", "vs eager", "trials", "result"]]
    for record in records:
        figures, note = ["-", "-", "-"], wording.shortened(record.error.partition("\n")[0], 90)
        if winner := record.winner:
            speedups = winner.speedup["strongest"], results.over_reference(winner.speedup)
            figures = [wording.latency(winner.latency_ms), *map(wording.ratio, speedups)]
            beaten = wording.baseline(winner.strongest)
            note = f"{winner.origin if winner.trial else 'nothing'} beat {beaten}"
            note += " (noisy timing)" if results.noise_warning(winner.audit) else ""
        rows.append([record.name, record.status, *figures, f"{record.trials.total:,}", note])
    lines = [table(rows, right=(2, 3, 4, 5)), ""]
    if totals["with_result"]:
        mean = {name: wording.ratio(value) for name, value in totals["geomean_speedup"].items()}
        lines += [
            f"Won:    {totals['won']} of {wording.count(len(records), 'task')}; "
            f"geometric mean {mean['strongest']} the strongest baseline, {mean['eager']} eager",
            f"Files:  {out / '<task>' / 'best_operator.py'}",
        ]
    return lines
