"""Adds the launches that compute a convolution and its tail from its packed input."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from kopt.records.target import Dot
from kopt.synth.codegen.activations import maximum, minimum
from kopt.synth.codegen.addresses import digits, offset
from kopt.synth.codegen.uses import Use
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, value
from kopt.synth.graph.sizes import typical
from kopt.synth.graph.specs import dense_spec, spec_of
from kopt.synth.kernels.conv import packed_kernels as kernels
from kopt.synth.kernels.conv import packing
from kopt.synth.kernels.conv.epilogue import NEUTRAL, Epilogue
from kopt.synth.kernels.conv.geometry import Geometry, geometry_of, plain_axes
from kopt.synth.kernels.conv.matching import Convolution
from kopt.synth.kernels.conv.tail import Tail
from kopt.synth.kernels.conv.tiling import Tiling
from kopt.synth.rewrites.concatenation import layout_for

_COMBINERS = {"max": maximum, "min": minimum, "sum": kernels.plus, "mean": kernels.plus}


@dataclass
class Builder:
    """Launches of one convolution, which share its packed input."""

    graph: Graph
    context: Context
    convolution: Convolution
    dot: Dot
    image: packing.Image | None = None

    def launch(self, tail: Tail, *, gather: str | None = None, stores: bool = True) -> fx.Node:
        """Gives the tail's result, its "sum" over space, or its "moments" there (then the result, if it `stores`)."""
        convolution, pool = self.convolution, tail.pool
        geometry = geometry_of(convolution, pool.window if pool else None, tail.needs_all_channels)
        image = self._image(geometry)
        filters = packing.pack_filters(self.graph, convolution, geometry, self.dot)

        use = Use.fusing(tail.nodes, also=[gather] if gather else [])
        batch = value(convolution.node).shape[0]
        per_sample = gather is not None or batch == 1 or -geometry.cells % 128 <= geometry.cells // 10
        epilogue = Epilogue(use, geometry, tail, batch, per_sample)
        small = dense_spec((batch, geometry.outputs if epilogue.keeps_channels else 1), torch.float32)
        names = {None: [], "sum": ["sums"], "moments": ["means", "variances"]}[gather]
        gathered = {name: use.output(small, name) for name in names}
        layout = spec_of(value(tail.result)) if gather else layout_for(tail.result)
        out = use.output(layout) if stores else None
        tiling = Tiling(geometry, typical(batch), self.dot, tail.needs_all_channels, gather is not None, self.context)
        spread = 1 if pool else geometry.passes
        kernel = use.kernel(
            kernels.packed_convolution,
            tiling.knobs(),
            batch=batch,
            rows=epilogue.rows,
            channels=geometry.outputs,
            **_addressing(use, geometry, image, batch, per_sample),
            early=epilogue.early(convolution.bias, [*image.tensors[1:], *filters[1:]]),
            late=epilogue.late(layout.stride if stores else None),
            combine=_COMBINERS[pool.kind] if pool else None,
            POOL_START=NEUTRAL[pool.kind] if pool else None,
            POOLS_CHANNELS=epilogue.pools_channels,
            KEEPS_CHANNELS=epilogue.keeps_channels,
            POOLED_PASSES=geometry.passes if pool else 1,
            SPREAD=spread,
            PER_SAMPLE=per_sample,
            PIECES=tiling.pieces,
            PLANES=self.dot.planes,
            CHUNK=tiling.chunk,
            EVEN=all(each % tiling.deepest_step == 0 for each in geometry.depths),
            MERGED=geometry.merged,
            INDEX=use.index_type(image.tensors[0], filters[0], tail.result),
        )
        tiles = use.call(
            kernels.launch_packed_convolution,
            "tiles" if gather else "",
            kernel=kernel,
            knobs=kernel.knobs,
            image=image.tensors[0],
            filters=filters[0],
            out=out,
            samples=batch if per_sample else 1,
            rows=epilogue.rows,
            channels=geometry.outputs,
            spread=spread,
            gathered={None: (), "sum": small.shape, "moments": (2, *small.shape)}[gather],
        )
        if gather == "sum":
            use.call(kernels.sum_tiles, gathered=tiles, **gathered)
        elif gather:
            use.call(
                kernels.merge_tiles, gathered=tiles, **gathered, area=math.prod(each.outputs for each in geometry.axes)
            )
        return use.launch(self.graph)

    def _image(self, geometry: Geometry) -> packing.Image:
        if self.image is None or not self.image.covers(geometry):
            # Wide enough for most geometries, so that a second launch can share it.
            pairs = zip(geometry.axes, plain_axes(self.convolution), strict=True)
            both = [(own.extent, plain.extent) for own, plain in pairs]
            extents = tuple(range(min(a.start, b.start), max(a.stop, b.stop)) for a, b in both)
            head = packing.head_of(self.graph, self.convolution)
            with self.graph.before(self.convolution.node):
                self.image = packing.pack_image(self.graph, head, geometry.channels, extents, self.dot, self.context)
        return self.image


