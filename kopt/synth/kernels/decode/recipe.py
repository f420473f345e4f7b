"""A step of decoding, as about five kernels a layer that each fetch their weights while the ones before them run."""

from __future__ import annotations

from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph
from kopt.synth.kernels.decode import attention, launches, projections
from kopt.synth.patterns.attention import ANCHORS, attention_at
from kopt.synth.patterns.linears import LINEARS, linear_of


def rewrite(graph: Graph, context: Context) -> None:
    for anchor in graph.find(*ANCHORS):
        if (
            attention.may_have_one_query(anchor)
            and (found := attention_at(graph, anchor))
            and attention.is_decoding(found)
        ):
            attention.substitute(graph, found, context)
    for node in graph.find(*LINEARS):
        if (linear := linear_of(node)) and projections.is_decoding(graph, linear):
            launches.substitute(graph, projections.projection_at(graph, linear), context)
