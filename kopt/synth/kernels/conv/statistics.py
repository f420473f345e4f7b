"""Takes the statistics of a 16-bit norm whose input no convolution of ours computes.

The same pass does the pointwise calls before the norm, such as the bias and the residual of a library's convolution,
and leaves their result channels-last.
"""

from __future__ import annotations

import math

from torch import fx

from kopt.synth.codegen.addresses import Tile
from kopt.synth.codegen.formulas import HALVES, is_pointwise
from kopt.synth.codegen.grids import power_of_two
from kopt.synth.codegen.knobs import Knobs
from kopt.synth.codegen.pointwise import Chain, prologue
from kopt.synth.codegen.uses import Use
from kopt.synth.graph.ir import Graph, only_user, storages, value
from kopt.synth.graph.sizes import typical
from kopt.synth.kernels.conv import norm_kernels as kernels
from kopt.synth.kernels.conv import norms
from kopt.synth.kernels.conv.matching import convolution_of
from kopt.synth.kernels.conv.neighbours import norm_after
from kopt.synth.rewrites.layout import channels_last


def take(graph: Graph, norm: fx.Node) -> None:
    x = norm.args[0]
    if not norms.takes_statistics(norm) or value(x).dtype not in HALVES or storages(x) & graph.written_storages():
        return
    chain = _chain_to(graph, x, norm)
    producer = convolution_of(chain.source)
    if producer and not producer.is_matmul and not norms.is_per_sample(norm) and only_user(x) is norm:
        return  # a depthwise kernel takes these itself
    batch, channels, *sizes = value(x).shape
    layout, area = channels_last(value(x)), math.prod(sizes)
    tile = Tile(layout.shape, {"n": [0], "place": range(2, len(layout.shape)), "c": [1]}, unmasked=["n"])
    stores = bool(chain.nodes) or value(x).stride(1) != 1

    use = Use.fusing([*chain.nodes, norm], norm, also=["statistics"])
    out = use.output(layout) if stores else None
    kernel = use.kernel(
        kernels.channel_moments,
        _knobs(channels, typical(area)),
        area=area,
        channels=channels,
        read=use.reader("input", chain, tile),
        write=use.writer("output", Chain(x), tile, layout.stride) if stores else None,
        INDEX=use.index_type(),
    )
    given = {"out": out, "batch": batch, "area": area, "channels": channels}
    norms.add_factors(
        use, norm, use.call(kernels.launch_channel_moments, "partials", kernel=kernel, knobs=kernel.knobs, **given)
    )
    with graph.before(min(x.users) if chain.nodes else norm):
        launch = use.launch(graph, mutates=norms.running_statistics(norm))
        *stored, scale, shift = (graph.item(launch, position) for position in range(2 + stores))
    # A residual sum that read the old layout would pass it on.
    for reader in [each for each in x.users if stores and each > launch and (chain.nodes or is_pointwise(each))]:
        reader.replace_input_with(x, stored[0])
    with graph.before(norm):
        graph.replace(norm, norms.applied(graph, norm, stored[0] if stores else x, scale, shift))
    graph.remove(x)


def _chain_to(graph: Graph, x: fx.Node, norm: fx.Node) -> Chain:
    """Other calls may read `x` too, as it is stored."""
    chain = prologue(graph, x, min(x.users), is_stored=True)
    return chain if norm_after(graph, x, list(chain.nodes)) is norm else Chain(x)


def _knobs(channels: int, area: int) -> Knobs:
    block_c = next((each for each in (64, 32) if channels % each == 0), power_of_two(channels, 1, 64))
    tiles = [
        (power_of_two(area, 16, tile // block_c), warps)
        for tile, warps in ((8192, 8), (4096, 4), (8192, 4), (16384, 8))
    ]
    return Knobs([{"BLOCK_P": rows, "BLOCK_C": block_c, "num_warps": warps} for rows, warps in tiles])
