"""Mixtures of experts: a sort, a grouped matmul with the activation, one back, and a weighted sum.

Every size on the host is known ahead, so nothing waits for the device, and the call can be replayed as a graph.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from kopt.synth.codegen.addresses import Tile
from kopt.synth.codegen.grids import ceil_div, power_of_two
from kopt.synth.codegen.knobs import Footprint, Knobs, Setting, dot_footprint
from kopt.synth.codegen.pointwise import Chain, emit_calls, epilogue, operation_of
from kopt.synth.codegen.uses import Use, fused_name, fusion_summary
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, is_view, storages, value, written_by
from kopt.synth.graph.sizes import largest, typical
from kopt.synth.graph.specs import dense_spec
from kopt.synth.kernels.experts import kernels
from kopt.synth.kernels.experts.networks import Branch, find_networks
from kopt.synth.kernels.experts.probing import Mixture, probe
from kopt.synth.kernels.experts.regions import regions_of, routings

aten = torch.ops.aten

_MOST_POINTERS = 400  # a kernel's arguments must fit in 4 KiB
_TILE_KNOBS = ("BLOCK_M", "BLOCK_N", "BLOCK_K", "num_warps", "num_stages")


def rewrite(graph: Graph, context: Context) -> None:
    networks = None
    for ids in routings(graph):
        networks = find_networks(graph) if networks is None else networks
        mixtures = (probe(graph, region) for region in regions_of(graph, ids, networks))
        if mixture := next((each for each in mixtures if each and _is_replaceable(graph, each)), None):
            _substitute(graph, mixture, context)
            networks = None


def _is_replaceable(graph: Graph, mixture: Mixture) -> bool:
    """Its weights must stay as they are, and nothing else may see memory that it writes in passing."""
    region = mixture.region
    weights = [node for expert in mixture.experts for each in expert.projections for node in (each.weight, each.bias)]
    if any(storages(each) & graph.written_storages() for each in weights if each):
        return False
    written = {key for node in region.calls for each in written_by(node) for key in storages(each)}
    inside = {*region.calls, *(node for each in region.networks for node in each.x.users)}
    for node in graph.nodes if written else ():
        if node not in inside and not is_view(node) and node > region.calls[0]:
            seen = {key for each in node.all_input_nodes for key in storages(each)} & written
            if seen and (node < region.result or seen - storages(region.result)):
                return False
    return not any(storages(each) & written for each in (mixture.x, mixture.scale, region.ids) if each)


def _substitute(graph: Graph, mixture: Mixture, context: Context) -> None:
    region = mixture.region
    writers = [node for node in region.calls if written_by(node)]
    is_in_place = bool(storages(region.result) & graph.written_storages())
    tail = Chain(region.result) if writers or is_in_place else epilogue(graph, region.result)
    with graph.before(tail.result):
        ids = graph.call(aten.reshape.default, region.ids, [region.tokens * region.slots])
        order = _sort(graph, mixture, ids)
        x = graph.call(aten.reshape.default, mixture.x, [region.tokens, value(mixture.x).shape[-1]])
        x = graph.call(aten.to.dtype, x, value(mixture.experts[0].x).dtype)
        x = x if value(x).stride(1) == 1 else graph.call(aten.contiguous.default, x)
        if mixture.experts[0].branches:
            x = _multiply(graph, mixture, x, order, context, is_last=False)
        result = _mix(graph, mixture, _multiply(graph, mixture, x, order, context, is_last=True), ids, tail)
        if written_by(region.result):
            result = graph.call(aten.copy_.default, written_by(region.result)[0], result)
    for writer in writers[: -1 if region.result in writers else None]:
        writer.replace_all_uses_with(written_by(writer)[0])
    graph.replace(tail.result, result, absorbed=writers)


def _sort(graph: Graph, mixture: Mixture, ids: fx.Node) -> dict[str, fx.Node]:
    [pairs] = value(ids).shape
    use = Use("sort_tokens", "Fuses the search for each expert's tokens.")
    order = use.output(dense_spec((pairs,), torch.int32), "order")
    counts = use.output(dense_spec((mixture.count,), torch.int32), "counts")
    block = power_of_two(typical(pairs), 128, 8192)
    kernel = use.kernel(
        kernels.sort_by_expert,
        Knobs([{"BLOCK": block, "num_warps": power_of_two(block // 512, 1, 16)}], {"BLOCK": (max(block // 2, 128),)}),
        pairs=pairs,
        stride=value(ids).stride(0),
        least=mixture.least_id,
        most=mixture.most_id,
    )
    tensors = {"ids": ids, "order": order, "counts": counts}
    use.call(kernels.launch_sort, kernel=kernel, knobs=kernel.knobs, tensors=tensors, count=mixture.count)
    both = use.launch(graph)
    return {"order": graph.item(both, 0), "counts": graph.item(both, 1)}


def _multiply(
    graph: Graph, mixture: Mixture, x: fx.Node, order: dict[str, fx.Node], context: Context, *, is_last: bool
) -> fx.Node:
    network, dtype = mixture.experts[0], value(x).dtype
    # For each of the one or two results, that branch of every expert.
    columns = [[Branch(each.result, each.last)] if is_last else each.branches for each in mixture.experts]
    branches = list(zip(*columns, strict=True))
    calls = () if is_last else network.activation
    operations = ["grouped_mm", *map(operation_of, calls)]
    use = Use(fused_name(operations), fusion_summary(operations))
    given = dict(zip((each[0].node for each in branches), ("gate", "up"), strict=False))
    activate = use.function("activation", ["gate", "up"], [*emit_calls(calls, given, "gate", str), "return gate"])
    [pairs], depth = value(order["order"]).shape, value(x).shape[1]
    width = network.last.width if is_last else network.last.depth
    out = use.output(dense_spec((pairs, width), dtype))
    biases = [_stack(graph, each, "bias") if each[0].projection.bias else None for each in branches]
    weights = [_stack(graph, each, "weight") for each in branches]
    for name, stacks in (("weight", weights), ("bias", biases)):
        for tensor in (tensor for stack in stacks if stack for tensor in stack[0]):
            use.operand(tensor, name)
    dot = context.dot(dtype, dtype, may_round=context.matmul_tf32)

    def footprint(setting: Setting) -> Footprint:
        m, n, k = (setting[f"BLOCK_{axis}"] for axis in "MNK")
        return dot_footprint(context.target, dot, (m, n * len(branches), k), setting["num_stages"])

    tiling = _tiling(typical(pairs), mixture.count, width, len(branches), context)
    kernel = use.kernel(
        kernels.multiply_by_expert,
        tiling.within(context.target, footprint),
        count=mixture.count,
        width=width,
        depth=depth,
        stride=value(x).stride(0),
        slots=mixture.region.slots,
        weights=tuple(weights),
        biases=(*biases, None)[:2],
        activate=activate,
        GATHERS=not is_last or not network.branches,
        SCATTERS=is_last,
        PRECISION=dot.precision,
        SLOTS=power_of_two(mixture.count),
        INDEX=use.index_type(x),
    )
    use.call(
        kernels.launch_multiply_by_expert,
        kernel=kernel,
        knobs=kernel.knobs,
        tensors={"x": x, **order, "out": out},
        pairs=pairs,
        count=mixture.count,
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
    if first.projection.ends is not None:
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


def _tiling(pairs: int, count: int, width: int, results: int, context: Context) -> Knobs:
    share = ceil_div(pairs, count)
    tall = power_of_two(share + share // 4, 16, 128)
    if not context.target.is_gpu:
        settings = [dict(zip(_TILE_KNOBS, (min(tall, 64), 64, 128, 1, 1), strict=True))]
        return Knobs(settings, {"BLOCK_M": (16, 32, 128), "BLOCK_N": (32, 128), "BLOCK_K": (64, 256)})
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


def _mix(graph: Graph, mixture: Mixture, results: fx.Node, ids: fx.Node, tail: Chain) -> fx.Node:
    region, shape = mixture.region, value(tail.result).shape
    operations = ["index_add", *map(operation_of, tail.nodes)]
    use = Use(fused_name(operations), fusion_summary(operations))
    read_scale = None
    if mixture.scale is not None:
        columns = mixture.count if mixture.is_scaled_by_expert else region.slots
        scale = graph.call(aten.reshape.default, mixture.scale, [region.tokens, columns])
        use.operand(scale, "scale")
        tile = Tile((region.tokens, columns), {"token": [0], "slot": [1]}, unmasked=("token", "slot"))
        read_scale = use.function("scale", tile.parameters, [f"return {tile.load(use.operand(scale), scale)}"])
    layout = dense_spec(shape, value(tail.result).dtype)
    base = mixture.base and graph.call(aten.reshape.default, mixture.base, list(shape))
    tile = Tile(shape, {"token": range(len(shape) - 1), "column": [-1]}, unmasked=("token",))
    write = use.writer("epilogue", tail, tile, layout.stride, base)
    out, block = use.output(layout), power_of_two(largest(shape[-1]), 16, 1024)
    kernel = use.kernel(
        kernels.mix_expert_results,
        Knobs([{"BLOCK": block, "num_warps": power_of_two(block // 256)}], {"BLOCK": (max(block // 2, 16),)}),
        count=mixture.count,
        width=shape[-1],
        slots=region.slots,
        stride=value(ids).stride(0),
        read_scale=read_scale,
        write=write,
        BY_EXPERT=mixture.is_scaled_by_expert,
        INDEX=use.index_type(results),
    )
    use.call(
        kernels.launch_mix, kernel=kernel, knobs=kernel.knobs, results=results, ids=ids, out=out, tokens=region.tokens
    )
    return use.launch(graph)
