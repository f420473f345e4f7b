"""Chooses the calls that run together with a reduction, and states their results as stores."""

from __future__ import annotations

import builtins
import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from kopt.synth.codegen import activations
from kopt.synth.codegen.formulas import FLOATS, TYPES, is_pointwise
from kopt.synth.codegen.opcodes import X, Y
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, arguments, is_call, storages, value, written_by
from kopt.synth.graph.specs import TensorSpec, allocate, dtype_of, spec_of
from kopt.synth.kernels.conv.matching import FORWARD, TRANSPOSED
from kopt.synth.kernels.reduction import combiners, losses, lowering  # noqa: F401  (importing `losses` adds its rules)
from kopt.synth.kernels.reduction.expressions import Buffer, Unsupported
from kopt.synth.kernels.reduction.fields import Field, address_of, combine
from kopt.synth.kernels.reduction.tiling import Store
from kopt.synth.rewrites.concatenation import layout_for
from kopt.synth.rewrites.layout import returned

aten = torch.ops.aten

_MOST_CALLS = 64
_KERNELS_OWN = {*dir(builtins), "out", "tile", "part", "row", "step", "steps", "share", "grid", "torch", "options"}
_KERNELS_OWN |= {
    "member",
    "members",
    "patience",
    "mailboxes",
    "threads",
    "teams",
    "whole",
    "stat",
    "partial",
    "scanned",
}


@dataclass
class Region:
    nodes: list[fx.Node]  # in the graph's order; the launch goes where the last one is
    device: torch.device
    is_gpu: bool
    inputs: dict[fx.Node, Buffer] = field(default_factory=dict)
    outputs: dict[fx.Node, Store] = field(default_factory=dict)
    layouts: dict[Buffer, TensorSpec] = field(default_factory=dict)  # of the outputs
    biased: list[fx.Node] = field(default_factory=list)  # convolutions whose bias the region adds


class _Refused(Exception):
    def __init__(self, node: fx.Node) -> None:
        self.node = node


def is_anchor(node: fx.Node) -> bool:
    if not is_call(node, *lowering.ANCHORS):
        return False
    # With fixed statistics a norm is only pointwise: it joins a region, but does not start one.
    named = arguments(node)
    return bool(named.get("training", named.get("use_input_stats", True)))


def region_around(graph: Graph, anchor: fx.Node, context: Context) -> Region | None:
    barred: set[fx.Node] = set()
    while anchor not in barred and _can_join(anchor, graph):
        nodes = _grown(graph, anchor, barred)
        try:
            return _lowered(nodes, graph.device, context)
        except _Refused as refusal:
            # What feeds a call may be what spoils it; the anchor is the last thing to give up.
            feeders = set(anchor.all_input_nodes) & set(nodes) if refusal.node is anchor else set()
            barred |= feeders or {refusal.node}
    return None


def _layout_for(node: fx.Node, context: Context) -> TensorSpec:
    """The node's own layout, or a dense one if it is a view with gaps or repeats."""
    tensor = value(node)
    if layout_for(node) != spec_of(tensor):
        return layout_for(node)
    if layout := returned(node, context):
        return layout
    return spec_of(torch.empty_like(allocate(spec_of(tensor), torch.device("meta"))))


def _can_join(node: fx.Node, graph: Graph) -> bool:
    if lowering.rule_for(node) is None or node.meta.get("once"):
        return False
    results = value(node) if isinstance(value(node), tuple | list) else [value(node)]
    read = [value(each) for each in node.all_input_nodes]
    if is_call(node, *lowering.ANCHORS) and results[0].dtype not in FLOATS:
        return False
    tensors = [each for each in (*results, *read) if isinstance(each, torch.Tensor)]
    is_plain = all(each.dtype in TYPES and each.numel() for each in tensors)
    is_here = all(each.device.type == graph.device.type for each in results)
    return is_plain and is_here and results[0].dtype in (*FLOATS, torch.bool)


