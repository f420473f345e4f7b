"""A plain function of tensors is optimised as a module, so that it gets a module's seeds and baselines."""

from __future__ import annotations

import re
from dataclasses import replace

from kopt.records import Task
from kopt.source.neighbours import neighbours
from kopt.source.splice import Section

_MODEL = '''

import torch


class Model(torch.nn.Module):
    """`{entry}`, as a module."""

    def __init__(self, function={entry}):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)
'''

_NO_INIT_INPUTS = """

def get_init_inputs():
    return []
"""

_ENTRY = """\
import functools

_MODEL = ModelNew()


@functools.wraps(_MODEL.function)
def {entry}(*args, **kwargs):
    return _MODEL.forward(*args, **kwargs)


{entry}._kopt_module = _MODEL
"""
_IMPORTS_TRITON = re.compile(r"^\s*(import|from)\s.*\btriton\b", re.MULTILINE)


def with_function_as_module(task: Task) -> Task:
    """Unchanged, unless it is an operator in which nothing uses Triton. The module task keeps its `entry`."""
    if task.kind != "operator" or task.entry is None:
        return task
    sources = [task.source, *(data.decode("latin-1") for data in neighbours(task).values())]
    if any(map(_IMPORTS_TRITON.search, sources)):
        return task
    file = Section(task.source)
    entry = "Model_original" if task.entry == "Model" else task.entry
    source = file.renamed({"Model": "Model_original"}).source if "Model" in file.bound else task.source
    source += _MODEL.format(entry=entry) + _NO_INIT_INPUTS * ("get_init_inputs" in file.bound)
    return replace(task, kind="module", source=source, script=task.text, entry=entry, mode=None)


def function_entry(task: Task) -> str:
    """What follows `ModelNew` in the exported file of such a task, to stand for the function."""
    return _ENTRY.format(entry=task.entry) if task.kind == "module" and task.entry else ""
