"""Small tasks and model-written candidates for the tests of prompts and replies."""

from kopt.records import Candidate, Device, KernelUse, Measurement, Task, TaskInfo, TensorSpec, Trial

REFERENCE = """\
import torch
import torch.nn as nn

SCALE = 2.0


class Model(nn.Module):
    def forward(self, x):
        return torch.relu(x) * SCALE


def get_inputs():
    return [torch.randn(64, 100)]


def get_init_inputs():
    return []
"""

IMPORTS = """\
import torch
import torch.nn as nn
import triton
import triton.language as tl
"""

KERNEL = """\
RELU_KNOBS = {"BLOCK": 256}


@triton.jit
def relu(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.maximum(tl.load(x + at, at < n), 0) * 2, at < n)
"""

MODULE = """\
class ModelNew(nn.Module):
    def forward(self, x):
        out = torch.empty_like(x)
        relu[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out, x.numel(), **RELU_KNOBS)
        return out
"""

CANDIDATE = f"{IMPORTS}\n{KERNEL}\n\n{MODULE}"
TASK = Task("relu", "relu.py", REFERENCE)

LAUNCHER = """\
def run(x):
    out = torch.empty_like(x)
    relu[(triton.cdiv(x.numel(), RELU_KNOBS["BLOCK"]),)](x, out, x.numel(), **RELU_KNOBS)
    return out
"""
OPERATOR = Task("op", "op.py", f"{IMPORTS}\n{KERNEL}\n\n{LAUNCHER}", kind="operator", entry="run")

GPU = Device("cuda", "NVIDIA H100", 0, "sm_90", 132, 80 * 2**30, 50 * 2**20, "cuda", "2.11.0", "3.6.0")
CPU = Device("cpu", "Xeon", 0, "avx512", 2, 2**34, 2**25, "kopt-cpu", "2.13.0", "3.7.1")
INFO = TaskInfo(
    GPU,
    {"eager": 2.0, "compile": 1.5, "graph": 1.8},
    inputs=(TensorSpec("args[0]", "float32", (64, 100), (100, 1)),),
    outputs=(TensorSpec("output", "float32", (64, 100), (1, 64)),),
)


def trial(source=CANDIDATE, number=1, latency_ms=1.0, kernels=(), **fields):
    measurement = Measurement(latency_ms, kernels=tuple(KernelUse(name, time_ms=time) for name, time in kernels))
    values = {"candidate": Candidate(source, "s"), "measurement": measurement, "score": 2.0 / latency_ms, **fields}
    return Trial(number, f"key/{number}", "rejected" if "failure" in fields else "accepted", "test", **values)


def network(kernels=80):
    """A file in the compiler's manner: many kernels, and one long function that launches them."""
    padding = "".join(f"    pad{line} = value + {line}\n" for line in range(20))
    definitions = "".join(
        f'STEP{n}_KNOBS = {{"BLOCK": 128}}\n\n\n@triton.jit\ndef step{n}(x, BLOCK: tl.constexpr):\n'
        f"    value = twice(tl.load(x + tl.arange(0, BLOCK)))\n{padding}\n\n"
        for n in range(kernels)
    )
    launches = "".join(f"        step{n}[(1,)](x, **STEP{n}_KNOBS)  # one of a great many\n" for n in range(kernels))
    helper = "@triton.jit\ndef twice(value):\n    return value * 2\n"
    module = f"class ModelNew(nn.Module):\n    def forward(self, x):\n{launches}        return x\n"
    return f"{IMPORTS}\n\n{helper}\n\n{definitions}{module}"
