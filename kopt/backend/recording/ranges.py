"""Chooses which of a graph's sizes are free, and how far beyond those that were seen they go."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from kopt.backend.calls import name_of, value_of
from kopt.backend.patterns import range_symbol
from kopt.backend.recording.groups import Group
from kopt.backend.subgraphs import shape_of
from kopt.records import Range, Sizes

HEADROOM = 1.25  # a range ends at the next power of two from so many times the greatest size seen
LEAST_TOP = {"length": 256, "context": 2048}

# A length counts tokens. A context is the length of a cache. An image's sides are served only as far as seen.
Kind = Literal["length", "context", "side", "other"]
_Series = tuple[int, ...]  # one size, in each distinct call


@dataclass
class FreeSize:
    name: str
    kind: Kind
    seen: _Series


def free_sizes(group: Group) -> tuple[list[FreeSize], dict[Any, Any]]:
    """The sizes that become ranges, and each of the graph's symbols as a number or in terms of those."""
    rows = sorted(group.calls)
    series = {symbol: tuple(row[place] for row in rows) for place, symbol in enumerate(group.subgraph.symbols)}
    kinds = _kinds(group)
    # One prompt says nothing of the next, so lengths are free even if they never changed.
    lengths = {series[symbol] for symbol, kind in kinds.items() if kind in LEAST_TOP}
    of_state = {size for place in group.state for size in shape_of(group.subgraph.inputs[place])}
    leading = _leading(group)
    pinned = leading | of_state
    # So is the number of rows of tokens, as the last batch is smaller. A step of decoding gains most from a fixed one.
    batches = {series.get(size) for size in _rows_of_tokens(group) if "context" not in kinds.values()} - lengths
    free: list[FreeSize] = []
    found: dict[Any, Any] = {}
    for symbol in sorted(series, key=lambda symbol: sum(series[symbol])):
        seen, kind = series[symbol], kinds.get(symbol, "other")
        is_batch = seen in batches and symbol in leading and symbol not in of_state
        if len(set(seen)) == 1 and not (kind in LEAST_TOP or is_batch or (seen in lengths and symbol not in pinned)):
            found[symbol] = seen[0]
        elif (known := _in_terms_of(free, seen, kind)) is not None:
            found[symbol] = known
        else:
            free.append(FreeSize(f"n{len(free)}", kind, seen))
            found[symbol] = range_symbol(free[-1].name)
    return free, found


def _in_terms_of(free: Sequence[FreeSize], seen: _Series, kind: Kind) -> Any:
    """With few calls, sizes are too often a fixed step apart by chance, so then only a cache's own step counts."""
    for each in free:
        steps = {new - old for new, old in zip(seen, each.seen, strict=True)}
        is_telling = len(set(seen)) > 2
        if len(steps) == 1 and ((step := steps.pop()) == 0 or is_telling or (step == 1 and each.kind == "context")):
            each.kind = min(each.kind, kind, key=("context", "length", "side", "other").index)
            return range_symbol(each.name) + step
    for one, other in itertools.combinations(free, 2):
        is_telling = len(set(seen)) > 2 or "context" in (one.kind, other.kind)
        if is_telling and seen == tuple(map(sum, zip(one.seen, other.seen, strict=True))):
            return range_symbol(one.name) + range_symbol(other.name)
    return None


def _leading(group: Group) -> set[Any]:
    return {shape[0] for node in group.subgraph.inputs if (shape := shape_of(node))}


def _rows_of_tokens(group: Group) -> set[Any]:
    given = (node for place, node in enumerate(group.subgraph.inputs) if place not in group.state)
    return {shape_of(node)[0] for node in given if value_of(node).dim() == 2 and not value_of(node).is_floating_point()}


def _kinds(group: Group) -> dict[Any, Kind]:
    subgraph, kinds = group.subgraph, dict[Any, Kind]()
    inputs = {place: node for place, node in enumerate(subgraph.inputs) if place not in group.state}
    results = [shape_of(node) for node in subgraph.outputs]
    slides = any(name_of(step.node).startswith("conv") or "pool" in name_of(step.node) for step in subgraph.steps)
    contexts = set()
    for place, node in inputs.items():
        shape = shape_of(node)
        if len(shape) == 4 and shape[1] == 1 and shape[2] != shape[3] and not slides:  # a mask of queries by keys
            contexts.add(shape[3])
        elif not value_of(node).is_floating_point():
            kinds |= dict.fromkeys(shape[1:][-1:], "length")
        elif len(shape) > 2 and place in subgraph.written:
            contexts.add(shape[-2])
        elif len(shape) > 2:
            kinds |= {size: "side" for size in shape[1:] if slides and size not in kinds}
            contexts.update(filter(None, (_grown_axis(shape, result) for result in results)))
    # A number that the call is given, and by which it makes a cache.
    shown = {size for node in subgraph.inputs for size in shape_of(node)}
    contexts.update(shape[-2] for shape in results if len(shape) > 2 and shape[-2] not in shown)
    kinds |= dict.fromkeys(contexts, "context")
    return {symbol: kinds[symbol] for symbol in subgraph.symbols if symbol in kinds}


def _grown_axis(before: Sequence[Any], after: Sequence[Any]) -> Any:
    changed = [(old, new) for old, new in zip(before, after, strict=False) if old != new]
    if len(before) != len(after) or len(changed) != 1 or isinstance(changed[0][0], int):
        return None
    old, new = changed[0]
    return old if old in getattr(new, "args", ()) and new.is_Add else None


def bounds_of(
    free: Sequence[FreeSize], typical: Sizes, works: Callable[[Sizes], bool], max_length: int | None
) -> list[Range]:
    """Generous, but only as far as the graph itself `works`: a model has only so many positions."""
    tops: Sizes = {}
    for each in sorted(free, key=lambda each: each.kind != "context"):
        most = max(each.seen)
        wanted = max(1 << (int(HEADROOM * most) - 1).bit_length(), LEAST_TOP.get(each.kind, 0))
        wanted = (
            most if each.kind == "side" else max(most, max_length) if max_length and each.kind in LEAST_TOP else wanted
        )
        roomy = typical | {
            other.name: tops[other.name] for other in free if other.kind == "context" and other.name in tops
        }
        tops[each.name] = _furthest(most, wanted, lambda size: works(roomy | {each.name: size}))  # noqa: B023
    lows = {each.name: min(each.seen) for each in free}
    for each in free:
        least = lows[each.name]
        if each.kind != "side":
            lows[each.name] = _furthest(least, min(1, least), lambda size: works(lows | {each.name: size}))  # noqa: B023
    return [Range(each.name, lows[each.name], tops[each.name]) for each in free]


def _furthest(good: int, wanted: int, works: Callable[[int], bool]) -> int:
    """From a size that is known to work towards another, by bisection."""
    if good == wanted or works(wanted):
        return wanted
    while abs(wanted - good) > 1:
        middle = (good + wanted) // 2
        good, wanted = (middle, wanted) if works(middle) else (good, middle)
    return good
