"""Where a frame's time goes: region by region, and within one region step by step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from kopt.engine.llm.prompts.digests import clip, number
from kopt.records import Device
from kopt.records.sweep import Anatomy, KernelTime
from kopt.records.target import target_of

_STEPS_SHOWN = 10
_WARP, _WARPS_A_MULTIPROCESSOR = 32, 64
_REGISTER_STEP = 8
_RESERVED_SHARED_BYTES = 1024  # for each program


def by_region(times: Sequence[KernelTime]) -> str:
    totals = defaultdict[str, float](float)
    for each in times:
        totals[f"`{each.launcher}`" if each.launcher else "the rest"] += each.time_ms
    return ", ".join(f"{name} {number(ms)} ms" for name, ms in totals.items())


def steps_of(times: Sequence[KernelTime], region: str, device: Device) -> list[str]:
    """Its slowest kernels and torch calls, in the order in which they run."""
    own = [each for each in times if each.launcher == region]
    rest = sorted(own, key=lambda each: each.time_ms, reverse=True)[_STEPS_SHOWN:]
    lines = [_step(each, device) for each in own if each not in rest]
    return lines + [f"{len(rest)} more: {number(sum(each.time_ms for each in rest))} ms"] * bool(rest)


def _step(step: KernelTime, device: Device) -> str:
    name = f"`{clip(step.kernel, 80)}`" if step.kernel else f"PyTorch's `{clip(step.operation, 80)}`"
    line = f"{name}: {step.launches} x {number(1e3 * step.time_ms / step.launches)} us"
    if (made := step.anatomy) is None:
        return line
    line += f", {made.programs:,} programs"
    if made.tensor_bytes:  # a launcher may be given bare addresses
        line += f", given {number(made.tensor_bytes / 1e6)} MB of tensors"
    if device.kind != "cuda":
        return line
    line += (
        f". {made.warps} warps, {made.registers} registers a thread, {made.spills} spilled, "
        f"{number(made.shared_bytes / 1024)} KiB shared: a multiprocessor holds {_resident(made, device)} at once."
    )
    for place, counts in (("outside loops", made.outside_loops), ("in loops", made.in_loops)):
        if counts:
            line += f"\n  PTX {place}: {clip(', '.join(f'{count:,} {kind}' for kind, count in counts.items()), 500)}."
    return line


def _resident(made: Anatomy, device: Device) -> int:
    target, warps = target_of(device.arch), max(made.warps, 1)
    registers = -(-max(made.registers, 1) // _REGISTER_STEP) * _REGISTER_STEP * _WARP * warps
    shared = (target.shared_bytes + _RESERVED_SHARED_BYTES) // (made.shared_bytes + _RESERVED_SHARED_BYTES)
    return max(1, min(target.registers // registers, shared, _WARPS_A_MULTIPROCESSOR // warps))
