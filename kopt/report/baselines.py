"""Each baseline as a candidate's source, for a best_operator.py that has no winner to hold."""

from __future__ import annotations

from pathlib import Path

from kopt.model import Task, TaskInfo

GRAPH_REPLAY = Path(__file__).parents[1] / "synth" / "runtime" / "graph.py"


def source_of(baseline: str, task: Task, info: TaskInfo) -> str | None:
    """None where it is the original as it stands."""
    if task.kind == "operator" or (baseline == "eager" and task.precision == "reference"):
        return None
    return "import torch\n\n\nclass ModelNew(Model):\n    pass\n"
