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
    def target(self) -> str:
        """The dotted name of what it binds."""
        return f"{self.module}.{self.member}" if self.member else self.module if self.alias else self.package

    @property
    def is_basic(self) -> bool:
        """Whether it can be imported at any moment, or left out, with no effect on other code."""
        return self.package in sys.stdlib_module_names or self.package in ("torch", "triton")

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
    """Each import once: `__future__`, the standard library, torch and Triton, and then the rest in the given order."""

    def group(item: Import) -> int:
        return [item.module == "__future__", item.package in sys.stdlib_module_names, item.is_basic, True].index(True)

    distinct = list(dict.fromkeys(imports))
    ordered = sorted(
        (item for item in distinct if item.is_basic), key=lambda item: (group(item), bool(item.member), item)
    )
    ordered += [item for item in distinct if not item.is_basic]
    paragraphs = []
    for _, members in itertools.groupby(ordered, group):
        lines: list[str] = []
        for (module, is_from), items in itertools.groupby(members, lambda item: (item.module, bool(item.member))):
            clauses = [item.clause for item in items]
            if is_from and "*" not in clauses:
                clauses = [", ".join(clauses)]
            lines += [f"from {module} import {clause}" if is_from else f"import {clause}" for clause in clauses]
        paragraphs.append("\n".join(lines))
    return "\n\n".join(paragraphs)
