"""Rules for the losses and distances, in the manner of `lowering`."""

from __future__ import annotations

import torch

from kopt.synth.codegen.pointwise import literal
from kopt.synth.graph.ir import is_call, value
from kopt.synth.kernels.reduction.fields import Field, combine
from kopt.synth.kernels.reduction.lowering import Call, rule, vector_norm
from kopt.synth.kernels.reduction.terms import Unsupported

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
    gap = combine("tl.abs({0} - {1})", call.x, call["target"])
    if is_call(call.node, aten.mse_loss):
        return _finished(call, combine("{0} * {0}", gap))
    knee = call["beta"] or call["delta"]
    if not knee:
        return _finished(call, gap)
    smooth = combine(f"tl.where({{0}} < {knee!r}, {{0}} * {{0}} * {0.5 / knee!r}, {{0}} - {0.5 * knee!r})", gap)
    return _finished(call, combine(f"{{0}} * {knee!r}", smooth) if call["delta"] else smooth)


@rule(aten.kl_div, anchor=True)
def _divergence(call: Call) -> Field:
    formula = "tl.where({1} == 0, 0.0, {1} * tl.log({1})) - {1} * {0}"
    return _finished(
        call, combine("tl.exp({1}) * ({1} - {0})" if call["log_target"] else formula, call.x, call["target"])
    )


@rule(aten.binary_cross_entropy, aten.binary_cross_entropy_with_logits, anchor=True)
def _binary_entropy(call: Call) -> Field:
    if is_call(call.node, aten.binary_cross_entropy):
        positive = combine("-_max(tl.log({0}), -100.0)", call.x)
        negative = combine("-_max(_log1p(-{0}), -100.0)", call.x)
    else:
        tail = combine("_log1p(tl.exp(-tl.abs({0})))", call.x)
        positive, negative = (combine(f"_max({sign}{{0}}, 0.0) + {{1}}", call.x, tail) for sign in ("-", ""))
    if call["pos_weight"] is not None:
        positive = combine("{0} * {1}", positive, call["pos_weight"])
    losses = combine("{0} * {1} + (1.0 - {0}) * {2}", call["target"], positive, negative)
    return _finished(call, losses if call["weight"] is None else combine("{0} * {1}", losses, call["weight"]))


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
            return combine("-{0}", score)
        top, total = x.reduce("exponents", [at])
        return combine("{1} - {0} + {2}", score, top, combine("tl.log({0})", total))

    if value(call.named["target"]).is_floating_point():
        share = combine(f"{{0}} * {1 - smoothing!r} + {smoothing / classes!r}", call["target"])
        share = combine("{0} * {1}", share, weight) if weight else share
        return _finished(call, combine("{0} * {1}", surprise(x), share).reduce("sum", [at])[0])

    target = call["target"].reshape([*x.shape[:at], 1, *x.shape[at + 1 :]])

    def picked(field: Field) -> Field:
        return combine("tl.where({0} == {1}, {2}, 0.0)", x.index(at), target, field).reduce("sum", [at])[0]

    losses = surprise(picked(x))
    if smoothing:
        losses = combine(f"{{0}} * {1 - smoothing!r} + {{1}} * {smoothing!r}", losses, surprise(x.mean([at])))
    counted = combine(f"({{0}} != {literal(call['ignore_index'])}).to(tl.float32)", target)
    counted = combine("{0} * {1}", counted, picked(weight)) if weight else counted
    # PyTorch stops at a class that does not exist; here it spoils the result.
    losses = combine(f'tl.where(({{0}} < 0) | ({{0}} >= {classes}), float("nan"), {{1}})', target, losses)
    losses = combine("tl.where({1} == 0, 0.0, {0} * {1})", losses, counted)
    if call["reduction"] != _MEAN:
        return _finished(call, losses)
    totals = (each.reduce("sum", range(len(x.dims)))[0] for each in (losses, counted))
    return combine("{0} / {1}", *totals).reshape(())


def _distance(call: Call, first: str, second: str) -> Field:
    return vector_norm(combine(f"{{0}} - {{1}} + {literal(call['eps'])}", call[first], call[second]), call["p"], [-1])


@rule(aten.pairwise_distance, anchor=True)
def _pairwise_distance(call: Call) -> Field:
    return _distance(call, "x1", "x2").reshape(call.shape)


@rule(aten.triplet_margin_loss, anchor=True)
def _triplet(call: Call) -> Field:
    near, far = _distance(call, "anchor", "positive"), _distance(call, "anchor", "negative")
    if call["swap"]:
        far = combine("_min({0}, {1})", far, _distance(call, "positive", "negative"))
    return _finished(call, combine(f"_max({{0}} - {{1}} + {literal(call['margin'])}, 0.0)", near, far))


@rule(aten.cosine_similarity, anchor=True)
def _cosine(call: Call) -> Field:
    products = combine("{0} * {1}", call["x1"], call["x2"])
    sides = (vector_norm(call[name].expand(products.shape), 2, call.positions) for name in ("x1", "x2"))
    lengths = [combine(f"_max({{0}}, {literal(call['eps'])})", side) for side in sides]
    return combine("{0} / {1} / {2}", products.reduce("sum", call.positions)[0], *lengths).reshape(call.shape)
