"""The end of best_operator.py: what was verified, and the class or function that the user calls."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kopt.export import baselines
from kopt.records import Measurement, Mode, Task, TaskInfo
from kopt.records.workload import Range
from kopt.source.splice import Section

# What the text imports from the runtime is copied into the file, with all that it needs.
IMPORTS = """\
import functools

import torch

from kopt.export.runtime.calls import _Verified
from kopt.export.runtime.{kind}_guard import _{Kind}Guard
"""

MODULE_ENTRY = '''\
class ModelNew(Model):
    """`Model`, with the kernels above wherever they were verified."""

    _kopt_guard = None

    @functools.wraps(Model.__init__)
    def __init__(self, *args, **kwargs):
        guard = _ModuleGuard(Model, {fast}, {arguments}, _VERIFIED)
        guard.construct(self, args, kwargs)
        self._kopt_guard = guard

    @functools.wraps(Model.forward)
    def forward(self, *args, **kwargs):
        if self._kopt_guard is None:  # the constructor is still running
            return Model.forward(self, *args, **kwargs)
        return self._kopt_guard.run(self, args, kwargs)

    def _apply(self, *args, **kwargs):
        if self._kopt_guard is not None:  # .to() and its kin may change tensors without replacing them
            self._kopt_guard.recheck()
        return Model._apply(self, *args, **kwargs)
'''


class Route(NamedTuple):
    """The first route whose bounds hold a call's sizes serves it. The last has no bounds."""

    bounds: tuple[Range, ...]
    name: str | None  # a class or a function of the file; None runs the original, with no warning


@dataclass(frozen=True)
class Subject:
    """What the file is about, beside the code."""

    task: Task
    info: TaskInfo
    audit: Measurement | None
    baseline: str | None  # the baseline that stands in for a winner

    @property
    def modes(self) -> tuple[Mode, ...]:
        if self.audit is None or self.baseline:
            return ("eval", "train")
        return tuple(sorted({self.info.mode, *self.audit.modes}))


def ending(subject: Subject, original: Section, slow: str, routes: Sequence[Route]) -> str:
    """`slow` is the file's name for the original entry."""
    kind, fast = subject.task.kind, routes[-1].name or slow
    if subject.task.kind == "module":
        arguments = "get_init_inputs" if "get_init_inputs" in original.bound else "tuple"
        entry = MODULE_ENTRY.format(fast=fast, arguments=arguments)
    else:
        entry = _operator_entry(subject.task.entry or "", original, slow, fast)
    return f"{IMPORTS.format(kind=kind, Kind=kind.title())}\n{_verified(subject)}\n\n\n{entry}"


def _verified(subject: Subject) -> str:
    task, info = subject.task, subject.info
    positions = [int(match[1]) for spec in info.inputs if (match := re.match(r"args\[(\d+)\]", spec.path))]
    keywords = [match[1] for spec in info.inputs if (match := re.match(r"kwargs\['(\w+)'\]", spec.path))]
    lines = [
        f"device={info.device.kind!r},",
        f"arch={info.device.arch!r},",
        f"positional={max(positions, default=-1) + 1},",
        f"keywords={tuple(dict.fromkeys(keywords))!r},",
        "inputs={",
    ]
    for spec in info.inputs:
        layout = f"(torch.{spec.dtype}, {tuple(spec.shape)}, {tuple(spec.stride)})" if spec.dtype else repr(spec.value)
        lines.append(f"    {spec.path!r}: {layout},")
    contiguous = tuple(spec.path for spec in info.outputs if spec.dtype and spec.is_contiguous)
    lines += ["},", f"contiguous={contiguous!r},"]
    if baselines.uses_tf32(task, info):
        lines.append("tf32=True,")
    if task.kind == "module":
        random_modes: tuple[Mode, ...] = ()
        if info.dropout == "functional":
            random_modes = subject.modes
        elif info.mode == "eval" and subject.audit is not None:
            random_modes = ("train",)  # nothing showed what training mode calls
        lines += [
            f"modes={subject.modes!r},",
            f"built_mode={'' if task.mode else info.mode!r},",
            f"random_modes={random_modes!r},",
        ]
    return "_VERIFIED = _Verified(\n" + "".join(f"    {line}\n" for line in lines) + ")"


def _operator_entry(entry: str, original: Section, slow: str, fast: str) -> str:
    guard = f"_GUARD = _OperatorGuard({entry!r}, {slow}, {fast}, _VERIFIED)\n\n\n"
    definitions = [node for node in original.tree.body if isinstance(node, ast.FunctionDef) and node.name == slow]
    if not definitions:
        wrapper = f"def {entry}(*args, **kwargs):\n    return _GUARD.run(args, kwargs)"
        return f"{guard}@functools.wraps({slow}, assigned=('__doc__',))\n{wrapper}"
    definition = definitions[-1]
    given = definition.args
    args = [parameter.arg for parameter in (*given.posonlyargs, *given.args)]
    args += [f"*{given.vararg.arg}"] if given.vararg else []
    kwargs = [f"{parameter.arg!r}: {parameter.arg}" for parameter in given.kwonlyargs]
    kwargs += [f"**{given.kwarg.arg}"] if given.kwarg else []
    returns = f" -> {ast.unparse(definition.returns)}" if definition.returns else ""
    docstring = ast.get_docstring(definition)
    return (
        f"{guard}def {entry}({ast.unparse(given)}){returns}:\n"
        + (f"    {docstring!r}\n" if docstring else "")
        + f"    return _GUARD.run(({', '.join(args)}{',' if len(args) == 1 else ''}), {{{', '.join(kwargs)}}})"
    )
