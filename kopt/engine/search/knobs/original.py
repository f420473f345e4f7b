"""An operator's first candidates: its own code, with the knobs that move the launches which it was seen to make."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress

from kopt.engine.search.knobs.find import findings_in, space_of
from kopt.engine.search.knobs.hints import Hints, with_hints
from kopt.engine.search.knobs.launches import hints_for
from kopt.engine.search.knobs.syntax import parse
from kopt.records import Seed, Task, TaskInfo
from kopt.records.calls import SeenLaunch
from kopt.source.outline import Statement, join, knob_tables
from kopt.source.selftests import without
from kopt.source.splice import Section
from kopt.source.tidy import pruned

ORIGINAL = "original"


def operator_seeds(task: Task, info: TaskInfo) -> list[Seed]:
    source = first_candidate(task.source, str(task.entry), info.launches)
    space, seeds = space_of(source), [Seed(ORIGINAL, source)]
    # An autotuner's trial runs spoil the first call of a kernel that updates its arguments.
    if info.conditions.written and None in (space.read(source) or ()):
        seeds.append(Seed(f"{ORIGINAL}:pinned", space.render(tuple(knob.initial for knob in space.knobs))))
    return seeds


def first_candidate(source: str, entry: str, seen: Sequence[SeenLaunch]) -> str:
    whole = Section(source)
    used = pruned(whole, {entry}.union(*map(knob_tables, pruned(whole, [entry]).bound)))
    hints: Hints = {}
    # Launches are known by their lines.
    unused = [each for each in whole.statements if each not in used.statements and not each.is_import]
    if seen and (file := parse(without(source, unused))):
        with suppress(RecursionError):
            hints = hints_for(file, findings_in(file, {}), seen)
    spaced = (re.sub(r"\A\n{3,}", "\n\n", each.text) for each in used.statements)  # where tests stood
    return with_hints(join(map(Statement, (each.node for each in used.statements), spaced)), hints)
