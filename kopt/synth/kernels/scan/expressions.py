"""Reads ATen calls as expressions over axes that are still being unified."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from kopt.synth.codegen.formulas import COMPARISONS, FLOATS, pointwise_of, rounded
from kopt.synth.codegen.opcodes import Formula, Op, X, Y, constant
from kopt.synth.codegen.pointwise import operation_of
from kopt.synth.graph.ir import arguments, is_call, value
from kopt.synth.graph.sizes import is_fixed, largest
from kopt.synth.kernels.scan.axes import Axis, Mismatch, resolved, unify
from kopt.synth.kernels.scan.loops import fill_of
from kopt.synth.kernels.scan.step import Kind
from kopt.synth.patterns.contractions import ADDED, CONTRACTIONS, equation_of

aten = torch.ops.aten

RESHAPES = (aten.reshape, aten.view, aten._unsafe_view, aten.flatten, aten.unflatten, aten.squeeze, aten.unsqueeze)
_MOST_QUERIES = 8
_CUTS = (aten.select, aten.slice, aten.narrow)
_COPIES = (aten.contiguous, aten.clone, aten.alias)
_REDUCTIONS = {
    **dict.fromkeys((aten.sum.dim_IntList, aten.mean.dim, aten.linalg_vector_norm.default), Kind.SUM),
    aten.amax.default: Kind.MAX,
}
_LIKE_OTHERS = (aten.expand_as, aten.view_as, aten.reshape_as)  # these read only their second tensor's shape


@dataclass(frozen=True, eq=False)
class Expression:
    kind: Kind
    args: tuple[Expression, ...] = ()
    formula: Formula | None = None
    node: fx.Node | None = None  # that is loaded, or the call that renews a state
    dims: tuple[Axis, ...] = ()  # of that node, or those that are reduced
    name: str = "value"


@dataclass(frozen=True)
class Shaped:
    """A tensor: an expression, and the axis of each dimension."""

    expression: Expression
    dims: tuple[Axis, ...]


Read = Callable[[fx.Node], Shaped]


def fresh_axes(node: fx.Node) -> tuple[Axis, ...]:
    return tuple(map(Axis, value(node).shape))


def filled(number: float, dims: tuple[Axis, ...]) -> Shaped:
    return Shaped(Expression(Kind.APPLY, formula=constant(float(number))), dims)


def reduces(node: fx.Node) -> bool:
    if is_call(node, *CONTRACTIONS):
        inputs, output, factors = equation_of(node)
        pairs = (
            pair
            for labels, each in zip(inputs, factors, strict=True)
            for pair in zip(labels, value(each).shape, strict=True)
        )
        return any(label not in output and size != 1 for label, size in pairs)
    return node.target in _REDUCTIONS


def interpret(node: fx.Node, read: Read, seen: list[Sequence[Axis]]) -> Shaped | None:
    """None for a call that has no rule. `seen` gains the lists of axes that must turn out to be distinct."""
    result = value(node)
    if node.op != "call_function" or not torch.is_tensor(result) or result.dtype not in (*FLOATS, torch.bool):
        return None
    if (number := fill_of(node)) is not None:
        return filled(rounded(number, result.dtype), fresh_axes(node))
    if call := pointwise_of(node, as_floats=True):
        is_inexact = is_call(node, *COMPARISONS) and not all(each.is_floating_point() for each in value(call.inputs))
        return None if is_inexact else _pointwise(node, call.formula, [read(each) for each in call.inputs])
    if is_call(node, *CONTRACTIONS):
        product = _contraction(node, read, seen)
        return _added(node, product, read) if product and is_call(node, *ADDED) else product
    if (len(node.all_input_nodes) != 1 and not is_call(node, *_LIKE_OTHERS)) or not torch.is_tensor(
        value(node.args[0])
    ):
        return None
    if node.target in _REDUCTIONS:
        return _reduction(node, read(node.args[0]))
    is_whole = is_call(node, *_CUTS) and result.numel() == value(node.args[0]).numel()
    rule = _reshaped if is_whole or is_call(node, *RESHAPES, *_COPIES) else _VIEWS.get(node.target)
    if rule is None or result.dtype != value(node.args[0]).dtype:
        return None
    source = read(node.args[0])
    return Shaped(source.expression, tuple(rule(node, list(source.dims))))


def broadcast(operand: Shaped, dims: Sequence[Axis]) -> None:
    for own, other in zip(reversed(operand.dims), reversed(dims), strict=False):
        if own.size != 1:
            unify([own], [other])


def _pointwise(node: fx.Node, formula: Formula, operands: list[Shaped]) -> Shaped:
    dims = fresh_axes(node)
    for each in operands:
        broadcast(each, dims)
    if formula == X:
        return Shaped(operands[0].expression, dims)
    args = tuple(each.expression for each in operands)
    return Shaped(Expression(Kind.APPLY, args, formula, name=operation_of(node)), dims)


def _reduction(node: fx.Node, source: Shaped) -> Shaped | None:
    named, rank = arguments(node), len(source.dims)
    dims = {each % rank for each in named["dim"] or range(rank)}
    reduced = tuple(source.dims[each] for each in dims)
    if not all(is_fixed(each.size) for each in reduced):
        return None
    expression, is_norm = source.expression, is_call(node, aten.linalg_vector_norm)
    if is_norm and named["ord"] != 2:
        return None
    expression = Expression(Kind.APPLY, (expression,), X * X, name="square") if is_norm else expression
    expression = reduced_over(_REDUCTIONS[node.target], expression, reduced)
    expression = Expression(Kind.APPLY, (expression,), Op.SQRT(X), name="norm") if is_norm else expression
    if is_call(node, aten.mean):
        expression = Expression(
            Kind.APPLY, (expression,), X * (1 / math.prod(each.size for each in reduced)), name="mean"
        )
    kept = (
        Axis(1) if at in dims else axis for at, axis in enumerate(source.dims) if named["keepdim"] or at not in dims
    )
    return Shaped(expression, tuple(kept))


def reduced_over(kind: Kind, expression: Expression, axes: Sequence[Axis]) -> Expression:
    if not resolved(axes):
        return expression
    return Expression(kind, (expression,), dims=tuple(axes), name="total" if kind is Kind.SUM else "peak")


def _added(node: fx.Node, product: Shaped, read: Read) -> Shaped:
    beta, alpha = (arguments(node)[name] for name in ("beta", "alpha"))
    if beta == 0:  # the first argument may then hold anything
        return _pointwise(node, X * alpha, [product])
    return _pointwise(node, X * alpha + Y * beta, [product, read(node.args[0])])


def _contraction(node: fx.Node, read: Read, seen: list[Sequence[Axis]]) -> Shaped | None:
    inputs, output, tensors = equation_of(node)
    factors = [read(each) for each in tensors]
    axes: dict[str, Axis] = {}
    for labels, factor in zip(inputs, factors, strict=True):
        for label, axis in zip(labels, factor.dims, strict=True):
            if axis.size != 1:
                unify([axes.setdefault(label, axis)], [axis])
    summed = [axis for label, axis in axes.items() if label not in output]
    elements = math.prod(each.size for each in axes.values())
    # Several queries may share a state. Each then has programs of its own, which keep a copy.
    shares = [1 if each.expression.kind is Kind.LOAD else _MOST_QUERIES for each in factors]
    if summed and not any(
        largest(elements) <= n * largest(x.numel()) for n, x in zip(shares, value(tensors), strict=True)
    ):
        return None  # a true matmul, which has more axes than any of its tensors
    seen.append(list(axes.values()))
    # Small factors first, so that their product can be taken apart from the state.
    first, *others = sorted(factors, key=lambda each: len(resolved(each.dims)))
    product = first.expression
    for each in others:
        product = Expression(Kind.APPLY, (product, each.expression), X * Y, name="mul")
    return Shaped(reduced_over(Kind.SUM, product, summed), tuple(axes.get(label) or Axis(1) for label in output))


def _reshaped(node: fx.Node, dims: list[Axis]) -> Sequence[Axis]:
    new = fresh_axes(node)
    unify(new, dims)
    return new


def _swapped(dims: list[Axis], first: int, second: int) -> list[Axis]:
    dims[first], dims[second] = dims[second], dims[first]
    return dims


def _moved(node: fx.Node, dims: list[Axis]) -> list[Axis]:
    place = node.args[2] % len(dims)
    dims.insert(place, dims.pop(node.args[1]))
    return dims


def _expanded(node: fx.Node, dims: list[Axis]) -> Sequence[Axis]:
    new = fresh_axes(node)
    broadcast(filled(0, tuple(dims)), new)
    return new


def _repeated(node: fx.Node, dims: list[Axis]) -> list[Axis]:
    dims = [Axis(1)] * (len(node.args[1]) - len(dims)) + dims
    return [Axis(times * each.size, (Axis(times), each)) for times, each in zip(node.args[1], dims, strict=True)]


def _interleaved(node: fx.Node, dims: list[Axis]) -> list[Axis]:
    named = arguments(node)
    if named["dim"] is None:
        raise Mismatch
    axis = dims[named["dim"]]
    dims[named["dim"]] = Axis(axis.size * named["repeats"], (axis, Axis(named["repeats"])))
    return dims


_VIEWS: dict[Any, Callable[[fx.Node, list[Axis]], Sequence[Axis]]] = {
    aten.transpose.int: lambda node, dims: _swapped(dims, *node.args[1:]),
    aten.permute.default: lambda node, dims: [dims[each] for each in node.args[1]],
    aten.mT.default: lambda node, dims: _swapped(dims, -1, -2),
    aten.t.default: lambda node, dims: dims[::-1],
    aten.numpy_T.default: lambda node, dims: dims[::-1],
    aten.movedim.int: _moved,
    aten.expand.default: _expanded,
    aten.expand_as.default: _expanded,
    aten.view_as.default: _reshaped,
    aten.reshape_as.default: _reshaped,
    aten.repeat.default: _repeated,
    aten.repeat_interleave.self_int: _interleaved,
}
