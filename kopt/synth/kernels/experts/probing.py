"""Learns what a region computes by running it on the CPU, with narrow rows and stand-ins for the experts.

Code can group tokens by expert in more ways than rules could list: masks, one-hot tables, sorts, counts and splits.
But all of it is index arithmetic, which a few routings show in full: a random one, and lopsided ones that leave
experts empty and overrun any capacity. The region is a mixture if it gives, for each of those,

    base[token] + sum over slots of scale[token, slot] * expert[ids[token, slot]](x[token])

The scale may also be applied before the expert, and each expert may serve only its first tokens.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from kopt.synth.codegen.formulas import CASTS
from kopt.synth.graph.ir import Graph, arguments, is_call, is_view, value
from kopt.synth.graph.sizes import SYMBOLIC, Size, depends_on_data, is_fixed
from kopt.synth.kernels.experts.networks import Network
from kopt.synth.kernels.experts.regions import FILLS, Region, ranked_among

aten = torch.ops.aten

_NARROW = 2  # columns of a row, which differ so that one cannot pass for the other
_SIZED = (aten.reshape, aten.view, aten._unsafe_view, aten.expand, aten.repeat, aten.unflatten)
_POSITIVE = (aten.softmax, aten.sigmoid, aten.exp, aten.softplus)
_KEEP_SIGN = (*CASTS, operator.getitem, aten.topk, aten.max, aten.sum, aten.div, aten.gather, aten.reshape, aten.mul)
_ORDERINGS = (aten.lt.Scalar, aten.le.Scalar, aten.gt.Scalar, aten.ge.Scalar)
_MOST_LIMITS = 6
_FAILURES = (RuntimeError, IndexError, ValueError, TypeError)


@dataclass(frozen=True)
class Capacity:
    limit: Size
    is_by_slot: bool  # whether all first choices come before the second ones, or each token's before the next one's


@dataclass(frozen=True)
class Mixture:
    region: Region
    experts: tuple[Network, ...]  # by their numbers; or one that is grouped
    count: int
    x: fx.Node
    base: fx.Node | None
    scale: fx.Node | None
    is_scaled_by_expert: bool  # whether `scale` has a column for each expert, not for each slot
    scales_input: bool = False
    capacity: Capacity | None = None
    # Any other id is an error. Those inside that name no expert add nothing.
    least_id: int | None = None
    most_id: int | None = None


def probe(graph: Graph, region: Region) -> Mixture | None:
    experts = tuple({each.identity: each for each in region.networks}.values())
    count = value(experts[0].last.weight).shape[0] if experts[0].is_grouped else len(experts)
    if count < 2 or region.slots > count or (experts[0].is_grouped and len(experts) > 1):
        return None
    if region.is_masked and region.slots != count:
        return None
    ranges, choices = graph.sizes.domain.ranges, ranked_among(region.ids)
    if choices is not None and not is_fixed(choices):
        return None
    try:
        largest, typical = (
            _Probe(graph, region, experts, count, sizes)
            for sizes in ({each.name: each.high for each in ranges}, graph.sizes.typical)
        )
        runs = [typical.run(typical.routing(choices or count, is_distinct=choices is not None))]
        fitting = [each for each in typical.guesses(runs[0]) if typical.holds(each, runs[0])]
        for ids in largest.lopsided_routings(choices or count, is_distinct=choices is not None) if fitting else ():
            values = largest.run(ids)
            fitting = [each for each in fitting if largest.holds(each, values)]
    except _FAILURES:
        return None
    if not fitting or choices is not None or region.is_masked:
        return next(iter(fitting), None)

    def ignores(*strays: int) -> bool:
        try:
            ids = (typical.routing(count, is_distinct=False, stray=each) for each in strays)
            return all(typical.holds(fitting[0], typical.run(each)) for each in ids)
        except _FAILURES:
            return False

    most = None if ignores(count, count + 1, 3 * count) else count if ignores(count) else count - 1
    return replace(fitting[0], least_id=None if ignores(-1, -count - 1) else 0, most_id=most)


class _Probe:
    def __init__(
        self, graph: Graph, region: Region, experts: tuple[Network, ...], count: int, sizes: Mapping[str, int]
    ) -> None:
        self.graph, self.region, self.experts, self.count, self.sizes = graph, region, experts, count, sizes
        self.tokens = self._size(region.tokens)
        self.widths = experts[0].widths
        self.numbers = {each.identity: number for number, each in enumerate(experts)}
        self.random = torch.Generator("cpu").manual_seed(0)

    def routing(self, choices: int, is_distinct: bool, stray: int | None = None) -> Tensor:
        slots = self.region.slots
        if self.region.is_masked:
            return torch.rand(self.tokens, slots, generator=self.random, device="cpu") < 0.5
        if is_distinct:
            return torch.rand(self.tokens, choices, generator=self.random, device="cpu").topk(slots).indices
        ids = torch.randint(choices, (self.tokens, slots), generator=self.random, device="cpu")
        if stray is not None:
            ids[::3, -1] = stray
        return ids

    def lopsided_routings(self, choices: int, is_distinct: bool) -> Iterator[Tensor]:
        """Every token goes to the same experts. With few tokens, only these routings reach them all."""
        slots = self.region.slots
        if self.region.is_masked:
            slot = torch.arange(slots, device="cpu").repeat(self.tokens, 1)
            yield from (slot >= 0, slot == 0, slot == slots - 1)
            return
        firsts = range(0, choices, slots) if self.tokens * slots < 8 * choices else (0, choices - slots)
        for first in firsts:
            yield (first + torch.rand(self.tokens, slots, generator=self.random, device="cpu").argsort()) % choices
        if not is_distinct:
            yield torch.zeros(self.tokens, slots, dtype=torch.int64, device="cpu")

    def run(self, ids: Tensor) -> dict[fx.Node, Any]:
        """The value of each node, as it was when it was made."""
        region = self.region
        networks = {each.result: each for each in region.networks}
        values = {region.ids: ids.reshape(self._shape(region.ids)).to(value(region.ids).dtype)}
        values |= {leaf: self._drawn(leaf) for leaf in region.leaves}
        made = {node: tensor.clone() for node, tensor in values.items()}
        for node in region.calls:
            values[node] = self._serve(networks[node], values) if node in networks else self._call(node, values)
            made[node] = values[node].clone() if torch.is_tensor(values[node]) else values[node]
        return made

    def guesses(self, values: dict[fx.Node, Any]) -> Iterator[Mixture]:
        region = self.region
        rows = [each for each in region.leaves if self._is_wide(each)]
        inputs = [each for each in rows if value(each).shape[-1] == self.widths[0]]
        bases = [each for each in rows if value(each).shape[-1] == self.widths[1]]
        scales: list[tuple[fx.Node | None, bool]] = [(None, False)]
        for node in sorted([*region.leaves, *region.calls]):
            tensor = value(node)
            if torch.is_tensor(tensor) and tensor.is_floating_point() and not any(map(depends_on_data, tensor.shape)):
                is_narrow = list(values[node].shape) == self._shape(node) and not is_call(node, *FILLS)
                columns = values[node].numel() / self.tokens if is_narrow else 0
                scales += [(node, False)] * (columns == region.slots) + [(node, True)] * (columns == self.count)
        for capacity, x, base, (scale, by_expert) in itertools.product(
            _capacities(region), inputs, [None, *bases], scales[:12]
        ):
            yield (mixture := Mixture(region, self.experts, self.count, x, base, scale, by_expert, capacity=capacity))
            if scale is not None and not by_expert:
                yield replace(mixture, scales_input=True)

    def holds(self, mixture: Mixture, values: dict[fx.Node, Any]) -> bool:
        def rows(node: fx.Node) -> Tensor:
            return values[node].reshape(self.tokens, -1)

        ids = rows(self.region.ids).long()
        ids = torch.arange(self.count, device="cpu").where(ids > 0, -1) if self.region.is_masked else ids
        is_served = (ids >= 0) & (ids < self.count)
        if mixture.capacity is not None:
            is_served &= _places(ids, mixture.capacity.is_by_slot) < self._size(mixture.capacity.limit)
        scale = is_served.double()
        if mixture.scale is not None:
            given = rows(mixture.scale)
            given = given.gather(1, ids.clamp(0, self.count - 1)) if mixture.is_scaled_by_expert else given
            scale = given.where(is_served, 0.0)
        before, after = (scale[..., None], is_served[..., None]) if mixture.scales_input else (1, scale[..., None])
        wanted = (_stand_in(rows(mixture.x)[:, None] * before, ids[..., None]) * after).sum(1)
        wanted = wanted if mixture.base is None else wanted + rows(mixture.base)
        got = rows(self.region.result)
        return got.shape == wanted.shape and torch.allclose(got, wanted, rtol=1e-10, atol=1e-10)

    def _serve(self, network: Network, values: dict[fx.Node, Any]) -> Tensor:
        x = values[network.x]
        if network.last.ends is None:
            return _stand_in(x, self.numbers[network.identity])
        numbers = torch.searchsorted(values[network.last.ends].long(), torch.arange(len(x), device="cpu"), right=True)
        is_sound = numbers < self.count
        for each in network.projections:
            is_sound &= True if each.bias_index is None else values[each.bias_index] == numbers
            is_sound &= True if each.blanked is None else ~values[each.blanked].reshape(len(x))
        return _stand_in(x, numbers[:, None]).where(is_sound[:, None], torch.nan)

    def _call(self, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        result = value(node)
        if is_call(node, *FILLS):
            shape = self._shape(node, values)
            return torch.full(self._narrowed(node, shape), _fill(node), dtype=_widened(result.dtype), device="cpu")

        def real(item: Any) -> Any:
            if isinstance(item, fx.Node):
                return values[item]
            if isinstance(item, torch.device):
                return torch.device("cpu")
            return _widened(item) if isinstance(item, torch.dtype) else self._size(item)

        args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), real)
        if is_call(node, aten.histc):  # which a CPU has only for floats
            return aten.histc(args[0].double(), *args[1:], **kwargs).to(_widened(result.dtype))
        if is_call(node, *_SIZED) and self._is_wide(node) and args[-1][-1] in self.widths:
            is_narrowed = args[0].shape[-1:] != value(node.args[0]).shape[-1:]
            if is_narrowed or is_call(node, aten.expand, aten.repeat):
                args = (*args[:-1], [*args[-1][:-1], _NARROW])
        made = node.target(*args, **kwargs)
        return made.double() if torch.is_tensor(made) and made.is_floating_point() and not is_view(node) else made

    def _drawn(self, leaf: fx.Node) -> Tensor:
        shape = self._narrowed(leaf, self._shape(leaf))
        drawn = torch.randn(shape, generator=self.random, dtype=torch.float64, device="cpu")
        return drawn.abs() if _is_never_negative(leaf) else drawn

    def _is_wide(self, node: fx.Node) -> bool:
        shape = value(node).shape
        return len(shape) > 1 and is_fixed(shape[-1]) and shape[-1] in self.widths

    def _narrowed(self, node: fx.Node, shape: list[int]) -> list[int]:
        return [*shape[:-1], _NARROW] if self._is_wide(node) and value(node).is_floating_point() else shape

    def _shape(self, node: fx.Node, values: dict[fx.Node, Any] | None = None) -> list[int]:
        if values is not None and any(map(depends_on_data, value(node).shape)):
            if node.args[0] not in values:
                raise ValueError("its size is that of a tensor outside the region")
            return list(values[node.args[0]].shape)
        return [self._size(each) for each in value(node).shape]

    def _size(self, item: Any) -> Any:
        return self.graph.sizes.value_at(item, self.sizes) if isinstance(item, SYMBOLIC) else item


def _capacities(region: Region) -> list[Capacity | None]:
    """Those that the region may have: where it cuts a list of tokens short, or compares places in one."""
    limits: list[Size] = []
    for node in region.calls:
        if is_call(node, aten.slice.Tensor) and any(map(depends_on_data, value(node.args[0]).shape)):
            limits += [end] if (end := arguments(node)["end"]) is not None and not depends_on_data(end) else []
        elif is_call(node, *_ORDERINGS) and isinstance(bound := node.args[1], int | torch.SymInt):
            limits += [bound + each for each in (-1, 0, 1)] if not depends_on_data(bound) else []
    distinct = list({str(each): each for each in limits if not is_fixed(each) or 0 < each < 2**31}.values())[
        :_MOST_LIMITS
    ]
    return [None, *(Capacity(each, is_by_slot) for each in distinct for is_by_slot in (False, True))]


def _places(ids: Tensor, is_by_slot: bool) -> Tensor:
    """For each pair, how many earlier ones name the same expert."""
    if is_by_slot:
        return _places(ids.T, False).T
    ordered, order = ids.flatten().sort(stable=True)
    places = torch.arange(len(order), device="cpu") - torch.searchsorted(ordered, ordered)
    return places[order.argsort()].view(ids.shape)


def _stand_in(x: Tensor, number: Tensor | int) -> Tensor:
    return torch.sin(x * (number + 1.0) + number)


def _fill(node: fx.Node) -> float:
    name = node.target.__name__
    if "full" in name:
        return node.args[2 if "new" in name else 1]
    if "empty" in name:
        return torch.nan if value(node).is_floating_point() else 0
    return int("ones" in name)


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype.is_floating_point else dtype


def _is_never_negative(item: Any, depth: int = 12) -> bool:
    """Code often tells a token's experts by `weights > 0`, which is right only for such weights."""
    if not isinstance(item, fx.Node):
        return isinstance(item, int | float) and item >= 0
    if is_call(item, *_POSITIVE):
        return True
    operands = item.args[: 2 if is_call(item, aten.div, aten.mul, aten.add) else 1]
    return (
        depth > 0 and is_call(item, *_KEEP_SIGN, aten.add) and all(_is_never_negative(x, depth - 1) for x in operands)
    )
