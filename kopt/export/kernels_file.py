"""Writes kernels.py: the winner alone. It is also a whole candidate."""

from __future__ import annotations

from kopt.export import header
from kopt.export.layout import lay_out
from kopt.export.linking import Linked, borrowed_by, link
from kopt.export.operator_file import RUNTIME
from kopt.export.plain import with_plain_class
from kopt.records import Task
from kopt.records.bundle import Bundle
from kopt.source.extract import split_off_imported
from kopt.source.imports import Import, import_block
from kopt.source.splice import Section
from kopt.source.tidy import pruned, without_empty_knobs


def kernels_file(bundle: Bundle, task: Task) -> str:
    sources = [variant.source for variant in reversed(bundle.winners) if variant.source]
    if not sources:
        return header.of_kernels(bundle, task, {}) + "\n"
    extract, plain = split_off_imported(map(with_plain_class, sources), RUNTIME)
    runtime = Section.of(extract.statements)
    linked, futures = _linked(plain, bundle.entry, task, runtime)
    winners = pruned(without_empty_knobs(linked.variants), linked.entries.values())
    sections = {
        "What the winner takes from the original": linked.original,
        "What the winner takes from kopt": runtime,
        "The winner": winners,
    }
    entries = {source: linked.entries[own] for source, own in zip(sources, plain, strict=True)}
    body = lay_out(task, bundle.info, sections, linked.entries.values(), futures)
    return f"{header.of_kernels(bundle, task, entries)}\n\n{body}"


def as_candidate(source: str, entry: str, task: Task) -> str | None:
    """A variant's source with what it takes from `task`, which need not be its own. None if the task lacks that."""
    if not borrowed_by(Section(source)) <= Section(task.source).bound:
        return None
    linked, futures = _linked([source], entry, task, Section(""))
    opening = import_block(Import("__future__", name) for name in futures)
    return "\n\n".join(filter(None, [opening, linked.original.source, linked.variants.source]))


def _linked(sources: list[str], entry: str, task: Task, reserved: Section) -> tuple[Linked, set[str]]:
    sections = [Section(source) for source in sources]
    whole = Section(task.source if task.kind == "module" else "")
    original = pruned(whole.library(), set().union(*map(borrowed_by, sections)))
    if entry in original.mentioned:
        original = original.renamed({entry: f"{entry}_original"})
    linked = link(original, dict.fromkeys(sources, entry), entry, reserved)
    return linked, whole.futures.union(*(section.futures for section in sections))
