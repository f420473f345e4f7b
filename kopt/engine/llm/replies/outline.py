"""A Python file as a list of top-level statements, each with its text and the names that it binds and uses."""

from __future__ import annotations

import ast
import builtins
import symtable
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from kopt.parsing import parse_module

Function = ast.FunctionDef | ast.AsyncFunctionDef
_ALWAYS_BOUND = frozenset(dir(builtins)) | {"__file__", "__class__"}


@dataclass(frozen=True, eq=False)
class Statement:
    node: ast.stmt
    text: str  # with the comments and blank lines above it
    binds: frozenset[str]
    uses: frozenset[str]

    @property
    def is_import(self) -> bool:
        return isinstance(self.node, ast.Import | ast.ImportFrom)

    @property
    def is_definition(self) -> bool:
        return isinstance(self.node, Function | ast.ClassDef)

    @property
    def is_kernel(self) -> bool:
        return isinstance(self.node, Function) and any("jit" in ast.unparse(each) for each in self.node.decorator_list)

    @property
    def name(self) -> str:
        return min(self.binds, default="")


def parse(source: str) -> ast.Module:
    """Raises `SyntaxError` for all that Python cannot compile."""
    try:
        return parse_module(source, compiled=True)
    except (ValueError, RecursionError, MemoryError) as error:
        raise SyntaxError(str(error) or "it is nested too deeply") from None


def first_line(node: ast.stmt) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


@lru_cache(maxsize=8)
def outline(source: str) -> tuple[Statement, ...]:
    lines = source.split("\n")
    statements: list[Statement] = []
    done = 0
    for node in parse(source).body:
        uses = frozenset(each.id for each in ast.walk(node) if isinstance(each, ast.Name))
        binds, end = _bound_names(node), node.end_lineno or node.lineno
        text = "".join(line + "\n" for line in lines[done:end])
        if node.lineno <= done:  # `a = 1; b = 2` stays in one piece
            previous = statements.pop()
            text, binds, uses = previous.text + text, previous.binds | binds, previous.uses | uses
        statements.append(Statement(node, text, binds, uses - binds))
        done = end
    return tuple(statements)


def parses(source: str) -> bool:
    try:
        outline(source)
    except SyntaxError:
        return False
    return True


def _bound_names(node: ast.AST) -> frozenset[str]:
    if isinstance(node, Function | ast.ClassDef):
        return frozenset({node.name})
    if isinstance(node, ast.alias):
        return frozenset({node.asname or node.name.split(".")[0]})
    if isinstance(node, ast.Name):
        return frozenset({node.id} if isinstance(node.ctx, ast.Store) else ())
    if isinstance(node, ast.Lambda | ast.comprehension) or is_main_guard(node):
        return frozenset()
    return frozenset().union(*map(_bound_names, ast.iter_child_nodes(node)))


def is_main_guard(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)


def bound_by(statements: Iterable[Statement]) -> frozenset[str]:
    return frozenset().union(*(each.binds for each in statements))


def join(statements: Iterable[Statement]) -> str:
    """The statements' text, with room around those that were not neighbours before."""
    pieces: list[str] = []
    after_definition = False
    for each in statements:
        crowded = (each.is_definition or after_definition) and not each.text.startswith("\n")
        pieces.append("\n\n" + each.text if crowded else each.text)
        after_definition = each.is_definition
    return "".join(pieces).lstrip("\n")


@lru_cache(maxsize=2)
def undefined_names(source: str) -> frozenset[str]:
    """Globals that the file reads and never binds."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tables = [symtable.symtable(source, "<reply>", "exec")]
    read, bound = set(), set()
    for table in tables:
        tables.extend(table.get_children())
        for symbol in table.get_symbols():
            if table is tables[0] or (symbol.is_global() and not symbol.is_local()):
                if symbol.is_assigned() or symbol.is_imported():
                    bound.add(symbol.get_name())
                elif symbol.is_referenced():
                    read.add(symbol.get_name())
    return frozenset(read - bound - _ALWAYS_BOUND)


def needed_for(names: Iterable[str], statements: Iterable[Statement]) -> list[Statement]:
    """The statements that bind these names, and those that they need in turn, in the file's order."""
    statements = list(statements)
    wanted = set(names)
    while True:
        found = [each for each in statements if each.binds & wanted]
        more = frozenset().union(*(each.uses for each in found)) - wanted
        if not more:
            return found
        wanted |= more


def knob_tables(name: str) -> set[str]:
    """The names of the tables that may go with a kernel, or with its `_KNOBS`."""
    stem = name.upper().removesuffix("_KNOBS")
    return {f"{stem}_KNOBS", f"{stem}_CHOICES", f"{stem}_PRESETS"}


def same_code(one: str, other: str) -> bool:
    """Whether two files differ only in comments, docstrings and layout."""
    ours, theirs = ([each for each in outline(source) if not _is_docstring(each.node)] for source in (one, other))
    if [(each.binds, each.uses) for each in ours] != [(each.binds, each.uses) for each in theirs]:
        return False
    return all(a.text == b.text or _meaning(a.text) == _meaning(b.text) for a, b in zip(ours, theirs, strict=True))


def _is_docstring(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _meaning(text: str) -> str:
    tree = parse(text)
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef | Function) and _is_docstring(node.body[0]):
            del node.body[0]
    return ast.dump(tree)
