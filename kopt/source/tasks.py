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
from kopt.source.inputs import parse_inputs
from kopt.source.outline import is_kernel
from kopt.source.scopes import global_names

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
    lines = _decode(raw, path).replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a").split("\n")
    # The text is saved again as UTF-8, where its old coding line would be a lie. Line numbers must not move.
    lines[:2] = ["" if _CODING_LINE.match(line) else line for line in lines[:2]]
    source = "\n".join(lines)
    _parse(source, path)
    return source


def _decode(raw: bytes, path: str | Path) -> str:
    encoding = "utf-8"
    try:
        if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            encoding = "utf-16"
        else:
            # Only the coding line is wanted here; the full decoding below reports bad bytes with their line.
            lines = iter(re.sub(rb"[\x80-\xff]", b"?", raw[:4096]).splitlines(keepends=True))
            marked = raw.startswith(codecs.BOM_UTF8)
            encoding = "utf-8-sig" if marked else tokenize.detect_encoding(lambda: next(lines, b""))[0]
        return raw.decode(encoding)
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
        raise InputError(f"{path}, line {error.lineno or 1}: syntax error: {error.msg}") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"{path} is not Python source: {error}") from None


def load_task(path: str | Path, settings: Settings) -> Task:
    path = Path(path).expanduser()
    source = read_source(path)
    tree = _parse(source, path)
    task = Task(
        name=path.stem,
        path=str(path.absolute()),
        source=source,
        mode=settings.mode,
        precision=settings.precision,
        allow_torch=settings.allow_torch,
        timeout_s=settings.timeout,
        backward=settings.backward,
        max_memory=None if settings.max_memory is None else str(settings.max_memory),
    )
    names = global_names(tree)
    given = (settings.inputs,) if isinstance(settings.inputs, str) else settings.inputs or ()
    for text in given:
        parse_inputs(text)
    inputs = given if len(given) > 1 else next(iter(given), None)
    has_inputs = not names.isdisjoint(_INPUT_FUNCTIONS)
    if "Model" in names and settings.entry not in names:
        if not has_inputs and "*" not in names and not given:
            raise InputError(f"{path} defines `Model` but no `get_inputs()`, which must return the list of its inputs")
        # One --inputs is for the operators of a batch.
        return replace(task, inputs=None if has_inputs and len(given) < 2 else inputs)
    entry = _entry(tree, names, settings.entry, path)
    if not has_inputs and not given and main_block(tree) is None:
        raise InputError(
            f"{path} does not say what to call `{entry}` with. Add `get_inputs()` or a `__main__` block that calls it, "
            'or pass --inputs, as in --inputs "f32[512,512],f32[512,512]"'
        )
    return replace(task, kind="operator", entry=entry, inputs=inputs)


def load_tasks(paths: Iterable[str | Path], settings: Settings) -> list[Task | BrokenTask]:
    """Every task in these files and folders, each under a name of its own."""
    files = list({file.resolve(): file for path in paths for file in _task_files(Path(path).expanduser())}.values())
    tasks: list[Task | BrokenTask] = []
    for file, name in zip(files, _distinct_names(files), strict=True):
        try:
            tasks.append(replace(load_task(file, settings), name=name))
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
    return file.stem in imported or not ("Model" in names or _kernels(tree))


def _distinct_names(files: list[Path]) -> list[str]:
    """Stems, told apart by their folders, so that a name does not depend on the order of the arguments."""
    stems = Counter(file.stem.casefold() for file in files)
    taken = set(_RESERVED_NAMES)
    names = {}
    for file in sorted(files, key=Path.resolve):
        base = file.stem if stems[file.stem.casefold()] == 1 else f"{file.stem}-{file.resolve().parent.name}"
        name, count = base, 1
        while name.casefold() in taken:
            count += 1
            name = f"{base}-{count}"
        taken.add(name.casefold())
        names[file] = name
    return [names[file] for file in files]


def main_block(tree: ast.Module) -> ast.If | None:
    for node in tree.body:
        if isinstance(node, ast.If) and {"__name__", "'__main__'"} <= set(ast.unparse(node.test).split()):
            return node
    return None


def _kernels(tree: ast.Module) -> set[str]:
    return {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and is_kernel(node)}


def _entry(tree: ast.Module, names: set[str], wanted: str | None, path: Path) -> str:
    kernels = _kernels(tree)
    if wanted in kernels:
        raise InputError(f"--entry {wanted} is a kernel of {path}; name the function that launches it")
    if wanted in names:
        return str(wanted)
    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name not in kernels]
    launchers = [function.name for function in functions if _launches(function, kernels or names)]
    launchers = launchers or _autograd_wrappers(tree, kernels or names)
    if wanted is not None:
        hint = f"; these launch a kernel: {', '.join(launchers)}" if launchers else ""
        raise InputError(f"{path} has no function `{wanted}` for --entry{hint}")
    if len(launchers) == 1:
        return launchers[0]
    if launchers:
        raise InputError(f"{path} has several functions that launch a kernel ({', '.join(launchers)}); pass --entry")
    if kernels:
        raise InputError(f"{path} has no top-level function that launches its kernels; add one, or pass --entry")
    raise InputError(f"{path} is not a task: it defines neither a class `Model` nor a @triton.jit kernel")


def _autograd_wrappers(tree: ast.Module, kernels: set[str]) -> list[str]:
    """Functions that apply an autograd function which launches a kernel, and names for its `apply`."""
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    applies = {f"{node.name}.apply" for node in classes if _launches(node, kernels)}
    wrappers = []
    for node in tree.body:
        if isinstance(node, ast.FunctionDef):
            if any(isinstance(part, ast.Attribute) and ast.unparse(part) in applies for part in ast.walk(node)):
                wrappers.append(node.name)
        elif isinstance(node, ast.Assign) and ast.unparse(node.value) in applies:
            wrappers.append(ast.unparse(node.targets[0]))
    return wrappers


def _launches(function: ast.FunctionDef | ast.ClassDef, kernels: set[str]) -> bool:
    return any(
        isinstance(node, ast.Call)
        and isinstance(node.func, ast.Subscript)
        and any(isinstance(part, ast.Name) and part.id in kernels for part in ast.walk(node.func.value))
        for node in ast.walk(function)
    )
