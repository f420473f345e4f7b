"""The end of best_operator.py: what was verified, and the class or function that the user calls."""

from __future__ import annotations

import ast
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kopt.export import baselines
from kopt.records import Measurement, Mode, Task, TaskInfo, TensorSpec
from kopt.records.workload import Range
from kopt.source.splice import Section
from kopt.source.tidy import pruned

# The module of each name that the text may use. Only those that it uses are copied into the file.
_RUNTIME = {
    "guard": "Verified _Guard",
    "operator_guard": "_Operator",
    "launch": "launch_directly",
    "module_guard": "with_guard",
    "dropout": "_DropoutGuard",
    "settings": "_Settings",
    "deep_settings": "_DeepSettings",
    "nested": "_NestedCall",
    "steps": "_contiguous_result _contiguous_parts _same_inputs _index_bounds _tf32",
    "writes": "_apart",
    "ranges": "Ranges Within",
    "twin": "Twin construct_for_twin",
    "gpu_weight_cache": "_GpuUpdates",
    "training_guard": "_TrainingGuard _TrainingOperatorGuard _once_differentiable",
    "training_twin": "TrainingTwin",
}

_MODULE_ENTRY = '''\
@with_guard({arguments})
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


def without_class(source: str) -> str:
    """A `ModelNew` with nothing to it but `@guarded` needs no twin. It becomes the tuple of what that is given."""
    section = Section(source)
    for each in section.statements:
        match each.node:
            case ast.ClassDef(
                name="ModelNew",
                bases=[ast.Name("Model")],
                decorator_list=[ast.Call(func=ast.Name("guarded" | "kopt_guarded"), args=given, keywords=[])],
                body=[ast.Pass() | ast.Expr(ast.Constant())],
            ):
                rest = section.without(lambda other, each=each: other is each).source  # type: ignore[misc]
                return pruned(Section(f"{rest}\n\nModelNew = {ast.unparse(ast.Tuple(given))}\n"), ["ModelNew"]).source
    return source


def variants_of(winner: Section, name: str | None) -> tuple[str, ...]:
    """Those that `without_class` left under this name."""
    match next((each.node for each in reversed(winner.statements) if name in each.binds), None):
        case ast.Assign(value=ast.Tuple(given)):
            return tuple(map(ast.unparse, given))
    return ()


def ending(subject: Subject, original: Section, slow: str, routes: Sequence[Route]) -> str:
    """`slow` is the file's name for the original entry."""
    is_module = subject.task.kind == "module"
    arguments = ", get_init_inputs" * ("get_init_inputs" in original.bound)
    arguments += ", updates=_GpuUpdates" * (subject.info.device.kind == "cuda" and not subject.task.backward)
    launch = ", lambda: launch_directly(globals())" * (subject.info.device.kind == "cuda")
    variants = []
    for bounds, name, given in routes:
        twin = f"{'Training' * subject.task.backward}Twin({name}{arguments})"
        own = twin if is_module else f"_Operator({name}{launch})"
        for variant in given or [own if name else "None"]:
            variants.append(f"Within({variant}, {emit_bounds(bounds)})" if bounds or not name else variant)
    if is_module:
        options = ["construct=construct_for_twin"] * any(route.name and not route.variants for route in routes)
        if subject.task.backward:
            options.append(_training_guard(subject))
        elif modes := _random_modes(subject):
            options.append(f"guard_type=functools.partial(_DropoutGuard, modes={modes})")
        entry = _MODULE_ENTRY.format(arguments=", ".join(["_VERIFIED", *variants, *options]))
    else:
        entry = _operator_entry(subject.task.entry or "", original, slow, variants)
        entry = entry.replace("_Guard(", "_TrainingOperatorGuard(", 1) if subject.task.backward else entry
    text = f"{_verified(subject)}\n\n\n{entry}"
    used = Section(text).mentioned
    imports = [f"import {name}" for name in ("functools", "torch") if name in used]
    for module, names in _RUNTIME.items():
        imports += [f"from kopt.export.runtime.{module} import {name}" for name in names.split() if name in used]
    return "\n".join([*imports, "", text])


def _training_guard(subject: Subject) -> str:
    conditions, audit = subject.info.conditions, subject.audit
    rates = conditions.dropout_rates | ({"()": 1} if subject.info.mode in conditions.dropout_modes else {})
    options = {"frozen": conditions.frozen, "dropout_modes": conditions.dropout_modes}
    given = ["_TrainingGuard", *(f"{name}={value}" for name, value in options.items() if value)]
    if not subject.baseline:  # which runs the original's own dropout
        given.append(f"rates={rates if audit is None or audit.serves_dropout else {}}")
    if conditions.autocast_types:
        types = ", ".join(f"torch.{each}" for each in conditions.autocast_types)
        given.append(f"autocast=({baselines.HALF_TYPES[subject.task.precision]}, [{types}])")
    return f"guard_type=functools.partial({', '.join(given)})"


def _random_modes(subject: Subject) -> tuple[Mode, ...]:
    """Those in which the original may call a dropout function."""
    if subject.info.dropout == "functional":
        return subject.modes
    # Nothing shows what a module that was judged in eval mode calls in training mode.
    return ("train",) if subject.info.mode == "eval" and subject.audit and "train" in subject.modes else ()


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


def _steps(subject: Subject) -> list[str]:
    task, info, conditions = subject.task, subject.info, subject.info.conditions
    contiguous = [spec.path for spec in info.outputs if spec.dtype and spec.is_contiguous]
    has_indices = any(spec.dtype in ("int32", "int64") for spec in info.inputs)
    needed = {
        "_once_differentiable": task.backward and task.kind == "operator",
        "_tf32": baselines.uses_tf32(task, info),
        "_contiguous_result": contiguous == ["output"],
        f"_contiguous_parts({', '.join(map(repr, contiguous))})": contiguous not in ([], ["output"]),
        f"_apart({', '.join(map(repr, conditions.same))})": conditions.written,
        f"_same_inputs({conditions.same})": conditions.same,
        "_index_bounds": has_indices and task.kind == "module" and info.device.kind == "cuda",
    }
    return [step for step, is_needed in needed.items() if is_needed]


def _verified(subject: Subject) -> str:
    task, info, conditions = subject.task, subject.info, subject.info.conditions
    is_nested = not all(re.fullmatch(r"args\[\d+\]|kwargs\['\w+'\]", spec.path) for spec in info.inputs)
    fields: dict[str, object] = {
        "device": repr(info.device.kind),
        "inputs": emit_inputs(info.workload.inputs or info.inputs),
        "arch": info.device.kind == "cuda" and repr(info.device.arch),
        "ranges": info.workload.ranges and f"Ranges({emit_bounds(info.workload.ranges)})",
        "call": (is_nested or conditions.has_empty_arguments) and "_NestedCall",
        "around": (steps := _steps(subject)) and f"({', '.join(steps)}{',' * (len(steps) == 1)})",
        "writes": conditions.written,
    }
    if task.kind == "module":
        words = " ".join(f"{name}:{mark}".rstrip(":") for name, mark in conditions.settings.items())
        lines = "".join(f'        "{line} "\n' for line in textwrap.wrap(words, 104))
        fields |= {
            "modes": {mode: conditions.opposite_modes if mode == info.mode else () for mode in subject.modes},
            "settings": words and f"(\n{lines}    )",
            "reader": "_DeepSettings" if conditions.is_deep else "_Settings",
            "varying": conditions.varying,
        }
    return "_VERIFIED = Verified(\n" + "".join(f"    {name}={text},\n" for name, text in fields.items() if text) + ")"


def _operator_entry(entry: str, original: Section, slow: str, variants: list[str]) -> str:
    guard = f"_GUARD = _Guard({entry!r}, {slow}, [{', '.join(variants)}], _VERIFIED)\n\n\n"
    definitions = [node for node in original.tree.body if isinstance(node, ast.FunctionDef) and node.name == slow]
    counted = f"\n\n\n{entry}._kopt_guard = _GUARD"
    if not definitions:
        wrapper = f"def {entry}(*args, **kwargs):\n    return _GUARD.run(args, kwargs)"
        return f"{guard}@functools.wraps({slow}, assigned=('__doc__',))\n{wrapper}{counted}"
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
        + f"    return _GUARD.run(({', '.join(args)}{',' if len(args) == 1 else ''}), {{{', '.join(kwargs)}}}){counted}"
    )
