"""Where a task's file stands in its package. Nothing is imported to find that out."""

from __future__ import annotations

import ast
import importlib.util
import itertools
import re
import sys
from contextlib import suppress
from pathlib import Path

from kopt.errors import InputError
from kopt.parsing import parse_module
from kopt.source.imports import imports_of

_MOST_REEXPORTS = 8


def import_root(path: str | Path, source: str) -> Path:
    """The folder that its package is imported from, or its own if it is in none."""
    folders = list(Path(path).absolute().parents)
    depth = len(list(itertools.takewhile(_is_package, folders)))
    with suppress(SyntaxError, ValueError, RecursionError):  # loading the task reports it
        for node in ast.walk(parse_module(source)):
            # A package needs no __init__.py, and then only the file's imports show it.
            depth = max(depth, getattr(node, "level", 0))
            for item in imports_of(node):
                names = [*item.module.split("."), item.member][:2]
                for index, folder in enumerate(folders[:-1]):
                    if folder.name == names[0] and not _holds(folders[0], names[0]) and _holds(folder, names[1]):
                        depth = max(depth, index + 1)
                        break
    return folders[min(depth, len(folders) - 1)]


def _is_package(folder: Path) -> bool:
    return folder.name.isidentifier() and (folder / "__init__.py").is_file()


def _holds(folder: Path, name: str) -> bool:
    return bool(name) and ((folder / name).is_dir() or (folder / f"{name}.py").is_file())


def module_name(path: str | Path, root: Path) -> str:
    return ".".join(Path(path).absolute().relative_to(root).with_suffix("").parts).removesuffix(".__init__")


def with_absolute_imports(source: str, path: str | Path) -> str:
    """Candidates and exported files lie outside the package. Lines keep their numbers."""
    if not re.search(r"\bfrom\s*\.", source):
        return source
    package = Path(path).absolute().parent.relative_to(import_root(path, source)).parts
    lines = source.encode().split(b"\n")
    relative = [node for node in ast.walk(parse_module(source)) if isinstance(node, ast.ImportFrom) and node.level]
    for node in sorted(relative, key=lambda node: -node.col_offset):
        parents = package[: len(package) - node.level + 1]
        if not parents or not all(name.isidentifier() for name in parents):
            raise InputError(
                f"{path}, line {node.lineno}: its relative import leads to no folder that Python can import"
            )
        line, start = lines[node.lineno - 1], node.col_offset
        opening = f"from {'.'.join(parents)}{'.' if node.module else ' '}".encode()
        lines[node.lineno - 1] = line[:start] + re.sub(rb"from[\s.]*", opening, line[start:], count=1)
    return b"\n".join(lines).decode()


def locate(text: str) -> tuple[Path, str | None]:
    """The file and the entry that `package.module:function`, `file.py:function` or a plain path stands for."""
    place, _, entry = text.rpartition(":")
    if Path(text).expanduser().exists() or not place or not _is_dotted(entry):
        return Path(text).expanduser(), None
    if Path(place).expanduser().is_file() or place.endswith(".py") or not _is_dotted(place):
        return Path(place).expanduser(), entry
    if (path := _file_of(place)) is None:
        raise InputError(f"cannot find the module `{place}` of {text}, in this folder or on Python's path")
    for _ in range(_MOST_REEXPORTS):
        if (origin := _origin(path, entry)) is None:
            break
        path, entry = origin
    return path, entry


def _is_dotted(name: str) -> bool:
    return all(part.isidentifier() for part in name.split("."))


def _file_of(module: str, *roots: Path) -> Path | None:
    first, *rest = module.split(".")
    places = [folder / first for folder in (*roots, Path.cwd(), *map(Path, sys.path))]
    with suppress(ImportError, ValueError):  # an editable install has a finder of its own
        if spec := importlib.util.find_spec(first):
            places += [Path(folder) for folder in spec.submodule_search_locations or ()]
    stems = (place.joinpath(*rest) for place in places)
    return next((file for stem in stems for file in (stem / "__init__.py", Path(f"{stem}.py")) if file.is_file()), None)


def _origin(path: Path, entry: str) -> tuple[Path, str] | None:
    """Where a name comes from that the file only imports."""
    name, dot, method = entry.partition(".")
    with suppress(OSError, SyntaxError, ValueError):  # reading it as a task reports it
        source = importlib.util.decode_source(path.read_bytes())
        tree, root = parse_module(with_absolute_imports(source, path)), import_root(path, source)
        for item in (item for node in tree.body for item in imports_of(node) if item.member):
            if (item.binds == name or item.member == "*") and (file := _file_of(item.module, root)):
                if item.member != "*":
                    return file, item.member + dot + method
                if re.search(rf"(?m)^(def |class )?{name}\b".encode(), file.read_bytes()):
                    return file, entry
    return None
