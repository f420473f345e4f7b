"""Pointwise calls that no other kernel took, such as a residual sum that two layers read: one kernel for each run.

With these, a whole network's seed needs no compiler, and is ready in seconds.
"""

from __future__ import annotations

import torch
from torch import fx

from kopt.synth.codegen.formulas import is_pointwise
from kopt.synth.codegen.pointwise import inputs_of
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, is_call, is_view, storages, value
from kopt.synth.graph.sizes import typical
from kopt.synth.kernels.reduction.fusing import fuse
from kopt.synth.kernels.reduction.regions import region_around

aten = torch.ops.aten

_LARGE = 2**18  # elements


def rewrite(graph: Graph, context: Context) -> None:
    if context.compiled or not graph.launches():
        return
    for node in graph.nodes:
        if node._erased or not (is_pointwise(node) or _transposes(node, context)) or graph.is_weight(node):
            continue
        if is_view(node) and storages(node) & graph.written_storages():
            continue  # a cast that changes nothing gives the tensor itself, which later calls write through
        region = region_around(graph, node, context)
        # PyTorch does one call as well as we could, unless it transposes or broadcasts.
        is_slow_alone = is_call(node, aten.contiguous) or _broadcasts(node, context)
        if region is not None and (sum(map(is_pointwise, region.nodes)) > 1 or is_slow_alone or region.biased):
            fuse(graph, region, node, context)


def _transposes(node: fx.Node, context: Context) -> bool:
    """Whether it is a large copy into another layout, which PyTorch makes element by element on a GPU."""
    if not context.target.is_gpu or not is_call(node, aten.contiguous) or is_view(node):
        return False
    return typical(value(node).numel()) >= _LARGE


def _broadcasts(node: fx.Node, context: Context) -> bool:
    """As a bias or a gate does over a channels-last tensor, which PyTorch then reads element by element on a GPU."""
    if not (context.target.is_gpu and context.channels_last) or typical(value(node).numel()) < _LARGE:
        return False
    return any(each.dim() and each.shape != value(node).shape for each in value(inputs_of([node])))
