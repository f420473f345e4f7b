"""Runs a task's exported file beside the original, on a GPU, in a process that cannot import kopt.

    python benchmarks/standalone.py OUT/TASK

It shares no code with the judge. A warning, which means that the file fell back to the original, is a failure.
"""

import importlib.util
import json
import sys
import warnings
from pathlib import Path
from types import ModuleType

import torch
from torch.utils._pytree import tree_leaves


def load(name: str, path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def build(kind: type, task: ModuleType) -> torch.nn.Module:
    torch.manual_seed(0)
    model = kind(*getattr(task, "get_init_inputs", list)())
    for module in model.modules():
        if isinstance(module, torch.nn.modules.dropout._DropoutNd):
            module.p = 0.0
    return model


@torch.no_grad()
def main(folder: Path) -> None:
    sys.modules["kopt"] = None
    report = json.loads((folder / "optimization_report.json").read_text())
    task, best = load("task", Path(report["path"])), load("best_operator", folder / "best_operator.py")
    with torch.device("cuda"):
        original, new = build(task.Model, task), build(best.ModelNew, task)
        inputs = task.get_inputs()
    new.load_state_dict(original.state_dict())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got = new(*inputs)
    wanted = original(*inputs)
    pairs = [pair for pair in zip(tree_leaves(got), tree_leaves(wanted), strict=True) if torch.is_tensor(pair[0])]
    error = max(float(torch.dist(one.float(), other.float()) / other.float().norm()) for one, other in pairs)
    fell_back = [str(warning.message) for warning in caught if "original" in str(warning.message)]
    print(f"relative difference {error:.1e}", *fell_back)
    # Both sides are within the tolerance of the true answer.
    sys.exit(bool(fell_back) or not error <= 2 * report["tolerance"])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
