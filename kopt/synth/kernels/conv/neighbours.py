"""What joins a kernel that reads a convolution's input where it lies: pointwise calls on both sides, then a norm.

The kernel leaves the moments of each of its tiles. A second, tiny one turns these into a scale and a shift, which the
next kernel applies as it reads. So the norm's statistics cost no pass over memory.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import fx

from kopt.synth.codegen.addresses import Tile, strides_over
from kopt.synth.codegen.formulas import CASTS, is_pointwise
from kopt.synth.codegen.pointwise import Chain, epilogue, prologue
from kopt.synth.codegen.uses import Name, Use
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, arguments, is_call, only_user, storages, value
from kopt.synth.graph.specs import TensorSpec
from kopt.synth.kernels.conv import norms
from kopt.synth.kernels.conv.matching import Convolution
from kopt.synth.rewrites.concatenation import layout_for

aten = torch.ops.aten

_LIGHT = (aten.add, aten.addcmul, aten.sub, aten.mul, aten.relu, aten.relu6, aten.hardtanh, aten.clamp, aten.leaky_relu)


@dataclass(frozen=True)
class Neighbours:
    convolution: Convolution
    head: Chain
    tail: Chain
    norm: fx.Node | None = None
    chosen_layout: TensorSpec | None = None

    @property
    def layout(self) -> TensorSpec:
        return self.chosen_layout or layout_for(self.tail.result)

    @property
    def position(self) -> fx.Node:
        """The launch goes before this."""
        return min(self.tail.result.users) if self.norm else self.tail.result

    def use(self) -> Use:
        node = self.convolution.node
        return Use.fusing([*self.head.nodes, node, *self.tail.nodes, *filter(None, [self.norm])], node)

    def bias(self, graph: Graph) -> fx.Node | None:
        """In a shape that broadcasts to the result's."""
        bias, rank = self.convolution.bias, self.convolution.rank
        with graph.before(self.convolution.node):
            return bias and graph.once(graph.call(aten.reshape.default, bias, [-1] + [1] * rank))

    def writer(self, graph: Graph, use: Use, tile: Tile) -> Name:
        """For the bias and the tail."""
        return use.writer("epilogue", self.tail, tile, self.layout.stride, self.bias(graph))

    def substitute(self, graph: Graph, use: Use, partials: Name, context: Context) -> None:
        """Replaces the convolution and these calls with the use, whose output so far is the tail's result."""
        if self.norm is None:
            with graph.before(self.position):
                graph.replace(self.tail.result, use.launch(graph))
            return
        norms.add_factors(use, self.norm, partials, context)
        with graph.before(self.position):
            results = use.launch(graph, mutates=norms.running_statistics(self.norm))
            raw, scale, shift = (graph.item(results, position) for position in range(3))
        graph.replace(self.tail.result, raw)
        with graph.before(self.norm):
            graph.replace(self.norm, norms.applied(graph, self.norm, raw, scale, shift))


def flat_tile(layout: TensorSpec, *passed: str) -> Tile:
    """Channels `c` by `place`s, which count through the batch and every spatial axis."""
    return Tile(layout.shape, {"place": [0, *range(2, len(layout.shape))], "c": [1]}, passed=passed)


def neighbours_of(graph: Graph, convolution: Convolution) -> Neighbours | None:
    """With a batch norm, if that alone reads the result. None if the convolution cannot wait for its last call."""
    node = convolution.node
    tail = epilogue(graph, node)
    norm = only_user(tail.result)
    if norms.is_per_sample(norm) or norm is not norm_after(graph, tail.result, [node, *tail.nodes]):
        norm = None
    end = norm or (tail.result if tail.nodes else node.next)
    if not graph.can_delay(node, end):
        return None
    head = prologue(graph, convolution.input, node)
    only_mixes_channels = set(convolution.kernel) == {1} and value(convolution.weight).shape[1] > 1
    if not graph.can_delay_all(head.nodes, end) or not (only_mixes_channels or _is_light(head)):
        head = Chain(convolution.input)
    return Neighbours(convolution, head, tail, norm)


def with_own_padding(graph: Graph, convolution: Convolution) -> Convolution:
    """Zeros that a call adds around the input, often on one side only, become the convolution's padding."""
    pad = convolution.input
    if not is_call(pad, aten.pad, aten.constant_pad_nd) or not graph.can_delay(pad, graph.output):
        return convolution
    named = arguments(pad)
    amounts = [*named["pad"], *[0] * (2 * convolution.rank - len(named["pad"]))]
    is_spatial = len(amounts) == 2 * convolution.rank and all(isinstance(each, int) and each >= 0 for each in amounts)
    if (
        not is_spatial
        or named.get("mode", "constant") != "constant"
        or named["value"]
        or storages(pad) & graph.written_storages()
    ):
        return convolution
    padding = tuple(own + more for own, more in zip(convolution.padding, amounts[-2::-2], strict=True))
    return replace(convolution, input=pad.args[0], padding=padding)


def norm_after(graph: Graph, source: fx.Node, calls: list[fx.Node]) -> fx.Node | None:
    """A norm of `source` whose statistics can be taken, with these calls, just before anything reads `source`."""
    norm = next((each for each in sorted(source.users) if norms.takes_statistics(each)), None)
    if norm is None or norm.args[0] is not source or storages(source) & graph.written_storages():
        return None
    first = min(source.users)
    is_ready = first is norm or all(each < first and graph.is_weight(each) for each in norms.state_of(norm).values())
    return norm if is_ready and graph.can_delay_all(calls, first) else None


def _is_light(head: Chain) -> bool:
    """Whether doing these calls again for every tap costs less than a pass of their own."""
    shape = value(head.source).shape
    reads_little = not any(any(strides_over(operand, shape)[2:]) for operand in head.operands)
    saves_a_pass = not is_pointwise(head.source)
    return reads_little and saves_a_pass and all(is_call(node, *_LIGHT, *CASTS) for node in head.nodes)
