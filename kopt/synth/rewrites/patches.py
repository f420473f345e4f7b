"""A convolution whose windows tile its input, as a patch embedding's do, is a linear layer on the gathered patches.

Libraries convolve an image's few channels slowly, and write the channels first. A transformer wants them last.
"""

from __future__ import annotations

import math

import torch
from torch import fx

from kopt.synth.codegen.formulas import HALVES
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, is_call, only_user, storages, value
from kopt.synth.graph.shapes import infer, storage_of
from kopt.synth.kernels.conv.matching import FORWARD, Convolution, convolution_of
from kopt.synth.rewrites.layout import addresses_by_strides

aten = torch.ops.aten

_FEW_CHANNELS = 16
_VIEWS = (aten.flatten, aten.reshape, aten.transpose.int, aten.permute, aten.movedim, aten.mT)


def rewrite(graph: Graph, context: Context) -> None:
    if addresses_by_strides(graph):
        return
    for node in graph.find(*FORWARD):
        convolution = convolution_of(node)
        if convolution is None or not _tiles_input(convolution) or storages(node) & graph.written_storages():
            continue
        x, tokens = value(convolution.input), _as_tokens(graph, node)
        if tokens is None and not (x.shape[1] < _FEW_CHANNELS and x.dtype in HALVES):
            continue
        with graph.before(node):
            places = list(value(node).shape[2:])
            if tokens is None:
                result = graph.call(aten.movedim.int, _embedded(graph, convolution, [x.shape[0], *places]), -1, 1)
            else:
                result = _embedded(graph, convolution, list(value(tokens).shape[:-1]))
        graph.replace(tokens or node, result)


def _tiles_input(convolution: Convolution) -> bool:
    is_plain = convolution.groups == 1 and set(convolution.dilation) == {1} and not any(convolution.padding)
    return is_plain and convolution.kernel == convolution.stride and math.prod(convolution.kernel) > 1


def _as_tokens(graph: Graph, node: fx.Node) -> fx.Node | None:
    """The last of the views after `node` that has the places in their order and the channels last."""
    batch, channels, *places = value(node).shape
    with graph.fake_mode:
        seen = value(node).new_empty((batch, *places, channels)).movedim(-1, 1)
    found, memory = None, storage_of(seen)
    while (user := only_user(node)) and is_call(user, *_VIEWS):
        with graph.fake_mode:
            seen, node = infer(user.target, (seen, *value(user.args[1:])), user.kwargs), user
        if storage_of(seen) != memory:
            break  # with the channels last, this reshape would copy
        if seen.is_contiguous() and seen.shape[-1] == channels:
            found = user
    return found


def _embedded(graph: Graph, convolution: Convolution, rows: list[int]) -> fx.Node:
    x, weight, rank = convolution.input, convolution.weight, convolution.rank
    counts = value(convolution.node).shape[2:]
    for dim, (count, width) in enumerate(zip(counts, convolution.kernel, strict=True), 2):
        if value(x).shape[dim] != count * width:
            x = graph.call(aten.slice.Tensor, x, dim, 0, count * width)
    cut = [size for pair in zip(counts, convolution.kernel, strict=True) for size in pair]
    within = [1, *range(3, 2 + 2 * rank, 2)]
    if value(x).stride(1) == 1:  # a patch is gathered in the order of its memory
        within, weight = [*within[1:], 1], graph.call(aten.movedim.int, weight, 1, -1)
    patches = graph.call(aten.reshape.default, x, [*value(x).shape[:2], *cut])
    patches = graph.call(aten.permute.default, patches, [0, *range(2, 2 + 2 * rank, 2), *within])
    depth = math.prod(value(weight).shape[1:])
    patches = graph.call(aten.reshape.default, graph.call(aten.contiguous.default, patches), [*rows, depth])
    matrix = graph.once(graph.call(aten.reshape.default, weight, [-1, depth]))
    return graph.call(aten.linear.default, patches, matrix, convolution.bias)
