"""Turns a batch, group or instance norm into a scale and a shift, which a convolution's kernels can then fuse."""

from __future__ import annotations

import math

import torch
from torch import fx

from kopt.synth.codegen.grids import power_of_two
from kopt.synth.codegen.templates import launcher
from kopt.synth.graph.ir import Graph, arguments, is_call, value
from kopt.synth.graph.launcher import Layout
from kopt.synth.kernels.conv.matching import reduction_of

aten = torch.ops.aten

_MOST_MEMBERS = 8192  # planes that share their statistics
STATE = ("weight", "bias", "running_mean", "running_var")


def state_of(norm: fx.Node) -> dict[str, fx.Node]:
    """The parameters and buffers that this norm has."""
    named = arguments(norm)
    return {name: named[name] for name in STATE if named.get(name) is not None}


def takes_statistics(node: fx.Node) -> bool:
    """Whether `node` is a norm that `replace_norm` can do."""
    if not is_call(node, aten.batch_norm, aten.group_norm, aten.instance_norm):
        return False
    named, tensor = arguments(node), value(node)
    state = value(list(state_of(node).values()))
    if tensor.dim() < 3 or any(each.dtype != torch.float32 or not each.is_contiguous() for each in state):
        return False
    if is_call(node, aten.instance_norm) and (named["running_mean"] is not None or not named["use_input_stats"]):
        return False
    return tensor.dtype == torch.float32 and named.get("training", True) and _members(node) <= _MOST_MEMBERS


def plane_moments(graph: Graph, source: fx.Node) -> fx.Node:
    """Of a contiguous tensor."""
    batch, channels, *sizes = value(source).shape
    places = math.prod(sizes)
    kernel = launcher(
        "plane_moments", batch=batch, channels=channels, places=places, block=power_of_two(places, 16, 2048)
    )
    return graph.launch(kernel, source, returns=[Layout.dense((batch, channels), torch.float32)] * 2)


def replace_norm(graph: Graph, norm: fx.Node, moments: fx.Node) -> None:
    """`moments` gives the mean and the variance of each channel of each sample."""
    named = arguments(norm)
    batch, channels, *sizes = value(norm).shape
    shape = (batch, channels) + (1,) * len(sizes)
    members = _members(norm)
    with graph.before(norm):
        tensors = {"means": graph.item(moments, 0), "variances": graph.item(moments, 1), **state_of(norm)}
        kernel = launcher(
            "norm_affine",
            names=list(tensors),
            pointers=", ".join(tensors),
            across_batch=is_call(norm, aten.batch_norm),
            members=members,
            block=power_of_two(members, 2),
            groups=batch * channels // members,
            channels=channels,
            count=members * math.prod(sizes),
            eps=float(named["eps"]),
            momentum=float(named.get("momentum", 0.0)),
            shape=shape,
        )
        running = [position for position, name in enumerate(tensors) if name.startswith("running")]
        affine = graph.launch(
            kernel, *tensors.values(), returns=[Layout.dense(shape, torch.float32)] * 2, mutates=running
        )
        scale, shift = graph.item(affine, 0), graph.item(affine, 1)

        def apply(source: fx.Node) -> fx.Node:
            return graph.call(aten.addcmul.default, shift, source, scale)

        normalised = apply(norm.args[0])
        plane_means = apply(graph.call(aten.reshape.default, tensors["means"], shape))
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


def _members(norm: fx.Node) -> int:
    batch, channels = value(norm).shape[:2]
    if is_call(norm, aten.batch_norm):
        return batch
    return channels // arguments(norm).get("num_groups", channels)
