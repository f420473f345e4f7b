"""Replies that are edits: search-and-replace blocks, and unified diffs."""

from __future__ import annotations

import re
from dataclasses import dataclass

_REPLACEMENT = re.compile(
    r"^<{5,9} ?SEARCH *\n(?P<old>(?:(?!<{5}).*\n)*?)={5,9} *\n(?P<new>(?:(?!<{5}).*\n)*?)>{5,9} ?REPLACE", re.MULTILINE
)
_HUNK = re.compile(r"^@@.*\n(?P<body>(?:(?!--- |\+\+\+ )(?:[ +\-].*)?\n)+)", re.MULTILINE)


class EditMisfit(ValueError):
    """An edit's old lines are not in the file, or are there more than once."""


@dataclass(frozen=True)
class Edit:
    old: tuple[str, ...]
    new: tuple[str, ...]


def find_edits(text: str) -> list[Edit]:
    replacements = [
        Edit(tuple(match["old"].split("\n")[:-1]), tuple(match["new"].split("\n")[:-1]))
        for match in _REPLACEMENT.finditer(text)
    ]
    return replacements or [_hunk(match["body"]) for match in _HUNK.finditer(text + "\n")]


def without_edits(text: str) -> str:
    return _REPLACEMENT.sub("", text) if _REPLACEMENT.search(text) else _HUNK.sub("", text + "\n")


def _hunk(body: str) -> Edit:
    lines = body.rstrip("\n").split("\n")
    return Edit(
        tuple(line[1:] for line in lines if not line.startswith("+")),
        tuple(line[1:] for line in lines if not line.startswith("-")),
    )


def apply_edits(source: str, edits: list[Edit]) -> str:
    for edit in edits:
        source = _apply(source, edit)
    return source


def _apply(source: str, edit: Edit) -> str:
    lines = source.split("\n")
    old = [line.rstrip() for line in edit.old]
    bare = [line.rstrip() for line in lines]
    places = [start for start in range(len(lines)) if bare[start : start + len(old)] == old]
    if len(places) == 1:
        return "\n".join([*lines[: places[0]], *edit.new, *lines[places[0] + len(old) :]])
    fragment = "\n".join(old)
    count = len(places) or source.count(fragment)
    if count == 1:  # a part of a line, or a line without its indentation
        start = source.index(fragment)
        before = source[source.rfind("\n", 0, start) + 1 : start]
        return source.replace(fragment, ("\n" + (before if before.isspace() else "")).join(edit.new))
    problem = f"occur {count} times in" if count else "are not in"
    raise EditMisfit(f"The lines that an edit replaces {problem} the file:\n" + "\n".join(edit.old[:4]))
