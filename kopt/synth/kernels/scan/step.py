"""A scan as data: what one step computes, element by element, over named axes.

Nothing here is text or a tile. A kernel is emitted from it, and a backward scan can be derived from it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum

from torch import fx

from kopt.synth.codegen.opcodes import Formula
from kopt.synth.graph.sizes import Size, typical
from kopt.synth.graph.specs import TensorSpec

TIME = 0  # the number of the axis that counts the steps, in the order in which they run


class Kind(Enum):
    LOAD = "an element of a tensor"
    STATE = "what the step before left"
    APPLY = "a formula of other values, or a constant"
    SUM = "of a value over some axes"
    MAX = "of a value over some axes, likewise"


@dataclass(frozen=True)
class Access:
    """Where in a tensor an element lies."""

    strides: Mapping[int, Size]  # for the axes along which it varies
    offset: Size = 0
    order: tuple[int, ...] = ()  # of the axes in the tensor's shape
    time: tuple[int, int, Size] = (0, 1, 0)  # there: the first step's index, what each step adds, and the length


@dataclass(frozen=True, eq=False)
class Value:
    """Every value is fp32."""

    kind: Kind
    axes: frozenset[int]  # along which it varies
    args: tuple[Value, ...] = ()
    formula: Formula | None = None
    tensor: fx.Node | None = None
    access: Access = field(default_factory=lambda: Access({}))
    name: str = "value"  # a hint for generated code

    @property
    def reduced(self) -> frozenset[int]:
        return self.args[0].axes - self.axes if self.kind in (Kind.SUM, Kind.MAX) else frozenset()


@dataclass(frozen=True)
class State:
    before: Value  # of the kind STATE
    initial: Value
    after: Value


@dataclass(frozen=True, eq=False)
class Output:
    """Written in every step if its access varies with time, and otherwise after the last."""

    value: Value
    layout: TensorSpec
    access: Access


@dataclass(frozen=True)
class Scan:
    sizes: tuple[Size, ...]  # of the axes
    states: tuple[State, ...]
    outputs: tuple[Output, ...]

    @property
    def values(self) -> list[Value]:
        roots = [value for each in self.states for value in (each.initial, each.after)]
        return needed_by([*roots, *(each.value for each in self.outputs)])

    @property
    def reduced(self) -> frozenset[int]:
        """The axes that one program must hold whole."""
        return frozenset().union(*(each.reduced for each in self.values))

    @property
    def repeats(self) -> float:
        """How many times over a kernel that spans all its axes would compute its largest value."""
        axes = [each.axes - {TIME} for each in self.values]
        elements = [
            math.prod(typical(self.sizes[axis]) for axis in each) for each in (*axes, range(1, len(self.sizes)))
        ]
        return elements[-1] / max(elements[:-1])

    def with_only(self, outputs: Sequence[Output]) -> Scan:
        """The states and the axes that these do not need are left out. Such an axis keeps its number, with size 1."""
        states: list[State] = []
        while True:
            part = Scan(self.sizes, tuple(states), tuple(outputs))
            if len(states) == len(needed := [each for each in self.states if each.before in part.values]):
                break
            states = needed
        used = {TIME}.union(*(each.axes for each in part.values), *(each.access.order for each in outputs))
        return replace(part, sizes=tuple(size if axis in used else 1 for axis, size in enumerate(self.sizes)))

    def mapped(self, change: Callable[[Value], Value]) -> Scan:
        """With each value changed, after its arguments."""
        new: dict[Value, Value] = {}
        for each in needed_by([*self.values, *(state.before for state in self.states)]):
            new[each] = change(replace(each, args=tuple(new[x] for x in each.args)))
        states = tuple(State(new[each.before], new[each.initial], new[each.after]) for each in self.states)
        return Scan(self.sizes, states, tuple(replace(each, value=new[each.value]) for each in self.outputs))


def needed_by(roots: Iterable[Value], given: Iterable[Value] = ()) -> list[Value]:
    """The roots and what they are computed from, each after its arguments. The `given` ones are left out."""
    seen = set(given)
    found: list[Value] = []

    def visit(value: Value) -> None:
        if value not in seen:
            seen.add(value)
            for each in value.args:
                visit(each)
            found.append(value)

    for root in roots:
        visit(root)
    return found
