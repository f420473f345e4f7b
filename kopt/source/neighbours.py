"""The files beside a task, or in its package, that it imports, directly or through each other."""

import ast
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from kopt.parsing import parse_module
from kopt.records import Task, digest
from kopt.source.imports import imports_of
from kopt.source.packages import import_root


def neighbours(task: Task) -> dict[str, bytes]:
    """Their contents, by path from the task's folder. Those of its package may lie above that."""
    own = Path(task.path).absolute()
    roots = list(dict.fromkeys([own.parent, import_root(own, task.source)]))
    found: dict[Path, bytes] = {}
    unread: list[tuple[Path, str | bytes]] = [(own, task.source)]
    while unread:
        importer, source = unread.pop()
        for path in _files_named_in(source, importer, roots):
            if path not in found and path != own:
                with suppress(OSError):
                    found[path] = path.read_bytes()
                    unread.append((path, found[path]))
    return dict(sorted((os.path.relpath(path, own.parent), content) for path, content in found.items()))


def neighbour_digests(task: Task) -> dict[str, str]:
    # A checkout on another machine may have other line ends.
    return {name: digest(data.replace(b"\r\n", b"\n").decode("latin-1")) for name, data in neighbours(task).items()}


def _files_named_in(source: str | bytes, importer: Path, roots: list[Path]) -> Iterator[Path]:
    try:
        tree = parse_module(source)
    except (SyntaxError, ValueError, RecursionError):
        return  # loading the task reports it
    for node in ast.walk(tree):
        level = getattr(node, "level", 0)
        for item in imports_of(node):
            for package in importer.parents[level - 1 : level] if level else roots:
                yield from _files_of(package, [*filter(None, [*item.module.split("."), item.member])])


def _files_of(package: Path, names: list[str]) -> Iterator[Path]:
    for name in names:
        yield package / f"{name}.py"
        package /= name
        yield package / "__init__.py"
