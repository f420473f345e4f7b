"""The files beside a task that it imports, directly or through each other."""

import ast
from collections.abc import Iterator
from pathlib import Path

from kopt.parsing import parse_module
from kopt.records import Task, digest


def neighbours(task: Task) -> dict[str, bytes]:
    """Their contents, by path from the task's folder."""
    folder = Path(task.path).parent
    found: dict[str, bytes] = {}
    unread: list[tuple[Path, str | bytes]] = [(Path(Path(task.path).name), task.source)]
    while unread:
        importer, source = unread.pop()
        for path in _files_named_in(source, importer):
            if str(path) in found or str(path) == Path(task.path).name:
                continue
            try:
                found[str(path)] = (folder / path).read_bytes()
            except OSError:
                continue
            unread.append((path, found[str(path)]))
    return dict(sorted(found.items()))


def neighbour_digests(task: Task) -> dict[str, str]:
    # A checkout on another machine may have other line ends.
    return {name: digest(data.replace(b"\r\n", b"\n").decode("latin-1")) for name, data in neighbours(task).items()}


def _files_named_in(source: str | bytes, importer: Path) -> Iterator[Path]:
    try:
        tree = parse_module(source)
    except (SyntaxError, ValueError, RecursionError):
        return  # loading the task reports it
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _files_of(Path(), alias.name.split("."))
        elif isinstance(node, ast.ImportFrom) and node.level <= len(importer.parents):
            package = importer.parents[node.level - 1] if node.level else Path()
            for alias in node.names:
                yield from _files_of(package, [*(node.module.split(".") if node.module else []), alias.name])


def _files_of(package: Path, names: list[str]) -> Iterator[Path]:
    for name in names:
        yield package / f"{name}.py"
        package /= name
        yield package / "__init__.py"
