"""Moves a region's code between frames, the candidates in which each region is a pair of top-level functions."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable

from kopt.records.briefing import GENERATED, HotRegion
from kopt.source.outline import Statement, bound_by, join, knob_tables, meaning, needed_for, outline
from kopt.source.scopes import rename
from kopt.source.splice import Section, meanings_in

_TABLES = ("_KNOBS", "_CHOICES", "_PRESETS")


def is_frame(source: str, regions: Collection[HotRegion]) -> bool:
    return bool(regions) and all(f"\ndef {name}(" in source for region in regions for name in region.functions)


def code_of(source: str, functions: Iterable[str]) -> str:
    """These functions with all that they need, as a file."""
    statements = _with_tables(functions, outline(source))
    imports = dict.fromkeys(f"{ast.unparse(each.node)}\n" for each in statements if each.is_import)
    return f"{''.join(imports)}\n\n{join(each for each in statements if not each.is_import)}".lstrip("\n")


def is_written(source: str, region: HotRegion) -> bool:
    """Whether the region's code is an LLM's, and neither plain PyTorch nor generated."""
    own = [each for each in outline(source) if each.binds & region.functions]
    return not any(map(_is_generated, own)) and meaning(join(own)) != meaning(region.code)


def written_code(source: str) -> str:
    """Of any frame, the regions in which an LLM's kernels run. Empty for another file."""
    statements = outline(source)
    names = [each.name for each in statements if each.name.startswith("region") and not _is_generated(each)]
    pairs = [(name, f"prepare_{name}") for name in names if f"prepare_{name}" in bound_by(statements)]
    written = [pair for pair in pairs if any(each.is_kernel for each in needed_for(pair, statements))]
    return code_of(source, [name for pair in written for name in pair]).strip()


def _is_generated(statement: Statement) -> bool:
    return isinstance(statement.node, ast.FunctionDef) and ast.get_docstring(statement.node) == GENERATED


def _with_tables(names: Iterable[str], statements: Collection[Statement]) -> list[Statement]:
    found = bound_by(needed_for(names, statements, effects=True))
    tables = {table for name in found if name.endswith("_KNOBS") for table in knob_tables(name)}
    return needed_for(found | tables, statements, effects=True)


def graft(frame: str, donor: str, region: HotRegion) -> str:
    """`frame` with the donor's code for the region. What only the old code needed is dropped."""
    statements = outline(frame)
    old = _with_tables(region.functions, statements)
    others = [each for each in statements if each not in old or each.is_import]
    still_wanted = frozenset().union(*(each.mentioned for each in others))
    rest = [each for each in statements if not each.binds & region.functions]
    kept = {*others, *_with_tables(still_wanted, rest)}
    new = _apart_from(code_of(donor, region.functions), [each for each in rest if each in kept], region.functions)
    place = max(index for index, each in enumerate(statements) if each.binds & region.functions)
    before, after = ([each for each in part if each in kept] for part in (statements[:place], statements[place:]))
    imported = {ast.dump(each.node) for each in before if each.is_import}
    return join([*before, *(each for each in new if not (each.is_import and ast.dump(each.node) in imported)), *after])


def _apart_from(code: str, rest: list[Statement], fixed: frozenset[str]) -> list[Statement]:
    """The code's statements, with other names for those that mean something else in the rest, and no second copies."""
    theirs, imported = {name: each for each in rest for name in each.binds}, meanings_in(rest)
    own = outline(code)
    ours = meanings_in(own)
    shared = {name for name in bound_by(own) - fixed if ours[name] == imported.get(name) and "" not in ours[name]}
    helpers = [each for each in own if each.is_definition and not each.is_kernel and each.name in theirs]
    for each in helpers:  # kernels are never shared, since each region has knobs of its own
        if each.uses & bound_by(own) <= shared and ast.dump(each.node) == ast.dump(theirs[each.name].node):
            shared.add(each.name)
    taken = Section(code).words | Section.of(rest).words
    clashing = bound_by(own) & frozenset().union(*(each.mentioned for each in rest)) - shared - fixed
    stems = {_stem(name) for name in clashing}
    renamed = [name for name in bound_by(own) - shared - fixed if _stem(name) in stems]
    count = next(n for n in range(2, len(taken) + 3) if taken.isdisjoint(_numbered(name, n) for name in renamed))
    statements = outline(rename(code, {name: _numbered(name, count) for name in renamed}))
    return [each for each in statements if not (each.binds and each.binds <= shared and not each.is_import)]


def _table_of(name: str) -> str:
    return next((table for table in _TABLES if name.endswith(table)), "")


def _stem(name: str) -> str:
    """The same for a kernel and its tables."""
    return name.removesuffix(_table_of(name)).upper()


def _numbered(name: str, count: int) -> str:
    return f"{name.removesuffix(_table_of(name))}_{count}{_table_of(name)}"
