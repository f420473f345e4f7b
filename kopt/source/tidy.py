"""Makes generated code fit to be read: nothing unused, one block of imports, the kernels first, and one layout."""

from __future__ import annotations

import ast
import inspect
import itertools
import re
import subprocess
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence

from kopt.source.imports import Import, import_block, imports_of
from kopt.source.outline import Function, Statement, bound_by, is_docstring, knob_tables, needed_for
from kopt.source.splice import Section, meanings_in
from kopt.wording import printable

# With these, a file may reach a name that it never writes out.
_REFLECTION = frozenset({"globals", "locals", "eval", "exec"})
_FORMAT = ("format", "--isolated", "--no-cache", "--line-length=120", "-")


def formatted(source: str) -> str:
    """Layout is not worth a winner, so the code stays as it is if ruff cannot be run or refuses it."""
    try:
        from ruff import find_ruff_bin

        text = source.encode(errors="backslashreplace")
        return subprocess.run([find_ruff_bin(), *_FORMAT], input=text, capture_output=True, check=True).stdout.decode()
    except (ImportError, OSError, subprocess.CalledProcessError):
        return source


def pruned(section: Section, roots: Iterable[str]) -> Section:
    """Only what the `roots` need, and what may do something merely by being run."""
    statements = section.statements
    if section.mentioned & _REFLECTION:
        return section
    fixed = {each for each in statements if each.is_future or _has_effects(each)}
    kept = fixed.union(needed_for(set(roots).union(*(each.mentioned for each in fixed)), statements))
    used = set(roots).union(*(each.uses for each in kept))
    parts = (
        _trimmed(each, used) if each.is_import and each not in fixed else [each] for each in statements if each in kept
    )
    return Section.of(itertools.chain.from_iterable(parts))


def without_empty_knobs(section: Section) -> Section:
    """No launch passes on a table of knobs that has none, so `pruned` can then drop the table."""
    source = section.source
    for each in section.statements:
        if each.name.endswith("_KNOBS") and ast.unparse(each.node) == f"{each.name} = {{}}":
            shorter = re.sub(rf",\s*\*\*{each.name}\b", "", source)
            if len(re.findall(rf"\b{each.name}\b", shorter)) == 1:  # nothing else fills it or reads it
                source = shorter
    return section if source == section.source else Section(source)


def _has_effects(statement: Statement) -> bool:
    node = statement.node
    if statement.is_import:  # a library may register operators that are then called by their names alone
        return any(item.member == "*" or not (item.is_basic or item.member or item.alias) for item in imports_of(node))
    if statement.is_kernel or is_docstring(node):
        return False
    if isinstance(node, Function | ast.ClassDef):
        return bool(node.decorator_list)
    if isinstance(node, ast.Assign | ast.AnnAssign):
        parts = list(ast.walk(node))
        calls = (ast.unparse(part.func) for part in parts if isinstance(part, ast.Call))
        stores = (part for part in parts if isinstance(part, ast.Attribute | ast.Subscript))
        return any(not name.endswith(("dict", "constexpr")) for name in calls) or any(
            isinstance(part.ctx, ast.Store) for part in stores
        )
    return True


def _trimmed(statement: Statement, used: set[str]) -> Sequence[Statement]:
    items = imports_of(statement.node)
    if all(item.binds in used for item in items):
        return [statement]
    return Section(import_block(item for item in items if item.binds in used)).statements


def gather_imports(
    parts: Sequence[Sequence[Statement]], pinned: Collection[str]
) -> tuple[list[Import], list[list[Statement]]]:
    """The imports that can open the file, and the parts without them. Those of `pinned` packages stay in place."""
    everything = [each for part in parts for each in part]
    meanings = meanings_in(everything)
    gathered: list[Import] = []
    moved: set[Statement] = set()
    is_opening = True  # later on, code may have prepared an import, as by changing `sys.path`
    for each in everything:
        items = imports_of(each.node)
        if any(item.member == "*" for item in items):
            break
        if items and all(
            item.package not in ("", *pinned)
            and len(meanings[item.binds]) == 1
            and (is_opening or item.is_basic or item.package == "kopt" or item in gathered)
            for item in items
        ):
            gathered += items
            moved.add(each)
        elif not is_docstring(each.node):
            is_opening = False
    return gathered, [list(_keeping_comments(part, moved)) for part in parts]


def _keeping_comments(part: Sequence[Statement], moved: set[Statement]) -> Iterator[Statement]:
    """What stood above the imports, such as a licence or the file's docstring, goes on as comments."""
    above = ""
    for each in part:
        comments = "".join(itertools.takewhile(lambda line: line.strip()[:1] in "#", each.text.splitlines(True)))
        if each is part[0] and is_docstring(each.node):
            lines = inspect.cleandoc(str(ast.literal_eval(each.node.value))).splitlines()  # type: ignore[attr-defined]
            above += comments + "".join(f"# {printable(line)}\n" for line in lines) + "\n"
        elif each in moved:
            above += comments
        else:
            yield Statement(each.node, f"{above.strip()}\n{each.text}") if above.strip() else each
            above = ""


def leading_kernels(statements: Sequence[Statement], roots: Iterable[str]) -> list[Statement]:
    """The kernels that `roots` use, with their constants and launchers, as far as they can go before all the rest."""
    if any(item.member == "*" for each in statements for item in imports_of(each.node)):
        return []
    used = needed_for(roots, statements)
    kernels = bound_by(each for each in used if each.is_kernel)
    launchers = [each for each in used if each.uses & kernels]
    callers = [each for each in used if each.uses & bound_by(launchers)]
    wanted = {*launchers, *callers, *needed_for(kernels.union(*map(knob_tables, kernels)), statements)}

    bindings = Counter(name for each in statements for name in each.may_bind)
    touched = set().union(*(each.uses for each in statements if not each.binds))
    leading: dict[Statement, None] = {}
    for each in statements:
        if each not in wanted or any(bindings[name] > 1 for name in each.binds):
            continue
        if not isinstance(each.node, Function) and (each.is_import or each.is_definition or _has_effects(each)):
            continue
        reads = each.read_at_import
        if all(other in leading and not other.binds & touched for other in needed_for(reads, statements)):
            leading[each] = None
    return list(leading)
