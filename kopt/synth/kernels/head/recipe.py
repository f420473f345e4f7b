"""Heads whose logits are only reduced: log-probabilities, cross entropy, entropy, the best class.

One matmul takes each row's statistics in its epilogue, and a picked logit is one more dot product. What is left is
arithmetic on a few numbers a row, which is written as ATen calls for the later recipes or the compiler to fuse.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import fx

from kopt.synth.codegen.formulas import HALVES
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, arguments, is_call, value
from kopt.synth.graph.sizes import depends_on_data, is_fixed, largest
from kopt.synth.kernels.head.launches import Factors, pick_logits, reduce_logits
from kopt.synth.kernels.head.matching import SELECTIONS, Form, Head, Reading, Shift, match, steps_from
from kopt.synth.kernels.head.picks import SPELLINGS, respell_picks
from kopt.synth.kernels.head.respelling import cuts_rows, ignore_in_place_of_filtering, multiply_for_each_piece
from kopt.synth.kernels.matmul.matching import TARGETS

aten = torch.ops.aten

LEAST_CLASSES = 256  # fewer logits are no larger than the rows that they come from
FEW_ROWS = 16  # their matmul only streams the weight, which the kernels for decoding do best
NO_REDUCTION, MEAN = 0, 1
_FIRST_READERS = (aten.softmax, aten.log_softmax, aten.logsumexp, aten.cross_entropy_loss, *SELECTIONS)


def rewrite(graph: Graph, context: Context) -> None:
    for node in graph.find(*TARGETS):
        _fuse(graph, node, context)
    for respell in (multiply_for_each_piece, ignore_in_place_of_filtering):
        if any(map(_may_be_cut_up, graph.find(*TARGETS))):
            trial = graph.copy()
            matmuls = [new for node in filter(_may_be_cut_up, trial.find(*TARGETS)) for new in respell(trial, node)]
            if matmuls and all(_fuse(trial, each, context) for each in matmuls):
                graph.adopt(trial)
    if any(graph.find(*SPELLINGS)) and any(map(_may_be_picked_from, graph.find(*TARGETS))):
        trial = graph.copy()
        respell_picks(trial)
        if sum(_fuse(trial, each, context) for each in trial.find(*TARGETS)):
            graph.adopt(trial)


def _may_be_picked_from(matmul: fx.Node) -> bool:
    is_wide = value(matmul).dim() and is_fixed(value(matmul).shape[-1]) and value(matmul).shape[-1] >= LEAST_CLASSES
    return bool(is_wide) and any(is_call(each, *_FIRST_READERS) for each in steps_from(matmul)[-1].users)


def _may_be_cut_up(matmul: fx.Node) -> bool:
    """A quick test, which spares most graphs a copy."""
    if not value(matmul).dim() or depends_on_data(value(matmul).numel()):
        return False
    return largest(value(matmul).shape[-1]) >= LEAST_CLASSES and any(map(cuts_rows, steps_from(matmul)[-1].users))


def _fuse(graph: Graph, matmul: fx.Node, context: Context) -> bool:
    head = match(graph, matmul)
    if head is None or largest(head.classes) < LEAST_CLASSES or largest(head.rows) <= FEW_ROWS:
        return False
    if context.target.has_tensor_cores and value(head.x).dtype not in HALVES:
        return False  # an fp32 matmul gains more from its fp16 planes
    weightings = {arguments(each.node).get("weight") for each in head.readings if "total" in needs_of(each)}
    class_weights = next(iter(weightings), None)
    if len(weightings) > 1 or (class_weights is not None and class_weights > head.readings[0].node):
        return False
    _substitute(graph, head, class_weights, context)
    return True


def needs_of(reading: Reading) -> set[str]:
    if reading.kind in ("sum", "mean") and reading.form.linear is not None:
        return {"total" if reading.form.exponent is None else "expected"}
    if reading.kind == "cross_entropy" and arguments(reading.node)["label_smoothing"]:
        return {"total"}
    return {"peak"} if reading.kind == "max" else set()


def _may_round_tanh(head: Head, context: Context) -> bool:
    """In a soft cap of logits that the module itself has rounded to 16 bits."""
    is_rounded = value(head.matmul).dtype in HALVES and any(is_call(each, aten.tanh) for each in head.steps)
    if not is_rounded or not context.target.is_gpu or "bfloat16" not in context.target.matrix_types:
        return False
    return context.chooses_gpu_only("soft cap", "quick", "exact")


def _substitute(graph: Graph, head: Head, class_weights: fx.Node | None, context: Context) -> None:
    with graph.before(head.readings[0].node):
        factors = replace(Factors.of(graph, head), has_quick_tanh=_may_round_tanh(head, context))
        wanted = set().union(*map(needs_of, head.readings))
        rows = Rows(graph, factors, reduce_logits(graph, factors, wanted, class_weights, context))
    for reading in head.readings:
        with graph.before(reading.node):
            rows.read(reading)
    for old, new in rows.replaced.items():
        graph.replace(old, new)


class Rows:
    """Works out the readings from the statistics. Its tensors are fp32 matrices, with a row for each of the logits'."""

    def __init__(self, graph: Graph, factors: Factors, statistics: dict[str, fx.Node]) -> None:
        self.graph, self.factors, self.statistics = graph, factors, statistics
        self.rows, self.classes = factors.head.rows, factors.head.classes
        self.replaced: dict[fx.Node, fx.Node] = {}

    def read(self, reading: Reading) -> None:
        node, form = reading.node, reading.form
        if reading.kind == "max":
            results = [self._at(form, self._statistic("peak")), self.statistics["best"]]
            if is_call(node, aten.max):
                self.replaced |= {item: self._like(results[item.args[1]], item) for item in node.users}
            else:
                self.replaced[node] = self._like(results[is_call(node, aten.argmax)], node)
            return
        if reading.kind == "logsumexp":
            result = self._less(self._statistic("logsumexp"), form.linear)
        elif reading.kind == "pick":
            wraps = not is_call(node, aten.gather)
            result = self._at(form, self.pick(self._index(reading), wraps=wraps)[0])
        elif reading.kind in ("sum", "mean"):
            result = self._sum(form)
            result = result if reading.kind == "sum" else self._call(aten.div, result, self.classes)
        else:
            result = self._loss(reading)
        self.replaced[node] = self._like(result, node)

    def pick(self, index: fx.Node, **options: Any) -> tuple[fx.Node, fx.Node]:
        return pick_logits(self.graph, self.factors, index, **options)

    def _loss(self, reading: Reading) -> fx.Node:
        named, call = arguments(reading.node), self._call
        weights, smoothing = named["weight"], named.get("label_smoothing")
        index = self._index(reading)
        picked, shares = self.pick(index, ignored=named["ignore_index"], class_weights=weights)
        form = Form(-1, linear=(None,)) if reading.kind == "cross_entropy" else reading.form
        gains = call(aten.mul, self._at(form, picked), shares)
        if smoothing:
            count = self.classes if weights is None else self.graph.call(aten.sum.default, weights, dtype=torch.float32)
            spread = call(aten.sub, self._statistic("total"), call(aten.mul, self._statistic("logsumexp"), count))
            spread = call(aten.div, call(aten.mul, spread, smoothing), self.classes)
            gains = call(aten.add, call(aten.mul, gains, 1 - smoothing), spread)
        is_ignored = self.graph.call(aten.eq.Scalar, index, named["ignore_index"])
        losses = self.graph.call(aten.masked_fill.Scalar, self.graph.call(aten.neg.default, gains), is_ignored, 0.0)
        if named["reduction"] == NO_REDUCTION:
            return losses
        total = self.graph.call(aten.sum.default, losses)
        return call(aten.div, total, self.graph.call(aten.sum.default, shares)) if named["reduction"] == MEAN else total

    def _sum(self, form: Form) -> fx.Node:
        if form.exponent is None:
            mean = self._call(aten.div, self._statistic("total"), self.classes)
            return self._call(aten.mul, self._at(form, mean), self.classes)
        return self._at(form, self._statistic("expected"), self._statistic("logsumexp"))

    def _at(self, form: Form, logits: fx.Node, in_exponent: fx.Node | None = None) -> fx.Node:
        """The form's value, for these logits."""
        factors = [] if form.linear is None else [self._less(logits, form.linear)]
        if form.exponent is not None:
            factors.append(self.graph.call(aten.exp.default, self._less(in_exponent or logits, form.exponent)))
        result = factors[0] if len(factors) == 1 else self._call(aten.mul, *factors)
        return result if form.scale == 1 else self._call(aten.mul, result, form.scale)

    def _less(self, logits: fx.Node, shift: Shift | None) -> fx.Node:
        for term in shift or ():
            if term is None:
                amount = self._statistic("logsumexp")
            else:
                amount = self.graph.call(aten.expand.default, term[0], list(term[1]))
            logits = self._call(aten.sub, logits, self.graph.call(aten.reshape.default, amount, [self.rows, 1]))
        return logits

    def _statistic(self, name: str) -> fx.Node:
        return self.graph.call(aten.unsqueeze.default, self.statistics[name], 1)

    def _index(self, reading: Reading) -> fx.Node:
        is_gather = reading.kind == "pick" and not is_call(reading.node, aten.index)
        picks = value(reading.index).shape[reading.form.dim] if is_gather else 1
        return self.graph.call(aten.reshape.default, reading.index, [self.rows, picks])

    def _like(self, result: fx.Node, old: fx.Node) -> fx.Node:
        result = self.graph.call(aten.reshape.default, result, list(value(old).shape))
        is_cast = value(result).dtype != value(old).dtype
        return self.graph.call(aten.to.dtype, result, value(old).dtype) if is_cast else result

    def _call(self, operator: Any, *args: Any) -> fx.Node:
        return self.graph.call(operator.Tensor, *args)
