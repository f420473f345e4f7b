"""The part of a prompt that says what the model computes, within a budget of characters."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from kopt.engine.llm.prompts import digests
from kopt.engine.llm.prompts.folding import folded
from kopt.records import Briefing, Task, TaskInfo, TensorSpec
from kopt.source.outline import join, outline, parses

_LONG_REMARK = re.compile(r"\A(#.*\n){40,}")  # such as the description at the top of a live module's file
_LOADER = re.compile(r"(?s)(import \w+\n)+from pathlib import Path\n\nimport torch\n+def saved_file\(.*")  # its code
_LOADED = "# `Model()` takes no arguments, and gives the user's own module, whose layers follow.\n"
_TREE_CHARS = 3000
_KERNELS_SHOWN = 12
_WEIGHTS_SHOWN = 40


@dataclass(frozen=True)
class Reference:
    source: str
    graph: str = ""
    layers: str = ""


def reference(task: Task, briefing: Briefing, budget: int) -> Reference:
    """The task's own code is always whole. The graph, which says exactly what runs, comes before the layers' source."""
    if not briefing.hides_layers:
        return Reference(task.source)
    graph = folded(briefing.graph)
    for region in reversed(briefing.regions[1:]):
        if len(graph) > budget:
            remark = f"# {region.name} is left out. It takes {region.share:.0%} of the time."
            graph = graph.replace(folded(region.code), remark)
    graph = digests.clip(graph, budget)
    tree, *functions = re.split(r"\n\n(?=# )", briefing.layers)
    layers = [digests.clip(tree, min(_TREE_CHARS, budget // 2))]
    for function in functions:
        if len(graph) + sum(map(len, layers)) + len(function) <= budget:
            layers.append(function)
    if left_out := len(functions) + 1 - len(layers):
        layers.append(f"# {left_out} more functions are left out.")
    return Reference(_LOADER.sub(_LOADED, _LONG_REMARK.sub("", task.source)), graph, "\n\n".join(layers))


def without_reference(source: str, task: Task) -> str:
    """A module's candidate, less the long definitions that it repeats from the task. An answer gets them back."""
    if task.kind != "module" or source == task.source or not parses(source):
        return source
    given = {each.text.strip() for each in outline(task.source) if each.is_definition}
    statements = outline(source)
    own = [each for each in statements if each.text.strip() not in given]
    return _LONG_REMARK.sub("", join(own) if len(own) < len(statements) else source)


def weights(state: Sequence[TensorSpec]) -> str:
    """Repeated layers come once, as in `layers.{0..11}.weight`."""
    groups: dict[tuple, list[TensorSpec]] = {}
    for spec in state:
        groups.setdefault(
            (re.sub(r"(?<![^._])\d+(?![^.])", "#", spec.path, count=1), spec.dtype, spec.shape), []
        ).append(spec)
    lines = []
    for (pattern, *_), specs in itertools.islice(groups.items(), _WEIGHTS_SHOWN):
        head, _, tail = pattern.partition("#")
        numbers = [spec.path.removeprefix(head).removesuffix(tail) for spec in specs]
        path = f"{head}{{{_numbers(numbers)}}}{tail}" if len(specs) > 1 else specs[0].path
        lines.append(digests.value(specs[0]).replace(specs[0].path, path, 1))
    more = sum(map(len, list(groups.values())[_WEIGHTS_SHOWN:]))
    return "; ".join(lines) + f"; and {more} more" * bool(more)


def _numbers(numbers: Sequence[str]) -> str:
    steps = {int(second) - int(first) for first, second in itertools.pairwise(numbers)}
    if len(numbers) > 2 and len(steps) == 1:
        return f"{numbers[0]}..{numbers[-1]}" if steps == {1} else f"{numbers[0]},{numbers[1]}..{numbers[-1]}"
    return digests.clip(",".join(numbers), 40)


def baseline_times(info: TaskInfo, briefing: Briefing) -> tuple[str, list[str]]:
    """A heading, and a line for each of the slowest kernels; on a CPU, for each of the slowest torch functions."""
    rows = briefing.kernels or info.op_times
    title = f"`{briefing.baseline}` baseline's kernels" if briefing.kernels else "torch functions of eager"
    shown, rest = rows[:_KERNELS_SHOWN], rows[_KERNELS_SHOWN:]
    others = [(f"{len(rest)} others", sum(row[1] for row in rest), sum(row[2] for row in rest))] if rest else []
    return title, [f"{digests.number(ms)} ms, {count}x {name}" for name, count, ms in (*shown, *others)]
