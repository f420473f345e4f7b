"""A rough account of launch overhead against device time, to tell where replaying a CUDA graph can pay."""

from __future__ import annotations

import math
import re

import torch
from torch import fx
from torch.utils import _pytree as pytree

from kopt.synth.codegen.assemble import Draft
from kopt.synth.codegen.emit import calls_of
from kopt.synth.graph.ir import Graph, is_call, reads_data, storages, value, written_by
from kopt.synth.kernels.conv.matching import FORWARD, TRANSPOSED

aten = torch.ops.aten

_CONVOLUTION_FLOPS = 3e14
_MATMUL_FLOPS = 1.5e14
_LAUNCH_S = 15e-6
_BYTES_PER_S = 2.5e12
_FUSED_SHARE = 0.5  # of the traffic of separate calls, that which is left after fusion
_LAUNCHES_NOTHING = re.compile(r"^del |^before_writing|torch\.empty|as_strided\([^=]*$|= _view\(|^\w+ = \w+(\[\d+\])?$")


def device_calls(graph: Graph) -> list[fx.Node]:
    """The calls that run on the device each time: not views, and not what is prepared from weights."""

    def is_view(node: fx.Node) -> bool:
        read = {key for argument in node.all_input_nodes for key in storages(argument)}
        return storages(node) <= read and not written_by(node)

    return [node for node in calls_of(graph) if node.op == "call_function" and not is_view(node)]


def ways_to_launch(draft: Draft, arithmetic_s: float) -> list[bool]:
    """Whether to replay, for each form of the draft that is worth judging; the likelier winner first."""
    graph = draft.emitter.graph
    if not _can_replay(graph):
        return [False]
    if any(re.search(r"(torch\.|library_)(gru|lstm|rnn_)|aten\.rnn_", line) for line in draft.lines):
        return [True, False]  # the library launches kernels for every step
    calls = device_calls(graph)
    launchers = sum(node.target.launcher.kernels for node in graph.launches() if node in calls)
    launches = max(launchers, sum(not _LAUNCHES_NOTHING.search(line) for line in draft.lines))
    host_s = launches * _LAUNCH_S
    device_s = arithmetic_s + _FUSED_SHARE * sum(_bytes([node, *node.all_input_nodes]) for node in calls) / _BYTES_PER_S
    copied = [node for node in graph.nodes if node.meta.get("kind") == "input"] + graph.output.all_input_nodes
    copies_s = 2 * _bytes(copied) / _BYTES_PER_S
    if launches < 2 or host_s < copies_s or host_s < 0.15 * device_s:
        return [False]
    return [True, False] if launches > 3 and host_s > 0.3 * device_s + 2 * copies_s else [False, True]


def arithmetic_s(graph: Graph) -> float:
    """The least time that a fast GPU needs for the graph's matmuls and convolutions."""
    total = 0.0
    for node in graph.find(*FORWARD, *TRANSPOSED):
        spread_over = node.args[0] if is_call(node, *TRANSPOSED) else node
        total += 2 * value(spread_over).numel() * math.prod(value(node.args[1]).shape[1:]) / _CONVOLUTION_FLOPS
    for node in graph.find(aten.linear, aten.matmul, aten.mm, aten.bmm):
        total += 2 * value(node).numel() * value(node.args[0]).shape[-1] / _MATMUL_FLOPS
    return total


def _can_replay(graph: Graph) -> bool:
    """Whether it leaves nothing for the host to do."""
    on_gpu = all(tensor.is_cuda for tensor in _tensors(graph.nodes))
    return graph.device.type == "cuda" and on_gpu and not any(map(reads_data, graph.nodes))


def _tensors(nodes: list[fx.Node]) -> list[torch.Tensor]:
    return [leaf for node in nodes for leaf in pytree.tree_leaves(node.meta.get("val")) if torch.is_tensor(leaf)]


def _bytes(nodes: list[fx.Node]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in _tensors(nodes))
