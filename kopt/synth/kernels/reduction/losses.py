"""Rules for the losses and distances, in the manner of `lowering`."""

from __future__ import annotations

import torch

from kopt.synth.codegen.opcodes import Op, X, Y, Z, where
from kopt.synth.graph.ir import is_call, value
from kopt.synth.kernels.reduction.expressions import Unsupported
from kopt.synth.kernels.reduction.fields import Field, combine
from kopt.synth.kernels.reduction.lowering import Call, rule, vector_norm

aten = torch.ops.aten

_NONE, _MEAN = 0, 1  # ATen's codes for `reduction`
_EXACT_INTEGERS = 2**24


def _finished(call: Call, losses: Field) -> Field:
    if call["reduction"] == _NONE:
        return losses.reshape(call.shape)
    everything = range(len(losses.dims))
    return (losses.mean(everything) if call["reduction"] == _MEAN else losses.reduce("sum", everything)[0]).reshape(())


@rule(aten.mse_loss, aten.l1_loss, aten.smooth_l1_loss, aten.huber_loss, anchor=True)
def _regression(call: Call) -> Field:
    gap = combine(abs(X - Y), call.x, call["target"])
    if is_call(call.node, aten.mse_loss):
        return _finished(call, combine(X * X, gap))
    knee = call["beta"] or call["delta"]
    if not knee:
        return _finished(call, gap)
    smooth = combine(where(knee > X, X * X * (0.5 / knee), X - 0.5 * knee), gap)
    return _finished(call, combine(X * knee, smooth) if call["delta"] else smooth)


@rule(aten.kl_div, anchor=True)
def _divergence(call: Call) -> Field:
    formula = where(Op.EQ(Y, 0), 0.0, Y * Op.LOG(Y)) - Y * X
    return _finished(call, combine(Op.EXP(Y) * (Y - X) if call["log_target"] else formula, call.x, call["target"]))


@rule(aten.binary_cross_entropy, aten.binary_cross_entropy_with_logits, anchor=True)
def _binary_entropy(call: Call) -> Field:
    if is_call(call.node, aten.binary_cross_entropy):
        positive = combine(-Op.MAX(Op.LOG(X), -100.0), call.x)
        negative = combine(-Op.MAX(Op.LOG1P(-X), -100.0), call.x)
    else:
        tail = combine(Op.LOG1P(Op.EXP(-abs(X))), call.x)
        positive, negative = (combine(Op.MAX(side, 0.0) + Y, call.x, tail) for side in (-X, X))
    if call["pos_weight"] is not None:
        positive = combine(X * Y, positive, call["pos_weight"])
    losses = combine(X * Y + (1.0 - X) * Z, call["target"], positive, negative)
    return _finished(call, losses if call["weight"] is None else combine(X * Y, losses, call["weight"]))


@rule(aten.cross_entropy_loss, aten.nll_loss_nd, anchor=True)
def _cross_entropy(call: Call) -> Field:
    x, smoothing = call.x, call["label_smoothing"] or 0.0
    at = min(1, len(x.dims) - 1)
    classes = x.shape[at]
    if not 1 < classes < _EXACT_INTEGERS or (smoothing and call["weight"] is not None):
        raise Unsupported("an unusual cross entropy")
    weight = call["weight"] and call["weight"].reshape([classes, *[1] * (len(x.dims) - at - 1)])

    def surprise(score: Field) -> Field:
        if is_call(call.node, aten.nll_loss_nd):
            return combine(-X, score)
        top, total = x.reduce("exponents", [at])
        return combine(Y - X + Z, score, top, combine(Op.LOG(X), total))

    if value(call.named["target"]).is_floating_point():
        share = combine(X * (1 - smoothing) + smoothing / classes, call["target"])
        share = combine(X * Y, share, weight) if weight else share
        return _finished(call, combine(X * Y, surprise(x), share).reduce("sum", [at])[0])

    target = call["target"].reshape([*x.shape[:at], 1, *x.shape[at + 1 :]])

    def picked(field: Field) -> Field:
        return combine(where(Op.EQ(X, Y), Z, 0.0), x.index(at), target, field).reduce("sum", [at])[0]

    losses = surprise(picked(x))
    if smoothing:
        losses = combine(X * (1 - smoothing) + Y * smoothing, losses, surprise(x.mean([at])))
    counted = combine(Op.NE(X, call["ignore_index"]), target)
    counted = combine(X * Y, counted, picked(weight)) if weight else counted
    is_known = Op.OR(Op.AND(X >= 0, Op.LT(X, classes)), Op.EQ(X, call["ignore_index"]))
    losses = combine(Op.CHECKED(is_known, Y), target, losses)
    losses = combine(where(Op.EQ(Y, 0), 0.0, X * Y), losses, counted)
    if call["reduction"] != _MEAN:
        return _finished(call, losses)
    totals = (each.reduce("sum", range(len(x.dims)))[0] for each in (losses, counted))
    return combine(X / Y, *totals).reshape(())


def _distance(call: Call, first: str, second: str) -> Field:
    return vector_norm(combine(X - Y + call["eps"], call[first], call[second]), call["p"], [-1])


@rule(aten.pairwise_distance, anchor=True)
def _pairwise_distance(call: Call) -> Field:
    return _distance(call, "x1", "x2").reshape(call.shape)


@rule(aten.triplet_margin_loss, anchor=True)
def _triplet(call: Call) -> Field:
    near, far = _distance(call, "anchor", "positive"), _distance(call, "anchor", "negative")
    if call["swap"]:
        far = combine(Op.MIN(X, Y), far, _distance(call, "positive", "negative"))
    return _finished(call, combine(Op.MAX(X - Y + call["margin"], 0.0), near, far))


@rule(aten.cosine_similarity, anchor=True)
def _cosine(call: Call) -> Field:
    products = combine(X * Y, call["x1"], call["x2"])
    sides = (vector_norm(call[name].expand(products.shape), 2, call.positions) for name in ("x1", "x2"))
    lengths = [combine(Op.MAX(X, call["eps"]), side) for side in sides]
    return combine(X / Y / Z, products.reduce("sum", call.positions)[0], *lengths).reshape(call.shape)
