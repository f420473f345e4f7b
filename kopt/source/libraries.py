"""What a task will import, as far as its text shows."""

from __future__ import annotations

import ast
from contextlib import suppress

from kopt.parsing import parse_module
from kopt.records import Task
from kopt.source.imports import imports_of
from kopt.source.neighbours import neighbours

_CHANGES_IMPORTS = ("os.environ", "os.putenv", "sys.path", "sys.modules")


def library_names(task: Task) -> tuple[str, ...]:
    """Dotted names such as `transformers.BertModel`, since a library may import a part only when that is named.

    Nothing for a task that may change what its imports do.
    """
    names: list[str] = []
    sources: list[str | bytes] = [task.source, *neighbours(task).values()]
    for source in sources:
        with suppress(SyntaxError, ValueError, RecursionError):  # loading the task reports it
            names += _names_in(parse_module(source))
    return () if any(name.startswith(_CHANGES_IMPORTS) for name in names) else tuple(dict.fromkeys(names))


def _names_in(tree: ast.Module) -> list[str]:
    imports = [each for node in tree.body for each in imports_of(node) if each.package]
    targets = {each.binds: each.target for each in imports}
    names = [name for each in imports for name in (each.module, each.target)]
    for node in ast.walk(tree):
        path: list[str] = []
        while isinstance(node, ast.Attribute):
            path.insert(0, node.attr)
            node = node.value
        if path and isinstance(node, ast.Name) and node.id in targets:
            names.append(".".join([targets[node.id], *path]))
    return names
