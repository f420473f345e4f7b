"""From a source to its space of variants."""

from __future__ import annotations

import ast
from collections import deque

from kopt.engine.search.knobs.hints import Hints, hints_in
from kopt.engine.search.knobs.launches import find_in_launches
from kopt.engine.search.knobs.space import Space
from kopt.engine.search.knobs.syntax import File, last_name, parse
from kopt.engine.search.knobs.tables import TRITON_DEFAULTS, Findings, find_autotuned, find_tables
from kopt.records import digest

_recent: deque[Space] = deque(maxlen=64)


def space_of(source: str) -> Space:
    """A source that does not parse has no knobs. A variant of a recent source is not parsed again."""
    for space in reversed(tuple(_recent)):  # a campaign in another thread may add to it
        if (values := space.read(source)) is not None and space.render(values) == source:
            return space
    space = analyse(source)
    _recent.append(space)
    return space


def structure_of(source: str) -> str:
    """A digest shared by sources that differ only in knob values, comments, docstrings and layout."""
    return space_of(source).structure


def analyse(source: str) -> Space:
    file = parse(source)
    if file is None:
        return Space(source, digest(source))
    try:
        found = findings_in(file, hints_in(source))
    except RecursionError:  # an expression nested too deeply to follow
        return Space(source, digest(source))
    fingerprints = {
        name: digest(file.text(kernel).replace(f"def {name}(", "def (", 1)) for name, kernel in file.kernels.items()
    }
    return Space(source, _outline(file, found), found.knobs, found.holes, found.presets, fingerprints)


def findings_in(file: File, hints: Hints) -> Findings:
    found = Findings()
    find_tables(file, found)
    find_autotuned(file, found)
    find_in_launches(file, found, hints)
    unused = {knob.id for knob in found.knobs if hints.get(knob.id, 0) is None}
    found.knobs = [knob for knob in found.knobs if knob.id not in unused]
    found.holes = [hole for hole in found.holes if not any(knob.id in unused for knob in hole.knobs)]
    return found


def _outline(file: File, found: Findings) -> str:
    """A digest of the tree without its docstrings and its knobs' values."""
    ends = {hole.span[1]: hole.span[0] for hole in found.holes if hole.span[0] < hole.span[1]}

    def is_hole(node: ast.expr) -> bool:
        start, end = file.span(node)
        return ends.get(end, end) <= start

    words: list[str] = []
    pending: list[object] = [file.tree]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += ("]", *node)
        elif not isinstance(node, ast.AST):
            words.append(repr(node))
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            continue
        elif isinstance(node, ast.keyword) and node.arg in TRITON_DEFAULTS and is_hole(node.value):
            continue  # the same as leaving it out
        elif node in found.bounded:
            pending.append(found.bounded[node])
        elif isinstance(node, ast.Constant) and is_hole(node):
            words.append("knob")
        elif isinstance(node, ast.Call) and last_name(node) == "autotune":
            pending += (argument for argument in node.args if not is_hole(argument))
            pending += (keyword for keyword in node.keywords if not is_hole(keyword.value))
        else:
            words.append(type(node).__name__)
            pending += (getattr(node, name) for name in node._fields if name != "ctx")
    return digest(" ".join(words))
