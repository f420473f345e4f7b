"""A narrow 1x1 convolution after an average pool. It reads each input once, so packing would only add a pass."""

from __future__ import annotations

import math

import torch
from torch import fx

from kopt.records.target import Dot
from kopt.synth.codegen.grids import power_of_two
from kopt.synth.codegen.knobs import Knobs
from kopt.synth.codegen.pointwise import operation_of
from kopt.synth.codegen.uses import Use, fused_name, fusion_summary
from kopt.synth.graph.ir import Graph, value
from kopt.synth.graph.specs import spec_of
from kopt.synth.kernels.conv import direct_kernels as kernels
from kopt.synth.kernels.conv.matching import Convolution
from kopt.synth.kernels.conv.packing import Head, head_reader

aten = torch.ops.aten

_MOST_INPUTS = 64
_MOST_OUTPUTS = 128


def suits(convolution: Convolution, head: Head) -> bool:
    outputs, inputs = value(convolution.weight).shape[:2]
    is_1x1 = {*convolution.kernel, *convolution.stride} == {1} and not any(convolution.padding)
    is_narrow = inputs <= _MOST_INPUTS and outputs <= _MOST_OUTPUTS
    is_dense = not convolution.transposed and value(convolution.node).is_contiguous()
    return is_1x1 and is_narrow and is_dense and max(head.window) > 1


def launch(graph: Graph, convolution: Convolution, head: Head, dot: Dot) -> fx.Node:
    layout, inputs = spec_of(value(convolution.node)), value(convolution.input).shape[1]
    _, outputs, *sizes = layout.shape
    operations = [*head.operations, operation_of(convolution.node)]
    use = Use(fused_name(operations, operations[-1]), fusion_summary(operations))
    out, read = use.output(layout), head_reader(use, head, tuple(map(range, sizes)))
    weight, bias = (
        node if node is None or value(node).is_contiguous() else graph.call(aten.contiguous.default, node)
        for node in (convolution.weight, convolution.bias)
    )
    settings = [{"BLOCK": block, "num_warps": warps} for block, warps in ((64, 4), (32, 4), (128, 8), (128, 4))]
    kernel = use.kernel(
        kernels.pool_and_mix,
        Knobs(settings),
        weight=weight,
        bias=bias,
        area=math.prod(sizes),
        inputs=inputs,
        outputs=outputs,
        read=read,
        FOLD=head.fold,
        PRECISION=dot.precision,
        INDEX=use.index_type(),
        BLOCK_IN=power_of_two(inputs, 16),
        BLOCK_OUT=power_of_two(outputs, 16),
    )
    use.call(kernels.launch_pool_and_mix, kernel=kernel, knobs=kernel.knobs, out=out, area=math.prod(sizes))
    return use.launch(graph)
