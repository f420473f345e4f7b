"""Replaces a region with the kernels that compute it."""

from __future__ import annotations

from dataclasses import replace

from torch import fx

from kopt.synth.codegen.pointwise import operation_of
from kopt.synth.codegen.uses import fused_name, fusion_summary
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, arguments, written_by
from kopt.synth.kernels.reduction.expressions import Unsupported
from kopt.synth.kernels.reduction.launching import launcher_for
from kopt.synth.kernels.reduction.lowering import does_arithmetic
from kopt.synth.kernels.reduction.regions import Region
from kopt.synth.kernels.reduction.schedule import Limits, schedule
from kopt.synth.kernels.reduction.tiling import Kernel

_CPU_TILE = 64


def fuse(graph: Graph, region: Region, anchor: fx.Node, context: Context) -> None:
    """Leaves the graph as it is if the region has no schedule."""
    try:
        kernels, limits = _scheduled(region, context)
    except Unsupported:
        return
    _substitute(graph, region, kernels, limits, anchor)


def _scheduled(region: Region, context: Context) -> tuple[list[Kernel], Limits]:
    stores = list(region.outputs.values())
    is_gpu = context.target.is_gpu
    limits = Limits(
        is_gpu,
        context.units,
        teams=is_gpu and context.target.is_supported,
        overlaps=context.target.has_dependent_launch,
    )
    kernels = schedule(stores, limits)
    if teams := [kernel for kernel in kernels if kernel.team]:
        # An exchange costs microseconds, which only the largest tiles repay, and only if another team fills the wait.
        options = ("teams", "two passes")[
            :: 1
            if all(each.tile == limits.largest_tile and each.blocks("long") <= context.units for each in teams)
            else -1
        ]
        if context.choose("long rows", options) != "teams":
            limits = replace(limits, teams=False)
            kernels = schedule(stores, limits)
    # A CPU pays for every masked lane of a padded row, and little for reading a row again.
    rows = [dim for kernel in kernels for dim in kernel.having("whole") if dim.block > max(dim.size, _CPU_TILE)]
    if not is_gpu and rows:
        is_wasteful = any(dim.block > 1.2 * dim.size for dim in rows)
        if context.choose("padded rows", ("looped", "whole") if is_wasteful else ("whole", "looped")) == "looped":
            limits = replace(limits, largest_tile=_CPU_TILE)
            kernels = schedule(stores, limits)
    return kernels, limits


def _substitute(graph: Graph, region: Region, kernels: list[Kernel], limits: Limits, anchor: fx.Node) -> None:
    operations = [operation_of(node) for node in region.nodes if does_arithmetic(node) or node is anchor]
    name = fused_name(operations, operation_of(anchor))
    launcher = launcher_for(
        name, fusion_summary(operations), kernels, list(region.inputs.values()), region.layouts, limits
    )
    changed = {each for node in region.nodes for each in written_by(node)}
    mutates = [position for position, node in enumerate(region.inputs) if node in changed]
    layouts = list(region.layouts.values())
    with graph.before(region.nodes[-1]):
        launch = graph.launch(launcher, *region.inputs, returns=layouts if layouts[1:] else layouts[0], mutates=mutates)
        results = [graph.item(launch, position) for position in range(len(layouts))] if layouts[1:] else [launch]
    for old, new in zip(region.outputs, results, strict=True):
        old.replace_all_uses_with(new, delete_user_cb=lambda user: user not in region.nodes)
    graph.remove(*region.nodes)
    for convolution in region.biased:
        _drop_bias(convolution)


def _drop_bias(convolution: fx.Node) -> None:
    if "bias" in convolution.kwargs:
        convolution.update_kwarg("bias", None)
    else:
        convolution.update_arg(list(arguments(convolution)).index("bias"), None)
