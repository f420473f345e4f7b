"""Reads task and candidate files as people save them, without running them."""

from __future__ import annotations

import ast
import codecs
import re
import tokenize
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from kopt.config.settings import Settings
from kopt.errors import InputError
from kopt.parsing import parse_module
from kopt.records import Task
from kopt.source.functions import with_function_as_module
from kopt.source.inputs import parse_inputs
from kopt.source.operators import as_operator
from kopt.source.outline import is_kernel
from kopt.source.packages import locate, with_absolute_imports
from kopt.source.scopes import global_names
from kopt.source.selftests import parts_of

MAX_SOURCE_BYTES = 4 * 2**20

# Names in the campaign's folder that a task's own folder must not take.
_RESERVED_NAMES = ("campaign.db", "summary.json", "summary.csv", "report.html", "kopt.log", ".", "..")
_INPUT_FUNCTIONS = ("get_inputs", "get_input_sets", "get_workload")
_CODING_LINE = re.compile(r"^[ \t\f]*#.*?coding[:=][ \t]*[-\w.]+")


@dataclass(frozen=True)
class BrokenTask:
    """A file of a batch that could not be read. The rest of the batch goes on."""

    name: str
    path: str
    error: InputError


def read_source(path: str | Path) -> str:
    """The text of a Python file, with plain newlines. It is known to parse, and to be safe to save as UTF-8."""
    try:
        with open(path, "rb") as file:
            raw = file.read(MAX_SOURCE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(raw) > MAX_SOURCE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_SOURCE_BYTES // 2**20} MB for a source file")
    source = plain_text(_decode(raw, path))
    _parse(source, path)
    return source


def plain_text(saved: str) -> str:
    lines = saved.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a").split("\n")
    # The text is saved again as UTF-8, where its old coding line would be a lie. Line numbers must not move.
    lines[:2] = ["" if _CODING_LINE.match(line) else line for line in lines[:2]]
    return "\n".join(lines)


def encoding_of(raw: bytes) -> str:
    """In it, a byte order mark is a character like any other, so the text encodes to the same bytes again."""
    marks = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be", codecs.BOM_UTF8: "utf-8"}
    # Only the coding line is wanted here; the full decoding reports bad bytes with their line.
    lines = iter(re.sub(rb"[\x80-\xff]", b"?", raw[:4096]).splitlines(keepends=True))
    marked = next((name for mark, name in marks.items() if raw.startswith(mark)), None)
    return marked or tokenize.detect_encoding(lambda: next(lines, b""))[0]


def _decode(raw: bytes, path: str | Path) -> str:
    try:
        return raw.decode(encoding := encoding_of(raw))
    except SyntaxError as error:
        raise InputError(f"{path}, line 1: {error.msg}") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: the text is not {encoding}. "
            "Save the file as UTF-8, or name its encoding on the first line, as in `# coding: gbk`"
        ) from None


def _parse(source: str, path: str | Path) -> ast.Module:
    try:
        return parse_module(source, str(path))
    except SyntaxError as error:
        line = error.lineno or source.count("\n", 0, max(source.find("\0"), 0)) + 1  # Python names none for a NUL
        raise InputError(f"{path}, line {line}: syntax error: {error.msg}") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"{path} is not Python source: {error}") from None


def load_task(path: str | Path, settings: Settings) -> Task:
    """`path` may also be `package.module:function` or `file.py:function`."""
    file, entry = locate(str(path))
    return _load(file, entry or settings.entry, settings)


