"""Puts several Python files into one, so that none of them sees another's names."""

from __future__ import annotations

import ast
import builtins
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache, cached_property

from kopt.parsing import parse_module
from kopt.source.imports import imports_of
from kopt.source.outline import Statement, is_main_block, join, statements_of
from kopt.source.scopes import rename

MUTABLE = (ast.List, ast.Dict, ast.Set, ast.Call, ast.ListComp, ast.DictComp, ast.SetComp)


class Section:
    """One file's text, and what it does with global names."""

    def __init__(self, source: str) -> None:
        self.source = source.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")

    @classmethod
    def of(cls, statements: Iterable[Statement]) -> Section:
        """What is known of the statements is not worked out again."""
        known = tuple(statements)
        section = cls(join(known))
        section.statements = known
        return section

    @cached_property
    def tree(self) -> ast.Module:
        return parse_module(self.source)

    @cached_property
    def statements(self) -> tuple[Statement, ...]:
        return statements_of(self.tree, self.source)

    @cached_property
    def bound(self) -> set[str]:
        return set().union(*(each.may_bind for each in self.statements))

    @cached_property
    def mentioned(self) -> set[str]:
        return set().union(*(each.mentioned for each in self.statements))

    @cached_property
    def words(self) -> set[str]:
        return set(re.findall(r"\w+", self.source))

    @cached_property
    def meanings(self) -> dict[str, set[str]]:
        return meanings_in(self.statements)

    @property
    def futures(self) -> set[str]:
        return {item.member for each in self.statements if each.is_future for item in imports_of(each.node)}

    @property
    def imported_packages(self) -> set[str]:
        nodes = (node for each in self.statements if "import" in each.text for node in ast.walk(each.node))
        return {item.package for node in nodes for item in imports_of(node)} - {""}

    def without(self, unwanted: Callable[[Statement], bool]) -> Section:
        """Drop top-level statements, with the comments above them."""
        kept = [each for each in self.statements if not unwanted(each)]
        return self if len(kept) == len(self.statements) else Section.of(kept)

    def library(self) -> Section:
        """What is left once the `__main__` block and the `__future__` imports are gone."""
        return self.without(lambda each: each.is_future or is_main_block(each.node))

    def renamed(self, names: dict[str, str]) -> Section:
        return Section(rename(self.source, names)) if names.keys() & self.mentioned else self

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


def meanings_in(statements: Iterable[Statement]) -> dict[str, set[str]]:
    """For each global name, what its bindings import; "" stands for any other binding."""
    found = defaultdict(set)
    for statement in statements:
        targets = {
            alias: item.target
            for node in ([] if statement.is_definition else ast.walk(statement.node))
            if isinstance(node, ast.Import | ast.ImportFrom)
            for alias, item in zip(node.names, imports_of(node), strict=True)
        }
        for mention in statement.mentions:
            if mention.binds:
                found[mention.name].add(targets.get(mention.node, ""))  # type: ignore[call-overload]
    return dict(found)


def fresh_names(names: Iterable[str], suffix: str, *sections: Section) -> dict[str, str]:
    """A new name for each, that appears nowhere in the sections."""
    taken = set().union(*(section.words for section in sections))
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


def without_copies(winner: Section, original: Section, keep: str, *, with_imports: bool = False) -> Section:
    """Drop what `winner` repeats of `original`, wherever the one copy can serve both. `keep` is never dropped."""
    dump = cache(ast.dump)  # most of a winner has names of its own, and needs none
    known = {dump(each.node) for each in original.statements}

    def history(section: Section, name: str) -> list[str]:
        return [dump(each.node) for each in section.statements if name in (each.may_bind or each.mentioned)]

    suspects = winner.clashes(original)
    imports = winner.bound & original.bound - suspects
    differing = {keep} | original.shadows(winner) | (winner.bound - original.bound)
    differing |= {name for name in suspects if history(winner, name) != history(original, name)}
    containers = {
        name
        for each in winner.statements
        if not each.is_definition and any(isinstance(node, MUTABLE) for node in ast.walk(each.node))
        for name in each.may_bind
    }
    rebound = {m.name for each in winner.statements for m in each.mentions if m.binds and m.nested}
    while True:
        own = {each for each in winner.statements if each.mentioned & differing or dump(each.node) not in known}
        more: set[str] = set()
        for each in own:
            more |= each.may_bind | (each.mentioned & (containers | rebound | _changed_names(each.node)))
        if not more - imports - differing:
            break
        differing |= more - imports
    return winner.without(lambda each: each not in own and not (with_imports and each.is_import))
