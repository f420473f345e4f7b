"""What the algebraic recipes share: a matmul or a convolution with other weights."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from kopt.synth.codegen.formulas import FLOATS, HALVES
from kopt.synth.graph.ir import Graph, is_call, value
from kopt.synth.kernels.conv.matching import Convolution
from kopt.synth.kernels.matmul.matching import TARGETS, parts_of

aten = torch.ops.aten

_FORWARD = (aten.conv1d.default, aten.conv2d.default, aten.conv3d.default)
_TRANSPOSED = (aten.conv_transpose1d.default, aten.conv_transpose2d.input, aten.conv_transpose3d.input)


@dataclass(frozen=True)
class Linear:
    """A matmul with one matrix, and perhaps a bias for each output."""

    input: fx.Node
    matrix: fx.Node
    is_turned: bool  # whether the matrix is inputs by outputs
    bias: fx.Node | None

    def weight(self, graph: Graph) -> fx.Node:
        """Outputs by inputs."""
        return graph.call(aten.t.default, self.matrix) if self.is_turned else self.matrix


def is_real(node: fx.Node) -> bool:
    return value(node).dtype in (*FLOATS, torch.float64)


def widened(graph: Graph, node: fx.Node) -> fx.Node:
    """A sum that moves to another place could overflow, or round much worse, in a 16-bit type."""
    return cast(graph, node, torch.float32) if value(node).dtype in HALVES else node


def cast(graph: Graph, node: fx.Node, dtype: torch.dtype) -> fx.Node:
    return node if value(node).dtype == dtype else graph.call(aten.to.dtype, node, dtype)


def linear_of(node: Any) -> Linear | None:
    parts = parts_of(node) if is_call(node, *TARGETS) else None
    if parts is None or not is_real(node) or value(node).numel() == 0:
        return None
    source, matrix, summed, bias = parts
    if value(matrix).dim() != 2 or (bias is not None and value(bias).shape != value(node).shape[-1:]):
        return None
    return Linear(source, matrix, summed == -2, bias)


def is_symmetric(convolution: Convolution) -> bool:
    """False for "same" padding that is wider after an axis than before it, which `convolve` cannot state."""
    if "same" not in (*convolution.node.args, *convolution.node.kwargs.values()):
        return True
    return all(step * (size - 1) % 2 == 0 for step, size in zip(convolution.dilation, convolution.kernel, strict=True))


def convolve(graph: Graph, original: Convolution, **changes: Any) -> fx.Node:
    """Adds a convolution like `original`. Its weights are computed ahead of the call if they can be."""
    new = replace(original, **changes)
    tensors = new.input, graph.once(new.weight), new.bias and graph.once(new.bias)
    stride, padding, dilation = list(new.stride), list(new.padding), list(new.dilation)
    if new.transposed:
        extra = list(new.output_padding)
        return graph.call(_TRANSPOSED[new.rank - 1], *tensors, stride, padding, extra, new.groups, dilation)
    return graph.call(_FORWARD[new.rank - 1], *tensors, stride, padding, dilation, new.groups)


def can_move(graph: Graph, nodes: list[fx.Node], until: fx.Node) -> bool:
    """Whether each of these calls serves only the next, and all could run at `until`, which reads the last."""
    readers = [*nodes[1:], until]
    is_private = all(list(node.users) == [reader] for node, reader in zip(nodes, readers, strict=True))
    return is_private and graph.can_delay_all(nodes, until)
