"""Writes change.patch: an operator's winner, as a change to the user's own file."""

from __future__ import annotations

import ast
import difflib
import io
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kopt import wording
from kopt.records import Bundle, Task
from kopt.source.imports import import_block, imports_of
from kopt.source.operators import method_of, whole_file
from kopt.source.outline import Statement, bound_by, first_line, is_docstring, needed_for, outline
from kopt.source.packages import import_root
from kopt.source.splice import Section, fresh_names
from kopt.source.tasks import encoding_of, plain_text

_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")


class _Edit(NamedTuple):
    start: int  # lines of the user's file, counted from 0
    stop: int
    lines: list[str]


def change_patch(bundle: Bundle, task: Task) -> bytes | None:
    """None where there is no gain to hand over. Of several variants it holds the one that serves most calls."""
    source = next((each.source for each in reversed(bundle.winners) if each.source), None)
    if task.kind != "operator" or source is None or not (edits := _edits(task, source)):
        return None
    old, encoding = _saved(task)
    new = _edited(old.decode(encoding), edits).encode(encoding, "backslashreplace")
    name = os.fsencode(Path(task.path).relative_to(patch_root(task)))
    name += b"\t" * (b" " in name)
    before, after = io.BytesIO(old).readlines(), io.BytesIO(new).readlines()
    changes = difflib.diff_bytes(difflib.unified_diff, before, after, b"a/" + name, b"b/" + name)
    body = b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in changes)
    return _preface(bundle, task).encode(errors="backslashreplace") + body if body else None


def patch_root(task: Task) -> Path:
    """The folder in which the patch applies: the top of the file's repository, or else where it is imported from."""
    repositories = (folder for folder in Path(task.path).parents if (folder / ".git").exists())
    return next(repositories, None) or import_root(task.path, task.source)


def _preface(bundle: Bundle, task: Task) -> str:
    speed = f" With best_operator.py's guard it is {wording.claim(bundle.audit)}." if bundle.audit else ""
    lines = [
        f"Written by kopt.{speed}",
        "Unlike that file, the patched code serves every call, and only those in that file's header were judged.",
        f"Apply it in {patch_root(task)}, with `git apply` or `patch -p1`.",
    ]
    return "".join(f"# {wording.printable(line)}\n" for line in lines)


def _saved(task: Task) -> tuple[bytes, str]:
    """The file's bytes and its encoding, unless it has changed since it was read."""
    with suppress(OSError, SyntaxError, UnicodeError):
        raw = Path(task.path).read_bytes()
        if plain_text(raw.decode(encoding := encoding_of(raw))) == task.text:
            return raw, encoding
    return task.text.encode(), "utf-8"


def _edited(saved: str, edits: Sequence[_Edit]) -> str:
    """Lines that stay keep their own ends, and new ones get the file's usual one."""
    mark = "\ufeff" * saved.startswith("\ufeff")
    text = saved.removeprefix(mark).rstrip("\x1a")
    usual = max(Counter(re.findall(r"\r\n|\r|\n", text)).items(), key=lambda pair: pair[1], default=("\n", 0))[0]
    is_open = not text.endswith(("\n", "\r"))
    lines = _LINE.findall(text + usual * is_open)
    for start, stop, new in sorted(edits, key=lambda edit: edit[:2])[::-1]:
        own = {line.rstrip(): line for line in lines[start:stop]}
        lines[start:stop] = [own.get(line.rstrip(), line + usual) for line in new]
    result = "".join(lines)
    return mark + (result.removesuffix(usual) if is_open else result) + saved[len(mark) + len(text) :]


