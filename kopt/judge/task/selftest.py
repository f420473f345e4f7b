"""Learns an operator's arguments by watching its file's `__main__` block call it."""

from __future__ import annotations

import ast
import functools
import re
import sys
import time
from contextlib import suppress
from types import ModuleType
from typing import Any
from unittest import mock

from kopt.errors import InputError
from kopt.judge.task import loading, ranges
from kopt.judge.task.values import Arguments, Inputs, size_of
from kopt.records import Task, TensorSpec
from kopt.source.tasks import main_block

# A block that goes on to benchmark its kernel is cut off after this long.
_WATCH_SECONDS = 20
_KEPT_BYTES = 2**30


class _SeenEnough(BaseException):
    pass


@functools.cache
def recorded_calls(module: ModuleType, task: Task) -> list[Arguments]:
    """The largest call, and those that differ from it only in their sizes."""
    name = str(task.entry)
    entry = getattr(module, name)
    calls: dict[tuple[TensorSpec, ...], Inputs] = {}
    deadline = time.monotonic() + _WATCH_SECONDS

    def watched(*args: Any, **kwargs: Any) -> Any:
        if calls and time.monotonic() > deadline:
            raise _SeenEnough
        inputs = Inputs.of((args, kwargs))
        before = None if (specs := inputs.specs()) in calls else inputs.copy()
        result = entry(*args, **kwargs)
        if before is not None:  # only now: a self-test may make bad calls on purpose
            calls[specs] = before
            _thin_out(calls)
        return result

    block = main_block(ast.parse(task.source))
    code = compile(ast.Module(block.body if block else [], []), f"{loading.TASK_MODULE}.py", "exec")
    problem = f"never calls `{name}`"
    try:
        with mock.patch.object(module, name, watched), mock.patch.object(sys, "argv", [task.path]):
            exec(code, vars(module))
    except (_SeenEnough, SystemExit):
        pass
    except Exception as error:
        problem = f"fails at {loading.explain(error, loading.TASK_MODULE)}"
    if not calls:
        raise InputError(f"the `__main__` block of {task.path} {problem}. Mend it, add `get_inputs()` or pass --inputs")
    return [calls[specs].arguments() for specs in _like_the_largest(calls)]


def _thin_out(calls: dict[tuple[TensorSpec, ...], Inputs]) -> None:
    """A sweep over many large shapes must fit in memory. The smallest and the largest call stay."""
    ordered = sorted(calls, key=lambda specs: size_of(calls[specs].tensors))
    while len(ordered) > 2 and sum(size_of(calls[specs].tensors) for specs in ordered[:-1]) > _KEPT_BYTES:
        del calls[ordered.pop(-2)]


def _like_the_largest(calls: dict[tuple[TensorSpec, ...], Inputs]) -> list[tuple[TensorSpec, ...]]:
    largest = max(calls, key=lambda specs: size_of(calls[specs].tensors))
    alike = [largest]
    for specs in calls:
        if specs != largest and all(spec.numel for spec in specs):  # an empty tensor is an edge case, not work
            with suppress(InputError):
                workload, _ = ranges.infer([*alike, specs])
                sizes = re.findall(r"\w+", " ".join(str(size) for spec in workload.inputs for size in spec.shape))
                # An integer that follows no tensor's size is a setting, such as a block's size or an axis.
                if all(each.name in sizes for each in workload.ranges):
                    alike.append(specs)
    return [specs for specs in calls if specs in alike]
