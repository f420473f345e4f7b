"""A task's dealings with the library: the seeds, knobs and examples that it starts from, and the winner it leaves."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from kopt import wording
from kopt.config.settings import NO_LIBRARY
from kopt.engine.log import log
from kopt.engine.search.knobs import Value, space_of
from kopt.engine.state.search import Search
from kopt.errors import Stopped
from kopt.export.bundles import entry_of, key_of, operations_of
from kopt.export.header import describe_inputs
from kopt.export.kernels_file import as_candidate
from kopt.records import Bundle, Seed, Task, TaskInfo, Trial, Variant
from kopt.records.briefing import RECALLED_REGION, FramedRegion
from kopt.records.bundle import ORIGINAL
from kopt.source.outline import join, needed_for, outline
from kopt.source.regions import regions_in, written_code
from kopt.store.library import Library, code_digest
from kopt.store.writer import TaskStore

SAME = "library"
SIMILAR = "library:similar"
MOST_SIMILAR = 2
MOST_DONORS = 8  # of regions
LONGEST_EXAMPLE = 12_000
_MEMORY = "kopt/library"
_KEPT = "kopt/library/kept"  # the code digest of the entry that this campaign last left


@dataclass
class _Recollection:
    seeds: list[Seed] = field(default_factory=list)
    examples: list[str] = field(default_factory=list)
    regions: list[FramedRegion] = field(default_factory=list)
    knobs: dict[str, Value] = field(default_factory=dict)
    llms: dict[str, str | None] = field(default_factory=dict)  # who wrote each seed, by its origin
    same: str | None = None  # the code digest of the entry with this task's key


def _library(search: Search) -> Library | None:
    folder = search.shared.settings.library
    return None if folder in (None, NO_LIBRARY) else Library(Path(folder or "").expanduser())


async def recall(search: Search) -> None:
    """Give a task that has yet to begin what the library has for it."""
    library, store = _library(search), search.store
    if library is None or search.counts.total or store.seed_origins():
        return
    found = await asyncio.to_thread(_look_up, library, search.task, search.evaluator.info)
    log.info("library", task=search.task.name, seeds=[seed.origin for seed in found.seeds], knobs=len(found.knobs))
    store.remember(_MEMORY, {"knobs": found.knobs, "llms": found.llms, "same": found.same})
    store.remember("examples", found.examples)
    store.remember(RECALLED_REGION, msgspec.to_builtins(found.regions))
    for seed in found.seeds:
        store.add_seed(seed)


def _look_up(library: Library, task: Task, info: TaskInfo) -> _Recollection:
    key, found = key_of(task, info), _Recollection()

    def offer(origin: str, bundle: Bundle, variant: Variant, *, as_seed: bool) -> None:
        library.mark_used(bundle.key)
        if variant.llm:  # recipes bring examples of their own
            found.examples.append(_example(bundle, variant))
        source = as_candidate(variant.source or "", bundle.entry, task) if as_seed else None
        if source and source not in [seed.source for seed in found.seeds]:
            origin += f":{len(found.seeds) + 1}" if origin in found.llms else ""
            found.seeds.append(Seed(origin, source))
            found.llms[origin] = variant.llm

    if same := library.find(key):
        found.same = code_digest(same)
        for variant in reversed(same.winners):
            offer(SAME, same, variant, as_seed=True)
    others = [each for each in library.similar(key, task.kind, operations_of(task, info)) if each.winners]
    # What an LLM wrote cannot be made again, so those come first.
    for bundle in sorted(others, key=lambda each: not each.winners[-1].llm)[:MOST_SIMILAR]:
        offer(SIMILAR, bundle, bundle.winners[-1], as_seed=_may_serve(bundle, task, info))
    for bundle in reversed([] if same else others[:MOST_SIMILAR]):
        found.knobs |= bundle.winners[-1].knobs
    if task.kind == "module" and not task.backward and not (same and any(each.llm for each in same.winners)):
        for bundle in [each for each in others if each.winners[-1].llm][:MOST_DONORS]:
            _offer_regions(bundle.winners[-1], found)
    return found


def _offer_regions(variant: Variant, found: _Recollection) -> None:
    for region in regions_in(variant.source or ""):
        alike = [each for each in found.regions if each.form == region.form]
        if region.code and len(alike) < MOST_SIMILAR and all(each.code != region.code for each in alike):
            found.regions.append(region)
            found.llms.setdefault(RECALLED_REGION, variant.llm)


def _may_serve(bundle: Bundle, task: Task, info: TaskInfo) -> bool:
    """Whether it has the task's interface, and was not generated for one shape."""

    def interface(of: TaskInfo) -> list[set[str]]:
        return [{spec.path for spec in specs} for specs in (of.inputs, of.state)]

    same_shapes = [spec.shape for spec in bundle.info.inputs] == [spec.shape for spec in info.inputs]
    is_free_form = bundle.winners[-1].llm and "Computation(" not in (bundle.winners[-1].source or "")
    is_general = is_free_form or task.kind == "operator" or bundle.info.workload.ranges
    return (
        bool(is_general or same_shapes) and bundle.entry == entry_of(task) and interface(bundle.info) == interface(info)
    )


def _example(bundle: Bundle, variant: Variant) -> str:
    source = written_code(variant.source or "") or variant.source or ""
    statements = [each for each in outline(source) if not (each.is_import and ORIGINAL in each.text)]
    if len(join(statements)) > LONGEST_EXAMPLE:
        statements = needed_for([each.name for each in statements if each.is_kernel], statements)
    result = f" It was {wording.claim(bundle.audit)}." if bundle.audit else ""
    remark = f"An earlier campaign's winner, for inputs {describe_inputs(bundle.info)}.{result}"
    return f"# {wording.printable(remark)}\n{join(statements)[:LONGEST_EXAMPLE]}"


def with_recalled_knobs(seed: Seed, store: TaskStore) -> Seed | None:
    """The seed with the values that similar winners had for its knobs, if any differs from its own."""
    knobs = (store.recall(_MEMORY) or {}).get("knobs")
    if not knobs or seed.source is None:
        return None
    space = space_of(seed.source)
    values = tuple(
        knobs[knob.id] if knob.id in knobs and (not knob.choices or knobs[knob.id] in knob.choices) else own
        for knob, own in zip(space.knobs, space.read(seed.source) or (), strict=False)
    )
    if not values or (source := space.render(values)) == seed.source:
        return None
    return replace(seed, origin=f"{seed.origin}+{SAME}", source=source, example="")


def author_of(trial: Trial, store: TaskStore) -> str | None:
    """The LLM that wrote it or an ancestor, in this campaign or in an earlier one."""
    recalled = (store.recall(_MEMORY) or {}).get("llms", {})
    return next(filter(None, (each.model or recalled.get(each.origin) for each in store.lineage(trial.number))), None)


async def remember(search: Search, bundle: Bundle) -> None:
    library, store = _library(search), search.store
    if library is None or not bundle.winners:
        return
    recalled = (store.recall(_MEMORY) or {}).get("same") if store.trial_by_key(f"seed/{SAME}") else None
    try:
        if await asyncio.to_thread(library.keep, bundle, outrun=store.recall(_KEPT) or recalled):
            store.remember(_KEPT, code_digest(bundle))
    except Stopped as error:
        search.note(f"The winner was not kept in the library, {library.folder.parent}: {error.__cause__ or error}")
