"""Whole layers in 16 bits, and on a CPU in fp32 too, as a few kernels that each start while the one before it ends.

First the graph is planned as stages. Then norms are folded into the matmuls around them, and padding is left out. Only
then does each stage become a launch.
"""

from __future__ import annotations

import torch

from kopt.synth.codegen.formulas import HALVES
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, is_call
from kopt.synth.kernels.attention.flash import launch_attention
from kopt.synth.kernels.layers import folding, padding
from kopt.synth.kernels.layers.leftovers import add_leftovers
from kopt.synth.kernels.layers.placement import Placement
from kopt.synth.kernels.layers.planning import Plan, flash_attention_at
from kopt.synth.kernels.layers.projections import add_projections, plain_linear_of
from kopt.synth.kernels.layers.rows import launch_rows
from kopt.synth.kernels.layers.stages import stages_of
from kopt.synth.kernels.matmul.half_launches import launch_matmuls
from kopt.synth.patterns import attention
from kopt.synth.patterns.linears import LINEARS


def rewrite(graph: Graph, context: Context) -> None:
    dtypes = HALVES if context.target.is_gpu else (*HALVES, torch.float32)
    candidates = graph.find(*attention.ANCHORS)
    attentions = {each: found for each in candidates if (found := flash_attention_at(graph, each, dtypes))}
    if not attentions:
        dtypes = HALVES  # fp32 layers by themselves gain too little over the libraries
        if not any(plain_linear_of(graph, each, dtypes) for each in graph.find(*LINEARS)):
            return
    plan, in_attention = Plan(graph, dtypes), {call for each in attentions.values() for call in each.calls}
    anchors = {found.result: anchor for anchor, found in attentions.items()}
    for node in graph.nodes:
        if node._erased:
            continue
        if node in anchors:
            plan.add_attention(anchors[node])  # matched anew: what it reads has been replaced meanwhile
        elif is_call(node, *LINEARS) and node not in in_attention:
            add_projections(plan, node, context)
        elif (pattern := plan.patterns.get(node)) and pattern.calls[0] is node:
            plan.add_rows(pattern)

    foldable = folding.foldable_norms(graph)
    options = ("folded", "separate") if context.target.is_gpu else ("separate",)  # a CPU's launches cost little
    if foldable and context.choose("norms", options) == "folded":
        for stage in foldable:
            folding.fold(graph, stage)
    earlier = set(graph.launches())
    _launch(Placement(plan, context, padding.pack(plan, context.target.has_dependent_launch)))
    graph.refresh()
    plan = Plan(graph)
    add_leftovers(plan, set(graph.launches()) - earlier)
    _launch(Placement(plan, context, None))


def _launch(placement: Placement) -> None:
    graph = placement.graph
    for stage in stages_of(graph):
        with graph.before(stage.node):
            if stage.attention:
                launch_attention(placement, stage, stage.attention)
            elif stage.input:
                launch_matmuls(placement, stage, stage.input)
            else:
                launch_rows(placement, stage)
