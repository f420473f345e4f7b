"""Facts about the task, its trials and their counters, in few words."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from kopt.records import Profile, TaskInfo, TensorSpec, Trial, Workload

_KERNELS_SHOWN = 4
_METRICS_SHOWN = 24
_FAILURES_SHOWN = 4
_MOST_OF_A_CALL = 0.7
_LABELS = {
    "launch__grid_size": "programs",
    "launch__block_size": "threads a program",
    "launch__registers_per_thread": "registers a thread",
    "launch__waves_per_multiprocessor": "waves",
    "sm__maximum_warps_per_active_cycle_pct": "theoretical occupancy %",
    "sm__warps_active.avg.pct_of_peak_sustained_active": "achieved occupancy %",
    "sm__throughput.avg.pct_of_peak_sustained_elapsed": "SM throughput %",
    "dram__throughput.avg.pct_of_peak_sustained_elapsed": "DRAM throughput %",
    "lts__t_sector_hit_rate.pct": "L2 hits %",
    "l1tex__t_sector_hit_rate.pct": "L1 hits %",
    "lts__throughput.avg.pct_of_peak_sustained_elapsed": "L2 throughput %",
    "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_active": "tensor cores busy %",
    "smsp__sass_average_data_bytes_per_sector_mem_global_op_ld.pct": "load coalescing %",
    "dram__bytes_read.sum": "DRAM bytes read",
    "dram__bytes_write.sum": "DRAM bytes written",
    "launch__occupancy_limit_registers": "programs an SM that registers allow",
    "launch__occupancy_limit_shared_mem": "programs an SM that shared memory allows",
    "launch__shared_mem_per_block_dynamic": "shared bytes",
    "ipc": "instructions a cycle",
    "cache_miss_pct": "cache misses %",
    "bandwidth_pct": "% of peak bandwidth",
    "flops_pct": "% of peak arithmetic",
}
_STALL = re.compile(r"smsp__warp_issue_stalled_(\w+?)_per_warp_active\.pct")


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def clip(text: str, limit: int) -> str:
    """Keeps both ends, since a traceback names its cause last."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [...] {text[-(limit // 2) :]}"


def value(spec: TensorSpec) -> str:
    if spec.dtype is None:
        return f"{spec.path} = {clip(spec.value or 'None', 80)}"
    layout = "" if spec.is_contiguous else f", strides {list(spec.stride)}"
    return f"{spec.path}: {spec.dtype}{list(spec.shape)}{layout}"


def values(specs: Sequence[TensorSpec], limit: int) -> str:
    more = f"; and {len(specs) - limit} more" if len(specs) > limit else ""
    return "; ".join(map(value, specs[:limit])) + more


def ranges(workload: Workload) -> str:
    varying = [
        f"{spec.path} = {spec.follows}" if spec.follows else f"{spec.path}: [{', '.join(map(str, spec.shape))}]"
        for spec in workload.inputs
        if spec.follows or any(isinstance(size, str) for size in spec.shape)
    ]
    bounds = ", ".join(f"{each.name} from {each.low} to {each.high}" for each in workload.ranges)
    points = "; ".join(", ".join(f"{name}={size}" for name, size in each.sizes.items()) for each in workload.points)
    return (
        f"In general {'; '.join(varying[:16])}, with {bounds}. Your kernels must serve every such size, odd ones too, "
        f"so pass sizes as arguments. Times are geometric means over {points}."
    )


def outcome(trial: Trial, info: TaskInfo) -> str:
    if trial.measurement is None:
        return "rejected"
    baseline = "the original" if "original" in info.baselines_ms else "eager"
    return f"{number(trial.measurement.latency_ms)} ms, {trial.score:.2f}x {baseline}"


def hot_kernels(trial: Trial, profile: Profile | None) -> list[str]:
    """The candidate's kernels by name, the slowest first."""
    times = {each.name: each.time_ms for each in trial.measurement.kernels} if trial.measurement else {}
    if profile and not any(times.values()):
        times = {str(row["name"]): float(row.get("time_ms", 0)) for row in profile.kernels} or times
    return sorted(times, key=times.__getitem__, reverse=True)


def kernels_in(trial: Trial, code: str) -> list[str]:
    """A line for each of the trial's hot kernels that this part of it defines."""
    if trial.measurement is None:
        return []
    own = tuple(use for use in trial.measurement.kernels if f"def {use.name}(" in code)
    return counters(replace(trial, measurement=replace(trial.measurement, kernels=own, latency_ms=0.0)), None)


