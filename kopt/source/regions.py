"""Moves a region's code between frames, the candidates in which each region is a pair of top-level functions."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterable

from kopt.records.briefing import GENERATED, FramedRegion, HotRegion
from kopt.source.outline import Statement, bound_by, first_line, join, knob_tables, meaning, needed_for, outline
from kopt.source.scopes import rename
from kopt.source.splice import Section, meanings_in

_TABLES = ("_KNOBS", "_CHOICES", "_PRESETS")
_TABLE_ROW = re.compile(r"^    (\{.*\}),  # (region\w*), form (\w+)$", re.MULTILINE)
_TABLE_KEY = re.compile(r"'([^']*)': ")


def is_frame(source: str, regions: Collection[HotRegion]) -> bool:
    return bool(regions) and all(f"\ndef {name}(" in source for region in regions for name in region.functions)


def is_any_frame(source: str) -> bool:
    return bool(_TABLE_ROW.search(source))


def code_of(source: str, functions: Iterable[str]) -> str:
    """These functions with all that they need, as a file."""
    statements = _with_tables(functions, outline(source))
    imports = dict.fromkeys(f"{ast.unparse(each.node)}\n" for each in statements if each.is_import)
    return f"{''.join(imports)}\n\n{join(each for each in statements if not each.is_import)}".lstrip("\n")


def is_written(source: str, region: HotRegion) -> bool:
    """Whether the region's code is an LLM's, and neither plain PyTorch nor generated."""
    own = [each for each in outline(source) if each.binds & region.functions]
    return not any(map(_is_generated, own)) and meaning(join(own)) != meaning(region.code)


def table_row(region: FramedRegion, paths: Iterable[str]) -> str:
    """For one use of a region, the frame's line that maps its weights' names to those of that use."""
    return f"    {dict(zip(region.weights, paths, strict=True))!r},  # {region.name}, form {region.form}\n"


def regions_in(source: str) -> list[FramedRegion]:
    """Those of any frame, each with its code if an LLM's kernels run in it. Another file has none."""
    rows = {name: (form, paths) for paths, name, form in _TABLE_ROW.findall(source)}
    statements, regions = outline(source) if rows else (), []
    for name, (form, paths) in rows.items():
        functions = HotRegion(name, "").functions
        own = [each for each in statements if each.name in functions and isinstance(each.node, ast.FunctionDef)]
        if bound_by(own) == functions:
            has_kernels = any(each.is_kernel for each in needed_for(functions, statements))
            code = code_of(source, functions) if has_kernels and not any(map(_is_generated, own)) else ""
            regions.append(FramedRegion(name, form, tuple(_TABLE_KEY.findall(paths)), code))
    return regions


def written_code(source: str) -> str:
    """Of any frame, the regions in which an LLM's kernels run, as one file."""
    names = [name for each in regions_in(source) if each.code for name in HotRegion(each.name, "").functions]
    return code_of(source, names).strip()


def transplant(frame: str, region: FramedRegion, donor: FramedRegion) -> str:
    """`frame` with the code of another model's region, which has other names for itself and for its weights."""
    names = {donor.name: region.name, f"prepare_{donor.name}": f"prepare_{region.name}"}
    code, place = rename(donor.code, names), HotRegion(region.name, "")
    if donor.weights != region.weights:
        paths = dict(zip(donor.weights, region.weights, strict=False))
        for function in [each.node for each in reversed(outline(code)) if each.name in place.functions]:
            if isinstance(function, ast.FunctionDef) and len(function.args.args) > 1:
                weights = function.args.args[1].arg
                renaming = f"{weights} = {{name: {weights}[path] for name, path in {paths!r}.items()}}"
                code = _opening_with(renaming, function, code)
    return graft(frame, code, place)


def _opening_with(statement: str, function: ast.FunctionDef, code: str) -> str:
    lines, first = code.split("\n"), function.body[0]
    line = lines[first_line(first) - 1].encode()
    before, after = line[: first.col_offset].decode(), line[first.col_offset :].decode()
    lines[first_line(first) - 1] = f"{before}{statement}{'; ' if before.strip() else chr(10) + before}{after}"
    return "\n".join(lines)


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
