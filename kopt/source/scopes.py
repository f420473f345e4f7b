"""Finds and renames the global names of a Python file, keeping its comments and layout."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from kopt.parsing import parse_module

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_SCOPES = (*FUNCTIONS, *COMPREHENSIONS, ast.ClassDef)
_NAMELESS = (ast.Constant, ast.expr_context, ast.operator)


@dataclass(frozen=True)
class Mention:
    """One place where a name is read or bound."""

    name: str
    node: ast.AST
    binds: bool
    nested: bool = False  # inside a function or a class


def _split(scope: ast.AST) -> tuple[list[ast.AST], list[ast.AST]]:
    """The parts of a scope that are evaluated outside it, and those evaluated inside."""
    if isinstance(scope, ast.ClassDef):
        return [*scope.decorator_list, *scope.bases, *scope.keywords], list(scope.body)
    if isinstance(scope, COMPREHENSIONS):
        first, *rest = scope.generators
        results = [scope.key, scope.value] if isinstance(scope, ast.DictComp) else [scope.elt]
        return [first.iter], [first.target, *first.ifs, *rest, *results]
    if isinstance(scope, ast.Lambda):
        return [scope.args], [scope.body]
    assert isinstance(scope, (ast.FunctionDef, ast.AsyncFunctionDef))
    return [*scope.decorator_list, scope.args, *filter(None, [scope.returns])], list(scope.body)


def _own_mentions(node: ast.AST) -> Iterator[Mention]:
    if isinstance(node, DEFINITIONS):
        yield Mention(node.name, node, True)
    elif isinstance(node, ast.alias) and node.name != "*":
        yield Mention(node.asname or node.name.partition(".")[0], node, True)
    elif isinstance(node, ast.Global):
        yield from (Mention(name, node, False) for name in node.names)
    elif isinstance(node, (ast.ExceptHandler, ast.MatchAs, ast.MatchStar)) and node.name:
        yield Mention(node.name, node, True)
    elif isinstance(node, ast.MatchMapping) and node.rest:
        yield Mention(node.rest, node, True)


def mentions(root: ast.AST) -> list[Mention]:
    """Every mention under `root` of a name that belongs to the scope that `root` is in."""
    found: list[Mention] = []
    pending = [root]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name):  # these two are most of any file
            found.append(Mention(node.id, node, not isinstance(node.ctx, ast.Load)))
            continue
        if isinstance(node, _NAMELESS):
            continue
        if isinstance(node, _SCOPES):
            outside, inside = _split(node)
            found += _escaping(node, inside)
            pending += outside
        else:
            pending += ast.iter_child_nodes(node)
        if not isinstance(node, ast.expr):
            found += _own_mentions(node)
    return found


def global_names(tree: ast.Module) -> set[str]:
    """The names that a file binds, with "*" among them if it may take any name from another."""
    names = {each.name for each in mentions(tree) if each.binds}
    return names | {"*" for node in ast.walk(tree) if isinstance(node, ast.alias) and node.name == "*"}


def _escaping(scope: ast.AST, inside: list[ast.AST]) -> Iterator[Mention]:
    statements = [mentions(part) for part in inside]
    everything = [mention for statement in statements for mention in statement]
    declared = {m.name for m in everything if isinstance(m.node, ast.Global)}
    local: set[str] = set()
    if isinstance(scope, COMPREHENSIONS):  # its `:=` binds a name of the scope around it
        targets = {node.target for node in ast.walk(scope) if isinstance(node, ast.NamedExpr)}
        yield from (m for m in everything if m.node in targets and not m.nested)
        statements = [[m for m in everything if m.node not in targets or m.nested]]
        everything = statements[0]
    if not isinstance(scope, ast.ClassDef):
        local = {m.name for m in everything if m.binds and not m.nested}
    if isinstance(scope, FUNCTIONS):
        given = scope.args
        parameters = [*given.posonlyargs, *given.args, *given.kwonlyargs, given.vararg, given.kwarg]
        local |= {parameter.arg for parameter in parameters if parameter}
    for statement in statements:
        for mention in statement:
            if mention.name in declared:
                escapes = True
            elif isinstance(scope, ast.ClassDef):  # methods cannot see a class's names, nor can earlier statements
                escapes = mention.nested or not (mention.binds or mention.name in local)
            else:
                escapes = mention.name not in local
            if escapes:
                yield Mention(mention.name, mention.node, mention.binds, nested=True)
        if isinstance(scope, ast.ClassDef):
            local |= {m.name for m in statement if m.binds and not m.nested}


def rename(source: str, names: Mapping[str, str]) -> str:
    """`source` with the given global names replaced."""
    names = {old: new for old, new in names.items() if old != new}
    if not names:
        return source
    tree = parse_module(source)
    lines = source.encode().split(b"\n")
    edits = []
    for mention in mentions(tree):
        if mention.name in names:
            edits += _rename_node(mention.node, mention.name, names[mention.name], lines)
    for row, start, end, text in sorted(edits, reverse=True):
        lines[row] = lines[row][:start] + text.encode() + lines[row][end:]
    try:
        edited = b"\n".join(lines).decode()
        if ast.dump(parse_module(edited)) == ast.dump(tree):
            return edited
    except (SyntaxError, UnicodeDecodeError):
        pass
    # Some names have no position of their own, as in f-strings before Python 3.12. The comments are the price.
    return ast.unparse(tree) + "\n"


def _rename_node(node: ast.AST, old: str, new: str, lines: list[bytes]) -> list[tuple[int, int, int, str]]:
    """Rename it in the tree, and return the same change as edits of the text: row, start, end, replacement."""
    row, column = node.lineno - 1, node.col_offset  # type: ignore[attr-defined]
    if isinstance(node, ast.alias):
        if "." in node.name and not node.asname:
            node.name = old  # `import a.b` binds `a`
        node.asname = new
        return [(row, column, node.end_col_offset or column, f"{node.name} as {new}")]
    if isinstance(node, ast.Name):
        node.id = new
    elif isinstance(node, ast.Global):
        node.names = [new if name == old else name for name in node.names]
    elif isinstance(node, ast.MatchMapping):
        node.rest = new
    else:
        node.name = new  # type: ignore[attr-defined]
    match = re.compile(rb"(?<!\w)" + re.escape(old.encode()) + rb"(?!\w)").search(lines[row], column)
    return [(row, match.start(), match.end(), new)] if match else []
