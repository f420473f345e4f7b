"""Adds the launches that sort pairs of a token and a slot by expert, and that multiply each run of them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from kopt.synth.codegen.grids import ceil_div, power_of_two
from kopt.synth.codegen.knobs import Footprint, Knobs, Setting, dot_footprint
from kopt.synth.codegen.pointwise import emit_calls, operation_of
from kopt.synth.codegen.uses import Use, fused_name, fusion_summary
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, is_view, storages, value
from kopt.synth.graph.sizes import typical
from kopt.synth.graph.specs import dense_spec
from kopt.synth.kernels.experts import kernels
from kopt.synth.kernels.experts.networks import Branch, Network

aten = torch.ops.aten

_MOST_POINTERS = 400  # a kernel's arguments must fit in 4 KiB
_TILE_KNOBS = ("BLOCK_M", "BLOCK_N", "BLOCK_K", "num_warps", "num_stages")


@dataclass(frozen=True)
class Sorted:
    order: fx.Node
    counts: fx.Node
    served: int  # how many of the pairs name an expert, in a typical call


def sort_pairs(
    graph: Graph, ids: fx.Node, count: int, least: int | None, most: int | None, share: float = 1.0
) -> Sorted:
    """An id outside `least` and `most` is an error. About a `share` of them name one of the `count` experts."""
    [pairs] = value(ids).shape
    use = Use("sort_tokens", "Fuses the search for each expert's tokens.")
    order = use.output(dense_spec((pairs,), torch.int32), "order")
    counts = use.output(dense_spec((count,), torch.int32), "counts")
    block = power_of_two(typical(pairs), 128, 8192)
    kernel = use.kernel(
        kernels.sort_by_expert,
        Knobs([{"BLOCK": block, "num_warps": power_of_two(block // 512, 1, 16)}], {"BLOCK": (max(block // 2, 128),)}),
        pairs=pairs,
        stride=value(ids).stride(0),
        least=least,
        most=most,
    )
    tensors = {"ids": ids, "order": order, "counts": counts}
    use.call(kernels.launch_sort, kernel=kernel, knobs=kernel.knobs, tensors=tensors, count=count)
    both = use.launch(graph)
    return Sorted(graph.item(both, 0), graph.item(both, 1), max(int(share * typical(pairs)), 1))


def run_networks(
    graph: Graph, experts: Sequence[Network], x: fx.Node, pairs: Sorted, slots: int, context: Context
) -> fx.Node:
    """A row for each pair, from `x`, which has one for every `slots` pairs."""
    first = experts[0]
    if first.branches:
        branches = list(zip(*(each.branches for each in experts), strict=True))
        x = multiply(graph, x, pairs, branches, context, calls=first.activation, slots=slots)
    lasts = [Branch(each.result, each.last) for each in experts]
    return multiply(graph, x, pairs, [lasts], context, slots=None if first.branches else slots, scatters=True)


def multiply(
    graph: Graph,
    x: fx.Node,
    pairs: Sorted,
    branches: Sequence[Sequence[Branch]],
    context: Context,
    *,
    calls: Sequence[fx.Node] = (),
    slots: int | None = None,
    scatters: bool = False,
) -> fx.Node:
    """`branches` has, for each of one or two results, that branch of every expert. The `calls` combine the results.

    With `slots`, `x` has a row for each token, and otherwise sorted rows. So has the result, unless it `scatters` them.
    """
    x = x if value(x).stride(1) == 1 else graph.call(aten.contiguous.default, x)
    [rows], [count], dtype = value(pairs.order).shape, value(pairs.counts).shape, value(x).dtype
    depth, width = value(x).shape[1], value(calls[-1]).shape[-1] if calls else branches[0][0].projection.width
    operations = ["grouped_mm", *map(operation_of, calls)]
    use = Use(fused_name(operations), fusion_summary(operations))
    results = len(branches)
    woven = sorted(branches, key=lambda each: each[0].start)
    is_woven = [(each[0].start, each[0].step) for each in woven] == [(0, 2), (1, 2)]
    is_woven = is_woven and woven[0][0].projection == woven[1][0].projection
    given = dict(zip((each[0].node for each in (woven if is_woven else branches)), ("gate", "up"), strict=False))
    if is_woven:  # every other column would be read element by element
        branches = [[Branch(each.node, each.projection) for each in woven[0]]]
    activate = use.function("activation", ["gate", "up"], [*emit_calls(calls, given, "gate", str), "return gate"])
    out = use.output(dense_spec((rows, width), dtype))
    biases = [_stack(graph, each, "bias") if each[0].projection.bias else None for each in branches]
    weights = [_stack(graph, each, "weight") for each in branches]
    for name, stacks in (("weight", weights), ("bias", biases)):
        for tensor in (tensor for stack in stacks if stack for tensor in stack[0]):
            use.operand(tensor, name)
    dot = context.dot(dtype, dtype, may_round=context.matmul_tf32)

    def footprint(setting: Setting) -> Footprint:
        m, n, k = (setting[f"BLOCK_{axis}"] for axis in "MNK")
        return dot_footprint(context.target, dot, (m, n * results, k), setting["num_stages"])

    tiling = _tiling(pairs.served, count, width, depth, results, context)
    kernel = use.kernel(
        kernels.multiply_by_expert,
        tiling.within(context.target, footprint),
        count=count,
        width=width,
        depth=depth,
        stride=value(x).stride(0),
        slots=slots or 1,
        weights=tuple(weights),
        biases=(*biases, None)[:2],
        activate=activate,
        GATHERS=slots is not None,
        SCATTERS=scatters,
        WOVEN=int(is_woven),
        ZEROES_SPARE_ROWS=not context.target.is_gpu,  # a CPU's dot skips them
        PRECISION=dot.precision,
        SLOTS=power_of_two(count),
        INDEX=use.index_type(x),
    )
    use.call(
        kernels.launch_multiply_by_expert,
        kernel=kernel,
        knobs=kernel.knobs,
        tensors={"x": x, "order": pairs.order, "counts": pairs.counts, "out": out},
        pairs=rows,
        count=count,
        width=width,
    )
    return use.launch(graph)


def _stack(graph: Graph, branches: Sequence[Branch], part: str) -> tuple[Any, ...]:
    """Every expert's weight or bias for this branch, as the kernel takes it. They are read where they lie."""
    first = branches[0]
    nodes = [getattr(each.projection, part) for each in branches]
    tensor, summed = value(nodes[0]), first.projection.summed
    along, down = (tensor.stride(-1), 0) if part == "bias" else (tensor.stride(-3 - summed), tensor.stride(summed))
    start, strides = first.start * along, (first.step * along, down)
    if tensor.dim() == (2 if part == "bias" else 3):
        return (nodes[0],), start, tensor.stride(0), *strides
    whole = nodes[0]
    while whole.op == "call_function" and is_view(whole):
        whole = whole.all_input_nodes[0]
    offsets = [each.storage_offset() - value(whole).storage_offset() for each in value(nodes)]
    gaps = {later - earlier for earlier, later in itertools.pairwise(offsets)}
    if len(gaps) == 1 and all(storages(each) == storages(whole) for each in nodes):
        return (whole,), offsets[0] + start, gaps.pop(), *strides
    if len(nodes) * 4 <= _MOST_POINTERS or (len(nodes) * 2 <= _MOST_POINTERS and first.projection.bias is None):
        return tuple(nodes), start, 0, *strides
    stacked = graph.once(graph.call(aten.stack.default, nodes))
    own = value(stacked).stride()
    along, down = (own[-1], 0) if part == "bias" else (own[-3 - summed], own[summed])
    return (stacked,), first.start * along, own[0], first.step * along, down


