"""The shape that the exported files share: one block of imports, the kernels, and then the other sections."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from importlib.machinery import all_suffixes
from pathlib import Path

from kopt.records import Task, TaskInfo
from kopt.source.fusion import with_summaries
from kopt.source.imports import Import, import_block
from kopt.source.outline import join
from kopt.source.packages import import_root
from kopt.source.splice import Section
from kopt.source.tidy import formatted, gather_imports, leading_kernels

TITLE_WIDTH = 100


def lay_out(
    task: Task, info: TaskInfo, sections: Mapping[str, Section], roots: Iterable[str], futures: Iterable[str]
) -> str:
    """`sections` are by title. The kernels that `roots` use are taken out of them, and go first."""
    path = Path(task.path).absolute()
    folders = {
        each: _imported_from(each, path, sections.values()) for each in (path.parent, import_root(path, task.source))
    }
    neighbours = set().union(*folders.values())
    reads_files = any("__file__" in section.mentioned for section in sections.values())
    parts = [
        section.renamed({"__file__": "_TASK_FILE"} if reads_files else {}).statements for section in sections.values()
    ]
    imports, rest = gather_imports(parts, pinned=neighbours)
    kernels = leading_kernels([each for part in rest for each in part], roots)
    bodies = {title: [each for each in part if each not in kernels] for title, part in zip(sections, rest, strict=True)}
    summarised = with_summaries([*kernels, *(each for part in bodies.values() for each in part)])
    bodies = {"The kernels": summarised[: len(kernels)], **bodies}

    imports += [Import("__future__", name) for name in futures]
    before, after = [], ""
    if info.device.kind == "cpu":
        imports.append(Import("kopt.hw.cpu"))
        before.append("kopt.hw.cpu.activate()")
    if reads_files:
        before.append(f"_TASK_FILE = {str(path)!r}  # the task finds its own files from here")
    for folder in (repr(str(folder)) for folder, names in folders.items() if names):
        imports.append(Import("sys", alias="_sys"))
        before.append(f"_sys.path.insert(0, {folder})  # the task imports its neighbours")
        after += "# The task's folder must not hide other modules.\n"
        after += f"_sys.path.remove({folder})\n_sys.path.append({folder})\n"
    titled = [f"{f'# ---- {title} '.ljust(TITLE_WIDTH, '-')}\n\n{join(body)}" for title, body in bodies.items() if body]
    return formatted("\n\n\n".join(filter(None, ["\n\n".join([import_block(imports), *before]), *titled, after])))


def _imported_from(folder: Path, path: Path, sections: Iterable[Section]) -> set[str]:
    """The imported packages that lie in that folder. The judge has loaded torch and Triton before any of those."""
    packages = set().union(*(section.imported_packages for section in sections)) - {"torch", "triton"}
    packages -= {path.stem} if folder == path.parent else set()
    return {
        name
        for name in packages
        if any((folder / f"{name}{suffix}").is_file() for suffix in all_suffixes())
        or any((folder / name).glob("**/*.py"))
    }
