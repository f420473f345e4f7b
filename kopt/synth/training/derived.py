"""A part of a forward graph that comes with its own backward pass, such as a pair of kernels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from kopt.synth.graph.ir import Graph, value
from kopt.synth.graph.specs import allocate, spec_of


class Derived:
    """A node's target. A rule writes both passes into `graph`, in order: the forward pass, `returns`, the backward
    pass, and `call`. The backward pass may read any earlier node, and no launcher in either may change an argument.
    """

    def __init__(self, outer: Graph, name: str) -> None:
        self.__name__ = name
        self.outer, self.graph = outer, Graph(fx.Graph(), outer.fake_mode, outer.device)
        self.inputs: dict[fx.Node, fx.Node] = {}  # by the outer graph's nodes
        self.outputs: Sequence[fx.Node] = ()
        self.cotangents: list[fx.Node] = []
        self.gradients: Mapping[fx.Node, fx.Node] = {}

    def take(self, node: fx.Node) -> fx.Node:
        """What stands for a tensor of the outer graph."""
        if node not in self.inputs:
            with self.graph.fx.inserting_before(None):
                self.inputs[node] = self._placeholder(node)
        return self.inputs[node]

    def copy(self, calls: Sequence[fx.Node]) -> fx.Node:
        """Makes these calls of the outer graph, and gives the last one's result."""
        made: dict[fx.Node, fx.Node] = {}
        for node in calls:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda each: made.get(each) or self.take(each))
            made[node] = self.graph.call(node.target, *args, **kwargs)
        return made[calls[-1]]

    def returns(self, *outputs: fx.Node) -> list[fx.Node]:
        """Ends the forward pass, and gives a cotangent for each output, laid out as that is."""
        self.outputs, self.cotangents = outputs, list(map(self._placeholder, outputs))
        return self.cotangents

    def call(self, gradients: Mapping[fx.Node, fx.Node]) -> list[fx.Node]:
        """Ends the backward pass, with gradients by what `take` gave. Adds it all to the outer graph."""
        self.gradients = gradients
        node = self.outer.call(self, *self.inputs)
        return [self.outer.item(node, index) for index in range(len(self.outputs))]

    def __call__(self, *tensors: torch.Tensor) -> Any:
        return tuple(allocate(spec_of(value(each)), self.graph.device) for each in self.outputs)

    def _placeholder(self, like: fx.Node) -> fx.Node:
        node = self.graph.fx.placeholder(like.name)
        with self.graph.fake_mode, self.graph.sizes.suppress_guards():
            tensor = allocate(spec_of(value(like)), value(like).device)
        node.meta.update(val=tensor, kind="input", source=like.meta.get("source", ""))
        return node
