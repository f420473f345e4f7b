"""A module task and a candidate for it, as untidy as generated code can be."""

from kopt.export.bundles import make_bundle
from kopt.records import Measurement, Task, TaskInfo, TensorSpec, Variant
from kopt.records.workload import Point, Range, Workload
from tests.front.exports import CPU, MATRIX

ORIGINAL = '''\
# Copyright stays.
"""Doubles."""
import torch

SCALE = 2


class Model(torch.nn.Module):
    def forward(self, x):
        return x * SCALE


def get_inputs():
    return [torch.randn(4, 8)]
'''

WINNER = f"""{ORIGINAL}
import os, triton
import triton.language as tl
def unused(x): return os.path.join(x)
SCALE_KERNEL_KNOBS = {{'BLOCK':32}}
SCALE_KERNEL_CHOICES = {{'BLOCK': (16, 32)}}
@triton.jit
def soften(x): return tl.abs(x)
@triton.jit
def scale_kernel(x, out, factor, BLOCK: tl.constexpr):
    at = tl.program_id(0)*BLOCK+tl.arange(0,BLOCK)
    tl.store(out+at, tl.maximum(soften(tl.load(x+at)), 0)*factor)
class ModelNew(Model):
    def forward(self, x):
        out = torch.empty_like(x)
        scale_kernel[(x.numel()//SCALE_KERNEL_KNOBS['BLOCK'],)](x, out, SCALE, **SCALE_KERNEL_KNOBS)
        return out
if __name__ == '__main__':
    print(ModelNew()(*get_inputs()))
"""

TASK = Task("double", "/home/someone/tasks/double.py", ORIGINAL)
INFO = TaskInfo(CPU, {"eager": 2.0, "compile": 1.0}, inputs=(MATRIX,), ops={"mul": 1})
AUDIT = Measurement(0.5, baselines_ms=INFO.baselines_ms, modes=("train", "eval"), interval=(1.9, 2.1))
ROWS = Workload(
    (TensorSpec("args[0]", "float32", ("n", 8), (8, 1)),),
    (Range("n", 4, 4096),),
    (Point({"n": 4}), Point({"n": 64}), Point({"n": 4096})),
    main=2,
)


def bundle(source=WINNER, task=TASK, info=INFO, audit=AUDIT):
    return make_bundle(task, info, [Variant(source=source, origin="llm:seed", knobs={"BLOCK": 32})], audit)
