"""Linear layers, those that share an input, and gated pairs of them."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import fx

from kopt.synth.codegen.formulas import is_pointwise
from kopt.synth.graph.ir import Graph, arguments, is_call, value

aten = torch.ops.aten

LINEARS = (aten.linear.default, aten.matmul.default, aten.mm.default, aten.addmm.default)
_MOST_CALLS = 32


@dataclass(frozen=True)
class Linear:
    """`input @ weight.T + bias`, with one matrix for all rows."""

    node: fx.Node
    input: fx.Node
    weight: fx.Node
    is_transposed: bool  # the weight's shape is [inputs, outputs], as in `addmm`
    bias: fx.Node | None  # it broadcasts to the result


@dataclass(frozen=True)
class Gate:
    """Pointwise calls that turn the results of two linear layers into one, as in `silu(first) * second`."""

    first: Linear
    second: Linear
    calls: tuple[fx.Node, ...]  # only the last is read by others


def linear_of(node: fx.Node) -> Linear | None:
    if not is_call(node, *LINEARS):
        return None
    named = arguments(node)
    if is_call(node, aten.linear):
        found = Linear(node, named["input"], named["weight"], False, named["bias"])
    elif not is_call(node, aten.addmm):
        found = Linear(node, node.args[0], node.args[1], True, None)
    elif named["alpha"] == named["beta"] == 1:
        found = Linear(node, named["mat1"], named["mat2"], True, node.args[0])
    else:
        return None
    return found if value(found.weight).dim() == 2 and value(found.input).numel() != 0 else None


def sharing_input(linear: Linear) -> list[Linear]:
    """All that read its input, itself among them, in the order in which they run."""
    found = (linear_of(user) for user in sorted(linear.input.users))
    return [each for each in found if each is not None and each.input is linear.input]


def gate_of(graph: Graph, first: Linear) -> Gate | None:
    """With a later layer that shares its input."""
    shape = value(first.node).shape
    for second in sharing_input(first):
        if second.node <= first.node or value(second.node).shape != shape:
            continue
        held, pending = [first.node, second.node], {*first.node.users, *second.node.users}
        while len(pending) > 0 and len(held) < _MOST_CALLS:
            node = min(pending)
            if not is_pointwise(node) or value(node).shape != shape:
                break
            held.append(node)
            pending.remove(node)
            if not pending and graph.can_delay_all(held[:-1], node):
                return Gate(first, second, tuple(held[2:]))
            pending.update(node.users)
    return None
