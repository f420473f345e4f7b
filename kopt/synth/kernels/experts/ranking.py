"""A router's `topk`. PyTorch selects by radix and then sorts, which suits long rows, and these are short."""

from __future__ import annotations

import operator

import torch
from torch import fx

from kopt.synth.codegen.formulas import FLOATS
from kopt.synth.codegen.grids import power_of_two
from kopt.synth.codegen.knobs import Knobs
from kopt.synth.codegen.uses import Use
from kopt.synth.graph.ir import Graph, arguments, is_call, value
from kopt.synth.graph.launcher import Launch
from kopt.synth.graph.sizes import depends_on_data, is_fixed
from kopt.synth.graph.specs import dense_spec
from kopt.synth.kernels.experts import kernels

aten = torch.ops.aten

_MOST_CHOICES = 16
_MOST_SCORES = 1024


def rank_in_registers(graph: Graph) -> None:
    for node in graph.find(aten.topk.default):
        if _is_short(node) and (arguments(node)["sorted"] or not _shows_order(node)):
            with graph.before(node):
                graph.replace(node, _launch(graph, node))


def _is_short(topk: fx.Node) -> bool:
    named, scores = arguments(topk), value(topk.args[0])
    if scores.dtype not in FLOATS or scores.dim() < 2 or any(map(depends_on_data, scores.shape)):
        return False
    is_plain = named["largest"] and named["dim"] in (-1, scores.dim() - 1) and value(topk)[0].is_contiguous()
    is_known = (
        is_fixed(named["k"]) and is_fixed(scores.shape[-1]) and all(is_call(x, operator.getitem) for x in topk.users)
    )
    return is_plain and is_known and 0 < named["k"] <= _MOST_CHOICES and scores.shape[-1] <= _MOST_SCORES


def _shows_order(topk: fx.Node) -> bool:
    """Whether the module returns something with a column for each choice."""
    found, shape = list(topk.users), value(topk)[0].shape
    for node in found:
        if node.op == "output":
            return True
        is_alike = torch.is_tensor(value(node)) and value(node).numel() == shape.numel()
        if is_alike and not isinstance(node.target, Launch):
            found += [each for each in node.users if each not in found]
    return False


def _launch(graph: Graph, topk: fx.Node) -> fx.Node:
    scores = graph.call(aten.contiguous.default, topk.args[0])
    shape, width = value(topk)[0].shape, int(value(scores).shape[-1])
    use, rows = Use("fused_topk", "Takes the few best of each row."), shape.numel() // shape[-1]
    best = use.output(dense_spec(shape, value(scores).dtype), "best")
    places = use.output(dense_spec(shape, torch.int64), "places")
    kernel = use.kernel(
        kernels.rank_scores,
        Knobs([{"BLOCK_ROWS": max(64 // power_of_two(width), 1), "num_warps": 1}]),
        rows=rows,
        width=width,
        choices=int(shape[-1]),
        BLOCK=power_of_two(width),
    )
    tensors = {"scores": scores, "best": best, "places": places}
    use.call(kernels.launch_rank_scores, kernel=kernel, knobs=kernel.knobs, tensors=tensors, rows=rows)
    return use.launch(graph)
