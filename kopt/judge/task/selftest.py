"""Learns an operator's arguments by watching its file's `__main__` block call it."""

from __future__ import annotations

import ast
import functools
import sys
import time
from types import ModuleType
from typing import Any
from unittest import mock

from kopt.errors import InputError
from kopt.judge.task import loading
from kopt.judge.task.values import Arguments, Inputs, size_of
from kopt.records import Task
from kopt.source.tasks import main_block

# A block that goes on to benchmark its kernel is cut off after this long.
_WATCH_SECONDS = 20


class _SeenEnough(BaseException):
    pass


@functools.cache
def largest_call(module: ModuleType, task: Task) -> Arguments:
    name = str(task.entry)
    entry = getattr(module, name)
    largest: list[Inputs] = []
    deadline = time.monotonic() + _WATCH_SECONDS

    def watched(*args: Any, **kwargs: Any) -> Any:
        if largest and time.monotonic() > deadline:
            raise _SeenEnough
        inputs = Inputs.of((args, kwargs))
        is_larger = not largest or size_of(inputs.tensors) > size_of(largest[0].tensors)
        before = inputs.copy() if is_larger else None
        result = entry(*args, **kwargs)
        if before is not None:  # only now: a self-test may make bad calls on purpose
            largest[:] = [before]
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
    if not largest:
        raise InputError(f"the `__main__` block of {task.path} {problem}. Mend it, add `get_inputs()` or pass --inputs")
    return largest[0].arguments()
