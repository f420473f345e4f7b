"""A Python file as a list of top-level statements, each with its text and the global names that it binds and uses."""

from __future__ import annotations

import ast
import builtins
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache

from kopt.parsing import parse_module
from kopt.source.scopes import Mention, mentions

Function = ast.FunctionDef | ast.AsyncFunctionDef
_ALWAYS_BOUND = frozenset(dir(builtins)) | {"__file__", "__class__"}


@dataclass(frozen=True, eq=False)
class Statement:
    node: ast.stmt
    text: str  # with the comments and blank lines above it

    @cached_property
    def mentions(self) -> list[Mention]:
        return mentions(self.node)

    @cached_property
    def binds(self) -> frozenset[str]:
        """What importing the file binds here."""
        if is_main_block(self.node):
            return frozenset()
        return frozenset(each.name for each in self.mentions if each.binds and not each.nested)

    @cached_property
    def may_bind(self) -> frozenset[str]:
        """Also what its functions bind through `global`."""
        return frozenset(each.name for each in self.mentions if each.binds)

    @cached_property
    def mentioned(self) -> frozenset[str]:
        return frozenset(each.name for each in self.mentions)

    @property
    def uses(self) -> frozenset[str]:
        return self.mentioned - self.binds

    @property
    def read_at_import(self) -> frozenset[str]:
        """The names that must be there when it runs. A function's body runs later."""
        return frozenset(_read_at_import(self.node)) & self.uses

    @property
    def name(self) -> str:
        return min(self.binds, default="")

    @property
    def is_import(self) -> bool:
        return isinstance(self.node, ast.Import | ast.ImportFrom)

    @property
    def is_future(self) -> bool:
        return isinstance(self.node, ast.ImportFrom) and self.node.module == "__future__"

    @property
    def is_definition(self) -> bool:
        return isinstance(self.node, Function | ast.ClassDef)

    @property
    def is_kernel(self) -> bool:
        return is_kernel(self.node)


def _read_at_import(node: ast.AST) -> set[str]:
    if isinstance(node, ast.Name):
        return {node.id}
    if isinstance(node, Function):
        return set().union(*map(_read_at_import, [*node.decorator_list, node.args, *filter(None, [node.returns])]))
    return set().union(*map(_read_at_import, ast.iter_child_nodes(node)))


def parse(source: str, *, compiled: bool = True) -> ast.Module:
    """Raises `SyntaxError` for all that Python cannot compile."""
    try:
        return parse_module(source, compiled=compiled)
    except (ValueError, RecursionError, MemoryError) as error:
        raise SyntaxError(str(error) or "it is nested too deeply") from None


def parses(source: str) -> bool:
    try:
        outline(source)
    except SyntaxError:
        return False
    return True


@lru_cache(maxsize=8)
def outline(source: str) -> tuple[Statement, ...]:
    """Raises `SyntaxError`."""
    return statements_of(parse(source), source)


def statements_of(tree: ast.Module, source: str) -> tuple[Statement, ...]:
    lines = source.split("\n")
    statements = []
    done = 0
    for node, following in zip(tree.body, [*tree.body[1:], None], strict=False):
        end = node.end_lineno or node.lineno
        own = lines[done:end]
        if node.lineno <= done or (following and following.lineno == end):  # `a = 1; b = 2` becomes two lines
            own = [*lines[done : node.lineno - 1], ast.unparse(node)]
        statements.append(Statement(node, "".join(f"{line}\n" for line in own)))
        done = end
    return tuple(statements)


def first_line(node: ast.stmt) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def is_main_block(node: ast.AST) -> bool:
    """An `if __name__ == "__main__":` that does nothing when the file is imported."""
    if not isinstance(node, ast.If) or node.orelse:
        return False
    is_conjunction = isinstance(node.test, ast.BoolOp) and isinstance(node.test.op, ast.And)
    conditions = getattr(node.test, "values", []) if is_conjunction else [node.test]
    return any(ast.unparse(each) in ("__name__ == '__main__'", "'__main__' == __name__") for each in conditions)


def is_kernel(node: ast.AST) -> bool:
    decorators = node.decorator_list if isinstance(node, Function) else []
    names = (ast.unparse(each.func if isinstance(each, ast.Call) else each) for each in decorators)
    return any(name.rpartition(".")[2] == "jit" for name in names)


def is_docstring(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def bound_by(statements: Iterable[Statement]) -> frozenset[str]:
    return frozenset().union(*(each.binds for each in statements))


def defined_names(source: str) -> list[str]:
    """What a file defines or assigns, in its order. Imports are left out."""
    statements = statements_of(parse(source, compiled=False), source)
    imported = {
        each.name for statement in statements for each in statement.mentions if isinstance(each.node, ast.alias)
    }
    return list(dict.fromkeys(name for each in statements for name in sorted(each.binds - imported)))


def undefined_names(source: str) -> frozenset[str]:
    """Globals that the file reads and never binds."""
    statements = outline(source)
    read = frozenset().union(*(each.mentioned for each in statements))
    return read.difference(_ALWAYS_BOUND, *(each.may_bind for each in statements))


def needed_for(names: Iterable[str], statements: Iterable[Statement], *, effects: bool = False) -> list[Statement]:
    """The statements that bind these names, and those that they need in turn, in the file's order.

    With `effects`, also those that only do something to a needed definition, as `TABLE["a"] = 1` does.
    """
    statements = list(statements)
    own = bound_by(each for each in statements if not each.is_import)
    actions = [each for each in statements if effects and not each.binds and not is_main_block(each.node)]
    wanted = set(names)
    while True:
        acting = {each for each in actions if each.uses & own & wanted}
        found = [each for each in statements if each.binds & wanted or each in acting]
        more = frozenset().union(*(each.uses for each in found)) - wanted
        if not more:
            return found
        wanted |= more


def join(statements: Iterable[Statement]) -> str:
    """The statements' text, with room around those that were not neighbours before."""
    pieces: list[str] = []
    after_definition = False
    for each in statements:
        crowded = (each.is_definition or after_definition) and not each.text.startswith("\n\n")
        pieces.append("\n\n" + each.text.lstrip("\n") if crowded else each.text)
        after_definition = each.is_definition
    return "".join(pieces).lstrip("\n")


def knob_tables(name: str) -> set[str]:
    """The names of the tables that may go with a kernel, or with its `_KNOBS`."""
    stem = name.upper().removesuffix("_KNOBS")
    return {f"{stem}_KNOBS", f"{stem}_CHOICES", f"{stem}_PRESETS"}


def same_code(one: str, other: str) -> bool:
    """Whether two files differ only in comments, docstrings and layout."""
    ours, theirs = ([each for each in outline(source) if not is_docstring(each.node)] for source in (one, other))
    if [(each.binds, each.uses) for each in ours] != [(each.binds, each.uses) for each in theirs]:
        return False
    return all(a.text == b.text or meaning(a.text) == meaning(b.text) for a, b in zip(ours, theirs, strict=True))


def meaning(source: str) -> str:
    """A text that sources share when they differ only in comments, docstrings and layout."""
    tree = parse(source, compiled=False)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | Function) and node.body and is_docstring(node.body[0]):
            del node.body[0]
    return ast.unparse(tree)
