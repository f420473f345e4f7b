"""Rotary position embeddings: over halves or interleaved pairs, of a whole head or of its first features.

However it is written, a rotation makes each pair of features a linear function of the same pair of its source. So a
candidate is read at a pair, and accepted if that is what comes out.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import fx

from kopt.synth.codegen.formulas import CASTS, FLOATS
from kopt.synth.codegen.opcodes import Op
from kopt.synth.elements.indices import Count, Index, address
from kopt.synth.elements.reader import Position, Reader, Unreadable, is_moved_in_each_call, only_moves, root_of
from kopt.synth.elements.values import TRUE, Kind, Value, apply, integer, load, where
from kopt.synth.graph.ir import Graph, is_call, is_view, only_user, storages, value
from kopt.synth.graph.sizes import is_fixed

aten = torch.ops.aten

_JOINS = (aten.cat, aten.stack)
_ARITHMETIC = (aten.mul, aten.add, aten.sub, aten.neg, aten.addcmul)
_MOST_CALLS = 40


@dataclass(frozen=True)
class Factor:
    """A cosine or a sine: `sign * table[offset + position @ strides + pair * step]`, in the table's memory."""

    table: fx.Node
    sign: int
    offset: Count
    strides: tuple[Count, ...]  # one for each dimension of the source but the last
    step: Count


@dataclass(frozen=True)
class Rope:
    """Pair `j` is features `j` and `j + width // 2`, or `2 * j` and `2 * j + 1`. Those from `width` on are kept."""

    source: fx.Node
    result: fx.Node  # of the same shape
    calls: tuple[fx.Node, ...]  # in order. Only the result is read by others
    width: int
    is_interleaved: bool
    factors: tuple[tuple[Factor, ...], ...]  # result `i` of a pair is the sum of `factors[i][k]` times its source `k`

    @property
    def distance(self) -> int:
        """Between the features of a pair."""
        return 1 if self.is_interleaved else self.width // 2

    @property
    def operands(self) -> list[fx.Node]:
        return [each.table for row in self.factors for each in row]

    def rotated(self, position: Position, own: Value, partner: Value) -> Value:
        """The result at a position, from the source there and at the other feature of the pair."""
        is_rotated = apply(Op.LT, integer(position[-1]), self.width)
        feature = divmod(position[-1], self.width)[1]
        side, pair = divmod(feature, 2)[::-1] if self.is_interleaved else divmod(feature, self.distance)
        is_first = apply(Op.EQ, integer(side), 0)

        def element(factor: Factor, shift: Index) -> Value:
            offset = address([*position[:-1], pair], [*factor.strides, factor.step]) + shift + factor.offset
            return load(factor.table, offset)

        def either(first: Factor, second: Factor) -> Value:
            if (first.table, first.strides, first.step) != (second.table, second.strides, second.step):
                return where(is_first, element(first, Index()) * first.sign, element(second, Index()) * second.sign)
            sign = where(is_first, float(first.sign), float(second.sign))
            return element(first, side * (second.offset - first.offset)) * sign

        (a, b), (c, d) = self.factors
        return where(is_rotated, own * either(a, d) + partner * either(b, c), own)


def find_ropes(graph: Graph) -> dict[fx.Node, Rope]:
    """By their sources."""
    found: dict[fx.Node, Rope] = {}
    written = graph.written_storages()
    taken: set[fx.Node] = set()
    for node in graph.nodes if any(graph.find(*_JOINS)) else ():
        tensor = node.meta.get("val")
        is_head = torch.is_tensor(tensor) and tensor.dim() and tensor.dtype in FLOATS and is_fixed(tensor.shape[-1])
        if not is_head or node in taken or not (calls := _closed_region(node)):
            continue
        if any(storages(each) & written for each in calls) or not graph.can_delay_all(calls[:-1], calls[-1]):
            continue
        if not graph.is_weight(node) and (rope := _as_rope(graph, node, calls)):
            found[node] = rope
            taken.update(calls[:-1])
    return found


