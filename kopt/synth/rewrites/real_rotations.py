"""A rotation that is written as a product of complex numbers becomes real arithmetic, which kernels can fuse."""

from __future__ import annotations

import torch

from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, is_call, only_user, storages, value

aten = torch.ops.aten


def rewrite(graph: Graph, context: Context) -> None:
    written = graph.written_storages()
    for result in graph.find(aten.view_as_real):
        product = result.args[0]
        if not is_call(product, aten.mul.Tensor) or only_user(product) is not result or storages(result) & written:
            continue
        # Either factor may be the table. The other has the product's shape.
        for own, table in (product.args, product.args[::-1]):
            is_whole = is_call(own, aten.view_as_complex) and value(own).shape == value(product).shape
            factor = value(table)
            if not is_whole or not torch.is_tensor(factor) or factor.is_conj():
                continue
            if factor.dtype == value(own).dtype and factor.device == value(own).device:
                with graph.before(product):
                    x, y, cos, sin = (
                        graph.call(aten.select.int, pairs, -1, side)
                        for pairs in (own.args[0], graph.call(aten.view_as_real.default, table))
                        for side in (0, 1)
                    )
                    terms = [graph.call(aten.mul.Tensor, *each) for each in ((x, cos), (y, sin), (x, sin), (y, cos))]
                    sides = [graph.call(aten.sub.Tensor, *terms[:2]), graph.call(aten.add.Tensor, *terms[2:])]
                    graph.replace(result, graph.call(aten.stack.default, sides, -1))
                break
