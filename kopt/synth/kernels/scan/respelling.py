"""Calls that a step cannot take as they are written, restated as those that it can."""

from __future__ import annotations

import operator

import torch
from torch import fx

from kopt.synth.codegen.formulas import CASTS
from kopt.synth.graph.ir import Graph, arguments, is_call, storages, value
from kopt.synth.graph.sizes import depends_on_data
from kopt.synth.kernels.scan.loops import FILLS, fill_of
from kopt.synth.patterns.contractions import ADDED, CONTRACTIONS, equation_of

aten = torch.ops.aten

_SPREADS = (*CASTS, aten.unsqueeze, aten.expand, aten.expand_as, aten.reshape, aten.view, aten.repeat)


def respell(graph: Graph) -> None:
    edits = graph.edits
    _detach_fills(graph)
    _drop_unread_indices(graph)
    _unstack_pairs(graph)
    _apply_transitions(graph)
    if graph.edits > edits:
        graph.prune()
        graph.refresh()


def _detach_fills(graph: Graph) -> None:
    """`zeros_like(state)` would count as a reader, for which the state of every step is stored."""
    for node in graph.find(*FILLS):
        tensor, number = value(node), fill_of(node)
        if not node.all_input_nodes or number is None or any(map(depends_on_data, tensor.shape)):
            continue
        if tensor.is_contiguous() or not storages(node) & graph.written_storages():
            with graph.before(node):
                fill = graph.call(
                    aten.full.default, list(tensor.shape), number, dtype=tensor.dtype, device=tensor.device
                )
                graph.replace(node, fill)


def _drop_unread_indices(graph: Graph) -> None:
    for node in graph.find(aten.max.dim):
        if all(is_call(each, operator.getitem) and each.args[1] == 0 for each in node.users):
            named = arguments(node)
            with graph.before(node):
                peak = graph.call(aten.amax.default, node.args[0], [named["dim"]], named["keepdim"])
            for item in list(node.users):
                graph.replace(item, peak)


def _unstack_pairs(graph: Graph) -> None:
    """`logsumexp(stack([a, b]), 0)`"""
    for node in graph.find(aten.logsumexp.default):
        stack, rank = node.args[0], value(node.args[0]).dim()
        if not is_call(stack, aten.stack.default) or len(stack.args[0]) != 2 or not graph.can_delay(stack, node):
            continue
        is_along = [each % rank for each in node.args[1]] == [arguments(stack)["dim"] % rank]
        is_alike = all(each.dtype == value(node).dtype for each in value(stack.args[0]))
        if is_along and is_alike and not arguments(node)["keepdim"] and len(stack.users) == 1:
            with graph.before(node):
                graph.replace(node, graph.call(aten.logaddexp.default, *stack.args[0]))


def _apply_transitions(graph: Graph) -> None:
    """Papers write `(diag(a) - outer(k, k)) @ state`, which needs no product of two matrices."""
    for node in graph.find(*CONTRACTIONS) if any(graph.find(aten.eye, aten.diag_embed, aten.diag)) else ():
        factors = _matrices_of(node)
        for side in range(len(factors)):
            with graph.before(node):
                result = _Transition(graph, node, factors[1 - side], summed=-2 + side).applied(factors[side])
            if result is not None and (value(result).shape, value(result).dtype) == (
                value(node).shape,
                value(node).dtype,
            ):
                graph.replace(node, result)
                break


def _matrices_of(node: fx.Node) -> list[fx.Node]:
    """The two factors, if it is a batch of matmuls."""
    inputs, output, factors = equation_of(node)
    if is_call(node, *ADDED) or len(factors) != 2 or min(map(len, inputs)) < 2:
        return []
    left, right = inputs
    is_matmul = left[-1] == right[-2] and output[-2:] == left[-2] + right[-1] and left[-1] not in output
    return factors if is_matmul and all(output[:-2].endswith(each[:-2]) for each in inputs) else []


class _Transition:
    """Multiplies the state, along its `summed` dimension, by square matrices that are never formed."""

    def __init__(self, graph: Graph, place: fx.Node, state: fx.Node, summed: int) -> None:
        self.graph, self.place, self.state, self.summed = graph, place, state, summed
        self.size = value(state).shape[summed]

    def applied(self, matrix: fx.Node | float) -> fx.Node | None:
        call = self.graph.call
        if not self._is_square(matrix):
            return None
        assert isinstance(matrix, fx.Node)
        if is_call(matrix, aten.eye):
            return self.state
        if is_call(matrix, *_SPREADS) and value(matrix).is_floating_point():
            keeps_batch = is_call(matrix, *CASTS, aten.expand) or value(matrix.args[0]).numel() == self.size**2
            return self.applied(matrix.args[0]) if keeps_batch else None
        if is_call(matrix, aten.diag_embed, aten.diag) and len(matrix.args) == 1 and not matrix.kwargs:
            return self._times(call(aten.unsqueeze.default, matrix.args[0], -3 - self.summed), self.state)
        if is_call(matrix, aten.add.Tensor, aten.sub.Tensor) and not matrix.kwargs:
            terms = [self.applied(each) for each in matrix.args]
            return None if None in terms else call(matrix.target, *terms)
        if is_call(matrix, aten.mul.Tensor):
            return self._applied_product(*matrix.args)
        if is_call(matrix, *CONTRACTIONS) and not is_call(matrix, *ADDED):
            inputs, output, factors = equation_of(matrix)
            if inputs == [output[:-1], output[:-2] + output[-1]]:
                factors = [call(aten.unsqueeze.default, each, dim) for each, dim in zip(factors, (-1, -2), strict=True)]
                return self._applied_product(*factors)
            if _matrices_of(matrix) and value(factors[0]).shape[-1] == 1:
                return self._applied_product(*factors)
        return None

    def _is_square(self, matrix: fx.Node | float) -> bool:
        if not isinstance(matrix, fx.Node) or storages(matrix) & self.graph.written_storages():
            return False
        return value(matrix).shape[-2:] == (self.size, self.size) and self.graph.can_delay(matrix, self.place)

    def _applied_product(self, *factors: fx.Node | float) -> fx.Node | None:
        """Of a matrix and a number for each, or of a column and a row."""
        for own, other in (factors, factors[::-1]):
            if _last_sizes(other) == (1, 1):
                result = self.applied(own)
                return result and self._times(other, result)
            lying = (1, self.size) if self.summed == -2 else (self.size, 1)
            if isinstance(own, fx.Node) and _last_sizes(own) == lying and _last_sizes(other) == lying[::-1]:
                turned = self.graph.call(aten.reshape.default, own, [*value(own).shape[:-2], *lying[::-1]])
                read = self.graph.call(aten.sum.dim_IntList, self._times(turned, self.state), [self.summed], True)
                return self._times(other, read)
        return None

    def _times(self, factor: fx.Node | float, tensor: fx.Node) -> fx.Node:
        return self.graph.call(aten.mul.Tensor, tensor, factor)


def _last_sizes(item: fx.Node | float) -> tuple[int, ...]:
    return (1, 1, *(value(item).shape if isinstance(item, fx.Node) else ()))[-2:]
