"""Puts several Python files into one, so that none of them sees another's names."""

from __future__ import annotations

import ast
import builtins
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property

from kopt.parsing import parse_module
from kopt.source.scopes import DEFINITIONS, mentions, rename

MUTABLE = (ast.List, ast.Dict, ast.Set, ast.Call, ast.ListComp, ast.DictComp, ast.SetComp)


class Section:
    """One file's text, and what it does with global names."""

    def __init__(self, source: str) -> None:
        self.source = source.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        self.tree = parse_module(self.source)

    @cached_property
    def statements(self) -> list[tuple[ast.stmt, set[str], set[str]]]:
        """Each top-level statement, with the names that it binds and those that it mentions."""
        found = [(statement, mentions(statement)) for statement in self.tree.body]
        return [(statement, {m.name for m in all if m.binds}, {m.name for m in all}) for statement, all in found]

    @cached_property
    def bound(self) -> set[str]:
        return set().union(*(bound for _, bound, _ in self.statements))

    @cached_property
    def mentioned(self) -> set[str]:
        return set().union(*(mentioned for _, _, mentioned in self.statements))

    @cached_property
    def meanings(self) -> dict[str, set[str]]:
        """For each name, what its bindings import; "" stands for any other binding."""
        targets: dict[ast.AST, str] = {}
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Import):
                targets |= {a: a.name if a.asname else a.name.partition(".")[0] for a in node.names}
            elif isinstance(node, ast.ImportFrom):
                targets |= {a: f"{node.module}.{a.name}" for a in node.names}
        found = defaultdict(set)
        for mention in mentions(self.tree):
            if mention.binds:
                found[mention.name].add(targets.get(mention.node, ""))
        return dict(found)

    @property
    def futures(self) -> set[str]:
        return {alias.name for node in self.tree.body if _is_future(node) for alias in node.names}  # type: ignore[attr-defined]

    @property
    def imported_packages(self) -> set[str]:
        nodes = list(ast.walk(self.tree))
        names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
        return {name.partition(".")[0] for name in names}

    def without(self, unwanted: Callable[[ast.stmt], bool]) -> Section:
        """Drop top-level statements, with the comments just above them."""
        dropped = [statement for statement in self.tree.body if unwanted(statement)]
        if not dropped:
            return self
        kept = [statement for statement in self.tree.body if statement not in dropped]
        kept_rows = {row for statement in kept for row in _rows(statement)}
        rows = {row for statement in dropped for row in _rows(statement)}
        if rows & kept_rows:  # statements joined by semicolons
            return Section("\n".join(map(ast.unparse, kept)))
        lines = self.source.split("\n")
        for row in sorted(rows):
            while row > 0 and row - 1 not in kept_rows and lines[row - 1].startswith("#"):
                row -= 1
                rows.add(row)
        blank = 0
        text = []
        for row, line in enumerate(lines):
            if row not in rows:
                blank = 0 if line.strip() or row in kept_rows else blank + 1
                text += [line] if blank <= 2 else []
        return Section("\n".join(text))

    def library(self) -> Section:
        """What is left once the `__main__` block and the `__future__` imports are gone."""
        return self.without(lambda statement: _is_future(statement) or _is_main_block(statement))

    def renamed(self, names: dict[str, str]) -> Section:
        return Section(rename(self.source, names)) if names else self

    def clashes(self, other: Section) -> set[str]:
        """The names bound here that would change what `other` means."""
        return {
            name
            for name in self.bound & other.mentioned
            if "" in self.meanings[name] or self.meanings[name] != other.meanings.get(name)
        }

    def shadows(self, other: Section) -> set[str]:
        """The names bound here that `other` takes from the built-ins or from a star import."""
        starred = re.search(r"\bimport\s+\*", other.source)
        return {name for name in self.bound & other.mentioned - other.bound if starred or hasattr(builtins, name)}


def _rows(statement: ast.stmt) -> range:
    first = min([statement.lineno, *(decorator.lineno for decorator in getattr(statement, "decorator_list", ()))])
    return range(first - 1, statement.end_lineno or statement.lineno)


def _is_future(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.ImportFrom) and statement.module == "__future__"


def _is_main_block(statement: ast.stmt) -> bool:
    tests = ("__name__ == '__main__'", "'__main__' == __name__")
    return isinstance(statement, ast.If) and not statement.orelse and ast.unparse(statement.test) in tests


def fresh_names(names: Iterable[str], suffix: str, *sections: Section) -> dict[str, str]:
    """A new name for each, that appears nowhere in the sections."""
    taken = {word for section in sections for word in re.findall(r"\w+", section.source)}
    chosen = {}
    for name in sorted(names):
        new = f"{name}_{suffix.upper() if name.isupper() else suffix}"
        while new in taken:
            new += "_"
        taken.add(new)
        chosen[name] = new
    return chosen


def _changed_names(statement: ast.stmt) -> set[str]:
    """Names whose attributes or items a statement assigns, as in `Model.forward = ...`."""
    changed = set()
    for node in ast.walk(statement):
        if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
            while isinstance(node, (ast.Attribute, ast.Subscript)):
                node = node.value
            changed |= {node.id} if isinstance(node, ast.Name) else set()
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "setattr":
            changed |= {argument.id for argument in node.args[:1] if isinstance(argument, ast.Name)}
    return changed


def without_copies(winner: Section, original: Section, keep: str) -> Section:
    """Drop what `winner` repeats of `original`, wherever the one copy can serve both. `keep` is never dropped."""
    ours = {statement: ast.dump(statement) for statement in winner.tree.body}
    theirs = {statement: ast.dump(statement) for statement in original.tree.body}
    known = set(theirs.values())

    def history(section: Section, dumps: dict[ast.stmt, str], name: str) -> list[str]:
        return [
            dumps[statement]
            for statement, bound, mentioned in section.statements
            if name in bound or (name in mentioned and not isinstance(statement, DEFINITIONS) and not bound)
        ]

    suspects = winner.clashes(original)
    imports = winner.bound & original.bound - suspects
    differing = {keep} | original.shadows(winner) | (winner.bound - original.bound)
    differing |= {name for name in suspects if history(winner, ours, name) != history(original, theirs, name)}
    containers = {
        name
        for statement, bound, _ in winner.statements
        if not isinstance(statement, DEFINITIONS) and any(isinstance(node, MUTABLE) for node in ast.walk(statement))
        for name in bound
    }
    rebound = {m.name for m in mentions(winner.tree) if m.binds and m.nested}
    while True:
        own = [entry for entry in winner.statements if ours[entry[0]] not in known or entry[2] & differing]
        more = set()
        for statement, bound, mentioned in own:
            more |= bound | (mentioned & (containers | rebound | _changed_names(statement)))
        if not more - imports - differing:
            break
        differing |= more - imports
    kept = {statement for statement, _, _ in own}
    return winner.without(lambda statement: statement not in kept)
