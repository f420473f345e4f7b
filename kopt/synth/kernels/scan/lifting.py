"""Makes a call of a loop's body for all steps at once, where it needs no order: a projection of each step's input."""

from __future__ import annotations

import operator
import string
from typing import Any

import torch
from torch import fx

from kopt.synth.codegen.formulas import CASTS
from kopt.synth.graph.ir import Graph, arguments, is_call, value
from kopt.synth.kernels.scan.expressions import RESHAPES
from kopt.synth.kernels.scan.loops import Loop
from kopt.synth.patterns.contractions import ADDED, CONTRACTIONS, equation_of

aten = torch.ops.aten

_ON_ROWS = (aten.linear, aten.layer_norm, aten.rms_norm, aten.contiguous, aten.clone, aten.mT, aten.embedding)
_WITH_DIMS = (
    *(aten.softmax, aten.log_softmax, aten.logsumexp, aten.sum, aten.mean, aten.amax, aten.var, aten.cumsum, aten.glu),
    *(aten.linalg_vector_norm, aten.norm, aten.chunk, aten.split, aten.split_with_sizes, aten.unbind),
    *(aten.select, aten.slice, aten.narrow, aten.transpose, aten.repeat_interleave.self_int, aten.flip, aten.roll),
)


class NotLiftable(Exception):
    """No rule makes this call for all steps."""


class Lifter:
    """Its tensors have a first dimension that counts the steps, in the order of their slices' indices."""

    def __init__(self, graph: Graph, loop: Loop) -> None:
        self.graph, self.loop = graph, loop
        self.lifted: dict[fx.Node, fx.Node] = {}

    def varies(self, item: Any) -> bool:
        loop = self.loop
        return isinstance(item, fx.Node) and (item in loop.slices or item in loop.carried or item in loop.body)

    def lift(self, node: fx.Node) -> fx.Node:
        if node not in self.lifted:
            self.lifted[node] = self._sliced(node) if node in self.loop.slices else self._call(node)
        return self.lifted[node]

    def _sliced(self, node: fx.Node) -> fx.Node:
        taken, steps = self.loop.slices[node], len(self.loop.steps)
        start = taken.index if self.loop.direction > 0 else taken.index - steps + 1
        part = self.graph.call(aten.narrow.default, taken.source, taken.dim, start, steps)
        return self._shaped(self.graph.call(aten.movedim.int, part, taken.dim, 0), value(node).shape)

    def _shaped(self, sequence: fx.Node, shape: Any) -> fx.Node:
        return self.graph.call(aten.reshape.default, sequence, [len(self.loop.steps), *shape])

    def _broadcastable(self, node: fx.Node, rank: int) -> fx.Node:
        shape = value(node).shape
        return self._shaped(self.lift(node), [1] * (rank - len(shape)) + list(shape)) if self.varies(node) else node

    def _for_each_step(self, node: fx.Node) -> fx.Node:
        if self.varies(node):
            return self.lift(node)
        return self.graph.call(aten.expand.default, node, [len(self.loop.steps), *value(node).shape])

    def _call(self, node: fx.Node) -> fx.Node:
        call, varying = self.graph.call, [each for each in node.all_input_nodes if self.varies(each)]
        if node in self.loop.carried:
            raise NotLiftable(node.name)
        if is_call(node, operator.getitem):
            return self.graph.item(self.lift(node.args[0]), node.args[1])
        if is_call(node, aten.cat, aten.stack):
            parts = [self._for_each_step(each) for each in node.args[0]]
            return call(node.target, parts, arguments(node)["dim"] % value(node).dim() + 1)
        if is_call(node, aten.group_norm) and varying == [node.args[0]]:
            rows = call(aten.flatten.using_ints, self.lift(node.args[0]), 0, 1)
            return self._shaped(call(node.target, rows, *node.args[1:], **node.kwargs), value(node).shape)
        if is_call(node, *RESHAPES, aten.view_as, aten.reshape_as) and node.args[0] in varying:
            return self._shaped(self.lift(node.args[0]), value(node).shape)
        if is_call(node, aten.expand, aten.expand_as) and node.args[0] in varying:
            shape = [len(self.loop.steps), *value(node).shape]
            return call(aten.expand.default, self._broadcastable(node.args[0], value(node).dim()), shape)
        if torch.Tag.pointwise in getattr(node.target, "tags", ()) or is_call(
            node, *CASTS, aten.where, aten.masked_fill
        ):
            args, kwargs = fx.node.map_arg(
                (node.args, node.kwargs), lambda x: self._broadcastable(x, value(node).dim())
            )
            return call(node.target, *args, **kwargs)
        if is_call(node, aten.matmul, aten.mm) and varying == [node.args[0]] and value(node.args[1]).dim() == 2:
            return call(aten.matmul.default, self.lift(node.args[0]), node.args[1])
        if is_call(node, *CONTRACTIONS) and not is_call(node, *ADDED):
            inputs, output, factors = equation_of(node)
            time = next(each for each in string.ascii_letters if each not in "".join(inputs))
            inputs = [time * self.varies(factor) + labels for labels, factor in zip(inputs, factors, strict=True)]
            factors = [self.lift(each) if self.varies(each) else each for each in factors]
            return call(aten.einsum.default, f"{','.join(inputs)}->{time}{output}", factors)
        if is_call(node, *_ON_ROWS) and varying == [node.args[is_call(node, aten.embedding)]]:
            args = fx.node.map_arg(node.args, lambda each: self.lift(each) if each in varying else each)
            return call(node.target, *args, **node.kwargs)
        if is_call(node, *_WITH_DIMS) and varying == [node.args[0]]:
            return self._along_dims(node)
        raise NotLiftable(node.name)

    def _along_dims(self, node: fx.Node) -> fx.Node:
        named, rank = arguments(node), value(node.args[0]).dim()
        keys = [key for key in ("dim", "dims", "dim0", "dim1") if key in named]
        if not keys or any(named[key] in (None, []) for key in keys):
            raise NotLiftable(node.name)
        named |= {key: fx.node.map_aggregate(named[key], lambda dim: dim % rank + 1) for key in keys}
        named[next(iter(named))] = self.lift(node.args[0])
        by_keyword = {each.name: named.pop(each.name) for each in node.target._schema.arguments if each.kwarg_only}
        return self.graph.call(node.target, *named.values(), **by_keyword)
