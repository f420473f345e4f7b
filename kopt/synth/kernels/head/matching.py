"""Finds a matmul whose result is only ever reduced along its last dimension, as logits are by a loss."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from kopt.synth.codegen.formulas import CASTS, FLOATS, constant_of, pointwise_of
from kopt.synth.elements.reader import is_widening
from kopt.synth.graph.ir import Graph, arguments, is_call, storages, value
from kopt.synth.graph.shapes import sizes_in
from kopt.synth.graph.sizes import Size, depends_on_data, is_fixed
from kopt.synth.kernels.matmul.matching import parts_of

aten = torch.ops.aten

SELECTIONS = (aten.slice.Tensor, aten.select.int, aten.narrow.default)
_RESHAPES = (aten.reshape, aten.flatten, aten.unflatten, aten._unsafe_view, aten.squeeze, aten.unsqueeze)
_COPIES = (aten.contiguous, aten.clone)
_TRANSPOSES = (aten.transpose.int, aten.permute.default, aten.t.default)
_MOST_PICKS = 32  # in a row; each costs a read of one row of the weight
_KINDS = {
    "pick": (aten.gather.default, aten.take_along_dim.default, aten.index.Tensor),
    "logsumexp": (aten.logsumexp.default,),
    "sum": (aten.sum.dim_IntList,),
    "mean": (aten.mean.dim,),
    "max": (aten.amax.default, aten.max.dim, aten.argmax.default),
    "cross_entropy": (aten.cross_entropy_loss.default,),
    "nll_loss": (aten.nll_loss_nd.default, aten.nll_loss.default),
}

# What is subtracted from each row of logits: its log-sum-exp (None), or a tensor and the shape that it broadcasts to.
Shift = tuple[tuple[fx.Node, tuple[Size, ...]] | None, ...]


@dataclass(frozen=True)
class Form:
    """A tensor with a value for each logit `z`: `scale * exp(z - exponent) * (z - linear)`, less the absent factors.

    So log-probabilities have `linear=(None,)`, and probabilities have `exponent=(None,)`.
    """

    dim: int  # along which the classes run, from the end. The rows keep their order.
    linear: Shift | None = None
    exponent: Shift | None = None
    scale: float = 1.0

    @property
    def is_shifted_logits(self) -> bool:
        return self.exponent is None and self.scale == 1


@dataclass(frozen=True)
class Reading:
    """A call that takes a few numbers from each row."""

    kind: str  # a key of `_KINDS`
    node: fx.Node
    form: Form
    index: fx.Node | None = None  # the classes that it picks, or a loss's target


@dataclass(frozen=True)
class Head:
    matmul: fx.Node
    x: fx.Node
    weight: fx.Node
    is_transposed: bool  # whether the weight has a column for each class, not a row
    bias: fx.Node | None
    steps: tuple[fx.Node, ...]  # from the matmul to the logits: temperature, soft caps, views that shift the rows
    readings: tuple[Reading, ...]  # all that the logits are used for, in order

    @property
    def logits(self) -> fx.Node:
        return (self.matmul, *self.steps)[-1]

    @property
    def rows(self) -> Size:
        return math.prod(value(self.logits).shape[:-1])

    @property
    def classes(self) -> Size:
        return value(self.logits).shape[-1]


def match(graph: Graph, matmul: fx.Node) -> Head | None:
    parts = parts_of(matmul)
    if parts is None or graph.is_weight(matmul):
        return None
    x, weight, summed, bias = parts
    if value(weight).dim() != 2 or value(x).dim() < 2 or value(x).dtype not in FLOATS or value(x).numel() == 0:
        return None
    if value(weight).dtype != value(x).dtype or any(map(depends_on_data, sizes_in(value([x, weight])))):
        return None
    steps = steps_from(matmul)
    readings = _readings_of(steps[-1])
    if not readings or any(storages(each) & graph.written_storages() for each in steps):
        return None
    if not graph.can_delay_all(steps, readings[-1].node):
        return None
    is_transposed = summed == -2
    if is_call(weight, aten.t, aten.numpy_T, aten.mT):
        weight, is_transposed = weight.args[0], not is_transposed
    # Products of 16-bit numbers are exact in fp32, so tensor cores need no wider copies.
    casts = [each for each in (x, weight) if is_widening(each) and graph.can_delay(each, readings[-1].node)]
    if len(casts) == 2 and value(x.args[0]).dtype == value(weight.args[0]).dtype:
        x, weight = x.args[0], weight.args[0]
    return Head(matmul, x, weight, is_transposed, bias, tuple(steps[1:]), readings)


def steps_from(matmul: fx.Node) -> list[fx.Node]:
    """It, and the calls that turn its result into logits."""
    steps = [matmul]
    while len(steps[-1].users) == 1 and _is_step(user := next(iter(steps[-1].users)), steps[-1]):
        steps.append(user)
    return steps


def _is_step(node: fx.Node, source: fx.Node) -> bool:
    """Whether the kernel can do this to a tile of `source` before it reduces the rows."""
    if is_call(node, *SELECTIONS):
        named = arguments(node)
        if named["dim"] % value(source).dim() < value(source).dim() - 1:
            return value(node).dim() > 1 and not node.all_input_nodes[1:]
        is_prefix = is_call(node, aten.slice) and named["start"] in (None, 0) and named["step"] == 1
        return is_prefix and is_fixed(value(node).shape[-1])  # of a padded vocabulary
    if is_call(node, *_RESHAPES, *_COPIES):
        return value(node).dim() > 1 and value(node).shape[-1] == value(source).shape[-1]
    if is_call(node, aten.exp):
        return False  # the start of a softmax that is written out
    is_alike = pointwise_of(node) is not None and value(node).shape == value(source).shape
    return is_alike and value(node).dtype in FLOATS


def _readings_of(logits: fx.Node) -> tuple[Reading, ...]:
    """Empty unless everything that is computed from the logits ends in a reading."""
    forms = {logits: Form(-1, linear=())}
    pending = set(logits.users)
    readings = []
    while pending:
        node = min(pending)
        pending.remove(node)
        if reading := _reading(node, forms):
            readings.append(reading)
        elif form := _form(node, forms):
            forms[node] = form
            pending.update(node.users)
        else:
            return ()
    return tuple(readings)


def _form(node: fx.Node, forms: dict[fx.Node, Form]) -> Form | None:
    if node.op != "call_function" or not torch.is_tensor(value(node)) or value(node).dtype not in FLOATS:
        return None
    source = next(each for each in node.all_input_nodes if each in forms)
    form, before, after = forms[source], value(source), value(node)
    if is_call(node, *_TRANSPOSES):
        return _transposed(node, form)
    if is_call(node, *_RESHAPES):
        return form if form.dim == -1 and after.dim() and after.shape[-1] == before.shape[-1] else None
    if after.shape != before.shape or after.device != before.device:
        return None
    if is_call(node, *CASTS, *_COPIES):
        return form if source is node.args[0] else None
    if is_call(node, aten.log_softmax, aten._log_softmax, aten.softmax, aten._softmax):
        if not form.is_shifted_logits or not _is_along(node, form):
            return None
        is_log = is_call(node, aten.log_softmax, aten._log_softmax)
        return Form(form.dim, linear=(None,)) if is_log else Form(form.dim, exponent=(None,))
    if is_call(node, aten.exp.default) and form.is_shifted_logits:
        return Form(form.dim, exponent=form.linear)
    if is_call(node, aten.log.default) and form.linear is None and form.scale == 1:
        return Form(form.dim, linear=form.exponent)
    if is_call(node, aten.neg.default):
        return replace(form, scale=-form.scale)
    if not is_call(node, aten.mul.Tensor, aten.sub.Tensor) or arguments(node).get("alpha", 1) != 1:
        return None
    other = node.args[1] if source is node.args[0] else node.args[0]
    if is_call(node, aten.mul):
        return _multiplied(form, forms.get(other) if isinstance(other, fx.Node) else None, constant_of(other))
    if not isinstance(other, fx.Node) or other in forms or not form.is_shifted_logits:
        return None
    if value(other).dim() >= -form.dim and value(other).shape[form.dim] != 1:
        return None
    shape = list(after.shape)
    shape[form.dim] = 1
    scale = 1.0 if source is node.args[0] else -1.0
    return Form(form.dim, linear=(*(form.linear or ()), (other, tuple(shape))), scale=scale)


def _multiplied(form: Form, other: Form | None, number: float | None) -> Form | None:
    if other is None:
        return None if number is None else replace(form, scale=form.scale * number)
    for first, second in ((form, other), (other, form)):
        if first.linear is None and second.exponent is None and first.dim == second.dim:
            return Form(form.dim, second.linear, first.exponent, form.scale * other.scale)
    return None


def _transposed(node: fx.Node, form: Form) -> Form | None:
    """Only the classes may move."""
    rank = value(node).dim()
    order = [each % rank for each in node.args[1]] if is_call(node, aten.permute) else list(range(rank))
    if not is_call(node, aten.permute):
        first, second = node.args[1:] or (0, 1)
        order[first], order[second] = order[second], order[first]
    rows = [each for each in order if each != form.dim % rank]
    return replace(form, dim=order.index(form.dim % rank) - rank) if rows == sorted(rows) else None


def _is_along(node: fx.Node, form: Form) -> bool:
    dims: Any = arguments(node)["dim"]
    dims = list(dims) if isinstance(dims, list | tuple) else [dims]
    rank = value(node.args[0]).dim()
    return len(dims) == 1 and dims[0] is not None and dims[0] % rank == form.dim % rank


def _reading(node: fx.Node, forms: dict[fx.Node, Form]) -> Reading | None:
    kind = next((kind for kind, targets in _KINDS.items() if is_call(node, *targets)), None)
    if kind is None or [each for each in node.all_input_nodes if each in forms] != [node.args[0]]:
        return None
    form, shape = forms[node.args[0]], list(value(node.args[0]).shape)
    if kind in ("cross_entropy", "nll_loss"):
        target = node.args[1]
        is_fit = len(shape) > 1 and form.dim % len(shape) == 1 and value(target).dtype == torch.int64
        return Reading(kind, node, form, target) if is_fit and (kind == "nll_loss" or form.is_shifted_logits) else None
    if is_call(node, aten.index):
        indices = node.args[1]
        if form.dim != -1 or len(shape) != 2 or len(indices) != 2 or None in indices:
            return None
        is_each_row = is_call(indices[0], aten.arange.default) and not value(indices[1]).is_floating_point()
        is_fit = is_each_row and all(list(each.shape) == shape[:1] for each in value([*indices, node]))
        return Reading(kind, node, form, indices[1]) if is_fit and value(indices[1]).itemsize >= 4 else None
    if not _is_along(node, form):
        return None
    if kind == "pick":
        index = arguments(node).get("index") or node.args[1]
        shape[form.dim] = picks = value(index).shape[form.dim]
        is_fit = list(value(index).shape) == shape and is_fixed(picks) and picks <= _MOST_PICKS
        return Reading(kind, node, form, index) if is_fit and (form.dim == -1 or picks == 1) else None
    if kind == "logsumexp" and not form.is_shifted_logits:
        return None
    if kind == "max" and (form.scale <= 0 or None not in (form.linear, form.exponent)):
        return None
    return Reading(kind, node, form)