def counters(trial: Trial, profile: Profile | None) -> list[str]:
    """A line for each hot kernel, then the totals and whatever could not be measured."""
    rows: dict[str, dict[str, float | str]] = {}
    for use in trial.measurement.kernels if trial.measurement else ():
        figures = {
            "time_ms": use.time_ms,
            "launches": use.launches,
            "launch__grid_size": use.programs,
            "launch__registers_per_thread": use.registers,
            "spills": use.spills,
            "launch__shared_mem_per_block_dynamic": use.shared_bytes,
        }
        rows[use.name] = {name: figure for name, figure in figures.items() if figure}
    for row in profile.kernels if profile else ():
        rows.setdefault(str(row["name"]), {}).update(row)
    ranked = sorted(rows, key=lambda name: float(rows[name].get("time_ms", 0)), reverse=True)
    lines = [f"`{name}`: {_metrics(rows[name])}" for name in ranked[:_KERNELS_SHOWN]]
    if rest := ranked[_KERNELS_SHOWN:]:
        lines.append(
            f"{len(rest)} more kernels: {number(sum(float(rows[name].get('time_ms', 0)) for name in rest))} ms"
        )
    in_kernels = sum(float(row.get("time_ms", 0)) for row in rows.values())
    if trial.measurement and 0 < in_kernels < _MOST_OF_A_CALL * trial.measurement.latency_ms:
        share = in_kernels / trial.measurement.latency_ms
        lines.append(f"These kernels take only {share:.0%} of the call. The rest is host code, launches and PyTorch.")
    # A zero here is a figure that could not be known, such as an operator's FLOPs.
    if profile and any(profile.totals.values()):
        lines.append(f"The whole call: {_metrics({name: total for name, total in profile.totals.items() if total})}")
    if profile and profile.hot_spots:
        lines.append(
            "Hot spots: " + ", ".join(f"{clip(name, 60)} {share:.0%}" for name, share in profile.hot_spots[:4])
        )
    if profile and profile.note:
        lines.append(clip(profile.note, 300))
    return lines


def _metrics(row: dict[str, float | str]) -> str:
    figures = [(name, figure) for name, figure in row.items() if not isinstance(figure, str)]
    figures.sort(key=lambda item: (item[0] != "time_ms", item[0] not in _LABELS))
    return ", ".join(f"{_label(name)} {number(figure)}" for name, figure in figures[:_METRICS_SHOWN])


def _label(metric: str) -> str:
    if stall := _STALL.fullmatch(metric):
        return f"stalls on {stall[1].replace('_', ' ')} %"
    return _LABELS.get(metric, metric)


def failures(history: Sequence[Trial], apart_from: Sequence[Trial]) -> list[str]:
    """The latest distinct reasons for which the judge turned candidates down."""
    # A parent's own failure is shown in full, and one that was repaired is no warning against its design.
    shown = {trial.number for trial in apart_from}
    shown |= {number for trial in (*history, *apart_from) if trial.measurement for number in trial.parents[:1]}
    lines: dict[str, None] = {}
    for trial in sorted(history, key=lambda trial: trial.number, reverse=True):
        if trial.failure and trial.candidate and trial.number not in shown:
            design = f" (in: {_idea(trial)})" if _idea(trial) else ""
            lines[f"{trial.failure.reason}: {clip(' '.join(trial.failure.detail.split()), 240)}{design}"] = None
    return list(lines)[:_FAILURES_SHOWN]


def slower(history: Sequence[Trial], parents: Sequence[Trial]) -> list[str]:
    """What LLMs said they were trying, in the latest candidates that did not beat their own parents."""
    scores = {trial.number: trial.score for trial in (*history, *parents)}
    shown = {_idea(trial) for trial in parents}
    lines: dict[str, str] = {}
    for trial in sorted(history, key=lambda trial: trial.number, reverse=True):
        idea = _idea(trial)
        to_beat = scores.get(trial.parents[0], 0.0) if trial.parents else 0.0
        if trial.model and trial.measurement and trial.score <= to_beat and idea and idea not in shown:
            lines.setdefault(idea, f"{idea} ({number(trial.measurement.latency_ms)} ms)")
    return list(lines.values())[:_FAILURES_SHOWN]


def _idea(trial: Trial) -> str:
    region = re.match(r"region/(\w+)/", trial.key)
    subject = f" for {region[1]}" if region else ""
    found = re.search(rf"^# Idea{subject}: (.+)", trial.candidate.source, re.MULTILINE) if trial.candidate else None
    return clip(found[1], 160) if found else ""
