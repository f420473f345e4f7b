"""A step of decoding, as about five kernels a layer that each fetch their weights while the ones before them run."""

from __future__ import annotations

from collections.abc import Iterator

from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, value
from kopt.synth.kernels.decode import attention, launches, projections
from kopt.synth.kernels.decode.late_writes import write_last
from kopt.synth.kernels.decode.lengths import advance_lengths_last
from kopt.synth.patterns.attention import ANCHORS, Attention, attention_at
from kopt.synth.patterns.linears import LINEARS, linear_of
from kopt.synth.patterns.norms import find_norms

_LARGE_ON_CPU = 2**16  # weights; a CPU's libraries stream more than these faster than dots do


def rewrite(graph: Graph, context: Context) -> None:
    edits = graph.edits
    if any(_cached_attentions(graph)):
        advance_lengths_last(graph, context)
    writes = [attention.substitute(graph, found, context) for found in _cached_attentions(graph)]
    write_last(graph, [each for each in writes if each])
    later = projections.after_many_tokens(graph)
    for node in graph.find(*LINEARS):
        if node not in later and (linear := linear_of(node)) and projections.is_decoding(graph, linear):
            is_library_faster = not context.target.is_gpu and value(linear.weight).numel() >= _LARGE_ON_CPU
            is_library_faster = is_library_faster and not launches.are_vectors(linear.input)
            if not is_library_faster or context.choose("projections", ("library", "fused")) == "fused":
                launches.substitute(graph, projections.projection_at(graph, linear), context)
    for norm in find_norms(graph).values() if graph.edits > edits else ():
        if not norm.result._erased and projections.has_few_rows(norm.result):
            launches.substitute_norm(graph, norm, context)


def _cached_attentions(graph: Graph) -> Iterator[Attention]:
    for anchor in filter(attention.may_have_few_queries, graph.find(*ANCHORS)):
        if (found := attention_at(graph, anchor)) and attention.is_decoding(graph, found):
            yield found
