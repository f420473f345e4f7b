"""Writes best_operator.py: the original code, the winner, and a guard that chooses between them."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

from kopt.export import baselines, header
from kopt.records import Measurement, Mode, Task, TaskInfo
from kopt.source.splice import Section, fresh_names, without_copies

RUNTIME = Path(__file__).with_name("runtime")
GUARD_FILES = {"module": ("calls", "twin", "module_guard"), "operator": ("calls", "operator_guard")}
TASK_FUNCTIONS = ("get_inputs", "get_init_inputs", "get_input_kwargs")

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

UNCHANGED_MODULE = '''\
class ModelNew(Model):
    """The original, unchanged."""
'''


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


def render(
    task: Task,
    info: TaskInfo,
    source: str | None,
    audit: Measurement | None,
    *,
    origin: str = "",
    baseline: str | None = None,
) -> str:
    """The text of best_operator.py.

    With no `source` it holds `baseline`, by default the strongest. With no `audit` it is the file to be audited,
    which takes the fast path in both modes and claims no figures.
    """
    if source is None:
        times = (audit and audit.baselines_ms) or info.baselines_ms
        baseline = baseline or min(times, key=times.__getitem__)
        source = baselines.source_of(baseline, task, info)
    else:
        baseline = None
    subject = Subject(task, info, audit, baseline)

    whole = [Section(task.source), *([Section(source)] if source else [])]
    sections = [section.library() for section in whole]
    before, after = _surroundings(task, info, sections)
    futures = sorted(set().union(*(section.futures for section in whole)))
    opening = [
        header.describe(task, info, audit, subject.modes, origin, baseline),
        f"from __future__ import {', '.join(futures)}" if futures else "",
        before,
    ]
    sections = [section.renamed({"__file__": "_TASK_FILE"} if "_TASK_FILE" in before else {}) for section in sections]
    body = _guarded(subject, *sections) if source else _unchanged(task, sections[0])
    parts = ["\n\n".join(filter(None, opening)), *body, after]
    return "\n\n\n".join(part.strip("\n") for part in parts if part) + "\n"


def _titled(title: str, text: str) -> str:
    return f"# ---- {title} ".ljust(100, "-") + "\n\n" + text.strip("\n")


def _unchanged(task: Task, original: Section) -> list[str]:
    return [_titled("The original", original.source), UNCHANGED_MODULE if task.kind == "module" else ""]


def _surroundings(task: Task, info: TaskInfo, sections: list[Section]) -> tuple[str, str]:
    """The lines before and after the code, which give it what it had where it was judged."""
    path = Path(task.path).absolute()
    before, after = [], ""
    if info.device.kind == "cpu":
        before.append("import kopt.hw.cpu\n\nkopt.hw.cpu.activate()")
    if any("__file__" in section.mentioned for section in sections):
        before.append(f"_TASK_FILE = {str(path)!r}")
    packages = set().union(*(section.imported_packages for section in sections)) - {path.stem, "torch", "triton"}
    if any((path.parent / name).is_dir() or any(path.parent.glob(f"{name}.*")) for name in packages):
        folder = repr(str(path.parent))
        before.append(
            "import sys as _sys\n\nimport torch\nimport triton\n\n"
            f"_sys.path.insert(0, {folder})  # the task imports its neighbours"
        )
        after = (
            f"# The task's folder must not hide other modules.\n_sys.path.remove({folder})\n_sys.path.append({folder})"
        )
    return "\n\n".join(before), after


@cache
def _guard(kind: str) -> Section:
    """The guard's files as one, with their imports gathered at the top."""
    imports, bodies = {"import functools"}, []
    for name in GUARD_FILES[kind]:
        section = Section((RUNTIME / f"{name}.py").read_text(encoding="utf-8"))
        opening = [node for node in section.tree.body if isinstance(node, (ast.Import, ast.ImportFrom, ast.Expr))]
        imports |= {ast.unparse(node) for node in opening[1:] if not ast.unparse(node).startswith("from kopt")}
        bodies.append(section.without(opening.__contains__).source.strip())
    ordered = sorted(imports, key=lambda line: (line.startswith("from"), line))
    return Section("\n\n\n".join(["\n".join(ordered), *bodies]))


@lru_cache(8)
def _reserved(kind: str, entry: str) -> Section:
    """Stands for all that follows the winner in the file."""
    return Section(f"{_guard(kind).source}\n_VERIFIED = _GUARD = {entry} = None")


def _guarded(subject: Subject, original: Section, winner: Section) -> list[str]:
    task = subject.task
    entry = task.entry or "" if task.kind == "operator" else "ModelNew"
    guard = _guard(task.kind)
    reserved = _reserved(task.kind, entry)

    shadowed, defined = original.shadows(winner), winner.bound
    winner = without_copies(winner, original, keep=entry)
    used = set().union(*(mentioned - bound for _, bound, mentioned in winner.statements))
    winner = winner.without(lambda node: getattr(node, "name", "") in set(TASK_FUNCTIONS) - used)

    # The original keeps its names wherever it can, since other code may import them.
    old = fresh_names(original.clashes(reserved) | shadowed, "original", original, winner, guard)
    borrowed = {name: new for name, new in old.items() if name in defined - winner.bound}
    original, winner = original.renamed(old), winner.renamed(borrowed)
    new = fresh_names(winner.clashes(reserved) | winner.clashes(original), "fast", original, winner, guard)
    if task.kind == "module":
        new |= fresh_names({"Model"} & winner.bound, "fast", original, winner)
        if not re.search(r"\bFastModel\b", original.source + winner.source):
            new[entry] = "FastModel"
    winner = winner.renamed(new)

    fast = new.get(entry, entry)
    if task.kind == "module":
        arguments = "get_init_inputs" if "get_init_inputs" in original.bound else "tuple"
        ending = MODULE_ENTRY.format(fast=fast, arguments=arguments)
    else:
        ending = _operator_entry(entry, original, old[entry], fast)
    return [
        _titled("The original", original.source),
        _titled("The strongest baseline" if subject.baseline else "The winner", winner.source),
        _titled("The guard: it takes the fast path only for what was verified", guard.source),
        _verified(subject),
        ending,
    ]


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
