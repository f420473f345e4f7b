"""The comment at the top of best_operator.py."""

from __future__ import annotations

import textwrap
from pathlib import Path

from kopt import wording
from kopt.records import Measurement, Mode, Task, TaskInfo

MAX_INPUTS = 6


def describe(
    task: Task, info: TaskInfo, audit: Measurement | None, modes: tuple[Mode, ...], origin: str, baseline: str | None
) -> str:
    name = "ModelNew" if task.kind == "module" else task.entry
    replaced = "Model" if task.kind == "module" else "the function"
    rows = [("Replaces", f"{replaced} in {Path(task.path).name}, as {name}")]
    if baseline:
        rows += _baseline_rows(info, audit, baseline)
    elif audit is None:
        rows.append(("Status", "not audited yet"))
    else:
        rows += _winner_rows(info, audit, origin)

    device = info.device
    rows.append(("Device", f"{wording.device(device)}, torch {device.torch_version}, Triton {device.triton_version}"))
    rows.append(("Inputs", describe_inputs(info)))
    if task.precision != "reference":
        rows.append(("Precision", f"{task.precision}, looser than the original's; the baselines had the same"))
    if not baseline:
        if task.kind == "module":
            rows.append(("Modes", " and ".join(modes) + (", with dropout off" if info.dropout != "none" else "")))
        if audit and audit.other_shapes:
            shapes = wording.count(audit.other_shapes, "other shape")
            rows.append(("Also", f"right on {shapes}, but only the one above takes the fast path"))
        rows.append(("Otherwise", "any other call, or one that needs gradients, runs the original and warns once"))

    lines = ["Written by kopt.", ""]
    for label, text in rows:
        lines += textwrap.wrap(wording.printable(text), 116, initial_indent=label.ljust(11), subsequent_indent=" " * 11)
    return "\n".join(f"# {line}".rstrip() for line in lines)


def describe_inputs(info: TaskInfo) -> str:
    shown = [
        f"{spec.dtype}{list(spec.shape)}" if spec.dtype else wording.shortened(spec.value or "", 40)
        for spec in info.inputs[:MAX_INPUTS]
    ]
    more = len(info.inputs) - MAX_INPUTS
    return (", ".join(shown) or "none") + (f" and {more} more" if more > 0 else "")


def _baseline_rows(info: TaskInfo, audit: Measurement | None, baseline: str) -> list[tuple[str, str]]:
    times = (audit and audit.baselines_ms) or info.baselines_ms
    form = "the original, unchanged" if baseline in ("eager", "original") else wording.baseline(baseline)
    return [
        ("Result", f"No kernel beat the strongest baseline, so this file holds that baseline: {form}."),
        ("Speed", "; ".join(f"{wording.baseline(name)} {wording.latency(ms)}" for name, ms in times.items())),
    ]


def _winner_rows(info: TaskInfo, audit: Measurement, origin: str) -> list[tuple[str, str]]:
    times = audit.baselines_ms or info.baselines_ms
    strongest = min(times, key=times.__getitem__)
    gains = [
        f"{wording.ratio(times[name] / audit.latency_ms)} {wording.baseline(name)} ({wording.latency(times[name])}"
        + (", the strongest baseline)" if name == strongest and len(times) > 1 else ")")
        for name in times
        if name in (strongest, "eager")
    ]
    rows = [
        ("Speed", f"{wording.latency(audit.latency_ms)} a call (spread {audit.spread:.1%}): {'; '.join(gains)}"),
        ("Error", f"{audit.error:.1e} relative, of {info.tolerance:.1e} allowed"),
    ]
    if origin:
        rows.append(("Origin", origin))
    if audit.torch_only:
        rows.append(("Kind", "a PyTorch rewrite with no Triton kernel, admitted by --allow-torch"))
    return rows
