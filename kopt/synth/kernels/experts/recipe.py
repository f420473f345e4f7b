"""Mixtures of experts: a sort, a grouped matmul with the activation, one back, and a weighted sum.

Every size on the host is known ahead, so nothing waits for the device, and the call can be replayed as a graph.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import fx

from kopt.synth.codegen.addresses import Tile
from kopt.synth.codegen.grids import power_of_two
from kopt.synth.codegen.knobs import Knobs
from kopt.synth.codegen.pointwise import Chain, epilogue, operation_of
from kopt.synth.codegen.uses import Use, fused_name, fusion_summary
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, is_view, reads_data, storages, value, written_by
from kopt.synth.graph.sizes import largest
from kopt.synth.graph.specs import dense_spec
from kopt.synth.kernels.experts import kernels
from kopt.synth.kernels.experts.deep import DeepNetwork, find_deep_networks, run_deep_networks
from kopt.synth.kernels.experts.gathered import multiply_in_place_of_gathering
from kopt.synth.kernels.experts.launches import Sorted, run_networks, sort_pairs
from kopt.synth.kernels.experts.networks import Network, find_networks
from kopt.synth.kernels.experts.probing import Capacity, Mixture, probe
from kopt.synth.kernels.experts.ranking import rank_in_registers
from kopt.synth.kernels.experts.regions import regions_of, routings
from kopt.synth.kernels.experts.respelling import respell

aten = torch.ops.aten

_MASKED_SHARE = 0.25  # of the experts, those that a mask is taken to choose for a token


def rewrite(graph: Graph, context: Context) -> None:
    edits = graph.edits
    _replace_mixtures(graph, context)
    if any(map(reads_data, graph.nodes)):
        _replace_mixtures(graph, context, find_deep_networks)
    if any(map(reads_data, graph.nodes)) or any(graph.find(aten._grouped_mm)):
        trial = graph.copy()
        guesses = respell(trial)
        if trial.edits > graph.edits and _replace_mixtures(trial, context) and all(each._erased for each in guesses):
            graph.adopt(trial)
    multiply_in_place_of_gathering(graph, context)
    if graph.edits > edits and context.target.is_gpu:
        rank_in_registers(graph)


def _replace_mixtures(
    graph: Graph, context: Context, find: Callable[[Graph], dict[fx.Node, Network]] = find_networks
) -> bool:
    networks, edits = None, graph.edits
    for ids in routings(graph):
        networks = find(graph) if networks is None else networks
        mixtures = (probe(graph, region) for region in regions_of(graph, ids, networks))
        if mixture := next((each for each in mixtures if each and _is_replaceable(graph, each)), None):
            _substitute(graph, mixture, context)
            networks = None
    return graph.edits > edits


def _is_replaceable(graph: Graph, mixture: Mixture) -> bool:
    """Its weights must stay as they are, and nothing else may see memory that it writes in passing."""
    region = mixture.region
    if mixture.capacity is not None and mixture.least_id is not None:
        return False  # nothing would then stand for a pair that is dropped
    if any(storages(each) & graph.written_storages() for expert in mixture.experts for each in expert.weights):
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
        ids, share = region.ids, _MASKED_SHARE if region.is_masked else 1.0
        if region.is_masked:
            numbers = graph.call(aten.arange.default, region.slots, dtype=torch.int32, device=graph.device)
            ids = graph.call(aten.where.ScalarOther, ids, numbers, -1)
        if mixture.capacity is not None:
            ids = _within(
                graph,
                graph.call(aten.reshape.default, ids, [region.tokens, region.slots]),
                mixture.count,
                mixture.capacity,
            )
        ids = graph.call(aten.reshape.default, ids, [region.tokens * region.slots])
        pairs = sort_pairs(graph, ids, mixture.count, mixture.least_id, mixture.most_id, share)
        result = _mix(graph, mixture, _serve(graph, mixture, ids, pairs, context), ids, tail)
        if written_by(region.result):
            result = graph.call(aten.copy_.default, written_by(region.result)[0], result)
    for writer in writers[: -1 if region.result in writers else None]:
        writer.replace_all_uses_with(written_by(writer)[0])
    graph.replace(tail.result, result, absorbed=writers)


def _within(graph: Graph, ids: fx.Node, count: int, capacity: Capacity) -> fx.Node:
    """The pairs that come too late for their expert name none."""
    call = graph.call
    if capacity.is_by_slot:
        return call(aten.t.default, _within(graph, call(aten.t.default, ids), count, Capacity(capacity.limit, False)))
    numbers = call(aten.unsqueeze.default, call(aten.arange.default, count, device=graph.device), 1)
    hits = call(aten.eq.Tensor, call(aten.reshape.default, ids, [1, value(ids).numel()]), numbers)
    is_late = call(aten.gt.Scalar, call(aten.cumsum.default, hits, 1, dtype=torch.int32), capacity.limit)
    is_late = call(aten.any.dim, call(aten.logical_and.default, hits, is_late), 0)
    return call(aten.masked_fill.Scalar, ids, call(aten.reshape.default, is_late, list(value(ids).shape)), -1)


def _serve(graph: Graph, mixture: Mixture, ids: fx.Node, pairs: Sorted, context: Context) -> fx.Node:
    """The experts' results, with a row for each pair."""
    call, tokens, slots = graph.call, mixture.region.tokens, mixture.region.slots
    width, dtype = value(mixture.x).shape[-1], value(mixture.experts[0].x).dtype
    deep = [each for each in mixture.experts if isinstance(each, DeepNetwork)]
    x = call(aten.reshape.default, mixture.x, [tokens, width])
    if not deep and not mixture.scales_input:
        return run_networks(graph, mixture.experts, call(aten.to.dtype, x, dtype), pairs, slots, context)
    x = call(aten.expand.default, call(aten.unsqueeze.default, x, 1), [tokens, slots, width])
    if mixture.scales_input:
        x = call(aten.mul.Tensor, x, call(aten.reshape.default, mixture.scale, [tokens, slots, 1]))
    x = call(aten.reshape.default, call(aten.to.dtype, x, dtype), [tokens * slots, width])
    if deep:
        return call(aten.contiguous.default, run_deep_networks(graph, deep, x, ids, pairs, context))
    return run_networks(graph, mixture.experts, x, pairs, 1, context)


def _mix(graph: Graph, mixture: Mixture, results: fx.Node, ids: fx.Node, tail: Chain) -> fx.Node:
    region, shape = mixture.region, value(tail.result).shape
    operations = ["index_add", *map(operation_of, tail.nodes)]
    use = Use(fused_name(operations), fusion_summary(operations))
    read_scale = None
    if mixture.scale is not None and not mixture.scales_input:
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
