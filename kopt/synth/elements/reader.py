"""Reads one element of any tensor in a graph, as a value."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from kopt.synth.codegen.formulas import CASTS, COMPARISONS, TYPES, pointwise_of, rounded
from kopt.synth.codegen.opcodes import Op, Type
from kopt.synth.elements import indices, values
from kopt.synth.elements.indices import Index, count_of
from kopt.synth.elements.values import TRUE, Kind, Value, apply, constant, integer, where, within
from kopt.synth.graph.ir import Graph, arguments, is_call, is_view, storages, value
from kopt.synth.graph.sizes import SYMBOLIC

aten = torch.ops.aten

RESHAPES = (aten.reshape, aten.flatten, aten.unflatten, aten._unsafe_view, aten.reshape_as, aten.contiguous, aten.clone)
_REPEATS = (aten.repeat_interleave.self_int, aten.repeat)
_FILLS = {
    **dict.fromkeys((aten.zeros, aten.zeros_like, aten.new_zeros), 0),
    **dict.fromkeys((aten.ones, aten.ones_like, aten.new_ones), 1),
}
_ON_INTEGERS = {**COMPARISONS, aten.add: Op.ADD, aten.sub: Op.SUB, aten.mul: Op.MUL, aten.neg: Op.NEG, aten.abs: Op.ABS}

Position = Sequence[Index]  # an index for each dimension


class Unreadable(Exception):
    """A kernel cannot load this tensor."""


def root_of(node: fx.Node) -> fx.Node:
    """The tensor whose memory a view looks at."""
    source = node.args[0] if node.op == "call_function" and node.args else None
    if node.target is operator.getitem and isinstance(source, fx.Node):
        source = source.args[0] if source.args else None
    if not isinstance(source, fx.Node) or not isinstance(value(source), torch.Tensor):
        return node
    is_same = storages(node) == storages(source) and value(source).dtype == value(node).dtype and is_view(node)
    return root_of(source) if is_same else node


def is_widening(node: fx.Node) -> bool:
    if not is_call(node, *CASTS):
        return False
    before, after = value(node.args[0]), value(node)
    is_float = TYPES.get(before.dtype) is TYPES.get(after.dtype) is Type.FLOAT
    return is_float and before.device == after.device and (before.dtype == after.dtype or after.dtype == torch.float32)


def only_moves(node: fx.Node) -> bool:
    """Whether each element of its result is one of its first argument's."""
    is_lone_part = is_call(node, aten.cat) and len(node.args[0]) == 1  # as when a cache starts empty
    return is_call(node, *RESHAPES, *_REPEATS) or is_widening(node) or is_lone_part


def is_moved_in_each_call(node: fx.Node) -> bool:
    return only_moves(node) and not node.meta.get("once")


def broadcast(position: Position, node: fx.Node) -> list[Index]:
    """The element of `node` that a pointwise call reads at this position."""
    shape = value(node).shape
    own = position[len(position) - len(shape) :]
    return [Index() if count_of(size) == 1 else each for each, size in zip(own, shape, strict=True)]


def pointwise(node: fx.Node, read: Callable[[fx.Node], Value]) -> Value | None:
    """A pointwise call's result from those of its arguments. Casts between floats are left out, which is more exact."""
    if not isinstance(node.target, torch._ops.OpOverload) or node.target._schema.is_mutable:
        return None
    tensors = [value(each) for each in (node, *node.all_input_nodes)]
    if not all(torch.is_tensor(each) and each.dtype in TYPES and each.device == tensors[0].device for each in tensors):
        return None
    types = [TYPES[each.dtype] for each in tensors]
    if is_call(node, *CASTS) and types[0] is types[1] is Type.FLOAT:
        return read(node.args[0])
    if is_call(node, *CASTS) and types[0] is Type.INT:
        if types[1] is not Type.FLOAT and tensors[0].itemsize > tensors[1].itemsize:
            return read(node.args[0]).to(Type.INT)
        is_narrowed = (tensors[1].dtype, tensors[0].dtype) == (torch.int64, torch.int32)
        return apply(Op.WRAP_INT32, read(node.args[0])) if is_narrowed else None
    op = _ON_INTEGERS.get(node.target.overloadpacket)
    is_whole = all(isinstance(each, fx.Node | int | torch.SymInt) for each in node.args) and not node.kwargs
    is_narrow = all(each.dtype == torch.int32 for each in tensors)
    if (
        op
        and is_whole
        and len(node.args) <= 2
        and (is_narrow or all(each.dtype == torch.int64 for each in tensors[1:]))
    ):
        result = apply(op, *(read(each) if isinstance(each, fx.Node) else _number(each) for each in node.args))
        return apply(Op.WRAP_INT32, result) if is_narrow else result
    call = pointwise_of(node)
    return values.evaluated(call.formula, [read(each) for each in call.inputs]) if call else None


