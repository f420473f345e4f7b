"""Convolutions of any rank, transposed or not, as one kernel with what follows: activations, pools, reductions, norms.

The library writes a convolution's whole output, often in another layout, for later kernels to read again. This kernel
writes only what is left after them. A norm needs statistics first: a cheap convolution runs twice, once for those and
once for the result, so that its own output never reaches memory.
"""

from __future__ import annotations

import math

import torch
from torch import fx

from kopt.synth.codegen.formulas import FLOATS
from kopt.synth.codegen.pointwise import prologue
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, only_user, storages, value
from kopt.synth.graph.sizes import typical
from kopt.synth.kernels.conv import norms, pooled_input
from kopt.synth.kernels.conv.builder import Builder
from kopt.synth.kernels.conv.matching import FORWARD, TRANSPOSED, Convolution, convolution_of, pool_of
from kopt.synth.kernels.conv.packing import head_of
from kopt.synth.kernels.conv.rounding import dot_of
from kopt.synth.kernels.conv.tail import Tail, tail_of

aten = torch.ops.aten


_LEAST_ELEMENTS = 2**21  # of an output, or else...
_LEAST_FLOPS = 2**31  # ...this much work, to repay the launches that pack the input
_CHEAP_DEPTH = 256  # for each output: computing it again then costs less than writing and reading it


def rewrite(graph: Graph, context: Context) -> None:
    if context.channels_last:  # that layout serves the library's kernels
        return
    for node in graph.find(*FORWARD, *TRANSPOSED):
        convolution = convolution_of(node)
        if convolution is None or not _is_supported(graph, convolution):
            continue
        if _is_worthwhile(convolution, context) and (dot := dot_of(graph, convolution, context)):
            _open_norm_before(graph, convolution)
            _replace(Builder(graph, context, convolution_of(node) or convolution, dot))


def _is_supported(graph: Graph, convolution: Convolution) -> bool:
    is_float = value(convolution.node).dtype == value(convolution.weight).dtype in FLOATS
    phases = math.prod(convolution.stride) if convolution.transposed else 1
    is_packable = graph.is_weight(convolution.weight) and not graph.is_weight(convolution.node)
    return is_float and is_packable and convolution.groups == 1 and phases <= 64


def _is_worthwhile(convolution: Convolution, context: Context) -> bool:
    elements = typical(value(convolution.node).numel())
    is_large = elements >= _LEAST_ELEMENTS or 2 * elements * _depth(convolution) >= _LEAST_FLOPS
    return is_large or not context.target.has_tensor_cores


def _depth(convolution: Convolution) -> float:
    """How many products one output sums, on average."""
    phases = math.prod(convolution.stride) if convolution.transposed else 1
    return value(convolution.input).shape[1] * math.prod(convolution.kernel) / phases


def _open_norm_before(graph: Graph, convolution: Convolution) -> None:
    """As a scale and a shift, a norm ahead of the convolution joins the packing of its input."""
    source, reader = convolution.input, convolution.node
    if pool_of(source) and only_user(source) is reader:
        source, reader = source.args[0], source
    norm = prologue(graph, source, reader).source
    if norms.takes_statistics(norm) and len(norm.users) == 1 and value(norm.args[0]).is_contiguous():
        batch, channels, *sizes = value(norm).shape
        if typical(batch) * channels >= 256 or math.prod(sizes) <= 2**14:  # each plane is one program's work
            with graph.before(norm):
                moments = norms.plane_moments(graph, norm.args[0])
            norms.replace_norm(graph, norm, moments)


def _replace(builder: Builder) -> None:
    graph, convolution = builder.graph, builder.convolution
    head = head_of(graph, convolution)
    if pooled_input.suits(convolution, head) and builder.context.choose("pooled 1x1", ("direct", "packed")) == "direct":
        with graph.before(convolution.node):
            graph.replace(convolution.node, pooled_input.launch(graph, convolution, head, builder.dot))
        return
    tail = tail_of(graph, convolution, builder.context.units)
    norm = _norm_after(graph, tail)
    if norm is not None:
        source = tail.result
        # A norm whose readers want only its means needs no second pass at all.
        is_only_averaged = len(source.users) == 1 and all(map(norms.is_plane_mean, norm.users))
        is_cheap = (
            _depth(convolution) * (3 if builder.dot.planes == 2 else 1) <= _CHEAP_DEPTH
            and builder.context.target.has_tensor_cores
        )
        stores = not (is_cheap or is_only_averaged)
        with graph.before(source.next):
            moments = builder.launch(tail, gather="moments", stores=stores)
            if stores:
                graph.replace(source, graph.item(moments, 2))
        norms.replace_norm(graph, norm, moments)
        if stores or is_only_averaged:
            return
        tail = tail_of(graph, convolution, builder.context.units)
    with graph.before(tail.end):
        result = _total(builder, tail) if tail.total else builder.launch(tail)
    graph.replace(tail.end, result)


def _norm_after(graph: Graph, tail: Tail) -> fx.Node | None:
    if tail.pool or tail.total or tail.needs_all_channels:
        return None
    for user in tail.result.users:
        if norms.takes_statistics(user) and user.args[0] is tail.result:
            is_unchanged = not graph.written_storages() & storages(tail.result)
            return user if is_unchanged else None
    return None


def _total(builder: Builder, tail: Tail) -> fx.Node:
    """The kernel sums over space, which leaves a small matrix of samples by channels."""
    graph, total = builder.graph, tail.total
    assert total is not None
    result = builder.launch(tail, gather="sum", stores=False)
    if others := [tail.axes[dim] for dim in total.dims if tail.axes[dim] < 2]:
        result = graph.call(aten.sum.dim_IntList, result, others)
    if total.kind == "mean":
        result = graph.call(aten.div.Tensor, result, value(tail.result).numel() // value(total.result).numel())
    if value(total.result).dtype != torch.float32:
        result = graph.call(aten.to.dtype, result, value(total.result).dtype)
    return graph.call(aten.reshape.default, result, list(value(total.result).shape))
