"""Restates a 16-bit convolution in the one form that its kernel takes: a window over whole vectors of channels.

An image is packed first. Narrow groups are merged. A transposed convolution, and one of an upsampled input, are split
into phases: outputs that lie alike between the inputs share a smaller window, which slides over the input itself.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace

import torch
from torch import fx

from kopt.synth.codegen.addresses import merged_axes
from kopt.synth.codegen.grids import ceil_div
from kopt.synth.codegen.pointwise import Chain, prologue
from kopt.synth.codegen.uses import Use
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, is_call, value
from kopt.synth.graph.sizes import always
from kopt.synth.graph.specs import TensorSpec, dense_spec, spec_of
from kopt.synth.kernels.conv import half_kernels as kernels
from kopt.synth.kernels.conv import packing
from kopt.synth.kernels.conv.matching import Convolution, Window, repeats_of
from kopt.synth.rewrites.layout import FORMATS

aten = torch.ops.aten

VECTOR = 8  # channels in the 16 bytes that one load moves
_MERGED_CHANNELS = 64


@dataclass(frozen=True)
class Source:
    """What the kernel reads: a tensor with adjacent channels, in whole vectors."""

    node: fx.Node
    sizes: tuple[int, ...]  # along each spatial axis
    strides: tuple[int, ...]  # of a sample, and along each spatial axis
    window: Window
    weight: fx.Node  # phases and outputs, by taps, by a group's channels
    groups: int = 1
    phases: tuple[tuple[int, int], ...] | None = None  # along each axis: how many, and how many start one input later
    is_even: bool = True  # whether its places are equally far apart, by whole vectors

    @classmethod
    def in_place(cls, x: fx.Node, window: Window, weight: fx.Node) -> Source:
        tensor = value(x)
        sizes, step = tuple(tensor.shape[2:]), place_stride(spec_of(tensor))
        if step:
            return cls(
                x, sizes, tuple(math.prod(sizes[axis:]) * step for axis in range(len(sizes) + 1)), window, weight
            )
        return cls(x, sizes, (tensor.stride(0), *tensor.stride()[2:]), window, weight, is_even=False)

    @property
    def channels(self) -> int:
        return value(self.weight).shape[-1]

    def as_row(self) -> Source:
        """A 1-D source as an image of one row, which the copy engine can load."""
        window = Window(*((first, *each) for first, each in zip((1, 1, 0, 1), astuple(self.window), strict=True)))
        strides, phases = (self.strides[0], *self.strides), self.phases and ((1, 0), *self.phases)
        return replace(self, sizes=(1, *self.sizes), strides=strides, window=window, phases=phases)


def place_stride(layout: TensorSpec) -> int:
    """How far apart the places of a channels-last tensor lie, or 0 unless that is always the same number of vectors."""
    dims = [0, *range(2, len(layout.shape))]
    (size, step), *others = merged_axes([layout.shape[dim] for dim in dims], [layout.stride[dim] for dim in dims])
    step = layout.shape[1] if size == 1 else step
    is_even = not others and layout.stride[1] == 1 and isinstance(step, int) and step >= layout.shape[1]
    return step if is_even and step % VECTOR == 0 else 0


def source_of(graph: Graph, convolution: Convolution, context: Context) -> Source | None:
    """Adds whatever calls it takes. None if the kernel cannot serve this convolution."""
    x = convolution.input
    is_in_vectors = value(x).shape[1] % VECTOR == 0 and value(x).stride(1) == 1
    if convolution.groups > 1:
        return _merged(graph, convolution) if is_in_vectors and not convolution.transposed else None
    if convolution.transposed:
        return _transposed(graph, convolution) if is_in_vectors else None
    if is_in_vectors and (upsampled := _upsampled(graph, convolution)):
        return upsampled
    weight = graph.call(aten.movedim.int, convolution.weight, 1, -1)
    if is_in_vectors:
        return Source.in_place(x, convolution.window, weight)
    return _packed(graph, convolution, weight, context)


def divides(steps: Sequence[int], sizes: Sequence[int]) -> bool:
    return all(always(size % step == 0) for step, size in zip(steps, sizes, strict=True))


def _merged(graph: Graph, convolution: Convolution) -> Source | None:
    """Neighbouring groups become one, whose filters are zero off the diagonal: a dot is no faster for being narrow."""
    outputs, inputs, *taps = value(convolution.weight).shape
    groups, widest = convolution.groups, max(inputs, outputs // convolution.groups)
    fitting = [each for each in range(1, groups + 1) if groups % each == 0 and each * inputs % VECTOR == 0]
    merged = max((each for each in fitting if each * widest <= _MERGED_CHANNELS), default=min(fitting))
    if merged > 1 and merged * widest > 2 * _MERGED_CHANNELS:
        return None
    use = Use("merged_filters", "")
    use.call(kernels.merge_groups, weight=convolution.weight, groups=groups, merged=merged)
    layout = dense_spec((outputs, *taps, merged * inputs), value(convolution.weight).dtype)
    weight = graph.once(use.launch(graph, returns=layout))
    return replace(Source.in_place(convolution.input, convolution.window, weight), groups=groups // merged)


def _transposed(graph: Graph, convolution: Convolution) -> Source | None:
    counts, sizes = convolution.stride, value(convolution.node).shape[2:]
    if set(convolution.dilation) != {1} or not divides(counts, sizes):
        return None
    met: list[list[dict[int, tuple[int, ...]]]] = []
    for count, pad, taps in zip(counts, convolution.padding, convolution.kernel, strict=True):
        starts = range(pad, pad + count)
        met.append([{(at - tap) // count: (tap,) for tap in range(at % count, taps, count)} for at in starts])
    late = [pad % count for pad, count in zip(convolution.padding, counts, strict=True)]
    return _phased(graph, convolution.input, graph.call(aten.transpose.int, convolution.weight, 0, 1), met, late)


def _upsampled(graph: Graph, convolution: Convolution) -> Source | None:
    """Taps that meet copies of one input are added up: after doubling, a 3x3 window does 4 products for its 9."""
    upsample = convolution.input.args[0] if is_call(convolution.input, aten.contiguous) else convolution.input
    counts, sizes = repeats_of(upsample), value(convolution.node).shape[2:]
    if counts is None or {*convolution.stride, *convolution.dilation} != {1}:
        return None
    if not divides(counts, sizes) or not graph.can_delay_all([upsample, convolution.input], graph.output):
        return None
    met: list[list[dict[int, tuple[int, ...]]]] = []
    for count, pad, taps in zip(counts, convolution.padding, convolution.kernel, strict=True):
        reached = [[(phase + tap - pad) // count for tap in range(taps)] for phase in range(count)]
        met.append([{at: tuple(tap for tap in range(taps) if each[tap] == at) for at in each} for each in reached])
    x = upsample.args[0]
    if value(x).stride(1) != 1:
        x = graph.call(aten.contiguous.default, x, memory_format=FORMATS[value(x).dim()])
    late = [-pad % count for pad, count in zip(convolution.padding, counts, strict=True)]
    return _phased(graph, x, convolution.weight, met, late)


def _phased(
    graph: Graph, x: fx.Node, weight: fx.Node, met: list[list[dict[int, tuple[int, ...]]]], late: list[int]
) -> Source:
    """`met[axis][phase]` gives the taps that meet each input, counted from the output's own. The last `late` phases
    of an axis start one input later."""
    sums, padding = [], []
    for phases, count in zip(met, late, strict=True):
        shifts = [int(phase + count >= len(phases)) for phase in range(len(phases))]
        reached = [at - shift for taps, shift in zip(phases, shifts, strict=True) for at in taps]
        span = range(min(reached), max(reached) + 1)
        sums.append(
            tuple(tuple(taps.get(at + shift, ()) for at in span) for taps, shift in zip(phases, shifts, strict=True))
        )
        padding.append(-span.start)
    outputs, inputs, *_ = value(weight).shape
    kernel, counts, ones = tuple(len(each[0]) for each in sums), list(map(len, sums)), (1,) * len(sums)
    use = Use("phased_filters", "")
    use.call(kernels.phase_filters, weight=weight, sums=tuple(sums))
    layout = dense_spec((math.prod(counts) * outputs, *kernel, inputs), value(weight).dtype)
    source = Source.in_place(
        x, Window(kernel, ones, tuple(padding), ones), graph.once(use.launch(graph, returns=layout))
    )
    return replace(source, phases=tuple(zip(counts, late, strict=True)))


def _packed(graph: Graph, convolution: Convolution, weight: fx.Node, context: Context) -> Source:
    """With its padding. An image's few channels fill half a vector, so two neighbouring taps share one."""
    x, window, channels = convolution.input, convolution.window, value(convolution.input).shape[1]
    is_paired = channels <= VECTOR // 2 and window.stride[-1] % 2 == 0 and window.dilation[-1] == 1
    padded = VECTOR // 2 if is_paired else ceil_div(channels, VECTOR) * VECTOR
    spare_taps = window.kernel[-1] % 2 if is_paired else 0
    weight = graph.call(aten.constant_pad_nd.default, weight, [0, padded - channels, 0, spare_taps])
    counts = value(convolution.node).shape[2:]
    reaches = zip(counts, window.stride, window.dilation, value(weight).shape[1:-1], strict=True)
    sizes = tuple((count + gap * (width - 1) // step) * step for count, step, gap, width in reaches)  # in whole steps
    extents = tuple(range(-before, size - before) for before, size in zip(window.padding, sizes, strict=True))
    reader = convolution.node
    if is_call(x, aten.contiguous) and graph.can_delay(x, reader):
        x, reader = x.args[0], x
    chain = prologue(graph, x, reader)
    head = packing.Head(chain if graph.can_delay_all(chain.nodes, convolution.node) else Chain(x), (1,) * len(sizes))
    dtype = value(weight).dtype
    [image] = packing.pack_image(graph, head, padded, extents, context.dot(dtype, dtype), context).tensors
    strides = tuple(math.prod(sizes[axis:]) * padded for axis in range(len(sizes) + 1))
    window = replace(window, padding=(0,) * len(sizes))
    if is_paired:  # the last axis's taps are then one run of channels
        weight = graph.call(aten.unsqueeze.default, graph.call(aten.flatten.using_ints, weight, -2, -1), -2)
        window = replace(window, kernel=(*window.kernel[:-1], 1))
        sizes = (*sizes[:-1], counts[-1] * window.stride[-1])  # at which a run can start
    return Source(image, sizes, strides, window, weight)
