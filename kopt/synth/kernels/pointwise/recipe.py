"""Pointwise calls that no other kernel took, such as a residual sum that two layers read: one kernel for each run.

With these, a whole network's seed needs no compiler, and is ready in seconds.
"""

from __future__ import annotations

import torch

from kopt.synth.codegen.formulas import CASTS, is_pointwise
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, is_call, storages
from kopt.synth.kernels.reduction.fusing import fuse
from kopt.synth.kernels.reduction.regions import region_around


def rewrite(graph: Graph, context: Context) -> None:
    if context.compiled or not graph.launches():
        return
    for node in graph.nodes:
        if node._erased or not is_pointwise(node) or graph.is_weight(node):
            continue
        if is_call(node, *CASTS) and storages(node) & graph.written_storages():
            continue  # a cast that changes nothing gives the tensor itself, which later calls write through
        region = region_around(graph, node, context.channels_last)
        # PyTorch does one call as well as we could, unless it broadcasts, as a norm's scale and shift do.
        if region is not None and (sum(map(is_pointwise, region.nodes)) > 1 or is_call(node, torch.ops.aten.addcmul)):
            fuse(graph, region, node, context)
