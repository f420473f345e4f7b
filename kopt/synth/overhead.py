"""A rough account of launch overhead against device time, to tell where replaying a CUDA graph can pay."""

from __future__ import annotations

import math
import re

import torch
from torch import fx

from kopt.synth.codegen.emit import calls_of
from kopt.synth.graph.ir import Graph, is_call, is_view, reads_data, value
from kopt.synth.graph.launcher import Launch
from kopt.synth.graph.shapes import ATTENTIONS, CONVOLUTIONS, MATMULS, RECURRENT, is_onednn_call, leaves_of
from kopt.synth.graph.sizes import depends_on_data, typical

aten = torch.ops.aten

_CONVOLUTION_FLOPS = 3e14
_MATMUL_FLOPS = 1.5e14
_HALF_MATMUL_FLOPS = 6e14
LAUNCH_S = 15e-6
_FEW_LAUNCHES = 4
_LONG_S = 2e-3  # of a call in which the device's wait for the first launch no longer counts
_BYTES_PER_S = 2.5e12
_FUSED_SHARE = 0.5  # of the traffic of separate calls, that which is left after fusion


def device_calls(graph: Graph) -> list[fx.Node]:
    """The calls that run on the device each time: not views, and not what is prepared from weights."""
    return [node for node in calls_of(graph) if node.op == "call_function" and not is_view(node)]


def is_library_call(node: fx.Node) -> bool:
    """Whether Inductor leaves it to a library too."""
    return is_onednn_call(node) or is_call(node, *MATMULS, *CONVOLUTIONS, *ATTENTIONS, *RECURRENT)


def ways_to_launch(graph: Graph, arithmetic_s: float, lifted_launches: int | None = None) -> list[bool]:
    """Whether to replay, for each form of a seed that is worth judging; the likelier winner first.

    Where Inductor has fused the graph's other calls, `lifted_launches` counts those of its kernels.
    """
    calls = device_calls(graph)
    if not _can_replay(graph, calls):
        return [False]
    if any(is_call(node, *RECURRENT) for node in calls):
        return [True, False]  # the library launches kernels for every step
    launches, device_s = costs_of(graph, arithmetic_s, lifted_launches)
    host_s = launches * LAUNCH_S
    copies_s = 2 * _bytes(graph.output.all_input_nodes) / _BYTES_PER_S
    if 0 < launches <= _FEW_LAUNCHES and all(map(_can_tape, calls)) and device_s < _LONG_S:
        return [False, True] if launches > 1 else [False]  # a tape starts soonest, and copies nothing
    if launches < 2:  # one replay and a small copy may still cost the host less than Triton's launch
        return [False, True] if launches and max(device_s, copies_s) < LAUNCH_S else [False]
    if launches > 2 and device_s < _LONG_S and 3 * copies_s < LAUNCH_S:
        return [True, False]  # the first kernel starts sooner, and little is copied
    if host_s < copies_s or host_s < 0.15 * device_s:
        starts_sooner = device_s < _LONG_S and copies_s < LAUNCH_S
        return [False, True] if graph.sizes.free or starts_sooner else [False]  # smaller calls may gain too
    return [True, False] if launches > 3 and host_s > 0.3 * device_s + 2 * copies_s else [False, True]


def costs_of(graph: Graph, arithmetic_s: float, lifted_launches: int | None = None) -> tuple[int, float]:
    """A call's launches, and its seconds on the device."""
    calls = device_calls(graph)
    own = [max(node.target.launcher.kernels, 1) for node in calls if isinstance(node.target, Launch)]
    others = len(calls) - len(own) if lifted_launches is None else lifted_launches + sum(map(is_library_call, calls))
    traffic = sum(_bytes([node, *node.all_input_nodes]) for node in calls)
    return sum(own) + others, arithmetic_s + _FUSED_SHARE * traffic / _BYTES_PER_S


def arithmetic_s(graph: Graph) -> float:
    """The least time that a fast GPU needs for the matmuls and convolutions of a typical call."""
    total = 0.0
    for node in graph.find(*CONVOLUTIONS):
        source, weight, result = value([*node.args[:2], node])
        spread_over = result if result.dim() > 1 and result.shape[1] == weight.shape[0] else source
        total += 2 * typical(spread_over.numel() * math.prod(weight.shape[1:])) / _CONVOLUTION_FLOPS
    for node in graph.find(*MATMULS):
        left = value(node.args[1] if is_call(node, aten.addmm, aten.baddbmm) else node.args[0])
        if not depends_on_data(left.numel()):  # such as one expert's rows, whose bound is all the tokens
            rate = _HALF_MATMUL_FLOPS if left.itemsize == 2 else _MATMUL_FLOPS
            total += 2 * typical(value(node).numel() * left.shape[-1]) / rate
    return total


def _can_tape(call: fx.Node) -> bool:
    """A guess, by whether its launcher makes descriptors or fills a buffer."""
    if not isinstance(call.target, Launch):
        return False
    text = "".join((call.target.launcher.source, *call.target.launcher.shared))
    return "Descriptor" not in text and not re.search(r"\btorch\.(?!empty)\w+\(|\.(new_(?!empty)\w+|\w+_)\(", text)


def _can_replay(graph: Graph, calls: list[fx.Node]) -> bool:
    """Whether it leaves nothing for the host to do."""
    nodes = [*calls, *(each for node in (*calls, graph.output) for each in node.all_input_nodes)]
    # Attention also returns the state of its dropout, on the host, which nothing reads.
    tensors = _tensors([node for node in nodes if not is_call(node, *ATTENTIONS)])
    is_on_gpu = graph.device.type == "cuda" and all(tensor.device.type == "cuda" for tensor in tensors)
    return is_on_gpu and not any(map(reads_data, calls))


def _tensors(nodes: list[fx.Node]) -> list[torch.Tensor]:
    return [leaf for leaf in leaves_of(value(nodes)) if torch.is_tensor(leaf)]


def _bytes(nodes: list[fx.Node]) -> int:
    return sum(typical(tensor.numel()) * tensor.element_size() for tensor in _tensors(nodes))
