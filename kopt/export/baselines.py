"""Each baseline as a candidate's source, for a best_operator.py that has no winner to hold, or none for some sizes."""

from __future__ import annotations

from kopt.records import Task, TaskInfo

HALF_TYPES = {"fp16": "torch.float16", "bf16": "torch.bfloat16"}

_COMPILES = {
    "compile": "dynamic=False",
    "compile_dynamic": "dynamic=True",
    "max_autotune": 'mode="max-autotune-no-cudagraphs", dynamic={is_ranged}',
}

_SOURCE = """\
import torch

from kopt.runtime import {names}


def as_baseline(forward):
{steps}
    return forward


@guarded({kind}(as_baseline))
class ModelNew(Model):
    pass
"""


def uses_tf32(task: Task, info: TaskInfo) -> bool:
    """Whether candidates and baselines were timed with TF32 on. The guard then turns it on around each call."""
    return task.precision != "reference" and info.device.kind == "cuda"


def source_of(baseline: str, task: Task, info: TaskInfo) -> str | None:
    """None where it is the original as it stands."""
    if task.kind == "operator":
        return None
    steps = []
    if task.precision in HALF_TYPES:
        dtypes = ", ".join(f"torch.{spec.dtype}" for spec in info.outputs if spec.dtype)
        steps.append(f'with_autocast(forward, "{info.device.kind}", {HALF_TYPES[task.precision]}, [{dtypes}])')
    if options := _COMPILES.get(baseline.removesuffix("_graph")):
        steps.append(f"torch.compile(forward, {options.format(is_ranged=bool(info.workload.ranges))})")
    if backend := info.attention.get(baseline):
        steps.append(f'with_attention(forward, "{backend}")')
    if info.cudnn_benchmark:
        steps.append("with_cudnn_benchmark(forward)")
    is_replayed = baseline.endswith("graph") and not task.backward  # only a whole training step can be captured
    if not steps and not is_replayed and not uses_tf32(task, info):
        return None
    kind = "ReplayedBaseline" if is_replayed else "Baseline"
    names = [kind, "guarded", *sorted(step.partition("(")[0] for step in steps if step.startswith("with_"))]
    lines = "\n".join(f"    forward = {step}" for step in steps)
    return _SOURCE.format(names=", ".join(names), steps=lines, kind=kind)
