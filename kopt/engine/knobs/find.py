"""From a source to its space of variants."""

from __future__ import annotations

from collections import deque

from kopt.engine.knobs.launches import find_in_launches
from kopt.engine.knobs.space import Space
from kopt.engine.knobs.syntax import parse
from kopt.engine.knobs.tables import Findings, find_autotuned, find_tables
from kopt.model import digest

_recent: deque[Space] = deque(maxlen=64)


def space_of(source: str) -> Space:
    """A source that does not parse has no knobs. A variant of a recent source is not parsed again."""
    for space in reversed(_recent):
        if (values := space.read(source)) is not None and space.render(values) == source:
            return space
    space = analyse(source)
    _recent.append(space)
    return space


def structure_of(source: str) -> str:
    """A digest shared by sources that differ only in knob values."""
    return space_of(source).structure


def analyse(source: str) -> Space:
    file = parse(source)
    if file is None:
        return Space(source)
    found = Findings()
    try:
        find_tables(file, found)
        find_autotuned(file, found)
        find_in_launches(file, found)
    except RecursionError:  # an expression nested too deeply to follow
        return Space(source)
    fingerprints = {name: digest(file.text(kernel)) for name, kernel in file.kernels.items()}
    return Space(source, found.knobs, found.holes, found.presets, fingerprints)