def _tiling(pairs: int, count: int, width: int, depth: int, results: int, context: Context) -> Knobs:
    share = ceil_div(pairs, count)
    tall = power_of_two(share + share // 4, 16, 128)
    if not context.target.is_gpu:
        step = next((each for each in (256, 128, 64) if depth % each == 0), 32)  # a masked step is copied slowly
        tile = (power_of_two(share + share // 4, 16, 256), 128 if results == 1 and width % 128 == 0 else 64, step, 1, 1)
        choices = {"BLOCK_M": (16, 32, 64, 128), "BLOCK_N": (32, 64, 128), "BLOCK_K": (64, 128)}
        return Knobs([dict(zip(_TILE_KNOBS, tile, strict=True))], choices)
    if tall >= 64:
        tiles = [
            (tall, 256 // results, 64, tall // 16, 4),
            (tall, 128 // results, 64, 4, 3),
            (64, 256 // results, 64, 4, 4),
        ]
        if context.target.matrix_instruction == "mma" or pairs // tall * (width * results // 256) < context.units:
            tiles.insert(0, tiles.pop(1))
    else:  # the weights only stream through, so many programs must each keep much in flight
        busy = min(pairs, count)
        broad = power_of_two(busy * width // (4 * context.units), 16, 128 // results)
        tiles = [(tall, broad, 128, 4, 4), (tall, max(broad // 2, 16), 256, 4, 3)]
    choices = {"BLOCK_M": (max(tall // 2, 16), min(2 * tall, 128)), "BLOCK_N": (32, 64, 128), "BLOCK_K": (64, 128)}
    choices |= {"num_warps": (4, 8), "num_stages": (3, 4, 5)}
    return Knobs([dict(zip(_TILE_KNOBS, each, strict=True)) for each in tiles], choices)