def _load(path: Path, entry: str | None, settings: Settings) -> Task:
    text = read_source(path)
    source = with_absolute_imports(text, path)
    task = Task(
        name=_stem(path),
        path=str(path.absolute()),
        source=source,
        script="" if source == text else text,
        mode=settings.mode,
        precision=settings.precision,
        allow_torch=settings.allow_torch,
        timeout_s=settings.timeout,
        backward=settings.backward,
        max_memory=None if settings.max_memory is None else str(settings.max_memory),
    )
    names = global_names(_parse(source, path))
    given = (settings.inputs,) if isinstance(settings.inputs, str) else settings.inputs or ()
    for each in given:
        parse_inputs(each)
    inputs = given if len(given) > 1 else next(iter(given), None)
    has_inputs = not names.isdisjoint(_INPUT_FUNCTIONS)
    if "Model" in names and (entry or "").partition(".")[0] not in names:
        if has_inputs or "*" in names or given:
            # One --inputs is for the operators of a batch.
            return replace(task, inputs=None if has_inputs and len(given) < 2 else inputs)
        if not parts_of(source).called:
            raise InputError(f"{path} defines `Model` but no `get_inputs()`, which must return the list of its inputs")
    return as_operator(replace(task, inputs=inputs), entry)


def load_tasks(paths: Iterable[str | Path], settings: Settings) -> list[Task | BrokenTask]:
    """Every task in these files and folders, each under a name of its own."""
    places = [locate(str(path)) for path in paths]
    found = {(file.resolve(), entry): (file, entry) for path, entry in places for file in _task_files(path)}
    files = list(found.values())
    tasks: list[Task | BrokenTask] = []
    for (file, entry), name in zip(files, _distinct_names(files), strict=True):
        try:
            tasks.append(replace(with_function_as_module(_load(file, entry or settings.entry, settings)), name=name))
        except InputError as error:
            tasks.append(BrokenTask(name, str(file.absolute()), error))
    return tasks


def _task_files(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"cannot read {path}: no such file or folder")
    if not path.is_dir():
        return [path]
    files = sorted(_python_files(path))
    imported = {name for file in files for name in _imports_of(file)}
    tasks = [file for file in files if not _is_helper(file, imported)]
    if not tasks:
        raise InputError(f"{path} holds no task: no .py file in it defines `Model` or a @triton.jit kernel")
    return tasks


def _python_files(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        if path.name.startswith((".", "__")):
            continue
        if path.is_dir() and not path.is_symlink():
            # A campaign's output and a virtual environment are full of files that look like tasks.
            if not (path / "campaign.db").exists() and not (path / "pyvenv.cfg").exists():
                yield from _python_files(path)
        elif path.suffix.lower() == ".py":
            yield path


def _imports_of(file: Path) -> Iterator[str]:
    try:
        tree = _parse(read_source(file), file)
    except InputError:
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            dotted = [alias.name for alias in node.names] + [getattr(node, "module", None) or ""]
            yield from (part for name in dotted for part in name.split(".") if part != file.stem)


def _is_helper(file: Path, imported: set[str]) -> bool:
    """Whether a file in a folder of tasks only serves the others. One that cannot be read is reported as a task."""
    try:
        tree = _parse(read_source(file), file)
    except InputError:
        return False
    names = global_names(tree)
    if not names.isdisjoint(_INPUT_FUNCTIONS):
        return False
    return file.stem in imported or not ("Model" in names or any(map(is_kernel, ast.walk(tree))))


def _stem(file: Path) -> str:
    return file.absolute().parent.name if file.stem == "__init__" else file.stem


def _distinct_names(files: list[tuple[Path, str | None]]) -> list[str]:
    """Stems, told apart by their entries or folders, so that a name does not depend on the order of the arguments."""
    stems = Counter(_stem(file).casefold() for file, _ in files)
    taken = set(_RESERVED_NAMES)
    names = {}
    for file, entry in sorted(files, key=lambda pair: (pair[0].resolve(), pair[1] or "")):
        stem = _stem(file)
        base = stem if stems[stem.casefold()] == 1 else f"{stem}-{entry or file.resolve().parent.name}"
        name, count = base, 1
        while name.casefold() in taken:
            count += 1
            name = f"{base}-{count}"
        taken.add(name.casefold())
        names[file, entry] = name
    return [names[pair] for pair in files]
