"""Writes a group of recorded graphs as an ordinary task file."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kopt.backend.flat_model import call_places, flat_function, given_sizes, model_source
from kopt.backend.patterns import pattern_of
from kopt.backend.recording.files import Examples
from kopt.backend.recording.groups import Group
from kopt.backend.recording.ranges import bounds_of, free_sizes
from kopt.judge.reference.coverage import largest_drawn
from kopt.judge.reference.indexing import IndexWatch
from kopt.judge.task.loading import is_device_fault
from kopt.judge.task.ranges import elements_at, with_points
from kopt.records import Point, Range, Sizes, TensorSpec, Workload, digest
from kopt.records.pattern import Pattern

MOST_POINTS = 3  # each is timed in every trial
_POINTS_APART = 1.5  # times the data of the one before
_TOP_WEIGHT = 0.05  # of a point that is only there for the audit's sake

_INPUTS = """

def get_workload():
    return {workload!r}


def get_inputs_at(**sizes):
    from kopt.backend.recording.files import recorded_inputs

    return recorded_inputs(__file__, sizes)


def get_weights():
    from kopt.backend.recording.files import recorded_weights

    return recorded_weights(__file__)
"""


@dataclass
class GraphTask:
    name: str
    model: str  # the source of `Model`
    source: str  # of the whole task
    pattern: Pattern
    examples: Examples
    weights: dict[str, Tensor]
    device: torch.device
    uses_tf32: bool
    calls: int
    seconds: float
    backward: bool


def task_of(group: Group, max_length: int | None = None) -> GraphTask:
    subgraph = group.subgraph
    free, symbols = free_sizes(group)
    rows = {row: {each.name: each.seen[number] for each in free} for number, row in enumerate(sorted(group.calls))}
    seen = [Range(each.name, min(each.seen), max(each.seen)) for each in free]
    pattern = pattern_of(subgraph, seen, symbols, group.places(parameters=True), group.places(parameters=False))
    model, places = model_source(subgraph, pattern), call_places(pattern)
    passed = enumerate(given_sizes(pattern), len(places))
    numbers: list[TensorSpec] = [TensorSpec(f"args[{place}]", follows=name) for place, name in passed]
    workload = Workload((*(pattern.inputs[place] for place in places), *numbers), tuple(seen))
    points = _points(workload, [(rows[row], count) for row, count in sorted(group.calls.items())])
    kept = [(rows[row], [example[place] for place in places]) for row, example in sorted(group.examples.items())]
    largest = max(kept, key=lambda call: elements_at(workload, call[0]))
    wanted = [point.sizes for point in points]
    others = [call for call in (kept[0], largest) if call[0] not in wanted]
    examples = Examples(workload, [*(call for call in kept if call[0] in wanted), *others])
    function = flat_function(model, pattern)

    def works(sizes: Sizes) -> bool:
        try:
            given = dict(zip(places, examples.at(sizes, subgraph.device), strict=False))
            given |= {place: each if place in pattern.weights else each.clone() for place, each in group.state.items()}
            with torch.no_grad(), IndexWatch():  # on a GPU, a bad index would end the process
                function([given[place] for place in sorted(given)], [sizes[each.name] for each in free])
        except (RuntimeError, IndexError, ValueError, AssertionError, ZeroDivisionError) as error:
            if is_device_fault(error):
                raise
            return False
        return True

    ranges = tuple(bounds_of(free, max(points, key=lambda point: point.weight).sizes, works, max_length))
    workload = with_points(replace(workload, ranges=ranges), points)
    if (top := _point_for_the_top(workload)) and works(top.sizes):
        workload = with_points(workload, [*points, top])
    declared = {
        "ranges": {each.name: (each.low, each.high) for each in ranges},
        "points": [{"sizes": point.sizes, "weight": point.weight} for point in workload.points],
        "shapes": {
            "sizes": list(dict.fromkeys(s for spec in workload.inputs for s in spec.shape if isinstance(s, str)))
        },
    }
    source = model + _INPUTS.format(workload=declared)
    weights = {pattern.inputs[place].path: tensor for place, tensor in group.state.items()}
    name, pattern = f"graph_{digest(source)[:8]}", replace(pattern, ranges=ranges)
    calls, seconds = group.calls.total(), group.seconds
    device, uses_tf32, backward = subgraph.device, subgraph.uses_tf32, subgraph.needs_gradients
    return GraphTask(name, model, source, pattern, examples, weights, device, uses_tf32, calls, seconds, backward)


def _points(workload: Workload, calls: list[tuple[Sizes, int]]) -> list[Point]:
    """Equal shares of the calls, from small to large, each stood for by its middle one."""
    ordered = sorted(calls, key=lambda call: elements_at(workload, call[0]))
    every = [sizes for sizes, count in ordered for _ in range(count)]
    middles: list[Sizes] = []
    shares: Counter[int] = Counter()
    for share in range(MOST_POINTS):
        sizes = every[(2 * share + 1) * len(every) // (2 * MOST_POINTS)]
        if not middles or elements_at(workload, sizes) > _POINTS_APART * elements_at(workload, middles[-1]):
            middles.append(sizes)
        shares[len(middles) - 1] += 1
    return [Point(sizes, float(shares[place])) for place, sizes in enumerate(middles)]


def _point_for_the_top(workload: Workload) -> Point | None:
    """The judge draws no call that is far larger than every point, and all that is served must be audited."""
    top = {each.name: each.high for each in workload.ranges}
    if elements_at(workload, top) <= largest_drawn(workload):
        return None
    sizes, name = dict(top), max(top, key=top.__getitem__)
    while sizes[name] > 1:
        smaller = sizes | {name: math.ceil(sizes[name] / 2)}
        if smaller[name] < workload.main_sizes[name] or elements_at(workload, top) > largest_drawn(
            with_points(workload, [Point(smaller)])
        ):
            break
        sizes = smaller
    return Point(sizes, _TOP_WEIGHT * MOST_POINTS)