def _closed_region(source: fx.Node) -> list[fx.Node]:
    """The calls through which all of `source` flows, until it is joined into one tensor of its shape again."""
    if (user := only_user(source)) and torch.is_tensor(value(user)) and value(user).shape == value(source).shape:
        return []  # it starts later
    calls: list[fx.Node] = []
    pending = set(source.users)
    while pending and len(calls) < _MOST_CALLS:
        node = min(pending)
        if node.op != "call_function" or not (is_call(node, *_JOINS, *_ARITHMETIC, *CASTS) or _rearranges(node)):
            break
        calls.append(node)
        pending.remove(node)
        is_whole = torch.is_tensor(value(node)) and value(node).shape == value(source).shape
        if not pending and is_whole:
            return calls if any(is_call(each, *_JOINS) for each in calls) else []
        pending.update(node.users)
    return []


def _rearranges(node: fx.Node) -> bool:
    return only_moves(node) or is_view(node)


def _as_rope(graph: Graph, source: fx.Node, calls: list[fx.Node]) -> Rope | None:
    *leading, features = value(source).shape
    root = root_of(source)
    reader = Reader(graph, lambda node: node in calls or (node is not root and is_moved_in_each_call(node)))
    position = [Index.counting(f"dim_{at}", size) for at, size in enumerate(leading)]
    lasts = [value(each).shape[-1] for each in calls if torch.is_tensor(value(each)) and value(each).dim()]
    widths = {features, *(size * times for size in lasts if is_fixed(size) for times in (1, 2))}
    for width in sorted((each for each in widths if 2 <= each <= features and each % 2 == 0), reverse=True):
        pair, rest = Index.counting("pair", width // 2), Index.counting("rest", max(features - width, 1)) + width
        for sides in ((pair, pair + width // 2), (pair * 2, pair * 2 + 1)):
            try:
                before, after = (
                    [reader.element(node, [*position, each]) for each in (*sides, rest)[: 2 + (width < features)]]
                    for node in (source, calls[-1])
                )
            except Unreadable:
                return None
            rows = [_factors(each, before[:2], position, pair) for each in after[:2]]
            tables = {each.table for row in rows for each in row}
            if before[2:] == after[2:] and all(rows) and tables.isdisjoint([root, *calls]):
                return Rope(source, calls[-1], tuple(calls), width, sides[0] != pair, tuple(rows))
    return None


def _factors(result: Value, sources: list[Value], position: Position, pair: Index) -> tuple[Factor, ...]:
    """What multiplies each of the two sources. Empty unless the result is the sum of those two products."""
    found: dict[int, Factor] = {}
    products = _products(result)
    for sign, parts in products:
        tables = [each for each in parts if each not in sources]
        if len(parts) != 2 or len(tables) != 1 or tables[0].op is not Kind.LOAD or tables[0].args != (TRUE,):
            return ()
        offset = tables[0].index
        assert offset is not None
        *strides, step = (offset.step(each) for each in (*position, pair))
        if address([*position, pair], [*strides, step]) + offset.start != offset:
            return ()
        side = sources.index(next(each for each in parts if each in sources))
        found[side] = Factor(tables[0].detail, sign, offset.start, tuple(strides), step)
    return (found[0], found[1]) if len(found) == len(products) == 2 else ()


def _products(item: Value) -> list[tuple[int, list[Value]]]:
    """Multiplied out: the sign and the factors of each part of the sum."""
    if item.op not in (Op.ADD, Op.SUB, Op.MUL, Op.NEG):
        return [(-1, [])] if item.is_constant and item.detail == -1 else [(1, [item])]
    first, last = _products(item.args[0]), _products(item.args[-1])
    if item.op is Op.MUL:
        return [(one * other, [*left, *right]) for one, left in first for other, right in last]
    negated = [(-sign, parts) for sign, parts in last]
    return negated if item.op is Op.NEG else first + (negated if item.op is Op.SUB else last)
