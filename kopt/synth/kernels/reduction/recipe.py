"""Norms, softmax, losses, scans and plain reductions, fused with the pointwise calls and pools around them.

A row that fits in one program is read once. So is a row that fits in the registers of a team of programs. Anything
longer takes one pass for its statistics and one to apply them, and only statistics go through memory in between.
"""

from __future__ import annotations

from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph
from kopt.synth.kernels.reduction.fusing import fuse
from kopt.synth.kernels.reduction.regions import is_anchor, region_around


def rewrite(graph: Graph, context: Context) -> None:
    for node in graph.nodes:
        if node._erased or not is_anchor(node) or graph.is_weight(node):
            continue
        if region := region_around(graph, node, context):
            fuse(graph, region, node, context)
