"""The end of best_operator.py: what was verified, and the class or function that the user calls."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kopt.export import baselines
from kopt.records import Measurement, Mode, Task, TaskInfo, TensorSpec
from kopt.records.workload import Range
from kopt.source.splice import Section

# The module of each name that the text may use. Only those that it uses are copied into the file.
_RUNTIME = {
    "Verified": "guard",
    "_Guard": "guard",
    "_Operator": "operator_guard",
    "guarded": "module_guard",
    "Twin": "twin",
    "construct_for_twin": "twin",
    "Ranges": "ranges",
    "Within": "ranges",
    "Writes": "writes",
    "with_tf32": "precision",
}

_MODULE_ENTRY = '''\
@guarded({arguments})
class ModelNew(Model):
    """`Model`, with the kernels above wherever they were verified."""
'''


class Route(NamedTuple):
    """The first route whose bounds hold a call's sizes serves it. The last has no bounds."""

    bounds: tuple[Range, ...]
    name: str | None  # a class or a function of the file; None runs the original, with no warning
    variants: tuple[str, ...] = ()  # expressions that stand for the class, if `variants_of` finds any


@dataclass(frozen=True)
class Subject:
    """What the file is about, beside the code."""

    task: Task
    info: TaskInfo
    audit: Measurement | None
    baseline: str | None  # the baseline that stands in for a winner

    @property
    def modes(self) -> tuple[Mode, ...]:
        """The one that was timed is first."""
        passed: Sequence[Mode] = ("eval", "train") if self.audit is None or self.baseline else self.audit.modes
        return tuple(dict.fromkeys([self.info.mode, *passed]))


def variants_of(winner: Section, name: str | None) -> tuple[str, ...]:
    """What `@guarded` is given, if the class of this name has nothing else to it. Such a winner needs no twin."""
    match next((each.node for each in reversed(winner.statements) if name in each.binds), None):
        case ast.ClassDef(
            bases=[ast.Name("Model")],
            decorator_list=[ast.Call(func=ast.Name("guarded" | "kopt_guarded"), args=given, keywords=[])],
            body=[ast.Pass() | ast.Expr(ast.Constant())],
        ):
            return tuple(map(ast.unparse, given))
    return ()


def ending(subject: Subject, original: Section, slow: str, routes: Sequence[Route]) -> str:
    """`slow` is the file's name for the original entry."""
    is_module = subject.task.kind == "module"
    arguments = ", get_init_inputs" if "get_init_inputs" in original.bound else ""
    variants = []
    for bounds, name, given in routes:
        own = f"Twin({name}{arguments})" if is_module else f"_Operator({name})"
        for variant in given or [own if name else "None"]:
            variants.append(f"Within({variant}, {emit_bounds(bounds)})" if bounds or not name else variant)
    if is_module:
        has_twin = any(route.name and not route.variants for route in routes)
        options = ["verified=_VERIFIED", *["construct=construct_for_twin"] * has_twin]
        entry = _MODULE_ENTRY.format(arguments=", ".join(variants + options))
    else:
        entry = _operator_entry(subject.task.entry or "", original, slow, variants)
    text = f"{_verified(subject)}\n\n\n{entry}"
    used = Section(text).mentioned
    imports = [f"import {name}" for name in ("functools", "torch") if name in used]
    imports += [f"from kopt.export.runtime.{module} import {name}" for name, module in _RUNTIME.items() if name in used]
    return "\n".join([*imports, "", text])


def emit_bounds(ranges: Sequence[Range]) -> str:
    return ", ".join(f"{each.name}=({each.low}, {each.high})" for each in ranges)


def emit_inputs(specs: Sequence[TensorSpec]) -> str:
    """The table of a call's arguments, as the runtime reads it."""

    def wanted(spec: TensorSpec) -> str:
        if spec.dtype:
            return f"(torch.{spec.dtype}, {tuple(spec.shape)}, {tuple(spec.stride)})"
        return repr(spec.value) if spec.follows is None else f"(int, {spec.follows!r})"

    return _table({spec.path: wanted(spec) for spec in specs})


def _table(items: Mapping[str, str]) -> str:
    return "{\n" + "".join(f"        {key!r}: {value},\n" for key, value in items.items()) + "    }"


def _verified(subject: Subject) -> str:
    task, info, conditions = subject.task, subject.info, subject.info.conditions
    fields: dict[str, object] = {
        "device": repr(info.device.kind),
        "inputs": emit_inputs(info.workload.inputs or info.inputs),
        "arch": info.device.kind == "cuda" and repr(info.device.arch),
        "ranges": info.workload.ranges and f"Ranges({emit_bounds(info.workload.ranges)})",
        "same": conditions.same,
        "writes": conditions.written and f"Writes({list(conditions.written)})",
        "contiguous": tuple(spec.path for spec in info.outputs if spec.dtype and spec.is_contiguous),
        "around": baselines.uses_tf32(task, info) and "with_tf32",
    }
    if task.kind == "module":
        # Nothing shows what a module that was judged in eval mode calls in training mode.
        unseen = ["train"] if info.mode == "eval" and subject.audit and "train" in subject.modes else []
        fields |= {
            "modes": {mode: conditions.opposite_modes if mode == info.mode else () for mode in subject.modes},
            "random_modes": subject.modes if info.dropout == "functional" else tuple(unseen),
            "settings": conditions.settings,
            "libraries": conditions.libraries,
            "varying": conditions.varying,
        }
    return "_VERIFIED = Verified(\n" + "".join(f"    {name}={text},\n" for name, text in fields.items() if text) + ")"


def _operator_entry(entry: str, original: Section, slow: str, variants: list[str]) -> str:
    guard = f"_GUARD = _Guard({entry!r}, {slow}, [{', '.join(variants)}], _VERIFIED)\n\n\n"
    definitions = [node for node in original.tree.body if isinstance(node, ast.FunctionDef) and node.name == slow]
    counted = f"\n\n\n{entry}._kopt_guard = _GUARD"
    if not definitions:
        wrapper = f"def {entry}(*args, **kwargs):\n    return _GUARD.call(*args, **kwargs)"
        return f"{guard}@functools.wraps({slow}, assigned=('__doc__',))\n{wrapper}{counted}"
    definition = definitions[-1]
    given = definition.args
    args = [parameter.arg for parameter in (*given.posonlyargs, *given.args)]
    args += [f"*{given.vararg.arg}"] if given.vararg else []
    args += [f"{parameter.arg}={parameter.arg}" for parameter in given.kwonlyargs]
    args += [f"**{given.kwarg.arg}"] if given.kwarg else []
    returns = f" -> {ast.unparse(definition.returns)}" if definition.returns else ""
    docstring = ast.get_docstring(definition)
    return (
        f"{guard}def {entry}({ast.unparse(given)}){returns}:\n"
        + (f"    {docstring!r}\n" if docstring else "")
        + f"    return _GUARD.call({', '.join(args)}){counted}"
    )
