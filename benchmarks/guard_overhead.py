"""What best_operator.py's guard adds to a call, for an operator and for modules of several sizes.

python benchmarks/guard_overhead.py
"""

import runpy
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from kopt.export.operator_file import render
from kopt.records import Device, Task, TaskInfo, TensorSpec

MODULE = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range({layers}))

    def forward(self, x):
        raise RuntimeError("the guard chose the original")
"""
WINNER = "\nclass ModelNew(Model):\n    def forward(self, x):\n        return x\n"
CALLS = 500


def exported(task: Task, winner: str, folder: Path) -> dict[str, Any]:
    if torch.cuda.is_available():
        device = Device("cuda", "", arch="sm_{}{}".format(*torch.cuda.get_device_capability()))
    else:
        device = Device("cpu", "")
    x, y = (TensorSpec(path, "float32", (4, 8), (8, 1)) for path in ("args[0]", "output"))
    path = folder / "best_operator.py"
    path.write_text(render(task, TaskInfo(device, {"eager": 1.0}, (x,), (y,)), winner, None))
    return runpy.run_path(str(path))


def added_us(guarded: Callable, bare: Callable, x: torch.Tensor) -> float:
    """The two are timed in turns, and each is given its best burst."""
    bursts = [[timeit.timeit(partial(call, x), number=CALLS) for call in (guarded, bare)] for _ in range(200)]
    with_guard, without = map(min, zip(*bursts, strict=True))
    return (with_guard - without) / CALLS * 1e6


@torch.no_grad()
def main(folder: Path) -> None:
    x = torch.ones(4, 8, device="cuda" if torch.cuda.is_available() else "cpu")
    operator = Task("entry", "entry.py", "def entry(x):\n    raise RuntimeError\n", "operator", "entry")
    file = exported(operator, "def entry(x):\n    return x\n", folder)
    print(f"operator: {added_us(file['entry'], file['entry_fast'], x):.1f} us")
    for layers in (1, 10, 100):
        source = MODULE.format(layers=layers)
        file = exported(Task("module", "module.py", source), source + WINNER, folder)
        guarded, bare = (file[name]().to(x.device) for name in ("ModelNew", "FastModel"))
        print(f"module of {layers} layers: {added_us(guarded, bare, x):.1f} us")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
