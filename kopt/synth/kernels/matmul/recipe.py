"""Linear layers and matrix products, with the pointwise calls before and after them fused.

A true fp32 product gets no help from tensor cores. Here each row is scaled by a power of two and split into a high and
a low fp16 plane, which together hold 22 bits; three tensor-core products then give fp32's accuracy. Weights are split
once. Small products, and those on a CPU, run as one kernel on the fp32 operands.
"""

from __future__ import annotations

from torch import fx

from kopt.synth.codegen.pointwise import Chain, epilogue
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph
from kopt.synth.kernels.matmul import launches
from kopt.synth.kernels.matmul.matching import TARGETS, Product, match
from kopt.synth.rewrites.concatenation import layout_for

_SPLIT_FLOPS = 2**30  # below this, the extra launch costs more than tensor cores save
_SPLIT_WEIGHTS = 2**22
_CPU_FLOPS = 2**24  # above this, a CPU's BLAS gains more than fusion does


def rewrite(graph: Graph, context: Context) -> None:
    for node in graph.find(*TARGETS):
        product = match(graph, node)
        if product is None:
            continue
        tail = epilogue(graph, node)
        if not graph.can_delay_all((*product.a.chain.nodes, *product.b.chain.nodes), tail.result):
            tail = Chain(node)
        method = _method(graph, product, tail, context)
        if method != "library":
            graph.replace(tail.result, _launch(graph, product, tail, method, context))


def _method(graph: Graph, product: Product, tail: Chain, context: Context) -> str:
    if not context.target.has_tensor_cores:
        is_small = product.flops <= _CPU_FLOPS and bool(tail.nodes)
        return context.choose("products", ("fused", "library") if is_small else ("library", "fused"))
    is_packed = graph.is_weight(product.b.chain.result)
    # Splitting moves 12 bytes an element, which only a product that reuses its operands repays.
    reuse = product.n if is_packed else min(product.m, product.n)
    is_large = product.flops >= _SPLIT_FLOPS or (is_packed and product.m >= 4 and product.b.elements >= _SPLIT_WEIGHTS)
    if is_large and reuse >= 128 and product.depth >= 64:
        return context.choose("large products", ("split", "library")) if context.matmul_tf32 else "split"
    if min(product.n, product.depth) < 16:
        return "library"
    return context.choose("small products", ("library", "fused"))


def _launch(graph: Graph, product: Product, tail: Chain, method: str, context: Context) -> fx.Node:
    layout = layout_for(tail.result)
    with graph.before(tail.result):
        if method == "split":
            return launches.split_product(graph, product, tail, layout, context)
        return launches.direct_product(graph, product, tail, layout, context)
