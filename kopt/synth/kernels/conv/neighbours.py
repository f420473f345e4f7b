"""What joins a kernel that reads a convolution's input where it lies: pointwise calls on both sides, then a batch norm.

The kernel leaves the moments of each of its tiles. A second, tiny one turns these into a scale and a shift, which the
next kernel applies as it reads. So the norm costs no pass over memory.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from kopt.synth.codegen.addresses import strides_over
from kopt.synth.codegen.formulas import is_pointwise
from kopt.synth.codegen.pointwise import Chain, epilogue, prologue
from kopt.synth.codegen.templates import launcher, render
from kopt.synth.graph.ir import Graph, arguments, is_call, only_user, value
from kopt.synth.graph.launcher import Layout
from kopt.synth.kernels.conv.matching import Convolution
from kopt.synth.kernels.conv.norms import STATE, state_of, takes_statistics
from kopt.synth.rewrites.concatenation import layout_for

aten = torch.ops.aten

_LIGHT = (aten.add, aten.addcmul, aten.sub, aten.mul, aten.relu, aten.relu6, aten.hardtanh, aten.clamp, aten.leaky_relu)


@dataclass(frozen=True)
class Neighbours:
    head: Chain
    tail: Chain
    norm: fx.Node | None

    @property
    def layout(self) -> Layout:
        return layout_for(self.tail.result)

    def substitute(self, graph: Graph, template: str, tensors: list[fx.Node], shared: list[str], **fields: Any) -> None:
        """Replace the convolution and these calls with a launcher whose template uses `batch_moments`."""
        if self.norm is None:
            kernel = launcher(template, shared=shared, norm=None, layout=self.layout, **fields)
            with graph.before(self.tail.result):
                graph.replace(self.tail.result, graph.launch(kernel, *tensors, returns=self.layout))
            return
        named, state = arguments(self.norm), state_of(self.norm)
        norm = {
            "parameters": "".join(f", norm_{name}" for name in state),
            "arguments": ", ".join(f"norm_{name}" if name in state else "None" for name in STATE),
            "momentum": float(named["momentum"]),
            "eps": float(named["eps"]),
        }
        helpers = render("batch_affine")
        shared = [*shared, helpers]
        kernel = launcher(template, shared=shared, norm=norm, layout=self.layout, **fields)
        factor = Layout.dense((1, self.layout.shape[1]) + (1,) * (len(self.layout.shape) - 2), torch.float32)
        running = [len(tensors) + position for position, name in enumerate(state) if name.startswith("running")]
        with graph.before(self.norm):
            results = graph.launch(
                kernel, *tensors, *state.values(), returns=[self.layout, factor, factor], mutates=running
            )
            raw, scale, shift = (graph.item(results, position) for position in range(3))
            graph.replace(self.norm, graph.call(aten.addcmul.default, shift, raw, scale))


def neighbours_of(graph: Graph, convolution: Convolution) -> Neighbours | None:
    """None if the convolution cannot wait until its last pointwise call."""
    node = convolution.node
    tail = epilogue(graph, node)
    norm = only_user(tail.result)
    if not _is_batch_norm_of(norm, tail.result) or not graph.can_delay_all([node, *tail.nodes], norm):
        norm = None
    end = norm or (tail.result if tail.nodes else node.next)
    if not graph.can_delay(node, end):
        return None
    head = prologue(graph, convolution.input, node)
    only_mixes_channels = set(convolution.kernel) == {1} and value(convolution.weight).shape[1] > 1
    if not graph.can_delay_all(head.nodes, end) or not (only_mixes_channels or _is_light(head)):
        head = Chain(convolution.input)
    return Neighbours(head, tail, norm)


def _is_batch_norm_of(norm: fx.Node | None, source: fx.Node) -> bool:
    return norm is not None and is_call(norm, aten.batch_norm) and norm.args[0] is source and takes_statistics(norm)


def _is_light(head: Chain) -> bool:
    """Whether doing these calls again for every tap costs less than a pass of their own."""
    shape = value(head.source).shape
    reads_little = not any(any(strides_over(operand, shape)[2:]) for operand in head.operands)
    saves_a_pass = not is_pointwise(head.source)
    return reads_little and saves_a_pass and all(is_call(node, *_LIGHT) for node in head.nodes)
