"""Adds a CPU's launch for a projection of a few vectors, and the one that narrows its weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from kopt.synth.codegen.grids import power_of_two
from kopt.synth.codegen.knobs import Knobs
from kopt.synth.codegen.uses import Name, Use
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, value
from kopt.synth.graph.specs import spec_of
from kopt.synth.kernels.decode import streaming_kernels as kernels
from kopt.synth.kernels.decode.overlap_kernels import overlap_options

_WORTH_NARROWING = 2**16  # weights of one launch


def narrowed(graph: Graph, weights: Sequence[fx.Node], context: Context) -> list[fx.Node]:
    """The graph goes on calling them fp32, as only their values can tell. A kernel is compiled for what it is given."""
    distinct = list(dict.fromkeys(weights))
    tensors = value(distinct)
    is_dense = all(each.is_contiguous() or each.t().is_contiguous() for each in tensors)
    is_wide = tensors[0].dtype == torch.float32 and sum(each.numel() for each in tensors) >= _WORTH_NARROWING
    if not (is_dense and is_wide and all(map(graph.is_weight, distinct))):
        return list(weights)
    if context.choose("weights", ("narrowed", "as given")) != "narrowed":
        return list(weights)
    use = Use("narrow_weights", "")
    use.call(kernels.narrow_if_exact, weights=distinct)
    copies = graph.once(use.launch(graph, returns=tuple(map(spec_of, tensors))))
    items = {weight: graph.once(graph.item(copies, at)) for at, weight in enumerate(distinct)}
    return [items[each] for each in weights]


def launch(
    graph: Graph, use: Use, out: Name, bound: Mapping[str, Any], counts: tuple[int, ...], checks: bool, threads: int
) -> fx.Node:
    """`bound` has the kernel's arguments."""
    # Each program repeats the norm, and starts a new run of addresses. There must still be several for each thread.
    block = power_of_two(sum(counts) // max(16, 4 * threads), 16, 512)
    knobs = Knobs([{"BLOCK_N": block}], {"BLOCK_N": (block // 2, 2 * block, 4 * block)})
    kernel = use.kernel(kernels.stream_vectors, knobs, **bound, INDEX=use.index_type())
    use.call(
        kernels.launch_streaming,
        kernel=kernel,
        knobs=kernel.knobs,
        out=out,
        counts=counts,
        rows=bound["rows"],
        block_k=bound["BLOCK_K"],
        options=tuple(overlap_options(False, checks).items()),
    )
    return use.launch(graph)