def _edits(task: Task, source: str) -> list[_Edit]:
    """The winner holds only what the entry uses, so it is merged in statement by statement."""
    user, entry = outline(whole_file(task)), method_of(task) or str(task.entry)
    lines = {each.node.lineno for each in outline(task.source)}
    library = [each for each in user if each.node.lineno in lines]
    own = entry.partition(".")[0]
    winner = _apart_from_other_users(Section(source), user, library, own)
    code = [each for each in winner.statements if not each.is_import and not is_docstring(each.node)]
    code = [each for each in code if not (method_of(task) and each.name == task.entry)]
    twins = dict(_twins(code, library))

    edits = list(_new_imports(winner, user))
    for index, each in enumerate(code):
        if (old := twins.get(each)) is None:
            later = [_top_of(twins[other]) for other in code[index:] if other in twins]
            place = min(later, default=max((twin.node.end_lineno or 0 for twin in twins.values()), default=0))
            gap = [""] * (2 if each.is_definition or not later else 1)
            text = each.text.strip("\n").split("\n")
            edits.append(_Edit(place, place, [*text, *gap] if later else [*gap, *text]))
        elif ast.dump(old.node) != ast.dump(each.node):
            length = (each.node.end_lineno or 0) - first_line(each.node) + 1
            text = each.text.rstrip("\n").split("\n")[-length:]
            neighbours = [other for other in user if other is not old and _share_a_line(other, old)]
            if neighbours:  # as in `A = 1; B = 2`
                parts = sorted([old, *neighbours], key=lambda part: part.node.col_offset)
                changed = {twin: new for new, twin in twins.items()}
                text = ["; ".join(ast.unparse(changed.get(part, part).node) for part in parts)]
            edits.append(_Edit(first_line(old.node) - 1, old.node.end_lineno or 0, text))

    replaced = [each for each in needed_for([own], library) if each.is_definition and each not in twins.values()]
    others = [each for each in user if each not in replaced and each not in twins.values()]
    wanted = needed_for(frozenset().union(*(each.uses for each in (*others, *code))), replaced)
    for each in (each for each in replaced if each not in wanted):
        blank = len(each.text) - len(each.text.lstrip("\n"))
        edits.append(_Edit(_top_of(each) - blank, each.node.end_lineno or 0, []))
    return [edit for index, edit in enumerate(edits) if edit not in edits[:index]]


def _apart_from_other_users(
    winner: Section, user: Sequence[Statement], library: Sequence[Statement], entry: str
) -> Section:
    """What the winner has changed gets a new name if other code of the file relies on the old."""
    behind = needed_for([entry], library)
    outside = frozenset().union(*(each.uses for each in library if each not in behind)) - {entry}
    inner = [each for each in library if entry not in each.binds and not each.is_import]
    shared = bound_by(needed_for(outside, inner)) | bound_by(each for each in user if each not in behind)
    shared -= bound_by(each for each in user if each.is_import) | {entry}
    while True:
        known = {ast.dump(each.node) for each in library}
        changed = bound_by(each for each in winner.statements if ast.dump(each.node) not in known) & shared
        if not changed:
            return winner
        winner = winner.renamed(fresh_names(changed, "fast", winner, Section.of(user)))


def _twins(code: Sequence[Statement], library: Sequence[Statement]) -> Iterator[tuple[Statement, Statement]]:
    free = [each for each in library if not each.is_import]
    for each in code:
        if each.binds:
            twin = next((old for old in free if old.binds == each.binds), None)
        else:
            twin = next((old for old in free if ast.dump(old.node) == ast.dump(each.node)), None)
        if twin:
            free.remove(twin)
            yield each, twin


def _new_imports(winner: Section, user: Sequence[Statement]) -> Iterator[_Edit]:
    first_code = next(index for index, each in enumerate(user) if each.binds and not each.is_import)
    opening = [each for each in user[:first_code] if each.is_import or is_docstring(each.node)]
    known = {item for each in user for item in imports_of(each.node)}
    if new := [item for each in winner.statements for item in imports_of(each.node) if item not in known]:
        futures = [item for item in new if item.module == "__future__"]
        start = user[0].node.end_lineno or 0 if is_docstring(user[0].node) else _top_of(user[0])
        end = opening[-1].node.end_lineno or 0 if opening else start
        for place, items in ((start, futures), (end, [item for item in new if item not in futures])):
            yield from [_Edit(place, place, import_block(items).split("\n"))] if items else ()


def _top_of(statement: Statement) -> int:
    """The index of its first line, or of the comments above it."""
    return (statement.node.end_lineno or 0) - statement.text.lstrip("\n").count("\n")


def _share_a_line(one: Statement, other: Statement) -> bool:
    return one.node.lineno == other.node.end_lineno or other.node.lineno == one.node.end_lineno
