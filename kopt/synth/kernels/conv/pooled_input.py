"""A narrow 1x1 convolution after an average pool. It reads each input once, so packing would only add a pass."""

from __future__ import annotations

import math

import torch
from torch import fx

from kopt.synth.codegen.grids import power_of_two
from kopt.synth.codegen.templates import knob_tables, launcher, pointers_for, widening
from kopt.synth.graph.ir import Graph, value
from kopt.synth.graph.launcher import Layout
from kopt.synth.kernels.conv.matching import Convolution
from kopt.synth.kernels.conv.packing import Head, head_fields

aten = torch.ops.aten

_PRECISIONS = ("ieee", "tf32", "tf32x3")  # as exact as this many planes
_MOST_INPUTS = 64
_MOST_OUTPUTS = 128


def suits(convolution: Convolution, head: Head) -> bool:
    outputs, inputs = value(convolution.weight).shape[:2]
    is_1x1 = {*convolution.kernel, *convolution.stride} == {1} and not any(convolution.padding)
    is_narrow = inputs <= _MOST_INPUTS and outputs <= _MOST_OUTPUTS
    is_dense = not convolution.transposed and value(convolution.node).is_contiguous()
    return is_1x1 and is_narrow and is_dense and max(head.window) > 1


def launch(graph: Graph, convolution: Convolution, head: Head, planes: int) -> fx.Node:
    shape = tuple(value(convolution.node).shape)
    inputs = value(convolution.input).shape[1]
    operands = pointers_for([head.chain.source, *head.chain.operands])
    tensors = {name: node for node, name in operands.items()}
    for name, node in (("weight", convolution.weight), ("bias", convolution.bias)):
        if node is not None:
            tensors[name] = node if value(node).is_contiguous() else graph.call(aten.contiguous.default, node)
    settings = [{"BLOCK": block, "num_warps": warps} for block, warps in ((64, 4), (32, 4), (128, 8), (128, 4))]
    kernel = launcher(
        "pool_and_mix",
        knobs=knob_tables("pool_and_mix_kernel", settings, {}),
        pointers=", ".join(tensors),
        shape=shape,
        places=math.prod(shape[2:]),
        inputs=inputs,
        outputs=shape[1],
        block_in=power_of_two(inputs, 16),
        block_out=power_of_two(shape[1], 16),
        has_bias="bias" in tensors,
        precision=_PRECISIONS[planes],
        wide=widening([*operands, convolution.node]),
        **head_fields(head, tuple(map(range, shape[2:])), operands),
    )
    return graph.launch(kernel, *tensors.values(), returns=Layout.dense(shape, torch.float32))
