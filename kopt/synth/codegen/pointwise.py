"""Finds runs of pointwise calls around a node and spells them in Triton, as a kernel's prologue or epilogue."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from kopt.synth.graph.ir import Graph, arguments, is_call, nodes_in, value

aten = torch.ops.aten

Accept = Callable[[fx.Node], bool]

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_MOST_CALLS = 32

# Fields are the names in each operator's schema; `x` is its first argument.
_FORMULAS = {
    aten.abs: "tl.abs({x})",
    aten.celu: "tl.where({x} > 0, {x}, {alpha} * _expm1({x} / {alpha}))",
    aten.clamp_max: "_min({x}, {max})",
    aten.clamp_min: "_max({x}, {min})",
    aten.elu: "{scale} * tl.where({x} > 0, {x}, {alpha} * _expm1({x} * {input_scale}))",
    aten.erf: "tl.erf({x})",
    aten.exp: "tl.exp({x})",
    aten.expm1: "_expm1({x})",
    aten.hardshrink: "tl.where(tl.abs({x}) <= {lambd}, 0.0, {x})",
    aten.hardsigmoid: "_hardsigmoid({x})",
    aten.hardswish: "{x} * _hardsigmoid({x})",
    aten.hardtanh: "_min(_max({x}, {min_val}), {max_val})",
    aten.leaky_relu: "tl.where({x} > 0, {x}, {x} * {negative_slope})",
    aten.log: "tl.log({x})",
    aten.log1p: "_log1p({x})",
    aten.log_sigmoid: "-_softplus(-{x}, 20.0)",
    aten.maximum: "_max({x}, {other})",
    aten.max.other: "_max({x}, {other})",
    aten.minimum: "_min({x}, {other})",
    aten.min.other: "_min({x}, {other})",
    aten.mish: "_mish({x})",
    aten.mul: "{x} * {other}",
    aten.neg: "-{x}",
    aten.reciprocal: "1.0 / {x}",
    aten.relu: "_max({x}, 0.0)",
    aten.relu6: "_min(_max({x}, 0.0), 6.0)",
    aten.rsqrt: "1.0 / tl.sqrt_rn({x})",
    aten.selu: "1.0507009873554805 * tl.where({x} > 0, {x}, 1.6732632423543772 * _expm1({x}))",
    aten.sigmoid: "_sigmoid({x})",
    aten.silu: "{x} * _sigmoid({x})",
    aten.softplus: "_softplus({x} * {beta}, {threshold}) / {beta}",
    aten.softshrink: "{x} - _min(_max({x}, -{lambd}), {lambd})",
    aten.sqrt: "tl.sqrt_rn({x})",
    aten.square: "{x} * {x}",
    aten.tanh: "_tanh({x})",
    aten.threshold: "tl.where({x} <= {threshold}, {value}, {x})",
}
_POWERS = {1: "{x}", 2: "{x} * {x}", 3: "{x} * {x} * {x}", 0.5: "tl.sqrt_rn({x})", -1: "1.0 / {x}"}


@dataclass(frozen=True)
class Chain:
    """Pointwise calls that turn `source` into `result`, of the same shape. Only `result` is read from outside."""

    source: fx.Node
    nodes: tuple[fx.Node, ...] = ()

    @property
    def result(self) -> fx.Node:
        return self.nodes[-1] if self.nodes else self.source

    @property
    def operands(self) -> list[fx.Node]:
        """The other tensors that the calls read. Each broadcasts to the shape of `source`."""
        inside = {self.source, *self.nodes}
        read = (argument for node in self.nodes for argument in node.all_input_nodes)
        return list(dict.fromkeys(each for each in read if each not in inside and constant_of(each) is None))

    def lines(self, variable: str, load: Callable[[fx.Node], str]) -> list[str]:
        """Statements that replace the fp32 tile `variable` with the result; `load` spells an operand's fp32 tile."""
        names = {self.source: variable}
        statements = []
        for operand in self.operands:
            names[operand] = f"{variable}_with_{len(names)}"
            statements.append(f"{names[operand]} = {load(operand)}")
        for position, node in enumerate(self.nodes):
            formula = spell(node, names)
            # A straight run needs no names of its own.
            still_read = {argument for later in self.nodes[position + 1 :] for argument in later.all_input_nodes}
            is_taken = any(names.get(each) == variable for each in still_read)
            names[node] = f"{variable}_{position + 1}" if is_taken else variable
            statements.append(f"{names[node]} = {formula}")
        return [line for line in statements if line != f"{variable} = {variable}"]


def epilogue(graph: Graph, source: fx.Node, accept: Accept = lambda operand: True) -> Chain:
    """The longest chain that starts at `source` and can run at its last call. `accept` may refuse an operand."""
    best = Chain(source)
    taken: list[fx.Node] = []
    pending = set(source.users)
    node = source
    while pending and len(taken) < _MOST_CALLS:
        node = node.next
        if node not in pending:
            continue
        if not _fits(node, source) or not all(map(accept, Chain(source, (*taken, node)).operands)):
            break
        taken.append(node)
        pending = (pending - {node}) | set(node.users)
        is_closed = all(user in taken for each in [source, *taken[:-1]] for user in each.users)
        if is_closed and graph.can_delay_all([source, *taken[:-1]], node):
            best = Chain(source, tuple(taken))
    return best


