"""A plan of kernels, kept in the graph until all of them are known.

Each stage is one launch. It is a node whose arguments are the tensors that it reads, and each of its results is a node
that reads it: a dense matrix with a row for each token. A stage's values vary with the variables "row" and "column".
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import fx

from kopt.synth.elements.indices import Count, Index
from kopt.synth.elements.values import Substitution, Value, given, loads_in, make
from kopt.synth.graph.ir import Graph
from kopt.synth.patterns.attention import Attention

SUMS = (given("y", "row", "column"), given("gated", "row", "column"))  # a matmul's, for each weight of a part
CHUNK = 64  # the columns for which a matmul leaves a norm's statistics


@dataclass(eq=False)
class Matrix:
    """A node's target: one result of a stage."""

    rows: Any
    width: int
    dtype: torch.dtype
    device: torch.device
    __name__ = "matrix"

    def __call__(self, stage: None) -> torch.Tensor:
        return torch.empty((self.rows, self.width), dtype=self.dtype, device=self.device)


@dataclass(eq=False)
class Output:
    node: fx.Node
    value: Value
    form: Literal["elements", "squares", "moments"] = "elements"  # the last two as `store_moments` leaves them


@dataclass(eq=False)
class Part:
    """The tiles of a launch that do one thing."""

    rows: Count
    width: int
    outputs: list[Output] = field(default_factory=list)
    run: int = 1  # a tile must hold whole runs of so many columns, such as a head or a row
    weights: Sequence[fx.Node] = ()  # of a matmul: [width, depth]
    starts: Sequence[Value] = ()  # and for each, its sums with their bias

    @property
    def row(self) -> Index:
        return Index.counting("row", self.rows)

    @property
    def column(self) -> Index:
        return Index.counting("column", self.width)


@dataclass(frozen=True)
class Rows:
    """A matrix somewhere in a tensor's memory."""

    tensor: fx.Node
    offset: Count
    stride: Count
    rows: Count
    width: int


@dataclass(eq=False)
class Stage:
    """A node's target. With neither an `input` nor `attention`, it works on rows that it loads itself."""

    operations: list[str]  # that it fuses, by name
    parts: list[Part]
    input: Rows | None = None  # of a matmul
    attention: Attention | None = None  # its one output has no value
    plain_norm: Any = None  # a `PlainNorm`, if that is all that it does
    node: Any = None
    __name__ = "stage"

    def __call__(self, *reads: Any) -> None:
        return None

    @property
    def outputs(self) -> list[Output]:
        return [each for part in self.parts for each in part.outputs]

    @property
    def values(self) -> list[Value]:
        if self.attention:
            return [self.attention.scores, self.attention.mask]
        return [each.value for each in self.outputs]

    @property
    def factors(self) -> list[fx.Node]:
        """The tensors that it reads in tiles for the tensor cores."""
        if self.attention:
            return [each.tensor for each in (self.attention.query, self.attention.key, self.attention.values)]
        return [self.input.tensor, *(each for part in self.parts for each in part.weights)] if self.input else []

    def add_output(
        self, graph: Graph, part: Part, content: Value, rows: Any, width: int, dtype: torch.dtype, **form: Any
    ) -> fx.Node:
        with graph.before(self.node.next):
            node = graph.call(Matrix(rows, width, dtype, graph.device), self.node)
        part.outputs.append(Output(node, content, **form))
        return node

    def change_values(self, change: Callable[[Value], Value]) -> None:
        for output in self.outputs:
            output.value = change(output.value)
        self.declare_reads()

    def redirect(self, old: fx.Node, new: fx.Node) -> None:
        """It reads `new`, which is laid out alike, in place of `old`."""
        if self.input and self.input.tensor is old:
            self.input = replace(self.input, tensor=new)
        if self.attention:
            heads = {name: getattr(self.attention, name) for name in ("query", "key", "values")}
            changed = {name: replace(each, tensor=new) for name, each in heads.items() if each.tensor is old}
            self.attention = replace(self.attention, **changed)

        def rule(item: Value) -> Value | None:
            return make(item.op, item.type, item.args, new, item.index) if item.detail is old else None

        self.change_values(Substitution(rule=rule))

    def declare_reads(self) -> None:
        self.node.args = tuple(dict.fromkeys([*self.factors, *tensors_in(self.values)]))


def add_stage(graph: Graph, stage: Stage, before: fx.Node) -> Stage:
    with graph.before(before):
        stage.node = graph.call(stage)
    return stage


def stages_of(graph: Graph) -> list[Stage]:
    return [node.target for node in graph.fx.nodes if isinstance(node.target, Stage)]


def producer_of(node: fx.Node) -> Stage | None:
    return node.args[0].target if isinstance(node.target, Matrix) else None


def is_read_across(load: Value) -> bool:
    """Whether adjacent columns lie far apart in memory."""
    steps = load.index.steps if load.index else ()
    return any((digit.counter.source, digit.unit) == ("column", 1) and step not in (1, 2) for digit, step in steps)


def tensors_in(values: Iterable[Value]) -> list[fx.Node]:
    return list(dict.fromkeys(each.detail for each in loads_in(values)))
