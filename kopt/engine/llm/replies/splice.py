"""Completes a partial answer from the file that it was written against."""

from __future__ import annotations

import ast
import textwrap
from collections.abc import Sequence

from kopt.source.outline import (
    Function,
    Statement,
    bound_by,
    first_line,
    join,
    knob_tables,
    needed_for,
    outline,
    undefined_names,
)

_USUAL_IMPORTS = """\
import math
import torch
import torch.nn as nn
import torch.nn.functional as F
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor
from kopt.runtime import managed
"""


def is_placeholder(node: ast.AST) -> bool:
    """A definition whose body is left out, as in `def kernel(...): ...  # unchanged`."""
    if not isinstance(node, Function | ast.ClassDef):
        return False
    return all(isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant) for each in node.body)


def splice(parent: str, answer: str, entries: frozenset[str]) -> str:
    """The parent, with the answer's statements in the place of those that bind the same names."""
    changes = []
    for change in outline(answer):
        if (with_method := _with_method(parent, change, entries)) is not None:
            parent = with_method
        elif change.binds and not is_placeholder(change.node):
            changes.append(change)
    before = outline(parent)
    merged = list(before)
    for change in changes:
        _place(change, merged, changes)
    return join(_without_orphans(_in_working_order(merged), before, entries))


def _place(change: Statement, merged: list[Statement], changes: Sequence[Statement]) -> None:
    if change.is_import:
        if all(ast.dump(change.node) != ast.dump(each.node) for each in merged if each.is_import):
            merged.insert(_end_of_imports(change, merged), change)
        return
    rivals = [each for each in merged if each.binds & change.binds and not each.is_import]
    if not rivals:
        users = (index for index, each in enumerate(merged) if each.is_definition)
        later = changes[changes.index(change) + 1 :]
        neighbours = (index for new in later for index, old in enumerate(merged) if _replaces(new, old))
        merged.insert(next(neighbours, next(users, len(merged))), change)
    elif rivals[-1].binds <= change.binds:
        merged[merged.index(rivals[-1])] = change
    else:
        merged.insert(merged.index(rivals[-1]) + 1, change)


def _replaces(new: Statement, old: Statement) -> bool:
    return bool(new.binds & old.binds) and not old.is_import


def _end_of_imports(change: Statement, merged: list[Statement]) -> int:
    if isinstance(change.node, ast.ImportFrom) and change.node.module == "__future__":
        return 0
    for index, each in enumerate(merged):
        if not each.is_import and not (index == 0 and isinstance(each.node, ast.Expr)):
            return index
    return len(merged)


def _in_working_order(statements: list[Statement]) -> list[Statement]:
    """Moves a statement up if one above it needs its name while the file is imported."""
    ordered: dict[Statement, None] = {}
    visited: set[Statement] = set()
    first_binders = {name: each for each in reversed(statements) for name in each.binds}

    def add(statement: Statement) -> None:
        if statement not in visited:
            visited.add(statement)
            for name in sorted(statement.read_at_import & first_binders.keys()):
                add(first_binders[name])
            ordered[statement] = None

    for each in statements:
        add(each)
    return list(ordered)


def _without_orphans(merged: list[Statement], before: Sequence[Statement], entries: frozenset[str]) -> list[Statement]:
    """Drops the parent's kernels and knobs that the answer put out of use, so that nobody tunes them."""

    def in_use(statements: Sequence[Statement]) -> frozenset[str]:
        roots = entries.union(*(each.uses for each in statements if not each.binds))
        return bound_by(needed_for(roots, statements))

    orphans = set(in_use(before) - in_use(merged))
    for name in [name for name in orphans if name.endswith("_KNOBS")]:
        orphans |= knob_tables(name)
    kept = [each for each in merged if each.is_import or not each.binds or not each.binds <= orphans]
    still_needed = needed_for(bound_by(kept), merged)
    return [each for each in merged if each in kept or each in still_needed]


def _with_method(parent: str, change: Statement, entries: frozenset[str]) -> str | None:
    """The parent with one method of its entry class replaced, if the change is such a method."""
    new = change.node
    if not isinstance(new, Function) or [each.arg for each in new.args.args[:1]] != ["self"]:
        return None
    for statement in outline(parent):
        if isinstance(statement.node, ast.ClassDef) and statement.binds & entries:
            for old in statement.node.body:
                if isinstance(old, Function) and old.name == new.name:
                    lines = parent.split("\n")
                    method = textwrap.indent(change.text.strip("\n"), " " * old.col_offset)
                    lines[first_line(old) - 1 : old.end_lineno] = [method]
                    return "\n".join(lines)
    return None


def borrow(source: str, reference: str) -> str:
    """Adds what the file uses and forgot to define: the reference's helpers and constants, and the usual imports."""
    for donor in (reference, _USUAL_IMPORTS):
        missing = undefined_names(source)
        if not missing:
            break
        own = list(outline(source))
        known = bound_by(own)
        lent = needed_for(missing, (each for each in outline(donor) if not each.binds <= known))
        if lent:
            place = _end_of_imports(lent[0], own)
            source = join(_in_working_order(own[:place] + lent + own[place:]))
    return source
