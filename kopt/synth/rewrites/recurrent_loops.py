"""Rolls a Python loop over time steps back into one recurrent layer, for the persistent kernel to take.

A step is a built-in cell, or an Elman step written with linear layers. What the loop does to each step's input or
output, before `torch.stack`, is done to the whole sequence at once.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import fx

from kopt.synth.codegen.formulas import is_pointwise
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, arguments, is_call, value
from kopt.synth.kernels.recurrent import recipe as recurrent

aten = torch.ops.aten


_LEAST_STEPS = 4
_CELLS = {aten.gru_cell: "gru", aten.lstm_cell: "lstm", aten.rnn_tanh_cell: "rnn_tanh", aten.rnn_relu_cell: "rnn_relu"}


@dataclass(frozen=True)
class Step:
    node: fx.Node
    cell: str
    x: fx.Node
    before: tuple[fx.Node, ...]  # the states that it reads
    weights: tuple[fx.Node | None, ...]  # of the input, of the state, and their biases
    columns: tuple[slice, slice] | None = None  # of each, where the two are one matrix

    @property
    def after(self) -> tuple[fx.Node | None, ...]:
        if self.cell != "lstm":
            return (self.node,)
        items = {reader.args[1]: reader for reader in self.node.users}
        return items.get(0), items.get(1)


def rewrite(graph: Graph, context: Context) -> None:
    if graph.written_storages():
        return  # rolling a loop moves its reads
    is_rolled = False
    for node in graph.find(*_CELLS, aten.tanh, aten.relu):
        loops = (_loop_from(step) for step in _readings(node))
        is_rolled |= any(len(loop) >= _LEAST_STEPS and _roll(graph, loop, context) for loop in loops)
    for node in graph.find(aten.stack) if is_rolled else ():
        if _is_sequence(node.args[0], node):
            with graph.before(node):
                moved = graph.call(aten.movedim.int, _sequence(graph, node.args[0]), 0, arguments(node)["dim"])
                graph.replace(node, graph.call(aten.clone.default, moved, memory_format=torch.contiguous_format))


def _readings(node: fx.Node) -> list[Step]:
    """The ways in which a call can be a step: a hand-written one does not say which argument is the state."""
    if is_call(node, *_CELLS):
        named = arguments(node)
        before = tuple(named["hx"]) if is_call(node, aten.lstm_cell) else (named["hx"],)
        weights = tuple(named[name] for name in ("w_ih", "w_hh", "b_ih", "b_hh"))
        return [Step(node, _CELLS[node.target.overloadpacket], named["input"], before, weights)]
    if not is_call(node, aten.tanh, aten.relu) or value(node).dim() != 2:
        return []
    cell, total = f"rnn_{node.target.overloadpacket.__name__}", node.args[0]
    if is_call(total, aten.add) and arguments(total)["alpha"] == 1:
        if not all(is_call(each, aten.linear) and value(each).shape == value(node).shape for each in total.args):
            return []
        sides = [arguments(each) for each in total.args]
        return [
            Step(node, cell, x["input"], (h["input"],), (x["weight"], h["weight"], x["bias"], h["bias"]))
            for x, h in (sides, sides[::-1])
        ]
    joined = total.args[0] if is_call(total, aten.linear) else None
    if joined is None or not is_call(joined, aten.cat) or len(joined.args[0]) != 2 or arguments(joined)["dim"] % 2 != 1:
        return []
    named, cut = arguments(total), value(joined.args[0][0]).shape[1]
    halves = list(zip(joined.args[0], (slice(0, cut), slice(cut, None)), strict=True))
    weights = (named["weight"], named["weight"], named["bias"], None)
    return [Step(node, cell, x[0], (h[0],), weights, (x[1], h[1])) for x, h in (halves, halves[::-1])]


def _loop_from(first: Step) -> list[Step]:
    loop = [first]
    while (state := loop[-1].after[0]) is not None:
        near = set(state.users)
        for _ in range(2):  # a hand-written step is up to three calls from its state
            near |= {reader for each in near for reader in each.users}
        wanted = (first.cell, first.weights, first.columns, loop[-1].after)
        steps = (step for each in sorted(near) for step in _readings(each))
        following = next(
            (step for step in steps if (step.cell, step.weights, step.columns, step.before) == wanted), None
        )
        if following is None:
            break
        loop.append(following)
    return loop


def _roll(graph: Graph, loop: Sequence[Step], context: Context) -> bool:
    first, inputs = loop[0], [step.x for step in loop]
    is_cell_read = any(len(cell.users) > 1 for step in loop[1:] for cell in step.before[1:])
    if is_cell_read or not _is_sequence(inputs, first.node) or value(first.x).dim() != 2:
        return False
    x, hidden = value(first.x), value(first.before[0]).shape[1]
    stack = recurrent.Stack(first.cell, len(loop), x.shape[0], x.shape[1], hidden, 1, 1, x.dtype, is_from_matmuls=True)
    if any(value(each).dtype != x.dtype for each in first.before) or not recurrent.settings_for(stack, context):
        return False
    with graph.before(first.node):
        states = [graph.call(aten.unsqueeze.default, each, 0) for each in first.before]
        weights = _weights(graph, first)
        given = (_sequence(graph, inputs), states if first.cell == "lstm" else states[0], weights)
        layer = graph.call(getattr(aten, first.cell).input, *given, len(weights) == 4, 1, 0.0, False, False, False)
        layer.meta[recurrent.FROM_MATMULS] = True
        out = graph.item(layer, 0)
        results = [(step.after[0], graph.call(aten.select.int, out, 0, time)) for time, step in enumerate(loop)]
        results += [(cell, graph.call(aten.select.int, graph.item(layer, 2), 0, 0)) for cell in loop[-1].after[1:]]
    for old, new in results:
        if old is not None:
            old.replace_all_uses_with(new)
    graph.edits += 1
    graph.prune()
    return True


def _weights(graph: Graph, step: Step) -> list[fx.Node]:
    matrices = [each for each in step.weights[:2] if each is not None]
    if step.columns:
        pairs = zip(matrices, step.columns, strict=True)
        matrices = [graph.call(aten.slice.Tensor, each, 1, part.start, part.stop) for each, part in pairs]
    biases = [each for each in step.weights[2:] if each is not None]
    if len(biases) == 1:  # only an Elman step has one, and it adds the two anyway
        biases.append(graph.call(aten.zeros_like.default, biases[0]))
    return [graph.once(each) if each.op != "placeholder" else each for each in matrices + biases]


def _place(node: fx.Node) -> tuple[fx.Node, int, int] | None:
    """The tensor that `node` is a slice of, with the dimension and the index."""
    if is_call(node, aten.select.int):
        return node.args
    if node.target is operator.getitem and is_call(node.args[0], aten.unbind):
        return node.args[0].args[0], arguments(node.args[0])["dim"], node.args[1]
    return None


def _is_sequence(nodes: Sequence[fx.Node], at: fx.Node) -> bool:
    """Whether these are, in order, the slices of a tensor that can be computed ahead of `at`."""
    first = nodes[0]
    if place := _place(first):
        whole, dim, _ = place
        is_every_slice = value(whole).shape[dim] == len(nodes)
        return (
            is_every_slice and whole < at and all(_place(each) == (whole, dim, time) for time, each in enumerate(nodes))
        )
    if not (is_call(first, aten.linear) or is_pointwise(first)) or not isinstance(first.args[0], fx.Node):
        return False
    others = [each for each in first.all_input_nodes if each is not first.args[0]]
    is_batched = all(each < at and value(each).dim() <= value(first.args[0]).dim() for each in others)
    is_alike = all(
        (each.target, each.args[1:], each.kwargs) == (first.target, first.args[1:], first.kwargs) for each in nodes
    )
    return is_batched and is_alike and _is_sequence([each.args[0] for each in nodes], at)


def _sequence(graph: Graph, nodes: Sequence[fx.Node]) -> fx.Node:
    """All of them, along a new first dimension."""
    first = nodes[0]
    if place := _place(first):
        return graph.call(aten.movedim.int, place[0], place[1], 0) if place[1] else place[0]
    return graph.call(first.target, _sequence(graph, [each.args[0] for each in nodes]), *first.args[1:], **first.kwargs)
