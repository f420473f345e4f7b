"""`route`: choose a staged strategy by the calls that the module makes."""

from __future__ import annotations

import re
from typing import Literal

from kopt.engine.interfaces import Study
from kopt.engine.search.strategies.staged import analysis, search
from kopt.records import Task, TaskInfo

Family = Literal["recurrent", "attention", "fused", "convolutional", "single", "other"]

_FREE = re.compile(
    "view|reshape|flatten|transpose|permute|squeeze|contiguous|expand|getitem|get$|size|dim$|shape|detach|dropout"
    "|zeros|ones|empty|^to$|^t$"
)
_PRODUCT = "^(linear|r?matmul|mm|bmm|addmm|baddbmm|einsum)$"
_LONGEST_BLOCK = 16
_SHORTEST_SEQUENCE = 4


async def route(study: Study) -> None:
    strategy = analysis if family(study.task, study.info) in ("recurrent", "attention", "fused") else search
    await strategy(study)


def family(task: Task, info: TaskInfo) -> Family:
    calls = [(name.rsplit(".", 1)[-1].strip("_").lower(), count) for name, count in info.ops.items()]

    def count(pattern: str) -> int:
        return sum(times for name, times in calls if re.search(pattern, name))

    working = sum(times for name, times in calls if not _FREE.search(name))
    products, convolutions = count(_PRODUCT), count("^conv")
    matrices = sum(len(spec.shape) >= 2 for spec in info.state)
    if task.kind == "operator":
        return "single"
    if count("^(gru|lstm|rnn)"):
        return "recurrent"
    if count("attention|transformer") or (count("^softmax") and count("^(r?matmul|bmm|baddbmm|einsum)$") >= 2):
        return "attention"
    if matrices and products + convolutions >= _SHORTEST_SEQUENCE * matrices:  # the same weights, step after step
        return "recurrent"
    if convolutions > 1:
        return "convolutional"
    if working <= 1:
        return "single"
    return "fused" if products + convolutions <= 2 and working <= _LONGEST_BLOCK else "other"
