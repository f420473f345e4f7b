"""Covers a workload's ranges with graphs. One is the rule, but the model's Python may branch on a size."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode

from kopt.export.runtime.flatten import arguments_by_path, flatten, unflatten
from kopt.records import Range, Sizes, Workload
from kopt.synth.graph.capture import new_fake_mode
from kopt.synth.graph.domain import Domain
from kopt.synth.graph.ir import Graph, reads_data, value
from kopt.synth.graph.simplify import simplify
from kopt.synth.graph.sizes import SYMBOLIC, NeedsFixedSize, SizeEnv

MOST_CASES = 6


def capture_cases(workload: Workload, trace: Callable[[FakeTensorMode], Graph]) -> list[Graph]:
    """The most general graph comes first. Where too many would be needed, those for the workload's points are taken."""
    whole, typical = Domain(workload.ranges), typical_sizes(workload)

    def case_at(example: Sizes, domain: Domain, first: Graph | None = None) -> Graph:
        graph = first or trace(new_fake_mode(SizeEnv(domain, example, typical)))
        env = graph.sizes
        if any(each.low == each.high and each.name in env.free for each in env.domain.ranges):
            return trace(new_fake_mode(SizeEnv(env.domain, example, typical)))  # now with those sizes as numbers
        return graph

    def cover(domain: Domain, example: Sizes, graphs: list[Graph]) -> None:
        for _ in range(2 * MOST_CASES):
            missed = domain.outside([each.sizes.domain for each in graphs], [example])
            if missed is None or len(graphs) == MOST_CASES:
                return
            try:
                graph = case_at(missed, domain)
            except Exception:  # the model itself may fail at such sizes; the original serves them
                return
            if not any(_absorbs(each, graph) for each in graphs):
                graphs.append(graph)

    general = general_sizes(whole, typical)
    first = trace(new_fake_mode(SizeEnv(whole, general, typical)))
    pairs = zip(whole.ranges, first.sizes.domain.ranges, strict=True)
    rigid = [each.name for each, own in pairs if own.low == own.high and each.high - each.low >= MOST_CASES]
    if not rigid:
        cover(whole, general, graphs := [case_at(general, whole, first)])
        return graphs
    graphs = []
    for point in sorted(workload.points, key=lambda point: -point.weight):
        fixed = {name: point.sizes[name] for name in rigid}
        ranges = tuple(
            Range(each.name, fixed[each.name], fixed[each.name]) if each.name in fixed else each
            for each in whole.ranges
        )
        cover(Domain(ranges), general | fixed, graphs)
    return graphs or [case_at(general, whole, first)]


def _absorbs(general: Graph, special: Graph) -> bool:
    """Widens the general graph if it does the same. Much code branches only to spare work: `if batch > 1: expand`."""
    both = general.sizes.domain.joined(special.sizes.domain)
    if both is None or not special.sizes.free.keys() <= general.sizes.free.keys():
        return False
    try:
        twin = _at_sizes_of(special, general)
    except (RuntimeError, NeedsFixedSize):
        return False
    if twin is None or twin.fingerprint() != special.fingerprint() or general.modes != special.modes:
        return False
    general.sizes.move_to(both)
    return True


def _at_sizes_of(special: Graph, general: Graph) -> Graph | None:
    """The general graph's calls on the other's inputs. None if a shape is not what its expression says, or is empty."""
    env = special.sizes
    twin = replace(general, fx=fx.Graph(), fake_mode=special.fake_mode)
    copies: dict[fx.Node, fx.Node] = {}

    def moved(item: Any) -> Any:
        if isinstance(item, fx.Node):
            return copies[item]
        return general.sizes.value_at(item, env.sizes) if isinstance(item, SYMBOLIC) else item

    for node in general.nodes:
        args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), moved)
        if reads_data(node):
            return None
        if node.op == "output":
            twin.fx.output(*args)
        elif node.op == "placeholder":
            shape, stride = (list(map(moved, sizes)) for sizes in (value(node).shape, value(node).stride()))
            with twin.fake_mode, env.suppress_guards():
                tensor = torch.empty_strided(shape, stride, dtype=value(node).dtype, device=value(node).device)
            copies[node] = twin.fx.placeholder(node.target)
            copies[node].meta.update(node.meta, val=tensor)
        else:
            copies[node] = twin.call(node.target, *args, **kwargs)
        if node in copies and torch.is_tensor(value(node)):
            expected = [moved(size) for size in value(node).shape]
            if list(value(copies[node]).shape) != expected or (0 in expected and value(node).numel() != 0):
                return None
    simplify(twin)
    return twin


def typical_sizes(workload: Workload) -> Sizes:
    """The middle one of its points, by their weights."""
    points = sorted(workload.points, key=lambda point: sum(map(sympy.prod, workload.shapes_at(point.sizes))))
    remaining = sum(point.weight for point in points) / 2
    return next(point.sizes for point in points if (remaining := remaining - point.weight) < 0)


def general_sizes(domain: Domain, near: Sizes) -> Sizes:
    """Distinct primes where the ranges allow, so that nothing is true of them by chance."""
    sizes: Sizes = {}
    for each in domain.ranges:
        wanted = near[each.name]
        window = range(max(each.low, wanted - 100), min(each.high, wanted + 100) + 1)
        flaws = {size: (size < 2, size in sizes.values(), size == 2 or not sympy.isprime(size)) for size in window}
        sizes[each.name] = min(window, key=lambda size: (flaws[size], abs(size - wanted)))
    return sizes


def with_free_sizes(args: Any, kwargs: Any, workload: Workload, fake_mode: FakeTensorMode, device: torch.device) -> Any:
    """Fake arguments like these, with the sizes of the workload's signature."""
    env, specs = fake_mode.shape_env, {spec.path: spec for spec in workload.inputs}
    fakes: dict[int, torch.Tensor] = {}

    def freed(path: str, item: Any) -> Any:
        spec = specs[path]
        if isinstance(item, torch.device) and item.type == "meta":  # a cache remembers where its tensors are
            return device
        if not isinstance(item, torch.Tensor):
            return item if spec.follows is None else env.size(spec.follows)
        shape, stride = ([env.size(size) for size in sizes] for sizes in (spec.shape, spec.stride))
        with fake_mode, env.suppress_guards():
            return fakes.setdefault(id(item), torch.empty_strided(shape, stride, dtype=item.dtype, device=device))

    leaves = [freed(path, item) for path, item in arguments_by_path(args, kwargs).items()]
    return unflatten(leaves, flatten((args, kwargs))[1])
