"""Finds runs of pointwise calls around a node, for a kernel's prologue or epilogue, and emits them as statements."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import fx

from kopt.synth.codegen.formulas import FLOATS, Pointwise, pointwise_of
from kopt.synth.graph.ir import Graph, value

Accept = Callable[[fx.Node], bool]
Load = Callable[[fx.Node], str]

_MOST_CALLS = 32


@dataclass(frozen=True)
class Chain:
    """Pointwise calls that turn `source` into `result`, floats of one shape. Only `result` is read from outside."""

    source: fx.Node
    nodes: tuple[fx.Node, ...] = ()

    @property
    def result(self) -> fx.Node:
        return self.nodes[-1] if self.nodes else self.source

    @property
    def operands(self) -> list[fx.Node]:
        """The other tensors that the calls read. Each broadcasts to the shape of `source`."""
        return [each for each in inputs_of(self.nodes) if each is not self.source]

    def lines(self, variable: str, load: Load) -> list[str]:
        """Statements that replace the fp32 tile `variable` with the result."""
        return emit_calls(self.nodes, {self.source: variable}, variable, load)


def inputs_of(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    """The tensors that these pointwise calls read, apart from each other's results."""
    return list(dict.fromkeys(each for node in nodes for each in _call(node).inputs if each not in nodes))


def emit_calls(nodes: Sequence[fx.Node], tiles: Mapping[fx.Node, str], variable: str, load: Load) -> list[str]:
    """Statements that leave the last call's result in `variable`.

    `tiles` names the values that the kernel holds already, and `load` gives an expression for any other.
    """
    names = dict(tiles)
    statements = []
    for operand in inputs_of(nodes):
        if operand not in names:
            names[operand] = f"{variable}_with_{len(names)}"
            statements.append(f"{names[operand]} = {load(operand)}")
    for position, node in enumerate(nodes, 1):
        call = _call(node)
        expression = call.formula.emit([names[each] for each in call.inputs])
        # A straight run needs no names of its own.
        is_taken = any(names.get(each) == variable for each in inputs_of(nodes[position:]))
        names[node] = f"{operation_of(node)}_{position}" if is_taken else variable
        statements.append(f"{names[node]} = {expression}")
    return [line for line in statements if line != f"{variable} = {variable}"]


def operation_of(node: fx.Node) -> str:
    """Such as "relu"."""
    return node.target.__name__.partition(".")[0].strip("_")


def epilogue(graph: Graph, source: fx.Node, accept: Accept = lambda operand: True) -> Chain:
    """The longest chain that starts at `source` and can run at its last call. `accept` may refuse an operand."""
    best = Chain(source)
    taken: list[fx.Node] = []
    pending = set(source.users)
    node = source
    while pending and len(taken) < _MOST_CALLS:
        node = node.next
        if node not in pending:
            continue
        if not _fits(node, source) or not all(map(accept, Chain(source, (*taken, node)).operands)):
            break
        taken.append(node)
        pending = (pending - {node}) | set(node.users)
        is_closed = all(user in taken for each in [source, *taken[:-1]] for user in each.users)
        if is_closed and value(node).dtype in FLOATS and graph.can_delay_all([source, *taken[:-1]], node):
            best = Chain(source, tuple(taken))
    return best


def prologue(
    graph: Graph, result: fx.Node, reader: fx.Node, accept: Accept = lambda operand: True, *, is_stored: bool = False
) -> Chain:
    """The longest chain that ends in `result` and can run at `reader`. Others read it only if it `is_stored`."""
    taken: list[fx.Node] = []
    source = result
    while len(taken) < _MOST_CALLS and _fits(source, result) and graph.can_delay(source, reader):
        readers = [reader] if is_stored and source is result else source.users
        if source.meta.get("once") or not all(user is reader or user in taken for user in readers):
            break
        read = [(each, value(each)) for each in _call(source).inputs]
        whole = [each for each, tensor in read if tensor.shape == value(result).shape and tensor.dtype in FLOATS]
        if not whole or not all(map(accept, Chain(whole[0], (source, *taken)).operands)):
            break
        taken.insert(0, source)
        source = whole[0]
    return Chain(source, tuple(taken))


def _call(node: fx.Node) -> Pointwise:
    call = pointwise_of(node)
    assert call is not None, f"{node.target} is not pointwise"
    return call


def _fits(node: fx.Node, like: fx.Node) -> bool:
    return pointwise_of(node) is not None and value(node).shape == value(like).shape