def _number(item: Any) -> Value:
    return integer(Index((), count_of(item))) if isinstance(item, torch.SymInt) else constant(int(item))


class Reader:
    """It looks through every view, and through the calls that `inlines` allows. Any other tensor is loaded.

    A call is not repeated if its result is changed in place, or what it reads is before `until`, or else ever after.
    """

    def __init__(
        self, graph: Graph, inlines: Callable[[fx.Node], bool] = is_moved_in_each_call, until: fx.Node | None = None
    ) -> None:
        self.graph, self.inlines, self.until = graph, inlines, until or graph.output
        self.inlined: dict[fx.Node, None] = {}
        self._written = graph.written_storages()
        self._known: dict[Any, Value] = {}

    def element(self, node: fx.Node, position: Position, condition: Value = TRUE) -> Value:
        """`node` broadcasts to the position. Nothing is loaded where `condition` fails."""
        tensor, root = value(node), root_of(node)
        offset = indices.address(broadcast(position, node), tensor.stride())
        return self.at(root, offset + (tensor.storage_offset() - value(root).storage_offset()), condition)

    def at(self, node: fx.Node, offset: Index, condition: Value = TRUE) -> Value:
        """The element that lies so far behind the first of `node`."""
        tensor, root = value(node), root_of(node)
        if root is not node:
            return self.at(root, offset + (tensor.storage_offset() - value(root).storage_offset()), condition)
        key = (node, offset, condition)
        if key not in self._known:
            found = self._computed(node, offset, condition)
            if found is None and (tensor.dtype not in TYPES or tensor.device.type != self.graph.device.type):
                raise Unreadable(f"{node.name} is a {tensor.dtype} tensor on {tensor.device}")
            self._known[key] = found or values.load(node, offset, condition)
        return self._known[key]

    def _computed(self, node: fx.Node, offset: Index, condition: Value) -> Value | None:
        tensor = value(node)
        if not isinstance(node.target, torch._ops.OpOverload) or tensor.dtype not in TYPES:
            return None
        if self._written and (storages(node) & self._written or not self.graph.can_delay(node, self.until)):
            return None
        if (filling := _filling(node)) is not None:
            return filling
        order = indices.memory_order(tensor.shape, tensor.stride())
        if order is None or not self.inlines(node):
            return None
        try:
            found = self._call(node, indices.index_at(offset, tensor.shape, order), condition)
        except Unreadable:
            return None
        if found is not None:
            self.inlined[node] = None
        return found

    def _call(self, node: fx.Node, position: list[Index], condition: Value) -> Value | None:
        named, shape = arguments(node), value(node).shape
        source = node.args[0] if node.args else None
        if is_call(node, *RESHAPES):
            return self.element(
                source, indices.unflatten(indices.flatten(position, shape), value(source).shape), condition
            )
        if is_call(node, aten.repeat):
            own = zip(broadcast(position, source), value(source).shape, strict=True)
            return self.element(source, [divmod(each, size)[1] for each, size in own], condition)
        if is_call(node, aten.repeat_interleave.self_int) and named["dim"] is not None:
            position[named["dim"]] = divmod(position[named["dim"]], named["repeats"])[0]
            return self.element(source, position, condition)
        if is_call(node, aten.arange) and value(node).dtype == torch.int64:
            start, step = named.get("start", 0), named.get("step", 1)
            is_whole = all(isinstance(each, int | torch.SymInt) for each in (start, step))
            return integer(position[0] * step + start) if is_whole else None
        if is_call(node, aten.tril, aten.triu):
            distance = integer(position[-1] - position[-2] - named["diagonal"])
            inside = apply(Op.LE if is_call(node, aten.tril) else Op.GE, distance, 0)
            kept = self.element(source, position, condition)
            return kept & inside if kept.type is Type.BOOL else where(inside, kept, values.ZERO.to(kept.type))
        if is_call(node, aten.cat, aten.stack):
            return self._joined(node, position, condition)
        if is_call(node, aten.roll) and len(named["dims"]) == len(named["shifts"]):
            for dim, shift in zip(named["dims"], named["shifts"], strict=True):
                position[dim] = divmod(position[dim] + -shift % shape[dim], shape[dim])[1]
            return self.element(source, position, condition)
        if is_call(node, aten.outer):
            return self._product(node, position[:1], position[1:], condition)
        if is_call(node, aten.matmul, aten.bmm, aten.mm) and all(value(each).dim() > 1 for each in node.args[:2]):
            return self._product(node, position, position, condition) if value(source).shape[-1] == 1 else None
        if is_call(node, aten.embedding):
            row = self._gathered(named["indices"], position[:-1], value(source).shape[0], condition)
            return self.element(source, [row, position[-1]], condition)
        if is_call(node, aten.gather.default, aten.index_select.default) and position and value(source).dim():
            dim = named["dim"]
            chooser = position if is_call(node, aten.gather) else [position[dim]]
            position[dim] = self._gathered(named["index"], chooser, value(source).shape[dim], condition)
            return self.element(source, position, condition)
        if is_call(node, aten.index.Tensor):
            return self._indexed(node, position, condition)
        return pointwise(node, lambda each: self.element(each, position, condition))

    def _product(self, node: fx.Node, left: Position, right: Position, condition: Value) -> Value:
        """An outer product, as of positions and frequencies."""
        own = TYPES[value(node).dtype]
        return self.element(node.args[0], left, condition).to(own) * self.element(node.args[1], right, condition).to(
            own
        )

    def _joined(self, node: fx.Node, position: list[Index], condition: Value) -> Value | None:
        dim, is_stacked = arguments(node)["dim"] % len(position), is_call(node, aten.stack)
        if any(TYPES.get(value(each).dtype) is not TYPES[value(node).dtype] for each in node.args[0]):
            return None
        start, branches = 0, []
        for part in (each for each in node.args[0] if value(each).numel() != 0):  # an empty one may have any shape
            size = 1 if is_stacked else count_of(value(part).shape[dim])
            own, start = position[dim] - start, start + size
            is_before_end = apply(Op.LT, integer(own), integer(Index((), size)))
            inside = apply(Op.GE, integer(own), 0) & is_before_end
            if inside is not values.FALSE:
                there = [*position[:dim], *([] if is_stacked else [within(own, size)]), *position[dim + 1 :]]
                branches.append((is_before_end, self.element(part, there, condition & inside)))
        _, joined = branches.pop()
        for is_before_end, element in reversed(branches):
            joined = where(is_before_end, element, joined)
        return joined

    def _indexed(self, node: fx.Node, position: list[Index], condition: Value) -> Value | None:
        """Index tensors for the leading dimensions, as in `mask[batch, key]` and `table[positions]`."""
        source, chosen = node.args
        if any(each is None or TYPES.get(value(each).dtype) is not Type.INT for each in chosen):
            return None
        split = len(position) - (value(source).dim() - len(chosen))
        pairs = zip(chosen, value(source).shape, strict=False)
        found = [self._gathered(each, position[:split], size, condition, may_wrap=True) for each, size in pairs]
        return self.element(source, [*found, *position[split:]], condition)

    def _gathered(
        self, chooser: fx.Node, position: Position, size: Any, condition: Value, *, may_wrap: bool = False
    ) -> Index:
        chosen, limit = self.element(chooser, position, condition), count_of(size)
        if (index := values.index_of(chosen)) is not None and index.is_below(limit):
            return index
        if may_wrap:
            chosen = where(apply(Op.LT, chosen, 0), chosen + _number(size), chosen)
        return Index.counting(values.make(Kind.CHECKED, Type.INT, [chosen, condition], limit), limit)


def _filling(node: fx.Node) -> Value | None:
    named = arguments(node)
    is_full = is_call(node, aten.full, aten.full_like, aten.new_full, aten.scalar_tensor)
    number = named.get("fill_value", named.get("s")) if is_full else _FILLS.get(node.target.overloadpacket)
    if number is None or isinstance(number, (fx.Node, *SYMBOLIC)):
        return None
    dtype = value(node).dtype
    return constant(rounded(number, dtype)) if dtype.is_floating_point else constant(number).to(TYPES[dtype])
