"""A head with its loss, which holds the logits of only a chunk of rows in either direction.

Where the loss is one number, its gradient is known in the forward pass, up to the factor that comes with `backward()`.
So each chunk's gradients are made while its logits are there, and no matmul is repeated. For any other use, such as a
log-probability for each token, the backward pass computes each chunk's logits again.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import fx

from kopt.synth.codegen.formulas import pointwise_of
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, arguments, is_call, value
from kopt.synth.graph.sizes import is_fixed, largest
from kopt.synth.kernels.head.launches import Factors
from kopt.synth.kernels.head.matching import Head, Reading, match
from kopt.synth.kernels.head.recipe import FEW_ROWS, LEAST_CLASSES, MEAN, NO_REDUCTION, Rows, needs_of
from kopt.synth.kernels.matmul.matching import TARGETS
from kopt.synth.training.derived import Derived
from kopt.synth.training.forward import with_gradient
from kopt.synth.training.rules.head_launches import ChunkedHead

aten = torch.ops.aten

_CHUNKS = {"large": 2, "medium": 4, "small": 8}
_LOSSES = ("cross_entropy", "nll_loss")


def rewrite(graph: Graph, context: Context) -> None:
    for node in graph.find(*TARGETS):
        head = match(graph, node)
        if head is None or not _is_fit(head) or node not in (trained := with_gradient(graph)):
            continue
        # The chunks go through the library, whose fp32 matmuls are several times slower than split ones.
        is_split = context.target.has_tensor_cores and value(node).dtype == torch.float32 and not context.matmul_tf32
        if is_split and context.choose("fp32 heads", ("whole", "chunked")) == "whole":
            continue
        tensors = {"x": head.x, "weight": head.weight, "bias": head.bias}
        _substitute(graph, head, [name for name, each in tensors.items() if each in trained], context)


def _is_fit(head: Head) -> bool:
    if not is_fixed(head.classes) or head.classes < LEAST_CLASSES or largest(head.rows) <= FEW_ROWS:
        return False
    if any(len(call.inputs) > 1 for call in map(pointwise_of, head.steps) if call):
        return False
    if head.bias and value(head.bias).shape != value(head.matmul).shape[-1:]:
        return False
    picking = [each for each in head.readings if each.index]
    if len(picking) != 1 or value(picking[0].index).numel() != head.rows or picking[0].index > head.readings[0].node:
        return False
    summing = [each for each in head.readings if needs_of(each)]
    is_weighted = picking[0].kind in _LOSSES and arguments(picking[0].node)["weight"] is not None
    if is_weighted and len(head.readings) > 1:
        return False
    return all(needs_of(each) == {"total"} for each in summing)


def _substitute(graph: Graph, head: Head, wanted: list[str], context: Context) -> None:
    [reading] = [each for each in head.readings if each.index]
    named, derived = arguments(reading.node), Derived(graph, "head")
    with graph.before(head.readings[0].node):
        factors = Factors.of(graph, head)
        tensors = _tensors(graph, factors, context)
        tensors["index"], shares = _targets(graph, head, reading)
        has_total = any(map(needs_of, head.readings))
        if has_total and named.get("weight"):
            tensors["class_weights"] = graph.call(aten.contiguous.default, named["weight"])
        chunks = _CHUNKS[context.choose("head chunks", list(_CHUNKS))]
        taken = {name: derived.take(each) for name, each in tensors.items()}
        chunked = ChunkedHead(derived.graph, factors, taken, has_total, chunks, context)
        if _is_one_number(head):
            total = _loss_ahead(derived, chunked, _cotangents(graph, head, shares), wanted)
            if named["reduction"] == MEAN:
                total = graph.call(aten.div.Tensor, total, graph.call(aten.sum.default, shares))
            graph.replace(reading.node, graph.call(aten.to.dtype, total, value(reading.node).dtype))
            return
        [cotangents] = derived.returns(chunked.through_library()["statistics"])
        found = chunked.through_library(cotangents, wanted)
        [table] = derived.call({taken[name]: found[name] for name in wanted})
        columns = {name: graph.call(aten.select.int, table, 1, at) for at, name in enumerate(_Rows.STATISTICS)}
    rows = _Rows(graph, factors, columns | {"shares": shares})
    for each in head.readings:
        with graph.before(each.node):
            rows.read(each)
    for old, new in rows.replaced.items():
        graph.replace(old, new)


class _Rows(Rows):
    STATISTICS = ("logsumexp", "picked", "total")

    def pick(self, index: fx.Node, **_: Any) -> tuple[fx.Node, fx.Node]:
        return self._statistic("picked"), self._statistic("shares")


def _tensors(graph: Graph, factors: Factors, context: Context) -> dict[str, fx.Node]:
    """Tensor cores need rows of logits that start at multiples of 16 bytes."""
    head, missing = factors.head, -factors.head.classes % 8 * context.target.has_tensor_cores
    tensors = {"x": factors.x, "weight": factors.weight}
    if head.bias:
        tensors["bias"] = graph.call(aten.slice.Tensor, head.bias, 0, 0, head.classes)
    for name in tensors.keys() - {"x"} if missing else ():
        tensors[name] = graph.call(
            aten.constant_pad_nd.default, tensors[name], [0, 0] * (name != "bias") + [0, missing]
        )
    return {name: graph.call(aten.contiguous.default, each) for name, each in tensors.items()}


def _targets(graph: Graph, head: Head, reading: Reading) -> tuple[fx.Node, fx.Node]:
    """Each row's class, and its weight in a loss. A row that is ignored has class 0 and weight 0."""
    call, named = graph.call, arguments(reading.node)
    index = call(aten.reshape.default, reading.index, [head.rows])
    shares = call(aten.ones_like.default, index, dtype=torch.float32)
    if reading.kind in _LOSSES:
        is_ignored = call(aten.eq.Scalar, index, named["ignore_index"])
        index = call(aten.masked_fill.Scalar, index, is_ignored, 0)
        if named["weight"] is not None:
            shares = call(aten.to.dtype, call(aten.index.Tensor, named["weight"], [index]), torch.float32)
        shares = call(aten.masked_fill.Scalar, shares, is_ignored, 0.0)
    elif not is_call(reading.node, aten.gather):
        index = call(aten.where.self, call(aten.lt.Scalar, index, 0), call(aten.add.Tensor, index, head.classes), index)
    return call(aten.contiguous.default, index), shares


