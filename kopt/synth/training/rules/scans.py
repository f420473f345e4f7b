"""A loop over time as one kernel in each direction. The forward one also stores the state before each step."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import reduce

import torch
from torch import fx

from kopt.synth.codegen.grids import power_of_two
from kopt.synth.codegen.uses import Use
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, value
from kopt.synth.graph.sizes import is_fixed
from kopt.synth.kernels.scan import recipe
from kopt.synth.kernels.scan.emit import MOST_HELD, Roles, launch_scan
from kopt.synth.kernels.scan.step import TIME, Kind, Scan
from kopt.synth.training.derived import Derived
from kopt.synth.training.forward import with_gradient
from kopt.synth.training.rules.adjoint import Adjoint, Gradient, dense_output

aten = torch.ops.aten

_BLOCK_ELEMENTS = 512  # of a state, in a program that sums over its channels too
_LEAST_BLOCK = 16


def rewrite(graph: Graph, context: Context) -> None:
    recipe.rewrite(graph, context, _both_directions)


def _both_directions(graph: Graph, scan: Scan, roles: Roles, use: Use, context: Context) -> list[fx.Node]:
    trained = with_gradient(graph)
    loads = [each for each in scan.values if each.kind is Kind.LOAD]
    if not any(each.tensor in trained for each in loads):
        return launch_scan(graph, scan, roles, use, context)
    derived = Derived(graph, "scan")
    inner, tensors = derived.graph, {each.tensor: derived.take(each.tensor) for each in loads if each.tensor}
    scan = scan.mapped(lambda each: replace(each, tensor=tensors[each.tensor]) if each.tensor else each)

    order = [*roles.outer, TIME, *roles.channel, *roles.inner]
    kept = [dense_output(each.before, [x for x in order if x in each.before.axes], scan.sizes) for each in scan.states]
    results = launch_scan(inner, replace(scan, outputs=(*scan.outputs, *kept)), roles, use, context)
    outputs, states = results[: len(scan.outputs)], results[len(scan.outputs) :]
    cotangents = derived.returns(*outputs)

    saved = {each.value: (node, each.access) for each, node in zip(kept, states, strict=True)}
    wanted = {tensors[each] for each in tensors if each in trained}
    adjoint = Adjoint(scan, roles, _block(scan, roles), saved, cotangents, wanted)
    backward = Use("fused_scan_backward", "The gradients of a loop over time, from its last step to its first.")
    parts = launch_scan(inner, adjoint.scan, adjoint.roles, backward, context) if adjoint.gradients else []
    terms: dict[fx.Node, list[fx.Node]] = {}
    for gradient, part in zip(adjoint.gradients, parts, strict=True):
        assert gradient.load.tensor is not None
        terms.setdefault(gradient.load.tensor, []).append(_in_place(inner, gradient, part, scan))
    totals = {tensor: reduce(lambda a, b: inner.call(aten.add.Tensor, a, b), each) for tensor, each in terms.items()}
    return derived.call({key: inner.call(aten.to.dtype, each, value(key).dtype) for key, each in totals.items()})


def _block(scan: Scan, roles: Roles) -> int | None:
    """How many channels a program sums over, for the gradients of what the channels share. None if it need not."""
    channels, inner = (math.prod(scan.sizes[axis] for axis in axes) for axes in (roles.channel, roles.inner))
    is_shared = any(TIME in each.axes and each.axes.isdisjoint(roles.channel) for each in scan.values)
    if roles.is_whole or not (roles.channel and roles.inner and is_fixed(channels) and is_shared):
        return None
    most = min(max(_LEAST_BLOCK, _BLOCK_ELEMENTS // power_of_two(inner)), MOST_HELD // power_of_two(inner))
    return max(each for each in range(1, most + 1) if channels % each == 0)


def _in_place(graph: Graph, gradient: Gradient, parts: fx.Node, scan: Scan) -> fx.Node:
    """From the kernel's result to the shape of the tensor that was loaded."""
    load = gradient.load
    if gradient.parts:
        parts = graph.call(aten.sum.dim_IntList, parts, list(range(gradient.parts)))
    result = graph.call(aten.reshape.default, parts, [scan.sizes[axis] for axis in load.access.order])
    if TIME in load.access.order:
        dim, steps, (first, change, length) = load.access.order.index(TIME), scan.sizes[TIME], load.access.time
        if change < 0:
            result, first = graph.call(aten.flip.default, result, [dim]), first - steps + 1
        if length != steps:
            untouched = [0, 0] * (len(load.access.order) - 1 - dim)
            result = graph.call(aten.constant_pad_nd.default, result, [*untouched, first, length - steps - first])
    return graph.call(aten.reshape.default, result, list(value(load.tensor).shape))