def _addressing(use: Use, geometry: Geometry, image: packing.Image, batch: int, per_sample: bool) -> dict[str, Any]:
    """How the kernel finds the inputs and the filters of a pass."""
    axes, channels = geometry.axes, geometry.channels
    sizes = [len(extent) for extent in image.extents]
    strides = [math.prod(sizes[number + 1 :]) * channels for number in range(len(axes))]
    sample = math.prod(sizes) * channels
    cell_strides = [axis.distance(axis.span) * stride for axis, stride in zip(axes, strides, strict=True)]
    cells = [axis.cells for axis in axes]
    indices = ["n", *digits("row", cells)] if per_sample else digits("row", [batch, *cells])

    kinds, counts, starts = [], [], []
    turns = digits("turn", [axis.passes for axis in axes])
    for axis, extent, turn, own_counts in zip(axes, image.extents, turns, geometry.counts, strict=True):
        kind = f"{turn} % {axis.kinds}" if axis.passes > axis.kinds else turn
        kinds.append(kind if axis.kinds > 1 else "")
        counts.append(_select(kind, own_counts))
        start = _select(kind, [first - extent.start for first in axis.firsts])
        if axis.passes > axis.kinds:
            start = f"({start} + {turn} // {axis.kinds} * {axis.distance(axis.kinds * axis.merged)})"
        starts.append(start)

    taps = ["tap" + "".join(f" // {inner}" for inner in counts[:number:-1]) for number in range(len(axes))]
    taps[1:] = [f"{tap} % {count}" for tap, count in zip(taps[1:], counts[1:], strict=True)]
    tap_strides = [axis.step * stride for axis, stride in zip(axes, strides, strict=True)]
    reach = [
        f"tap = k // {channels}",
        f"return {offset(strides, starts)} + {offset(tap_strides, taps)} + k % {channels}",
    ]
    depth, columns = packing.filter_depth(geometry), geometry.merged * geometry.outputs
    kind_strides = [
        math.prod(axis.kinds for axis in axes[number + 1 :]) * columns * depth for number in range(len(axes))
    ]
    matrix = offset([stride * bool(kind) for stride, kind in zip(kind_strides, kinds, strict=True)], kinds)
    return {
        "image_plane": batch * sample,
        "filter_layout": (columns, depth, len(geometry.depths) * columns * depth),
        "least_depth": min(geometry.depths),
        "corner": use.function("corner", ["n", "row"], [f"return {offset([sample, *cell_strides], indices)}"]),
        "start_pass": use.function("pass", ["turn"], [f"return {' * '.join(counts)} * {channels}, {matrix or 0}"]),
        "reach": use.function("reach", ["turn", "k"], reach),
    }


def _select(index: str, numbers: list[int]) -> str:
    """Emits `numbers[index]`."""
    text = str(numbers[0])
    for position, number in enumerate(numbers):
        if number != numbers[0]:
            text = f"tl.where({index} == {position}, {number}, {text})"
    return text
