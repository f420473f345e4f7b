"""Norms and softmaxes of a state, as the sums and maxima that they are made of."""

from __future__ import annotations

import math

import torch
from torch import fx

from kopt.synth.codegen.opcodes import Formula, Op, X, Y, where
from kopt.synth.graph.ir import arguments, is_call, value
from kopt.synth.graph.sizes import is_fixed
from kopt.synth.kernels.scan.axes import Axis
from kopt.synth.kernels.scan.expressions import Expression, Read, Shaped, broadcast, reduced_over
from kopt.synth.kernels.scan.step import Kind

aten = torch.ops.aten

NORMS = (aten.layer_norm.default, aten.rms_norm.default, aten.softmax.int, aten.log_softmax.int, aten.logsumexp.default)


def interpret_norm(node: fx.Node, read: Read) -> Shaped | None:
    named, source = arguments(node), read(node.args[0])
    rank = len(source.dims)
    dims = range(-len(named["normalized_shape"]), 0) if "normalized_shape" in named else named["dim"]
    dims = sorted(each % rank for each in ([dims] if isinstance(dims, int) else dims)) if rank else []
    axes = [source.dims[each] for each in dims]
    if not axes or not all(is_fixed(each.size) for each in axes) or not value(node.args[0]).is_floating_point():
        return None
    x, count = source.expression, math.prod(each.size for each in axes)
    if "normalized_shape" in named:
        if is_call(node, aten.layer_norm):
            x = _apply(X - Y * (1 / count), x, reduced_over(Kind.SUM, x, axes))
        eps = torch.finfo(torch.float32).eps if named["eps"] is None else named["eps"]
        x = _apply(X / Op.SQRT(Y * (1 / count) + eps), x, reduced_over(Kind.SUM, _apply(X * X, x), axes))
        for name, formula in (("weight", X * Y), ("bias", X + Y)):
            if named.get(name) is not None:
                broadcast(operand := read(named[name]), source.dims)
                x = _apply(formula, x, operand.expression)
        return Shaped(x, source.dims)

    peak = reduced_over(Kind.MAX, x, axes)
    peak = _apply(where(Op.EQ(abs(X), math.inf), 0.0, X), peak) if is_call(node, aten.logsumexp) else peak
    powers = _apply(Op.EXP(X), shifted := _apply(X - Y, x, peak))
    mass = reduced_over(Kind.SUM, powers, axes)
    if is_call(node, aten.softmax):
        return Shaped(_apply(X / Y, powers, mass), source.dims)
    if is_call(node, aten.log_softmax):
        return Shaped(_apply(X - Op.LOG(Y), shifted, mass), source.dims)
    kept = [Axis(1) if at in dims else x for at, x in enumerate(source.dims) if named["keepdim"] or at not in dims]
    return Shaped(_apply(X + Op.LOG(Y), peak, mass), tuple(kept))


def _apply(formula: Formula, *args: Expression) -> Expression:
    return Expression(Kind.APPLY, args, formula, name="norm")
