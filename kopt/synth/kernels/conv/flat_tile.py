"""The end of a kernel whose tile is channels `c` by `place`s, which count through the batch and every spatial axis."""

from __future__ import annotations

from collections.abc import Sequence

from torch import fx

from kopt.synth.codegen.addresses import flat_offset, offset, strides_over
from kopt.synth.codegen.pointwise import Chain
from kopt.synth.codegen.templates import load
from kopt.synth.graph.ir import value
from kopt.synth.graph.launcher import Layout
from kopt.synth.kernels.conv.matching import Convolution

_MASKS = {"place": "in_places", "c": "in_channels"}


def closing_lines(convolution: Convolution, tail: Chain, layout: Layout, pointers: dict[fx.Node, str]) -> list[str]:
    """Statements that add the bias to the tile `y`, apply the tail, and store the result in `out`."""

    def address(strides: Sequence[int]) -> list[str]:
        places = flat_offset([layout.shape[0], *layout.shape[2:]], [strides[0], *strides[2:]], "place")
        return [places, offset([strides[1]], ["c"])]

    def read(operand: fx.Node) -> str:
        return load(pointers[operand], address(strides_over(operand, layout.shape)), _MASKS, operand)

    lines = tail.lines("y", read)
    if bias := convolution.bias:
        lines.insert(0, f"y += {load(pointers[bias], [offset(value(bias).stride(), ['c'])], _MASKS, bias)}")
    places, channels = address(layout.stride)
    # The pointers must have the tile's shape, even where there is only one place.
    target = f"out + {places or '0 * place'} + {channels or '0 * c'}"
    return [*lines, f"tl.store({target}, y, mask=in_places & in_channels)"]
