"""The passes of a 16-bit network between its convolutions, which leave their results channels-last.

One takes the statistics of a norm whose input no convolution of ours computes. It also does the calls before the norm,
such as a concatenation, or the bias and the residual of a library's convolution. The other concatenates or upsamples.
"""

from __future__ import annotations

import math

import torch
from torch import fx

from kopt.synth.codegen.addresses import Tile
from kopt.synth.codegen.formulas import HALVES, is_pointwise
from kopt.synth.codegen.grids import power_of_two
from kopt.synth.codegen.knobs import Knobs
from kopt.synth.codegen.pointwise import Chain, epilogue, prologue
from kopt.synth.codegen.uses import Name, Use
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, is_call, only_user, storages, value
from kopt.synth.graph.sizes import typical
from kopt.synth.graph.specs import TensorSpec, spec_of
from kopt.synth.kernels.conv import gathering, norms
from kopt.synth.kernels.conv import norm_kernels as kernels
from kopt.synth.kernels.conv.matching import convolution_of
from kopt.synth.kernels.conv.neighbours import norm_after
from kopt.synth.rewrites.concatenation import is_assembled_in_place, layout_for
from kopt.synth.rewrites.layout import channels_last

aten = torch.ops.aten


def take_statistics(graph: Graph, norm: fx.Node, context: Context) -> None:
    x = norm.args[0]
    if not norms.takes_statistics(norm) or value(x).dtype not in HALVES or storages(x) & graph.written_storages():
        return
    chain = _chain_to(graph, x, norm)
    producer = convolution_of(chain.source)
    if producer and not producer.is_matmul and not norms.is_per_sample(norm) and only_user(x) is norm:
        return  # a depthwise kernel takes these itself
    is_private = not chain.nodes or set(chain.source.users) <= set(chain.nodes)
    can_gather = is_private and not is_assembled_in_place(chain.source) and norm_after(graph, x, []) is norm
    gathered = gathering.gathered_calls(graph, chain.source) if can_gather else []
    computes = bool(gathered or chain.nodes)
    stores = computes or value(x).stride(1) != 1

    use = Use.fusing([*gathered, *chain.nodes, norm], norm, also=["statistics"])
    partials = _add_pass(use, gathered, chain, channels_last(value(x)), context, stores=stores, takes_moments=True)
    norms.add_factors(use, norm, partials, context)
    with graph.before(min(x.users) if computes else norm):
        launch = use.launch(graph, mutates=norms.running_statistics(norm))
        *stored, scale, shift = (graph.item(launch, position) for position in range(2 + stores))
    # A residual sum that read the old layout would pass it on.
    for reader in [each for each in x.users if stores and each > launch and (computes or is_pointwise(each))]:
        reader.replace_input_with(x, stored[0])
    with graph.before(norm):
        graph.replace(norm, norms.applied(graph, norm, stored[0] if stores else x, scale, shift))
    graph.remove(x)


def gather(graph: Graph, node: fx.Node, context: Context) -> None:
    """Replaces a concatenation, an upsampling or a padding, and the pointwise calls after it."""
    gathered = gathering.gathered_calls(graph, node)
    if not gathered or is_assembled_in_place(node):
        return
    tail = epilogue(graph, node)
    result = tail.result
    layout = layout_for(tail.result)
    if is_call(copy := only_user(tail.result), aten.contiguous) and value(copy).stride(1) == 1:
        layout, result = spec_of(value(copy)), copy  # the library's padding may leave its result channels-first
    if layout.stride[1] == 1 and math.prod(layout.shape[2:]) > 1:
        use = Use.fusing([*gathered, *tail.nodes], node)
        _add_pass(use, gathered, tail, layout, context, stores=True, takes_moments=False)
        with graph.before(tail.result):
            graph.replace(result, use.launch(graph))


def _add_pass(
    use: Use, gathered: list[fx.Node], chain: Chain, layout: TensorSpec, context: Context,
    *, stores: bool, takes_moments: bool,
) -> Name:  # fmt: skip
    batch, channels, *sizes = layout.shape
    area, overlaps = math.prod(sizes), context.target.has_dependent_launch
    tile = Tile(layout.shape, {"n": [0], "place": range(2, len(layout.shape)), "c": [1]}, unmasked=["n"])
    out = use.output(layout) if stores else None
    kernel = use.kernel(
        kernels.channel_pass,
        _knobs(channels, typical(area), takes_moments),
        area=area,
        channels=channels,
        read=gathering.reader(use, gathered, chain, tile) if gathered else use.reader("input", chain, tile),
        write=use.writer("output", Chain(chain.result), tile, layout.stride) if stores else None,
        INDEX=use.index_type(),
        OVERLAPS=overlaps,
    )
    given = {"out": out, "batch": batch, "area": area, "channels": channels}
    return use.call(
        kernels.launch_channel_pass,
        "partials" if takes_moments else "",
        kernel=kernel,
        knobs=kernel.knobs,
        **given,
        takes_moments=takes_moments,
        overlaps=overlaps,
    )


def _chain_to(graph: Graph, x: fx.Node, norm: fx.Node) -> Chain:
    """Other calls may read `x` too, as it is stored."""
    chain = prologue(graph, x, min(x.users), is_stored=True)
    return chain if norm_after(graph, x, list(chain.nodes)) is norm else Chain(x)


def _knobs(channels: int, area: int, takes_moments: bool) -> Knobs:
    block_c = next((each for each in (64, 32) if channels % each == 0), power_of_two(channels, 1, 64))
    shapes = ((8192, 4), (8192, 8), (4096, 4), (16384, 8)) if takes_moments else ((2048, 4), (4096, 4))
    tiles = [(power_of_two(area, 16, tile // block_c), warps) for tile, warps in shapes]
    return Knobs([{"BLOCK_P": rows, "BLOCK_C": block_c, "num_warps": warps} for rows, warps in tiles])
