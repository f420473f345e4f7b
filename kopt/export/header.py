"""The comments at the top of the exported files. Every figure in one is of the file that it stands in."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping
from pathlib import Path

from kopt import wording
from kopt.records import Measurement, Task, TaskInfo
from kopt.records.bundle import Bundle, Variant

MAX_INPUTS = 6
Rows = list[tuple[str, str]]


def of_best_operator(bundle: Bundle, task: Task) -> str:
    info, audit = bundle.info, bundle.audit
    replaced = "the function" if task.entry else "Model"
    rows = [("Replaces", f"{replaced} in {Path(task.path).name}, as {task.entry or bundle.entry}")]
    if not bundle.winners:
        form = _serving(bundle.variants[-1])
        rows.append(("Result", f"No kernel beat the strongest baseline, so this file holds {form}."))
    rows += _figures(audit) if audit else [("Status", "not audited yet")]
    if audit and bundle.winners:
        rows.append(("Error", f"{audit.error:.1e} relative, of {info.tolerance:.1e} allowed"))
        if audit.torch_only:
            rows.append(("Kind", "a PyTorch rewrite with no Triton kernel, admitted by --allow-torch"))
    if len(bundle.variants) > 1:
        rows += _variants(bundle, {})
    elif bundle.variants[0].origin:
        rows.append(("Origin", bundle.variants[0].origin))
    rows += _conditions(bundle)
    if bundle.winners:
        if task.kind == "module" and audit:
            modes = " and ".join(sorted({info.mode, *audit.modes}))
            dropout = "on or off; timed with it off" if audit.serves_dropout else "off"
            rows.append(("Modes", modes + (f", with dropout {dropout}" if info.dropout != "none" else "")))
        if audit and audit.other_shapes:
            shapes = wording.count(audit.other_shapes, "other shape")
            rows.append(("Also", f"right on {shapes}, but only the inputs above take the fast path"))
        other = "any other call" if task.backward else "any other call, or one that needs gradients,"
        rows.append(("Otherwise", f"{other} runs the original and warns once"))
    if task.backward:
        rows.append(("Training", "figures are of a forward and a backward pass; kernels have no second derivative"))
    return _comment("Written by kopt.", rows)


def of_kernels(bundle: Bundle, task: Task, entries: Mapping[str, str]) -> str:
    """`entries` has the name of each variant's entry, by its source."""
    name = Path(task.path).name
    if not bundle.winners:
        return _comment(f"Written by kopt. No kernel has beaten the strongest baseline of {name}.", [])
    rows = [("Use", "best_operator.py, which stands alone, checks each call and has the audited figures.")]
    if len(bundle.variants) > 1:
        rows += _variants(bundle, entries)
    return _comment(f"Written by kopt: the winner for {name}, alone.", rows + _conditions(bundle))


def describe_inputs(info: TaskInfo) -> str:
    inputs, ranges = info.workload.inputs or info.inputs, info.workload.ranges
    shown = [
        f"{spec.dtype}[{', '.join(map(str, spec.shape))}]"
        if spec.dtype
        else wording.shortened(spec.follows or spec.value or "", 40)
        for spec in inputs[:MAX_INPUTS]
    ]
    more = f" and {len(inputs) - MAX_INPUTS} more" if len(inputs) > MAX_INPUTS else ""
    return (", ".join(shown) or "none") + more + (f", for {wording.bounds(ranges)}" if ranges else "")


def _figures(audit: Measurement) -> Rows:
    mean = f", as a geometric mean over {len(audit.points)} shapes" if len(audit.points) > 1 else ""
    rows = [("Speed", f"{wording.latency(audit.latency_ms)} a call{mean}: {wording.claim(audit)}")]
    if mean and not audit.disturbed:
        rows += _listed("Shapes", [wording.point(each) for each in audit.points])
    if audit.peak_bytes is not None:
        rows.append(("Memory", wording.peak(audit)))
    if audit.tf32_ms is not None:
        rows.append(("TF32", wording.tf32(audit.tf32_ms)))
    return rows


def _conditions(bundle: Bundle) -> Rows:
    device = bundle.info.device
    rows = [
        ("Device", f"{wording.device(device)}, torch {device.torch_version}, Triton {device.triton_version}"),
        ("Inputs", describe_inputs(bundle.info)),
    ]
    if bundle.precision != "reference":
        rows.append(("Precision", f"{bundle.precision}, looser than the original's; the baselines had the same"))
    return rows


def _variants(bundle: Bundle, names: Mapping[str, str]) -> Rows:
    rows = [
        f"{wording.bounds(each.bounds)}: {names.get(each.source or '') or _serving(each)}" for each in bundle.variants
    ]
    return _listed("Variants", ["the first of these that fits a call serves it", *rows])


def _serving(variant: Variant) -> str:
    if variant.baseline is None:
        return variant.origin or "a kernel"
    return (
        "the original, unchanged" if variant.baseline in ("eager", "original") else wording.baseline(variant.baseline)
    )


def _listed(label: str, items: list[str]) -> Rows:
    return [("" if index else label, item) for index, item in enumerate(items)]


def _comment(title: str, rows: Rows) -> str:
    lines = [wording.printable(title), *([""] if rows else [])]
    for label, text in rows:
        lines += textwrap.wrap(wording.printable(text), 116, initial_indent=label.ljust(11), subsequent_indent=" " * 11)
    return "\n".join(f"# {line}".rstrip() for line in lines)
