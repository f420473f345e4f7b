"""Imports, one name at a time, and a file's opening block of them."""

from __future__ import annotations

import ast
import itertools
import sys
from collections.abc import Iterable
from typing import NamedTuple


class Import(NamedTuple):
    module: str
    member: str = ""  # empty for `import module`
    alias: str = ""

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    @property
    def binds(self) -> str:
        return self.alias or self.member or self.package

    @property
    def clause(self) -> str:
        return (self.member or self.module) + (f" as {self.alias}" if self.alias else "")


def imports_of(node: ast.AST) -> list[Import]:
    """What one statement imports. Any other kind of statement gives nothing."""
    if isinstance(node, ast.Import):
        return [Import(each.name, "", each.asname or "") for each in node.names]
    if isinstance(node, ast.ImportFrom):
        return [Import("." * node.level + (node.module or ""), each.name, each.asname or "") for each in node.names]
    return []


def import_block(imports: Iterable[Import]) -> str:
    """Each import once, in the usual order: `__future__`, the standard library, and then the rest."""

    def group(item: Import) -> int:
        return 0 if item.module == "__future__" else 1 if item.package in sys.stdlib_module_names else 2

    ordered = sorted(set(imports), key=lambda item: (group(item), bool(item.member), item))
    paragraphs = []
    for _, members in itertools.groupby(ordered, group):
        lines: list[str] = []
        for (module, is_from), items in itertools.groupby(members, lambda item: (item.module, bool(item.member))):
            clauses = [item.clause for item in items]
            lines += [f"from {module} import {', '.join(clauses)}"] if is_from else map("import {}".format, clauses)
        paragraphs.append("\n".join(lines))
    return "\n\n".join(paragraphs)
