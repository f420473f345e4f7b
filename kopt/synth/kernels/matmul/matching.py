"""Reads any of the spellings of a matrix product as `a @ b.T + bias`, over a batch."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import fx

from kopt.synth.codegen.pointwise import Chain, offset, prologue, strides_over
from kopt.synth.codegen.templates import flat_offset, load
from kopt.synth.graph.ir import Graph, arguments, is_call, value

aten = torch.ops.aten

TARGETS = (aten.linear.default, aten.matmul.default, aten.mm.default, aten.bmm.default, aten.addmm.default)


@dataclass(frozen=True)
class Factor:
    """One side of a product, seen as rows that run along the summed axis."""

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
    def tensors(self) -> list[fx.Node]:
        return [self.chain.source, *self.chain.operands]

    @property
    def is_along_rows(self) -> bool:
        """Whether neighbours in a row are neighbours in memory."""
        return strides_over(self.chain.source, self.shape)[self.summed] == 1

    def tile(self, variable: str, row: str, pointers: Mapping[fx.Node, str], masks: Mapping[str, str]) -> list[str]:
        """Statements that leave the values at `row` and `k` in `variable`."""

        def read(tensor: fx.Node) -> str:
            shape, strides = list(self.shape), list(strides_over(tensor, self.shape))
            del shape[self.summed]
            along = offset([strides.pop(self.summed)], ["k"])
            return load(pointers[tensor], [flat_offset(shape, strides, row), along], masks, tensor)

        return [f"{variable} = {read(self.chain.source)}", *self.chain.lines(variable, read)]


@dataclass(frozen=True)
class Product:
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


def match(graph: Graph, node: fx.Node) -> Product | None:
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
    return Product(Factor(a_chain, a_shape, -1), Factor(b_chain, b_shape, summed), bias, math.prod(batch_shape))
