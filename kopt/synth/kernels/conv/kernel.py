"""Adds the launches that compute a convolution and its tail."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import fx

from kopt.synth.codegen.addresses import digits, offset
from kopt.synth.codegen.templates import launcher, pointers_for, widening
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, value
from kopt.synth.graph.launcher import Layout
from kopt.synth.kernels.conv import packing
from kopt.synth.kernels.conv.epilogue import Epilogue
from kopt.synth.kernels.conv.geometry import Geometry, geometry_of, plain_axes
from kopt.synth.kernels.conv.matching import Convolution
from kopt.synth.kernels.conv.tail import Tail
from kopt.synth.kernels.conv.tiling import Tiling
from kopt.synth.rewrites.concatenation import layout_for


@dataclass
class Builder:
    """Launches of one convolution, which share its packed input."""

    graph: Graph
    context: Context
    convolution: Convolution
    planes: int
    image: packing.Image | None = None

    def launch(self, tail: Tail, *, gather: str | None = None, stores: bool = True) -> fx.Node:
        """Gives the tail's result, its "sum" over space, or its "moments" there (then the result, if it `stores`)."""
        convolution = self.convolution
        geometry = geometry_of(convolution, tail.pool.window if tail.pool else None, tail.needs_all_channels)
        image = self._image(geometry)
        filters = packing.pack_filters(self.graph, convolution, geometry, self.planes)
        tensors = dict(zip(("image", "image_scales"), image.tensors, strict=False))
        tensors.update(zip(("filters", "filter_scales"), filters, strict=False))
        operands = pointers_for([*([convolution.bias] if convolution.bias else []), *tail.operands])
        tensors.update({name: node for node, name in operands.items()})

        batch = value(convolution.node).shape[0]
        per_sample = gather is not None or batch == 1 or -geometry.cells % 128 <= geometry.cells // 10
        epilogue = Epilogue(geometry, tail, batch, per_sample, operands)
        channels = geometry.outputs if epilogue.keeps_channels else 1
        own = Layout.of(value(tail.result)) if gather else layout_for(tail.result)
        layout = own if stores else None
        outputs = [*(["out"] * stores), *{None: [], "sum": ["partials"], "moments": ["partials", "counts"]}[gather]]
        tiling = Tiling(geometry, batch, self.planes, tail.needs_all_channels, gather is not None, self.context)
        kernel = launcher(
            "convolve",
            knobs=tiling.knobs(),
            chunk=tiling.chunk,
            is_even=all(each % tiling.deepest_step == 0 for each in geometry.depths),
            pointers=", ".join(tensors),
            outputs=", ".join(outputs),
            batch=batch,
            rows=epilogue.rows,
            per_sample=per_sample,
            early=epilogue.early(convolution.bias, is_scaled=self.planes > 0),
            pool=epilogue.pool(),
            late=epilogue.late(),
            spread=1 if tail.pool else geometry.passes,
            gather=gather,
            layout=layout,
            target=epilogue.target(layout.stride) if layout else "",
            result_channels=channels,
            keeps_channels=epilogue.keeps_channels,
            pieces=tiling.pieces,
            places=math.prod(axis.outputs for axis in geometry.axes),
            wide=widening([*tensors.values(), tail.result]),
            **_product_fields(geometry, image, self.planes, batch, per_sample),
        )
        small = Layout.dense((batch, channels), torch.float32)
        returns = {None: layout, "sum": small, "moments": [small, small, *([layout] if layout else [])]}[gather]
        return self.graph.launch(kernel, *tensors.values(), returns=returns)

    def _image(self, geometry: Geometry) -> packing.Image:
        if self.image is None or not self.image.covers(geometry):
            # Wide enough for most geometries, so that a second launch can share it.
            pairs = zip(geometry.axes, plain_axes(self.convolution), strict=True)
            both = [(own.extent, plain.extent) for own, plain in pairs]
            extents = tuple(range(min(a.start, b.start), max(a.stop, b.stop)) for a, b in both)
            head = packing.head_of(self.graph, self.convolution)
            with self.graph.before(self.convolution.node):
                self.image = packing.pack_image(self.graph, head, geometry, extents, self.planes, self.context.units)
        return self.image


def _product_fields(geometry: Geometry, image: packing.Image, planes: int, batch: int, per_sample: bool) -> dict:
    """How the kernel finds the inputs and the filters of a pass."""
    axes, channels = geometry.axes, geometry.channels
    sizes = [len(extent) for extent in image.extents]
    strides = [math.prod(sizes[number + 1 :]) * channels for number in range(len(axes))]
    sample = math.prod(sizes) * channels
    cell_strides = [axis.distance(axis.span) * stride for axis, stride in zip(axes, strides, strict=True)]
    cells = [axis.cells for axis in axes]
    indices = ["n", *digits("row", cells)] if per_sample else digits("row", [batch, *cells])

    lines, kinds, counts, starts = [], [], [], []
    turns = digits("turn", [axis.passes for axis in axes])
    for number, (axis, extent) in enumerate(zip(axes, image.extents, strict=True)):
        turn = f"turn_{number}"
        if axis.passes > 1:
            lines.append(f"{turn} = {turns[number]}")
        kind = f"{turn} % {axis.kinds}" if axis.passes > axis.kinds else turn
        kinds.append(kind if axis.kinds > 1 else "")
        counts.append(_select(kind, geometry.counts[number]))
        start = _select(kind, [first - extent.start for first in axis.firsts])
        if axis.passes > axis.kinds:
            start = f"({start} + {turn} // {axis.kinds} * {axis.distance(axis.kinds * axis.merged)})"
        starts.append(start)
    lines += [f"taps_{number} = {count}" for number, count in enumerate(counts) if not count.isdigit()]
    counts = [count if count.isdigit() else f"taps_{number}" for number, count in enumerate(counts)]
    lines.append(f"depth = {' * '.join(counts)} * {channels}")
    lines.append(f"origin = {offset(strides, starts)}")

    taps = ["tap" + "".join(f" // {inner}" for inner in counts[:number:-1]) for number in range(len(axes))]
    taps[1:] = [f"{tap} % {count}" for tap, count in zip(taps[1:], counts[1:], strict=True)]
    tap_strides = [axis.step * stride for axis, stride in zip(axes, strides, strict=True)]
    depth, columns = packing.filter_depth(geometry), geometry.merged * geometry.outputs
    kind_strides = [
        math.prod(axis.kinds for axis in axes[number + 1 :]) * columns * depth for number in range(len(axes))
    ]
    matrix = offset([stride * bool(kind) for stride, kind in zip(kind_strides, kinds, strict=True)], kinds)
    return {
        "planes": planes,
        "channels": channels,
        "out_channels": geometry.outputs,
        "merged": geometry.merged,
        "passes": geometry.passes,
        "corner": offset([sample, *cell_strides], indices),
        "pass_lines": lines,
        "reach": f"origin + {offset(tap_strides, taps)} + k % {channels}",
        "matrix": f"{matrix} + " if matrix else "",
        "filter_depth": depth,
        "least_depth": min(geometry.depths),
        "image_plane": batch * sample,
        "filter_plane": len(geometry.depths) * columns * depth,
    }


def _select(index: str, numbers: list[int]) -> str:
    """Spells `numbers[index]`."""
    spelled = str(numbers[0])
    for position, number in enumerate(numbers):
        if number != numbers[0]:
            spelled = f"tl.where({index} == {position}, {number}, {spelled})"
    return spelled
