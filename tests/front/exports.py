"""Builds and imports a best_operator.py without running a campaign."""

import importlib.util
import sys
import textwrap
import uuid

import torch

from kopt.export.operator_file import render
from kopt.judge.reference.conditions import conditions_of
from kopt.records import Device, Measurement, Task, TaskInfo, TensorSpec

CPU = Device("cpu", "Test processor", arch="avx2", units=2, torch_version="2.11", triton_version="3.6")
MATRIX = TensorSpec("args[0]", "float32", (4, 8), (8, 1))


def import_file(path):
    spec = importlib.util.spec_from_file_location(f"exported_{uuid.uuid4().hex}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def conditions_in(path, source, call, mode="train", written=()):
    """What the judge would note of a task whose inputs `call()` makes."""
    path.write_text(textwrap.dedent(source), encoding="utf-8")
    task = import_file(path)
    model = task.Model(*getattr(task, "get_init_inputs", list)()).train(mode == "train")
    return conditions_of(model, call, written)


def export(folder, original, winner, *, inputs=(MATRIX,), modes=("train", "eval"), task=None, **info):
    """Returns the imported file; its text is `.TEXT`."""
    task = Task("task", str(folder / "task.py"), textwrap.dedent(original), **(task or {}))
    if task.kind == "module" and inputs == (MATRIX,) and "conditions" not in info:
        call = lambda: ((torch.randn(4, 8),), {})  # noqa: E731
        info["conditions"] = conditions_in(folder / "judged.py", original, call, info.get("mode", "train"))
    info = TaskInfo(CPU, **{"baselines_ms": {"eager": 2.0, "compile": 1.5}, "inputs": inputs} | info)
    audit = Measurement(0.5, 0.01, 2e-7, baselines_ms=info.baselines_ms, modes=modes)
    text = render(task, info, winner and textwrap.dedent(winner), audit, origin="trial 3")
    path = folder / "out" / "best_operator.py"
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, encoding="utf-8")
    module = import_file(path)
    module.TEXT = text
    return module
