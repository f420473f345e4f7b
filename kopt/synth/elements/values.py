"""What a kernel computes for each element, as a graph of loads and opcodes. Constants fold as it is built."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any

import torch
from torch import fx

from kopt.synth.codegen.formulas import TYPES, rounded
from kopt.synth.codegen.opcodes import Formula, Op, Type
from kopt.synth.elements.indices import Counter, Index, at_most
from kopt.synth.graph.ir import value


class Kind(Enum):
    """What a value may be besides an `Op`. Each says what its `detail` is."""

    INDEX = "nothing: it is its `index`"
    LOAD = "a tensor, which is read at `index`, and only where its argument holds"
    GIVEN = "the name of a tile that the kernel holds, and the variables that it varies with"
    CHECKED = "a limit. Its first argument is asserted to be a valid index, wherever its second holds"
    TILE = "the text of a function of a whole tile, such as a mean over each head"
    ROW = "the text of a function that gives one number for each row of a tile"
    SUM = "the `variable` over which its argument is summed, and the tile's `axis` along which that counts"


@dataclass(frozen=True, eq=False)
class Value:
    """Equal values are the same object."""

    op: Op | Kind
    type: Type
    args: tuple[Value, ...] = ()
    detail: Any = None  # of a constant, its number
    index: Index | None = None

    @property
    def is_constant(self) -> bool:
        return self.op is Op.CONSTANT

    @cached_property
    def parts(self) -> tuple[Value, ...]:
        """Its arguments, and the values that its index is computed from."""
        sources = (each.source for each in counters_in(self.index))
        return (*self.args, *(each for each in sources if isinstance(each, Value)))

    @cached_property
    def variables(self) -> frozenset[str]:
        """Those of the kernel that it varies with."""
        own = self.detail[1] if self.op is Kind.GIVEN else [each.source for each in counters_in(self.index)]
        found = frozenset(each for each in own if isinstance(each, str)).union(*(each.variables for each in self.parts))
        if self.op is Kind.SUM:
            return found - {self.detail.variable}
        return found - {"column"} if self.op is Kind.ROW else found

    def to(self, wanted: Type) -> Value:
        return self if wanted is self.type else apply(Op.CONVERT, self, result=wanted)

    def __add__(self, other: Value | float) -> Value:
        return apply(Op.ADD, self, other)

    def __sub__(self, other: Value | float) -> Value:
        return apply(Op.SUB, self, other)

    def __mul__(self, other: Value | float) -> Value:
        return apply(Op.MUL, self, other)

    def __and__(self, other: Value) -> Value:
        return apply(Op.AND, self, other)

    def __or__(self, other: Value) -> Value:
        return apply(Op.OR, self, other)

    def __invert__(self) -> Value:
        return apply(Op.EQ, self.to(Type.INT), 0)


_known: weakref.WeakValueDictionary[tuple[Any, ...], Value] = weakref.WeakValueDictionary()


def make(op: Op | Kind, own: Type, args: Iterable[Value] = (), detail: Any = None, index: Index | None = None) -> Value:
    key = (op, own, tuple(args), detail, index)
    return _known.setdefault(key, Value(*key))


def constant(number: float) -> Value:
    own = Type.BOOL if isinstance(number, bool) else Type.INT if isinstance(number, int) else Type.FLOAT
    return make(Op.CONSTANT, own, detail=number)


TRUE, FALSE, ZERO = constant(True), constant(False), constant(0.0)


def integer(index: Index) -> Value:
    is_number = not index.steps and type(index.start) is int
    return constant(index.start) if is_number else make(Kind.INDEX, Type.INT, index=index)


def index_of(item: Value) -> Index | None:
    """If it is an integer that is known without reading anything new."""
    if item.is_constant and item.type is Type.INT:
        return Index((), item.detail)
    return item.index if item.op is Kind.INDEX else None


def load(tensor: fx.Node, offset: Index, condition: Value = TRUE) -> Value:
    return make(Kind.LOAD, TYPES[value(tensor).dtype], [condition], tensor, offset)


def given(name: str, *variables: str) -> Value:
    return make(Kind.GIVEN, Type.FLOAT, detail=(name, variables))


def where(condition: Value, chosen: Value | float, other: Value | float) -> Value:
    return apply(Op.WHERE, condition, chosen, other)


_COMPARISONS: dict[Any, Callable[..., Any]] = {
    Op.EQ: operator.eq,
    Op.NE: operator.ne,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.GT: operator.gt,
    Op.GE: operator.ge,
}
_FOLDS: dict[Any, Callable[..., Any]] = {
    **_COMPARISONS,
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.NEG: operator.neg,
    Op.ABS: abs,
    Op.ROUND_FP16: lambda number: rounded(number, torch.float16),
    Op.ROUND_BF16: lambda number: rounded(number, torch.bfloat16),
}
_PYTHON_TYPES = {Type.BOOL: bool, Type.INT: int, Type.FLOAT: float}


def apply(op: Op, *operands: Value | float, result: Type | None = None) -> Value:
    """The arguments must have the types that the opcode takes. Sums and products of integers are integers."""
    args = [each if isinstance(each, Value) else constant(each) for each in operands]
    own = result or (Type.BOOL if op in _COMPARISONS else args[op is Op.WHERE].type)
    if all(each.is_constant for each in args) and (op in _FOLDS or op is Op.CONVERT):
        return constant(_PYTHON_TYPES[own](_FOLDS.get(op, operator.pos)(*(each.detail for each in args))))
    return _simplified(op, args, own) or make(op, own, args)


def _simplified(op: Op, args: Sequence[Value], own: Type) -> Value | None:
    first, last = args[0], args[-1]
    if op is Op.CONVERT and own is Type.BOOL:
        return apply(Op.NE, first, 0)
    if op is Op.WHERE and (first.is_constant or args[1] is last):
        return args[1] if first.detail else last
    if op in (Op.AND, Op.OR) and (first.is_constant or last.is_constant):
        fixed, other = (first, last) if first.is_constant else (last, first)
        return other if fixed.detail == (op is Op.AND) else fixed
    if op is Op.NE and last.is_constant and last.detail == 0 and first.op is Op.CONVERT:
        return first.args[0] if first.args[0].type is Type.BOOL else None
    if op in (Op.ADD, Op.MUL):
        for fixed, other in ((first, last), (last, first)):
            if fixed.is_constant and fixed.detail == (op is Op.MUL):
                return other
    indices = [index for each in args if (index := index_of(each)) is not None]
    return _on_indices(op, indices[0], indices[-1]) if len(indices) == len(args) else None


def _on_indices(op: Op, first: Index, last: Index) -> Value | None:
    if op in (Op.ADD, Op.SUB, Op.NEG):
        return integer({Op.ADD: first + last, Op.SUB: first - last, Op.NEG: first * -1}[op])
    if op is Op.MUL and not (first.steps and last.steps):
        return integer(first * last.start if first.steps else last * first.start)
    if op not in _COMPARISONS:
        return None
    least, greatest = (first - last).bounds
    excluded = {-1: at_most(0, least), 0: at_most(1, least) or at_most(greatest, -1), 1: at_most(greatest, 0)}
    answers = {_COMPARISONS[op](sign, 0) for sign, is_excluded in excluded.items() if not is_excluded}
    return constant(answers.pop()) if len(answers) == 1 else None


def evaluated(formula: Formula, inputs: Sequence[Value]) -> Value:
    if formula.op is Op.INPUT:
        return inputs[int(formula.number)].to(formula.type)
    if formula.op is Op.CONSTANT:
        return constant(formula.number)
    return apply(formula.op, *(evaluated(each, inputs) for each in formula.args), result=formula.type)


def counters_in(index: Index | None) -> list[Counter]:
    """With those that they are computed from."""
    own = [digit.counter for digit, _ in index.steps] if index else []
    return own + [inner for each in own if isinstance(each.source, Index) for inner in counters_in(each.source)]


def walk(roots: Iterable[Value]) -> list[Value]:
    """Every value once, each after its parts."""
    seen: dict[Value, None] = {}

    def visit(item: Value) -> None:
        if item not in seen:
            for each in item.parts:
                visit(each)
            seen[item] = None

    for root in roots:
        visit(root)
    return list(seen)


def loads_in(roots: Iterable[Value]) -> list[Value]:
    return [each for each in walk(roots) if each.op is Kind.LOAD]


class Substitution:
    """Rebuilds values with other indices for some variables, and with whatever `rule` gives in place of a value."""

    def __init__(
        self, variables: Mapping[str, Index] | None = None, rule: Callable[[Value], Value | None] = lambda _: None
    ) -> None:
        self.variables, self.rule = variables or {}, rule
        self._done: dict[Value, Value] = {}

    def __call__(self, item: Value) -> Value:
        if item not in self._done:
            self._done[item] = self.rule(item) or self._rebuilt(item)
        return self._done[item]

    def index(self, index: Index) -> Index:
        changed = {}
        for digit, _ in index.steps:
            source, extent = digit.counter.source, digit.counter.extent
            if isinstance(source, str):
                new: Any = self.variables.get(source, source)
            else:
                new = self.index(source) if isinstance(source, Index) else self(source)
            if new != source:
                changed[digit.counter] = within(new, extent)
        return index.replacing(changed) if changed else index

    def _rebuilt(self, item: Value) -> Value:
        if item.op is Kind.ROW and set(self.variables) == {"column"}:
            return item  # it is the same at every column
        args, index = [self(each) for each in item.args], item.index and self.index(item.index)
        if item.op is Kind.INDEX and index:
            return integer(index)
        if isinstance(item.op, Op) and args:
            return apply(item.op, *args, result=item.type)
        return make(item.op, item.type, args, item.detail, index)


def within(item: Index | Value, extent: Any) -> Index:
    """An integer as an index that is known to stay below `extent` wherever it is used."""
    index = index_of(item) if isinstance(item, Value) else item
    is_plain = index is not None and (not index.steps or index.is_below(extent))
    return index if index is not None and is_plain else Index.counting(index or item, extent)
