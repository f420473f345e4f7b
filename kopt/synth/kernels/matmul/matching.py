"""Reads any way to write a matmul as `a @ b.T + bias`, over a batch."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import fx

from kopt.synth.codegen.addresses import Tile, strides_over
from kopt.synth.codegen.pointwise import Chain, prologue
from kopt.synth.graph.ir import Graph, arguments, is_call, value

aten = torch.ops.aten

TARGETS = (aten.linear.default, aten.matmul.default, aten.mm.default, aten.bmm.default, aten.addmm.default)


@dataclass(frozen=True)
class Factor:
    """One side of a matmul, seen as rows that run along the summed axis."""

    chain: Chain
    shape: tuple[int, ...]  # broadcast over the batch
    summed: int  # -1 or -2

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def depth(self) -> int:
        return self.shape[self.summed]

    @property
    def rows(self) -> int:
        return self.elements // self.depth

    @property
    def is_along_rows(self) -> bool:
        """Whether neighbours in a row are neighbours in memory."""
        return strides_over(self.chain.source, self.shape)[self.summed] == 1

    @property
    def tile(self) -> Tile:
        summed = self.summed % len(self.shape)
        return Tile(self.shape, {"row": [dim for dim in range(len(self.shape)) if dim != summed], "k": [summed]})


@dataclass(frozen=True)
class Matmul:
    node: fx.Node
    a: Factor
    b: Factor
    bias: fx.Node | None
    batch: int

    @property
    def m(self) -> int:
        return self.a.rows // self.batch

    @property
    def n(self) -> int:
        return self.b.rows // self.batch

    @property
    def depth(self) -> int:
        return self.a.depth

    @property
    def flops(self) -> int:
        return 2 * self.a.elements * self.n


def parts_of(node: fx.Node) -> tuple[fx.Node, fx.Node, int, fx.Node | None] | None:
    """The two factors, the summed axis of the second, and the bias."""
    named = arguments(node)
    if is_call(node, aten.linear):
        return named["input"], named["weight"], -1, named["bias"]
    if is_call(node, aten.addmm):
        return (named["mat1"], named["mat2"], -2, node.args[0]) if named["alpha"] == named["beta"] == 1 else None
    return node.args[0], node.args[1], -2, None


def match(graph: Graph, node: fx.Node) -> Matmul | None:
    parts = parts_of(node)
    if parts is None or graph.is_weight(node):
        return None
    a, b, summed, bias = parts
    if any(each.dim() < 2 or each.dtype != torch.float32 or each.numel() == 0 for each in value([a, b, node])):
        return None
    batch_shape = tuple(value(node).shape[:-2]) if value(b).dim() > 2 else ()
    a_shape = (*value(node).shape[:-1], value(a).shape[-1])
    b_shape = (*batch_shape, *value(b).shape[-2:])
    a_chain, b_chain = (Chain(each) if a is b else prologue(graph, each, node) for each in (a, b))
    return Matmul(node, Factor(a_chain, a_shape, -1), Factor(b_chain, b_shape, summed), bias, math.prod(batch_shape))
