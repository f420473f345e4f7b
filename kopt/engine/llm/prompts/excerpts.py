"""Cuts a large candidate down to the parts that matter to one request."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kopt.source.outline import Statement, bound_by, join, knob_tables, needed_for, outline

_LAUNCHER_CHARS = 3000
_MAX_KERNELS = 6
_LAUNCHES_A_KERNEL = 2


@dataclass(frozen=True)
class Excerpt:
    code: str
    whole: bool = True
    launches: str = ""  # lines of host code that is not shown


def excerpt(source: str, budget: int, wanted: Sequence[str] = ()) -> Excerpt:
    """The whole file if it fits the budget of characters, else the wanted definitions, most wanted first."""
    if len(source) <= budget:
        return Excerpt(source)
    statements = outline(source)
    definitions = {each.name: each for each in statements if each.binds and not each.is_import}
    names = [name for name in dict.fromkeys(wanted) if name in definitions]
    names = names or [each.name for each in statements if each.is_kernel]
    if not names:
        return Excerpt(source)
    shown = {each for each in statements if each.is_import}
    chosen: list[str] = []
    for name in names[:_MAX_KERNELS]:
        more = shown | _with_surroundings(definitions[name], statements)
        if chosen and sum(len(each.text) for each in more) > budget:
            break
        shown = more
        chosen.append(name)
    hidden = [each for each in statements if each not in shown]
    launches = [line for name in chosen for line in _launches(name, hidden, source)[:_LAUNCHES_A_KERNEL]]
    return Excerpt(join(each for each in statements if each in shown), not hidden, "\n".join(launches))


def differences(source: str, other: str) -> list[str]:
    """The names that `source` defines otherwise than `other` does."""
    theirs = {each.text.strip() for each in outline(other)}
    return [each.name for each in outline(source) if each.binds and each.text.strip() not in theirs]


def _with_surroundings(definition: Statement, statements: Sequence[Statement]) -> set[Statement]:
    """A kernel with its helpers, its knobs and any short function that launches it."""
    if not definition.is_kernel:
        return {definition}
    launchers = [
        each
        for each in statements
        if definition.name in each.uses and not each.is_kernel and len(each.text) <= _LAUNCHER_CHARS
    ]
    constants = bound_by(each for each in statements if not each.is_definition and len(each.text) <= _LAUNCHER_CHARS)
    names = {definition.name, *knob_tables(definition.name)}.union(*(each.uses & constants for each in launchers))
    return {*needed_for(names, statements), *launchers}


def _launches(kernel: str, hosts: Iterable[Statement], source: str) -> list[str]:
    calls = [
        node
        for host in hosts
        if kernel in host.uses
        for node in ast.walk(host.node)
        if isinstance(node, ast.Expr | ast.Assign | ast.Return)
        and any(isinstance(each, ast.Name) and each.id == kernel for each in ast.walk(node))
    ]
    lines = source.split("\n")
    return ["\n".join(lines[call.lineno - 1 : call.end_lineno]) for call in calls]
