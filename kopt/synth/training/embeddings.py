"""An embedding's gradient without an fp32 copy of its table. This recipe runs on the backward half.

The rows of the tokens that occur are summed in a small buffer. They are then written into zeros, or added into the
gradient that a tied head has made.
"""

from __future__ import annotations

import torch
from torch import fx

from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, arguments, is_call, only_user, value
from kopt.synth.graph.sizes import is_fixed, typical

aten = torch.ops.aten


def rewrite(graph: Graph, context: Context) -> None:
    for node in graph.find(aten.embedding_dense_backward):
        named, (words, width) = arguments(node), value(node).shape
        if named["scale_grad_by_freq"] or not is_fixed(words) or words < 2 * typical(value(named["indices"]).numel()):
            continue
        last, others = _added_to(node)
        if not others and value(node).dtype == torch.float32:
            continue  # the result is its own buffer
        call, count = graph.call, value(named["indices"]).numel()
        with graph.before(last):
            tokens = call(aten.reshape.default, named["indices"], [count])
            rows = call(aten.to.dtype, call(aten.reshape.default, named["grad_output"], [count, width]), torch.float32)
            is_padding = call(aten.unsqueeze.default, call(aten.eq.Scalar, tokens, named["padding_idx"]), 1)
            # Equal tokens agree on one of their places, and it does not matter which.
            places = call(aten.arange.default, count, device=graph.device)
            chosen = call(aten.index_put.default, call(aten.new_zeros.default, places, [words]), [tokens], places)
            places = call(aten.index.Tensor, chosen, [tokens])
            rows = call(aten.masked_fill.Scalar, rows, is_padding, 0.0)
            sums = call(aten.index_put.default, call(aten.zeros_like.default, rows), [places], rows, True)
            rows = call(aten.index.Tensor, sums, [places])
            table = others or call(aten.new_zeros.default, rows, [words, width], dtype=value(node).dtype)
            rows = call(aten.add.Tensor, rows, call(aten.index.Tensor, table, [tokens])) if others else rows
            rows = call(aten.to.dtype, rows, value(node).dtype)
            graph.replace(last, call(aten.index_put.default, table, [tokens], rows))


def _added_to(node: fx.Node) -> tuple[fx.Node, fx.Node | None]:
    """The sum of this gradient and another of the same table, and that other one; or else the node itself."""
    total = only_user(node)
    if total is None or not is_call(total, aten.add.Tensor) or total.kwargs or len(total.all_input_nodes) != 2:
        return node, None
    [other] = [each for each in total.all_input_nodes if each is not node]
    is_alike = (value(other).shape, value(other).dtype) == (value(node).shape, value(node).dtype)
    return (total, other) if is_alike else (node, None)
