"""Each baseline as a candidate's source, for a best_operator.py that has no winner to hold."""

from __future__ import annotations

from kopt.export.runtime import inline
from kopt.records import Task, TaskInfo

HALF_TYPES = {"fp16": "torch.float16", "bf16": "torch.bfloat16"}

MODULE = """\
import functools

import torch


class ModelNew(Model):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        call = super().forward
{steps}
        self.baseline_call = call

    def forward(self, *args, **kwargs):
        return self.baseline_call(*args, **kwargs)
"""

AUTOCAST = """\
def with_autocast(function):
    def call(*args, **kwargs):
        with torch.autocast({device!r}, {dtype}, cache_enabled=False):
            result = function(*args, **kwargs)
        leaves, structure = torch.utils._pytree.tree_flatten(result)
        dtypes = iter([{dtypes}])
        leaves = [leaf.to(next(dtypes)) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        return torch.utils._pytree.tree_unflatten(leaves, structure)

    return call
"""


def uses_tf32(task: Task, info: TaskInfo) -> bool:
    """Whether candidates and baselines were timed with TF32 on. The guard then turns it on around each call."""
    return task.precision != "reference" and info.device.kind == "cuda"


def source_of(baseline: str, task: Task, info: TaskInfo) -> str | None:
    """None where it is the original as it stands."""
    if task.kind == "operator":
        return None
    helpers, steps = [], []
    if task.precision in HALF_TYPES:
        dtypes = ", ".join(f"torch.{spec.dtype}" for spec in info.outputs if spec.dtype)
        helpers.append(AUTOCAST.format(device=info.device.kind, dtype=HALF_TYPES[task.precision], dtypes=dtypes))
        steps.append("with_autocast(call)")
    if "compile" in baseline:
        steps.append("torch.compile(call, dynamic=False)")
    if "graph" in baseline:
        helpers.insert(0, inline("replay", "GraphReplay"))
        steps.append("functools.partial(GraphReplay(), self, call)")
    if not steps and not uses_tf32(task, info):
        return None
    module = MODULE.format(steps="\n".join(f"        call = {step}" for step in steps))
    imports, _, definition = module.partition("\n\n\n")
    return "\n\n\n".join(part.strip() for part in (imports, *helpers, definition)) + "\n"