def _is_one_number(head: Head) -> bool:
    """In fp16 the gradient would underflow without the factor, which is then the loss's scale."""
    reading, *others = head.readings
    if others or reading.kind not in _LOSSES or value(head.x).dtype == torch.float16:
        return False
    is_of_logs = reading.form == replace(reading.form, linear=(None,), exponent=None, scale=1.0)
    return arguments(reading.node)["reduction"] != NO_REDUCTION and (reading.kind == "cross_entropy" or is_of_logs)


def _cotangents(graph: Graph, head: Head, shares: fx.Node) -> fx.Node:
    """A row's loss is the product of these with its statistics."""
    call, [reading] = graph.call, head.readings
    named = arguments(reading.node)
    smoothing = named.get("label_smoothing") or 0.0
    counts = call(aten.ne.Scalar, call(aten.reshape.default, reading.index, [head.rows]), named["ignore_index"])
    spread = call(aten.mul.Tensor, call(aten.to.dtype, counts, torch.float32), smoothing / head.classes)
    weights = head.classes if named["weight"] is None else call(aten.sum.default, named["weight"], dtype=torch.float32)
    own = call(aten.mul.Tensor, shares, 1 - smoothing)
    whole = call(aten.add.Tensor, own, call(aten.mul.Tensor, spread, weights))
    return call(aten.stack.default, [whole, call(aten.neg.default, own), call(aten.neg.default, spread)], 1)


def _loss_ahead(derived: Derived, chunked: ChunkedHead, cotangents: fx.Node, wanted: list[str]) -> fx.Node:
    call, context, cotangents = derived.graph.call, chunked.context, derived.take(cotangents)
    can_fuse = context.target.has_tma and value(chunked.tensors["x"]).dtype == torch.bfloat16 and not chunked.has_total
    can_fuse &= is_fixed(chunked.factors.depth) and chunked.factors.depth % 8 == 0
    is_fused = can_fuse and context.choose("head logits", ("own", "library")) == "own"
    found = (chunked.as_powers if is_fused else chunked.through_library)(cotangents, wanted)
    found["statistics"].args[0].meta["works_ahead"] = True  # type: ignore[union-attr]
    terms = call(aten.mul.Tensor, found["statistics"], cotangents)
    terms = call(aten.masked_fill.Scalar, terms, call(aten.eq.Scalar, cotangents, 0), 0.0)  # even if it is infinite
    [factor] = derived.returns(call(aten.sum.default, call(aten.sum.dim_IntList, terms, [1])))
    gradients = {}
    for name in wanted:
        own = factor
        if is_fused and name == "x":
            own = call(aten.unsqueeze.default, call(aten.mul.Tensor, found["scales"], factor), 1)
        scaled = call(aten.mul.Tensor, call(aten.to.dtype, found[name], torch.float32), own)
        gradients[chunked.tensors[name]] = call(aten.to.dtype, scaled, value(found[name]).dtype)
    return derived.call(gradients)[0]
