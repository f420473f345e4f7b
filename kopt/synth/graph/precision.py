"""Seeds for tasks that allow half precision. They compute what autocast would, with the weights cast once."""

from __future__ import annotations

import torch

from kopt.synth.graph.ir import Graph, nodes_in, value

aten = torch.ops.aten

LOWER_PRECISIONS = {"fp16": torch.float16, "bf16": torch.bfloat16}


def adopt_dtypes(lowered: Graph, reference: Graph) -> Graph:
    """Finish a graph that was captured under autocast, so that it returns the dtypes of `reference`."""
    for node in lowered.find(aten.to.dtype, aten._to_copy):
        lowered.once(node)
    for node, original in zip(nodes_in(lowered.output.args), nodes_in(reference.output.args), strict=True):
        if value(node).dtype != value(original).dtype:
            with lowered.before(lowered.output):
                lowered.output.replace_input_with(node, lowered.call(aten.to.dtype, node, value(original).dtype))
    return lowered