def prologue(graph: Graph, result: fx.Node, reader: fx.Node, accept: Accept = lambda operand: True) -> Chain:
    """The longest chain that ends in `result`, serves `reader` alone and can run there."""
    taken: list[fx.Node] = []
    source = result
    while len(taken) < _MOST_CALLS and _fits(source, result) and graph.can_delay(source, reader):
        if not all(user is reader or user in taken for user in source.users):
            break
        whole = [each for each in source.all_input_nodes if value(each).shape == value(result).shape]
        if not whole or not all(map(accept, Chain(whole[0], (source, *taken)).operands)):
            break
        taken.insert(0, source)
        source = whole[0]
    return Chain(source, tuple(taken))


def spell(node: fx.Node, names: dict[fx.Node, str]) -> str:
    """One pointwise call as an expression, given the names of its fp32 arguments."""
    return str(_formula(node)).format(**{key: _spell(item, names) for key, item in _named(node).items()})


def is_pointwise(node: fx.Node) -> bool:
    return _formula(node) is not None


def constant_of(item: Any) -> float | None:
    """The number behind a literal, or behind a tensor made from one."""
    if isinstance(item, int | float):
        return float(item)
    if is_call(item, aten.full.default) and not item.args[0] and value(item).dtype in (torch.float32, torch.int64):
        is_changed = any(getattr(getattr(user.target, "_schema", None), "is_mutable", False) for user in item.users)
        return None if is_changed else float(item.args[1])
    return None


def literal(number: float) -> str:
    if not math.isfinite(number):
        return f'float("{number}")'
    return repr(float(number))


def strides_over(operand: fx.Node, shape: Sequence[int]) -> tuple[int, ...]:
    """An operand's strides once it is broadcast to `shape`: zero along every axis where it does not vary."""
    tensor = value(operand)
    own = (0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (0,) * (len(shape) - tensor.dim()) + tuple(own)


def offset(strides: Sequence[int], indices: Sequence[str]) -> str:
    """`row * 64 + column`; empty if every stride is zero."""
    pairs = zip(strides, indices, strict=True)
    return " + ".join(index if stride == 1 else f"{index} * {stride}" for stride, index in pairs if stride)


def _fits(node: fx.Node, like: fx.Node) -> bool:
    if _formula(node) is None:
        return False
    own, wanted = value(node), value(like)
    operands = [value(each) for each in node.all_input_nodes if constant_of(each) is None]
    is_alike = own.shape == wanted.shape and own.dtype == wanted.dtype and own.dtype in _FLOATS
    return is_alike and all(each.dtype in _FLOATS and each.device == own.device for each in operands)


def _named(node: fx.Node) -> dict[str, Any]:
    named = arguments(node)
    return {"x": next(iter(named.values())), **named}


def _spell(item: Any, names: dict[fx.Node, str]) -> str:
    if nodes_in(item) and item in names:
        return names[item]
    number = constant_of(item)
    return "" if number is None else literal(number)


def _formula(node: fx.Node) -> str | None:
    if not isinstance(node.target, torch._ops.OpOverload) or node.target._schema.is_mutable:
        return None
    if not node.target._schema.arguments:
        return None
    named = _named(node)
    if any(isinstance(item, complex) for item in named.values()):
        return None
    if is_call(node, aten.add, aten.sub, aten.rsub):
        first, second = ("{other}", "{x}") if is_call(node, aten.rsub) else ("{x}", "{other}")
        scaled = second if named["alpha"] == 1 else "{alpha} * " + second
        return f"{first} {'+' if is_call(node, aten.add) else '-'} {scaled}"
    if is_call(node, aten.addcmul):
        return "{x} + {tensor1} * {tensor2}" + ("" if named["value"] == 1 else " * {value}")
    if is_call(node, aten.div) and named.get("rounding_mode") is None:
        divisor = constant_of(named["other"])
        is_ordinary = divisor is not None and 1e-30 < abs(divisor) < 1e30
        return "{x} * " + literal(1 / divisor) if divisor and is_ordinary else "{x} / {other}"
    if is_call(node, aten.clamp):
        above = "{x}" if named["min"] is None else "_max({x}, {min})"
        return above if named["max"] is None else f"_min({above}, {{max}})"
    if is_call(node, aten.gelu):
        return "_gelu_tanh({x})" if named["approximate"] == "tanh" else "_gelu({x})"
    if is_call(node, aten.pow.Tensor_Scalar):
        return _POWERS.get(named["exponent"])
    if is_call(node, aten.clone) and named["memory_format"] in (None, torch.preserve_format):
        return "{x}"
    return _FORMULAS.get(node.target) or _FORMULAS.get(node.target.overloadpacket)
