"""Short sums that a row stage takes itself: pooling over a sequence, and positions that are counted from a mask.

A tile holds all terms at once. Those of a sum that varies with the column lie along its rows, so it has one row.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from kopt.synth.codegen.formulas import TYPES
from kopt.synth.codegen.grids import power_of_two
from kopt.synth.codegen.opcodes import Op, Type
from kopt.synth.codegen.sizes import emit_size
from kopt.synth.elements import values
from kopt.synth.elements.indices import Count, Index, count_of, product
from kopt.synth.elements.reader import Reader
from kopt.synth.elements.values import TRUE, Kind, Value, apply, integer, where
from kopt.synth.graph.ir import Graph, arguments, is_call, value
from kopt.synth.graph.sizes import depends_on_data, largest

aten = torch.ops.aten

_MOST_TERMS = 1024
VARIABLES = ("term_down", "term_across")  # by the tile's axis along which they count


@dataclass(frozen=True)
class Terms:
    """The `detail` of a sum."""

    variable: str
    count: str  # as code
    block: int

    @property
    def axis(self) -> int:
        return VARIABLES.index(self.variable)

    @property
    def lines(self) -> list[str]:
        spread = "[None, :]" if self.axis else "[:, None]"
        name = self.variable
        return [f"{name} = tl.arange(0, {self.block}){spread}", f"has_{name} = {name} < {self.count}"]


def terms_in(results: Iterable[Value]) -> list[Terms]:
    return list(dict.fromkeys(each.detail for each in values.walk(results) if each.op is Kind.SUM))


class SummingReader(Reader):
    """Looks through running counts; and if `pooled` counts the elements of the part, through sums and means."""

    def __init__(self, graph: Graph, inlines: Callable[[fx.Node], bool], pooled: Count | None = None) -> None:
        super().__init__(graph, inlines)
        self.pooled = pooled
        self._terms: dict[str, Terms] = {}

    def _call(self, node: fx.Node, position: list[Index], condition: Value) -> Value | None:
        is_running = is_call(node, aten.cumsum) and not value(node).is_floating_point()
        if not is_running and not (self.pooled is not None and is_call(node, aten.sum.dim_IntList, aten.mean.dim)):
            return super()._call(node, position, condition)
        source, dims = value(node.args[0]), arguments(node)["dim"]
        dims = [dims] if is_running else dims
        own = TYPES[value(node).dtype]
        is_exact = own is Type.FLOAT or (value(node).itemsize == 8 and not source.is_floating_point())
        if not is_exact or not dims or len(dims) > 1 or not source.dim() or not condition.is_constant:
            return None
        dim, used = dims[0] % source.dim(), frozenset().union(*(integer(each).variables for each in position))
        size, axis = source.shape[dim], int("column" not in used)
        is_repeated = not axis and (is_running or product(value(node).shape) != self.pooled)  # by many tiles
        if is_repeated or not used.isdisjoint(VARIABLES) or not _is_short(size):
            return None
        terms = Terms(VARIABLES[axis], emit_size(size), power_of_two(largest(size)))
        if self._terms.setdefault(terms.variable, terms) != terms:
            return None
        term = Index.counting(terms.variable, size)
        there = [*position[:dim], term, *position[dim + (len(position) == source.dim()) :]]
        is_counted = apply(Op.LE, integer(term), integer(position[dim])) if is_running else TRUE
        element = self.element(node.args[0], there, condition).to(own)
        total = values.make(Kind.SUM, own, [where(is_counted, element, values.ZERO.to(own))], terms)
        return apply(Op.DIV, total, integer(Index((), count_of(size))).to(own)) if is_call(node, aten.mean) else total


def _is_short(size: Any) -> bool:
    return not depends_on_data(size) and size != 0 and largest(size) <= _MOST_TERMS
