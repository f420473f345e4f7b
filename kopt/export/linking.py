"""Gives a task's code and its variants one set of global names, in which each keeps its meaning."""

from __future__ import annotations

import builtins
from collections.abc import Mapping
from dataclasses import dataclass

from kopt.records.bundle import ORIGINAL
from kopt.source.imports import imports_of
from kopt.source.outline import Statement
from kopt.source.splice import Section, fresh_names, without_copies


@dataclass(frozen=True)
class Linked:
    original: Section
    variants: Section
    renamed: dict[str, str]  # the original's names that had to change
    entries: dict[str, str]  # the name of each variant's entry, by its source


def _is_borrowing(statement: Statement) -> bool:
    return any(item.module == ORIGINAL for item in imports_of(statement.node))


def borrowed_by(source: Section) -> set[str]:
    """The names that a variant takes from the task."""
    return {name for each in source.statements if _is_borrowing(each) for name in each.binds}


def link(original: Section, sources: Mapping[str, str], entry: str, reserved: Section) -> Linked:
    """`sources` gives, for each variant's source, the name wanted for its entry. `reserved` is the rest of the file."""
    whole = [Section(source) for source in sources]
    sections = [each.without(_is_borrowing).library() for each in whole]
    everything = (original, reserved, *sections)
    shadowed = {
        name for each, own in zip(whole, sections, strict=True) for name in original.shadows(own) - borrowed_by(each)
    }
    # The original keeps its names wherever it can, since other code may import them.
    old = fresh_names(original.clashes(reserved) | shadowed, "original", *everything)
    renamed = original.renamed(old)

    merged = Section("")
    entries: dict[str, str] = {}
    for number, ((source, wanted), before, section) in enumerate(zip(sources.items(), whole, sections, strict=True), 1):
        section = without_copies(section, original, keep=entry)
        section = section.renamed({name: old[name] for name in old.keys() & before.bound - section.bound})
        clashes = section.clashes(reserved) | section.clashes(renamed)
        clashes |= {name for name in section.bound if len(sources) > 1 and hasattr(builtins, name)}
        new = fresh_names(clashes, "fast", *everything)
        is_free = not any(wanted in each.words for each in (original, *sections))
        if is_free or (wanted == entry and entry not in clashes):
            new[entry] = wanted
        section, name = section.renamed(new), new.get(entry, entry)

        # Variants that differ only in knob values share their kernels.
        section = without_copies(section, merged, keep=name)
        new = fresh_names(section.clashes(merged), str(number), *everything, merged)
        entries[source] = new.get(name, name)
        merged = Section.of((*merged.statements, *section.renamed(new).statements))
    return Linked(renamed, merged, old, entries)
