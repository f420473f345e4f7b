"""Makes a bundle of a task's winners, and the key by which it is found again."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from kopt.records import Measurement, Task, TaskInfo, digest
from kopt.records.bundle import ORIGINAL, Bundle, Key, Variant
from kopt.source.fusion import triton_operations
from kopt.source.imports import Import, import_block, imports_of
from kopt.source.neighbours import neighbour_digests
from kopt.source.outline import Statement, is_main_block, knob_tables, meaning
from kopt.source.splice import Section, without_copies
from kopt.source.tidy import pruned


def entry_of(task: Task) -> str:
    """The name that a candidate defines."""
    return task.entry or "" if task.kind == "operator" else "ModelNew"


def key_of(task: Task, info: TaskInfo) -> Key:
    workload = info.workload
    specs = [
        (spec.path, spec.dtype, spec.shape, spec.stride, spec.value, spec.follows)
        for spec in (*(workload.inputs or info.inputs), *info.state)
    ]
    ranges = [(each.name, each.low, each.high) for each in workload.ranges]
    mode = info.mode if task.kind == "module" else ""
    training = ["backward", info.conditions.frozen, info.conditions.dropout_rates] if task.backward else []
    return Key(
        computation=info.computation or _code_digest(task),
        signature=digest(repr([entry_of(task), specs, ranges, mode, task.precision, *training])),
        target=info.device.arch if info.device.kind == "cuda" else "cpu",
    )


def _code_digest(task: Task) -> str:
    """Blind to comments, to layout and to how the inputs are made."""
    roots = [entry_of(task)] if task.kind == "operator" else ["Model", "get_init_inputs"]
    code = pruned(Section(task.source).library(), roots)
    return digest(repr([meaning(code.source), neighbour_digests(task)]))


def operations_of(task: Task, info: TaskInfo) -> dict[str, int]:
    if task.kind == "module":
        return info.ops
    return triton_operations(pruned(Section(task.source).library(), [entry_of(task)]).statements)


def make_bundle(task: Task, info: TaskInfo, variants: Iterable[Variant], audit: Measurement | None = None) -> Bundle:
    """Each variant's source is given as it was judged."""
    return Bundle(
        key=key_of(task, info),
        name=task.name,
        kind=task.kind,
        entry=entry_of(task),
        precision=task.precision,
        info=replace(info, warnings=()),  # they may name files
        operations=operations_of(task, info),
        variants=tuple(replace(each, source=each.source and winner_alone(each.source, task)) for each in variants),
        audit=audit,
        backward=task.backward,
    )


def _is_plain_import(statement: Statement | None) -> bool:
    return statement is not None and statement.is_import and bool(statement.binds)


def winner_alone(source: str, task: Task) -> str:
    """A candidate with nothing that it does not use. What it repeats of a module task, it imports instead."""
    entry = entry_of(task)
    whole = Section(source).without(lambda each: is_main_block(each.node))
    # The tables that say how its knobs may move stay, for later campaigns.
    roots = {entry}.union(*map(knob_tables, pruned(whole, [entry]).bound))
    winner = pruned(whole, roots)
    borrowed: set[str] = set()
    if task.kind == "module":
        own = without_copies(winner, Section(task.source).library(), keep=entry, with_imports=True)
        borrowed = (winner.bound - own.bound) & own.mentioned
        winner = pruned(own, roots)
        borrowed &= winner.mentioned
    count = next(index for index, each in enumerate([*winner.statements, None]) if not _is_plain_import(each))
    opening = [item for each in winner.statements[:count] for item in imports_of(each.node)]
    opening += [Import(ORIGINAL, name) for name in sorted(borrowed)]
    return f"{import_block(opening)}\n\n\n{Section.of(winner.statements[count:]).source}".strip() + "\n"
