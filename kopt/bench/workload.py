"""The task of `kopt bench`, and a stand-in for an LLM that answers each prompt with a new, right kernel for it."""

import json
from pathlib import Path

from kopt.bench.server import Call
from kopt.records import Task

_TASK = """\
import torch


class Model(torch.nn.Module):
    def forward(self, x, y):
        return torch.relu(x * y + x)


def get_inputs():
    return [torch.randn(256, 1024), torch.randn(256, 1024)]


def get_init_inputs():
    return []
"""

_CANDIDATE = """\
Here is a fused version.

```python
import torch
import triton
import triton.language as tl

FUSED_{number}_KNOBS = {{"BLOCK": {block}}}


@triton.jit
def fused_{number}(x_ptr, y_ptr, out_ptr, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    x = tl.load(x_ptr + offsets, mask=inside)
    y = tl.load(y_ptr + offsets, mask=inside)
    tl.store(out_ptr + offsets, tl.maximum(x * y + x, 0.0), mask=inside)


class ModelNew(torch.nn.Module):
    def forward(self, x, y):
        out = torch.empty_like(x)
        grid = (triton.cdiv(x.numel(), FUSED_{number}_KNOBS["BLOCK"]),)
        fused_{number}[grid](x, y, out, x.numel(), **FUSED_{number}_KNOBS)
        return out
```
"""

_FINDINGS = {"bound": "memory", "advice": "Fuse.", "bottleneck": "memory", "method": "fusion", "plan": ["Fuse."]}


def write_task(folder: Path) -> Task:
    path = folder / "bench.py"
    path.write_text(_TASK)
    return Task("bench", str(path), _TASK)


def respond(call: Call) -> str:
    if "Write no code." in call.prompt:
        return json.dumps(_FINDINGS)
    return _CANDIDATE.format(number=call.number, block=256 << call.number % 4)
