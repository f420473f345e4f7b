"""Writes best_operator.py: the kernels, the original code, and a guard that chooses between them."""

from __future__ import annotations

import builtins
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from kopt.export import baselines, header
from kopt.export.bundles import make_bundle, winner_alone
from kopt.export.entry import Route, Subject, ending, variants_of, without_class
from kopt.export.layout import lay_out
from kopt.export.linking import Linked, link
from kopt.records import Measurement, Task, TaskInfo, digest
from kopt.records.bundle import Bundle, Variant
from kopt.records.workload import Region
from kopt.source.extract import split_off_imported
from kopt.source.functions import function_entry
from kopt.source.operators import method_of
from kopt.source.outline import Statement, bound_by, needed_for
from kopt.source.splice import Section
from kopt.source.tidy import pruned, without_empty_knobs

RUNTIME = ("kopt.runtime", "kopt.export.runtime")

UNCHANGED_MODULE = '''\
class ModelNew(Model):
    """The original, unchanged."""
'''


def render(
    task: Task,
    info: TaskInfo,
    source: str | None,
    audit: Measurement | None,
    *,
    origin: str = "",
    baseline: str | None = None,
    ceded: Iterable[Region] = (),
) -> str:
    """The file of one candidate. With no `source` it holds `baseline`, by default the strongest."""
    last = Variant(source=source, origin=origin) if source else Variant(baseline=baseline or info.strongest)
    variants = [*(Variant(region.bounds, baseline=region.baseline) for region in ceded), last]
    return best_operator(make_bundle(task, info, variants, audit), task)


def best_operator(bundle: Bundle, task: Task) -> str:
    """With no audit in the bundle, it is the file to be audited: it claims no figures, and is fast in both modes."""
    sources = [_source(variant, task, bundle.info) for variant in bundle.variants]
    whole = [Section(source) for source in (task.source, *filter(None, sources))]
    original = whole[0].library()
    if any(sources):
        sections, roots = _guarded(bundle, task, original, sources)
    else:
        unchanged = Section(UNCHANGED_MODULE if task.kind == "module" else "")
        sections, roots = {"The original": original, "What to call": unchanged}, []
    sections["The function"] = Section(function_entry(task))
    body = lay_out(task, bundle.info, sections, roots, set().union(*(section.futures for section in whole)))
    return f"{header.of_best_operator(bundle, task)}\n\n{body}"


@cache
def exporter_digest() -> str:
    """It changes with the code that writes the file or runs in it, and an audit then no longer speaks for the file."""
    return digest("".join(path.read_text(encoding="utf-8") for path in sorted(Path(__file__).parent.rglob("*.py"))))


def _source(variant: Variant, task: Task, info: TaskInfo) -> str | None:
    """None where the original serves as it stands."""
    if variant.source is not None:
        return variant.source
    source = baselines.source_of(variant.baseline or "", task, info)
    return source and winner_alone(source, task)


def _guarded(
    bundle: Bundle, task: Task, original: Section, sources: list[str | None]
) -> tuple[dict[str, Section], list[str]]:
    subject = Subject(task, bundle.info, bundle.audit, None if bundle.winners else bundle.variants[-1].baseline)
    entry = bundle.entry
    sources = [source and without_class(source) for source in sources]

    def end(original: Section, slow: str, names: list[str | None], given: list[tuple[str, ...]]) -> str:
        routes = list(map(Route, (variant.bounds for variant in bundle.variants), names, given))
        return ending(subject, original, slow, routes)

    # The ending is written twice: first to learn which names it and the guard take.
    given = [variants_of(Section(source or ""), entry) for source in sources]
    draft = end(original, entry, [source and entry for source in sources], given)
    extract, (last, *own) = split_off_imported([draft, *(source or "" for source in sources)], RUNTIME)
    guard = Section.of(extract.statements)
    linked = link(original, _entry_names(bundle, own), entry, _reserved(guard, Section(last)))
    names = [linked.entries.get(source) for source in own]
    given = [variants_of(linked.variants, name) for name in names]
    _, (last,) = split_off_imported([end(linked.original, linked.renamed.get(entry, entry), names, given)], RUNTIME)
    roots = sorted(Section(last).mentioned & linked.variants.bound - {"Model"})
    # The ending names the computations themselves.
    winners = linked.variants.without(lambda each: not each.binds.isdisjoint(set(names) - set(roots)))
    before, after = _around_the_entry(linked, task)
    sections = {
        "The original": before,
        "The guard: it takes the fast path only for what was verified": guard,
        "The winner" if bundle.winners else "The strongest baseline": pruned(without_empty_knobs(winners), roots),
        "What to call": Section(last),
        "The rest of the original, which now calls that": after,
    }
    return sections, roots


def _around_the_entry(linked: Linked, task: Task) -> tuple[Section, Section]:
    """An operator's original, and then the functions and layers of its file that use it."""
    if task.kind != "operator" or task.entry not in linked.renamed:
        return linked.original, Section("")
    slow, statements = linked.renamed[task.entry], linked.original.statements
    behind = needed_for([slow, *linked.variants.mentioned], statements, effects=True)
    users: list[Statement] = []
    while more := [s for s in statements if s not in (*behind, *users) and s.uses & {slow, *bound_by(users)}]:
        users += more
    after = Section.of(each for each in statements if each in users).renamed({slow: task.entry}).source
    if method := method_of(task):
        owner, _, name = method.partition(".")
        owner = linked.renamed.get(owner, owner)
        definitions = (node for each in behind if each.name == owner for node in getattr(each.node, "body", ()))
        is_bound = any(getattr(node, "name", "") == name and not node.decorator_list for node in definitions)
        after = f"{owner}.{name} = {task.entry if is_bound else f'staticmethod({task.entry})'}\n\n\n{after}"
    return linked.original.without(users.__contains__), Section(after)


def _reserved(guard: Section, last: Section) -> Section:
    """Stands for the guard and the ending, less the names that the ending means to take from the original."""
    imports = [each for each in last.statements if each.is_import]
    taken = last.bound - bound_by(imports) | {name for name in last.mentioned if hasattr(builtins, name)}
    return Section.of([*guard.statements, *imports, *Section(f"{' = '.join(sorted(taken))} = None").statements])


def _entry_names(bundle: Bundle, sources: list[str]) -> dict[str, str]:
    names: dict[str, str] = {}
    for variant, source in reversed(list(zip(bundle.variants, sources, strict=True))):
        role = "fast" if variant.source else "baseline"
        if source:
            names.setdefault(source, f"{role.title()}Model" if bundle.kind == "module" else f"{bundle.entry}_{role}")
    return names
