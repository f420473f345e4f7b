"""Writes best_operator.py: the original code, the winner, and a guard that chooses between them."""

from __future__ import annotations

import ast
import re
from functools import cache, lru_cache
from pathlib import Path

from kopt.export import baselines, header
from kopt.export.entry import Subject, ending
from kopt.records import Measurement, Task, TaskInfo
from kopt.source.outline import Statement, is_docstring
from kopt.source.splice import Section, fresh_names, without_copies

RUNTIME = Path(__file__).with_name("runtime")
GUARD_FILES = {"module": ("calls", "twin", "module_guard"), "operator": ("calls", "operator_guard")}
TASK_FUNCTIONS = ("get_inputs", "get_init_inputs", "get_input_kwargs")

UNCHANGED_MODULE = '''\
class ModelNew(Model):
    """The original, unchanged."""
'''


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


def _is_opening(statement: Statement) -> bool:
    return statement.is_import or is_docstring(statement.node)


@cache
def _guard(kind: str) -> Section:
    """The guard's files as one, with their imports gathered at the top."""
    imports, bodies = {"import functools"}, []
    for name in GUARD_FILES[kind]:
        section = Section((RUNTIME / f"{name}.py").read_text(encoding="utf-8"))
        opening = [node for node in section.tree.body if isinstance(node, (ast.Import, ast.ImportFrom, ast.Expr))]
        imports |= {ast.unparse(node) for node in opening[1:] if not ast.unparse(node).startswith("from kopt")}
        bodies.append(section.without(_is_opening).source.strip())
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
    used = set().union(*(each.uses for each in winner.statements))
    winner = winner.without(lambda each: each.is_definition and each.name in set(TASK_FUNCTIONS) - used)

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

    return [
        _titled("The original", original.source),
        _titled("The strongest baseline" if subject.baseline else "The winner", winner.source),
        _titled("The guard: it takes the fast path only for what was verified", guard.source),
        ending(subject, original, old.get(entry, entry), new.get(entry, entry)),
    ]
