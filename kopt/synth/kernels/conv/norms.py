"""Turns a batch, group or instance norm into a scale and a shift, which other kernels can then fuse.

The statistics come from the kernel that computes the norm's input, for each of its tiles or for each whole plane.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx

from kopt.synth.codegen.formulas import FLOATS
from kopt.synth.codegen.grids import launch_programs, power_of_two
from kopt.synth.codegen.knobs import ONLY_WARPS, Knobs
from kopt.synth.codegen.pointwise import operation_of
from kopt.synth.codegen.uses import Name, Use
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, arguments, is_call, value
from kopt.synth.graph.specs import dense_spec
from kopt.synth.kernels.conv import norm_kernels as kernels
from kopt.synth.kernels.conv.matching import reduction_of

aten = torch.ops.aten

NORMS = (aten.batch_norm, aten.group_norm, aten.instance_norm)
_MOST_MEMBERS = 8192  # planes that share their statistics
_STATE = ("weight", "bias", "running_mean", "running_var")


def state_of(norm: fx.Node) -> dict[str, fx.Node]:
    """The parameters and buffers that this norm has."""
    named = arguments(norm)
    return {name: named[name] for name in _STATE if named.get(name) is not None}


def takes_statistics(node: fx.Node) -> bool:
    """Whether `node` is a norm that this module can do."""
    if not is_call(node, *NORMS):
        return False
    named, tensor = arguments(node), value(node)
    state = value(list(state_of(node).values()))
    if tensor.dim() < 3 or any(each.dtype not in FLOATS or not each.is_contiguous() for each in state):
        return False
    if is_call(node, aten.instance_norm) and (named["running_mean"] is not None or not named["use_input_stats"]):
        return False
    is_real = tensor.dtype in FLOATS and tensor.numel() > 0
    return is_real and named.get("training", True) and _members(node) <= _MOST_MEMBERS


def is_per_sample(norm: fx.Node | None) -> bool:
    return norm is not None and not is_call(norm, aten.batch_norm)


def add_factors(use: Use, norm: fx.Node, partials: Name, context: Context) -> None:
    """Gives the use two more outputs, the norm's scale and shift. Its tiles keep to one sample if the norm does."""
    named, (batch, channels, *sizes) = arguments(norm), value(norm).shape
    samples, members = (batch, _members(norm)) if is_per_sample(norm) else (1, 1)
    factor = dense_spec((samples, channels) + (1,) * len(sizes), torch.float32)
    use.call(
        kernels.launch_norm_factors,
        partials=partials,
        scales=use.output(factor, "scales"),
        shifts=use.output(factor, "shifts"),
        state={f"norm_{name}": named.get(name) for name in _STATE},
        members=members,
        count=_members(norm) * math.prod(sizes),
        momentum=float(named.get("momentum", 0.0)),
        eps=float(named["eps"]),
        overlaps=context.target.has_dependent_launch,
    )


def running_statistics(norm: fx.Node) -> list[fx.Node]:
    return [node for name, node in state_of(norm).items() if name.startswith("running")]


def applied(graph: Graph, norm: fx.Node, source: fx.Node, scale: fx.Node, shift: fx.Node) -> fx.Node:
    result = graph.call(aten.add.Tensor, graph.call(aten.mul.Tensor, source, scale), shift)
    return result if value(norm).dtype == torch.float32 else graph.call(aten.to.dtype, result, value(norm).dtype)


def plane_moments(graph: Graph, source: fx.Node) -> fx.Node:
    """Of a contiguous tensor."""
    batch, channels, *sizes = value(source).shape
    use = Use("moments_of_planes", "Takes the mean and the variance of each channel of each sample.")
    results = [use.output(dense_spec((batch, channels), torch.float32), name) for name in ("means", "variances")]
    block = power_of_two(math.prod(sizes), 16, 2048)
    knobs = Knobs([{"BLOCK": block, "num_warps": 4}], {"BLOCK": (block // 2, block * 2), "num_warps": (2, 8)})
    kernel = use.kernel(kernels.plane_moments, knobs, area=math.prod(sizes))
    tensors = {"x": source, "means": results[0], "variances": results[1]}
    use.call(launch_programs, kernel=kernel, knobs=kernel.knobs, programs=batch * channels, tensors=tensors)
    return use.launch(graph)


def replace_norm(graph: Graph, norm: fx.Node, moments: fx.Node) -> None:
    """`moments` gives the mean and the variance of each channel of each sample."""
    batch, channels, *sizes = value(norm).shape
    shape = (batch, channels) + (1,) * len(sizes)
    with graph.before(norm):
        means = graph.item(moments, 0)
        factors = _plane_factors(graph, norm, means, graph.item(moments, 1), shape)
        scale, shift = graph.item(factors, 0), graph.item(factors, 1)
        normalised = applied(graph, norm, norm.args[0], scale, shift)
        plane_means = applied(graph, norm, graph.call(aten.reshape.default, means, shape), scale, shift)
    averages = [reduction_of(user) for user in norm.users if is_plane_mean(user)]
    graph.replace(norm, normalised)
    for average in filter(None, averages):
        with graph.before(average.result):
            graph.replace(average.result, graph.call(aten.mean.dim, plane_means, list(average.dims), average.keepdim))
    graph.remove(normalised, plane_means)


def is_plane_mean(node: fx.Node) -> bool:
    """Whether `node` averages over at least every spatial axis."""
    reduction = reduction_of(node)
    if reduction is None or reduction.kind != "mean":
        return False
    return set(range(2, value(node.args[0]).dim())) <= set(reduction.dims)


def _plane_factors(graph: Graph, norm: fx.Node, means: fx.Node, variances: fx.Node, shape: tuple[int, ...]) -> fx.Node:
    named, members, (batch, channels, *sizes) = arguments(norm), _members(norm), value(norm).shape
    use = Use(f"{operation_of(norm)}_factors", "Turns the moments of each plane into the norm's scale and shift.")
    tensors: dict[str, Any] = {"means": means, "variances": variances}
    tensors |= {name: use.output(dense_spec(shape, torch.float32), name) for name in ("scales", "shifts")}
    kernel = use.kernel(
        kernels.plane_factors,
        ONLY_WARPS,
        **{name: named.get(name) for name in _STATE},
        channels=channels,
        members=members,
        count=members * math.prod(sizes),
        momentum=float(named.get("momentum", 0.0)),
        eps=float(named["eps"]),
        ACROSS_BATCH=not is_per_sample(norm),
        BLOCK=power_of_two(members, 2),
    )
    programs = batch * (channels // members) if is_per_sample(norm) else channels
    use.call(launch_programs, kernel=kernel, knobs=kernel.knobs, programs=programs, tensors=tensors)
    return use.launch(graph, mutates=running_statistics(norm))


def _members(norm: fx.Node) -> int:
    batch, channels = value(norm).shape[:2]
    if is_call(norm, aten.batch_norm):
        return batch
    return channels // arguments(norm).get("num_groups", channels)