def _grown(graph: Graph, anchor: fx.Node, barred: set[fx.Node]) -> list[fx.Node]:
    order = graph.nodes
    position = {node: index for index, node in enumerate(order)}
    written = graph.written_storages()

    def may_join(node: fx.Node) -> bool:
        return node not in barred and _can_join(node, graph) and not storages(node) & written

    members, last = {anchor}, anchor
    for node in order[position[anchor] + 1 :]:
        is_reader = not members.isdisjoint(node.all_input_nodes)
        if len(members) >= _MOST_CALLS or (is_reader and not may_join(node)):
            break
        touched = {key for each in members for changed in written_by(each) for key in storages(changed)}
        if any(storages(each) & touched for each in node.all_input_nodes):
            break
        if is_reader:
            if not graph.can_delay_all(members, node):
                break
            members.add(node)
            last = node
    for node in reversed(order[: position[last]]):
        outside = [user for user in node.users if user not in members]
        if node in members or len(outside) == len(node.users) or len(members) >= 2 * _MOST_CALLS:
            continue
        # A residual sum that is needed again later is written out on the way.
        can_write = _pointwise_like(node, anchor) and all(position[user] > position[last] for user in outside)
        if (not outside or can_write) and may_join(node) and not written_by(node) and graph.can_delay(node, last):
            members.add(node)
    return sorted(members, key=position.__getitem__)


def _pointwise_like(node: fx.Node, anchor: fx.Node) -> bool:
    return is_pointwise(node) and value(node).shape == value(anchor.args[0]).shape


def _lowered(nodes: list[fx.Node], device: torch.device, context: Context) -> Region:
    region = Region(nodes, device, context.target.is_gpu)
    fields: dict[fx.Node, Any] = {}

    def field_of(node: fx.Node) -> Any:
        if node not in fields:
            fields[node] = _read(region, node)
        return fields[node]

    for node in nodes:
        try:
            fields[node] = lowering.lower(node, field_of)
        except Unsupported as error:
            raise _Refused(node) from error
    for node in nodes:
        if node.users and all(user in nodes for user in node.users):
            continue
        if not isinstance(fields[node], Field) or value(node).dtype not in FLOATS:
            raise _Refused(node)
        layout = _layout_for(node, context)
        buffer = Buffer(f"out{len(region.outputs) or ''}", dtype_of(layout))
        region.layouts[buffer] = layout
        region.outputs[node] = Store(buffer, address_of(fields[node].dims, layout.stride), fields[node].expr)
    return region


def _read(region: Region, node: fx.Node) -> Field:
    tensor = value(node)
    if not isinstance(tensor, torch.Tensor) or tensor.device.type != region.device.type:
        raise Unsupported("an argument that is not a tensor on the device")
    if node not in region.inputs:
        region.inputs[node] = Buffer(_name_for(node, region), tensor.dtype)
    stored = Field.stored(region.inputs[node], tensor.shape, tensor.stride())
    # On a GPU the library adds a convolution's bias in a pass of its own.
    if (
        region.is_gpu
        and is_call(node, *FORWARD, *TRANSPOSED, aten.convolution)
        and all(user in region.nodes for user in node.users)
    ):
        named = arguments(node)
        if named["bias"] is not None and node not in region.biased:
            region.biased.append(node)
            bias = _read(region, named["bias"])
            return combine(X + Y, stored, bias.reshape([*bias.shape, *[1] * (value(named["weight"]).dim() - 2)]))
    return stored


def _name_for(node: fx.Node, region: Region) -> str:
    """A name that says what the tensor is but not which layer it is from, so that equal layers share a kernel."""
    stem = node.meta.get("source", "").rpartition(".")[2]
    stem = stem if stem in ("weight", "bias", "running_mean", "running_var") else "x"
    is_last = all(user.op == "output" or user in region.nodes for each in region.nodes for user in each.users)
    if is_last and node.meta.get("kind") == "input" and _is_plain_name(node.name):
        stem = node.name
    taken = {buffer.name for buffer in region.inputs.values()}
    return next(name for name in (f"{stem}{n or ''}" for n in range(len(taken) + 1)) if name not in taken)


def _is_plain_name(name: str) -> bool:
    """Whether a kernel can give an argument this name without hiding one of its own."""
    is_helper = name in vars(activations) or name in vars(combiners)
    return bool(re.fullmatch("[a-z]{3,}", name)) and name not in _KERNELS_OWN and not is_helper
