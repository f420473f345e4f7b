"""Linear layers and matmuls, with the pointwise calls before and after them fused.

A true fp32 matmul gets no help from tensor cores. Here each row is scaled by a power of two and split into a high and
a low fp16 plane, which together hold 22 bits; three dots then give fp32's accuracy. Weights are split
once. Small matmuls, and those on a CPU, run as one kernel on the fp32 operands.
"""

from __future__ import annotations

from torch import fx

from kopt.synth.codegen.pointwise import Chain, epilogue
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph
from kopt.synth.kernels.matmul import launches
from kopt.synth.kernels.matmul.matching import TARGETS, Matmul, match
from kopt.synth.rewrites.concatenation import layout_for

_SPLIT_FLOPS = 2**30  # below this, the extra launch costs more than tensor cores save
_SPLIT_WEIGHTS = 2**22
_CPU_FLOPS = 2**24  # above this, a CPU's BLAS gains more than fusion does
_CPU_ROWS, _CPU_WEIGHTS = 8, 2**16  # with fewer rows and more weights it waits for memory, which libraries do best


def rewrite(graph: Graph, context: Context) -> None:
    for node in graph.find(*TARGETS):
        matmul = match(graph, node)
        if matmul is None:
            continue
        tail = epilogue(graph, node)
        if not graph.can_delay_all((*matmul.a.chain.nodes, *matmul.b.chain.nodes), tail.result):
            tail = Chain(node)
        method = _method(graph, matmul, tail, context)
        if method != "library":
            graph.replace(tail.result, _launch(graph, matmul, tail, method, context))


def _method(graph: Graph, matmul: Matmul, tail: Chain, context: Context) -> str:
    if not context.target.has_tensor_cores:
        is_small = matmul.flops <= _CPU_FLOPS and bool(tail.nodes)
        is_small = is_small and (matmul.m >= _CPU_ROWS or matmul.b.elements < _CPU_WEIGHTS)
        return context.choose("matmuls", ("fused", "library") if is_small else ("library", "fused"))
    is_packed = graph.is_weight(matmul.b.chain.result)
    # Splitting moves 12 bytes an element, which only a matmul that reuses its operands repays.
    reuse = matmul.n if is_packed else min(matmul.m, matmul.n)
    is_large = matmul.flops >= _SPLIT_FLOPS or (is_packed and matmul.m >= 4 and matmul.b.elements >= _SPLIT_WEIGHTS)
    if is_large and reuse >= 128 and matmul.depth >= 64:
        return context.choose("large matmuls", ("split", "library")) if context.matmul_tf32 else "split"
    if min(matmul.n, matmul.depth) < 16:
        return "library"
    return context.choose("small matmuls", ("library", "fused"))


def _launch(graph: Graph, matmul: Matmul, tail: Chain, method: str, context: Context) -> fx.Node:
    layout = layout_for(tail.result)
    with graph.before(tail.result):
        if method == "split":
            return launches.split_matmul(graph, matmul, tail, layout, context)
        return launches.direct_matmul(graph, matmul, tail, layout, context)
