"""Puts one call in the place of a subgraph, in the graph that holds it."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import fx
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from kopt.backend.calls import SYMBOLIC, expression_of, is_number, updated_by, value_of
from kopt.backend.subgraphs import Subgraph


class Splice:
    """A graph's subgraphs are replaced from the last to the first, so that each still has the inputs that it found."""

    def __init__(self, subgraph: Subgraph) -> None:
        self.subgraph = subgraph
        self.graph = subgraph.steps[0].node.graph
        self._after = subgraph.steps[-1].node.next
        self._symbols: dict[sympy.Symbol, tuple[fx.Node, int | None]] = {}  # a node that gives it, or has it as a size
        for node in self.graph.nodes:
            if node is self._after:
                break
            value = value_of(node)
            if node.op == "placeholder" and isinstance(value, torch.Tensor) and not value.is_nested:
                for axis, size in enumerate(value.shape):
                    self._symbols.setdefault(expression_of(size), (node, axis))
            elif isinstance(value, SYMBOLIC) and node.op == "placeholder":
                self._symbols[expression_of(value)] = node, None
            elif isinstance(value, torch.SymFloat) and node.target == "item":  # Dynamo passes a free float as a tensor
                self._symbols.setdefault(expression_of(value), (node, None))

    @property
    def is_possible(self) -> bool:
        """The call takes the last step's place, where autograd must be on if any step needs it."""
        subgraph = self.subgraph
        has_gradients = subgraph.steps[-1].has_gradients or not subgraph.needs_gradients
        return has_gradients and all(symbol in self._symbols for symbol in subgraph.symbols)

    def value(self, symbol: sympy.Symbol) -> Any:
        """Its SymInt or SymFloat."""
        node, axis = self._symbols[symbol]
        return value_of(node) if axis is None else value_of(node).shape[axis]

    def number(self, expression: Any) -> Any:
        """A node that computes it from the graph's inputs, or the number itself."""
        if not isinstance(expression, sympy.Basic):
            return expression
        tracer = fx.proxy.GraphAppendingTracer(self.graph)

        def source(node: fx.Node, axis: int | None) -> fx.Proxy:
            return fx.Proxy(node if axis is None else self.graph.call_method("size", (node, axis)), tracer)

        sources = {symbol: source(*self._symbols[symbol]) for symbol in expression.free_symbols}
        found = sympy_interp(PythonReferenceAnalysis, sources, expression)
        return found.node if isinstance(found, fx.Proxy) else found

    def replace(self, call: Callable[[], fx.Node], places: list[int] | None = None) -> None:
        """`call` adds the node whose result holds the subgraph's outputs, at these places."""
        subgraph, graph = self.subgraph, self.graph
        with graph.inserting_before(self._after):
            result = call()
            new: dict[fx.Node, fx.Node] = {}
            for index, node in enumerate(subgraph.outputs):
                new[node] = graph.call_function(operator.getitem, (result, places[index] if places else index))
                new[node].meta.update(node.meta)
            for node, parent in subgraph.views.items():
                new[node] = (
                    new.get(parent, parent) if updated_by(node) else graph.node_copy(node, lambda n: new.get(n, n))
                )
        gone = set(subgraph.places)
        for node in subgraph.exposed:
            node.replace_all_uses_with(new[node], lambda user: user not in gone)
        for node in list(graph.nodes):
            if is_number(node) and not gone.isdisjoint(node.all_input_nodes):
                gone.add(node)
        for node in [each for each in reversed(graph.nodes) if each in gone]:
            for user in list(node.users):  # it asked one of the subgraph's tensors for a size
                with graph.inserting_before(user):
                    number = fx.node.map_aggregate(_plain(value_of(node)), lambda n: self.number(expression_of(n)))
                user.args, user.kwargs = fx.node.map_arg(
                    (user.args, user.kwargs), lambda each, node=node, number=number: number if each is node else each
                )
            graph.erase_node(node)


def _plain(value: Any) -> Any:
    return tuple(value) if isinstance(value, torch.Size) else value
