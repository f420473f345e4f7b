"""Follows addresses and masks along a block's axes, at run time.

Index arithmetic is a straight line, piece by piece. Given one element, `Slopes` writes C for the step from there to
its neighbours, and for the conditions under which that step holds: no remainder wraps, no comparison flips, no
integer overflows. `WholeBlock` asks whether they hold for the entire block, and `Run` how far along a row they do.
"""

from __future__ import annotations

from abc import ABC, abstractmethod

from kopt.hw.cpu.analysis.variation import QUOTIENT_OPS, REMAINDER_OPS, period
from kopt.hw.cpu.ir import ELEMENT_BYTES, Op, Value, is_view, view_axes
from kopt.hw.cpu.lowering.code import Index
from kopt.hw.cpu.lowering.context import Context

Slope = dict[int, str]  # by axis of the access; absent where it is zero
Axes = tuple[int | None, ...]  # for each axis of a value, the axis of the access that moves along it

_MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le", "eq": "eq", "ne": "ne"}


class Slopes(ABC):
    def __init__(self, context: Context, index: Index, axes: Axes) -> None:
        self.context = context
        self.code = context.code
        self._start = (index, axes)
        self._known: dict[tuple[Value, Index, Axes], Slope] = {}

    @abstractmethod
    def confine(self, start: str, slope: Slope, low: str, high: str) -> None:
        """Demands that a line, which starts between `low` and `high`, stays there."""

    def follow(self, value: Value) -> tuple[str, Slope]:
        """The first element of an operand of the access, and its slope."""
        index, axes = self._start
        return self.context.at(value, index), self._slope(value, index, axes)

    def _slope(self, value: Value, index: Index, axes: Axes) -> Slope:
        moves = any(
            trend and axis is not None for trend, axis in zip(self.context.variation[value], axes, strict=False)
        )
        if not moves:
            return {}
        if (value, index, axes) not in self._known:
            assert value.producer is not None  # what has no formula is irregular, and is never followed
            self._known[value, index, axes] = self._derive(value.producer, index, axes)
        return self._known[value, index, axes]

    def _derive(self, op: Op, index: Index, axes: Axes) -> Slope:
        if op.name == "tt.make_range":
            return {axis: "1" for axis in axes if axis is not None}
        if is_view(op):
            mapping = view_axes(op)
            inner_index = tuple("0" if axis is None else index[axis] for axis in mapping)
            return self._slope(op.operands[0], inner_index, tuple(None if a is None else axes[a] for a in mapping))
        lines = [
            _Line(self.context.at(operand, index), self._slope(operand, index, axes), operand.type.element)
            for operand in op.operands
        ]
        if not any(line.slope for line in lines):
            return {}
        kind = "i32" if op.result.type.element == "i32" else "i64"
        return {axis: self.code.let(kind, step, "step") for axis, step in self._apply(op, *lines).items()}

    def _apply(self, op: Op, first: _Line, *others: _Line) -> Slope:
        name = op.name.split(".")[1]
        if name in ("bitcast", "int_to_ptr", "ptr_to_int", "trunci"):
            return first.slope
        if name in ("extsi", "extui"):
            if name == "extui":
                self._keep_side(first, "ge", "0")
            self._keep_in_range(first)
            return first.slope
        second = others[0]
        if name in ("addi", "subi"):
            return _merge(first, second, "{} + {}" if name == "addi" else "{} - {}")
        if name == "addptr":
            self._keep_in_range(second)
            return _merge(first, second, f"{{}} + (i64){{}} * {ELEMENT_BYTES[op.result.type.pointee]}")
        if name == "select":
            return _merge(second, others[1], f"{first.start} ? {{}} : {{}}")
        if name == "cmpi":
            self._keep_order(first, op.keyword, second)
            return {}
        if name in ("minsi", "maxsi"):
            self._keep_order(first, "slt", second)
            relation = "<" if name == "minsi" else ">="
            return _merge(first, second, f"{first.start} {relation} {second.start} ? {{}} : {{}}")
        if name == "muli" and not first.slope:
            first, second = second, first
        self._pin(second)
        if name in ("muli", "shli"):
            operator = "*" if name == "muli" else "<<"
            return {axis: f"(i64){step} {operator} {second.start}" for axis, step in first.slope.items()}
        assert op.name in QUOTIENT_OPS | REMAINDER_OPS, op.name
        self._keep_quotient(first, str(period(op) or second.start))
        return first.slope if op.name in REMAINDER_OPS else {}

    def _pin(self, line: _Line) -> None:
        if line.slope:
            self.confine(line.start, line.slope, line.start, line.start)

    def _keep_in_range(self, line: _Line) -> None:
        if line.slope and line.element == "i32":
            self.confine(line.start, line.slope, line.lowest, line.highest)

    def _keep_quotient(self, line: _Line, divisor: str) -> None:
        # Negative numbers round the other way. They are rare, and are taken one at a time.
        usual = self.code.let("i32", f"{line.start} >= 0 && {divisor} > 0")
        low = self.code.let("i64", f"{usual} ? {line.start} - {line.start} % {divisor} : {line.start}")
        high = f"{usual} ? {low} + MIN({divisor} - 1, {line.highest} - {low}) : {low}"
        self.confine(line.start, line.slope, low, self.code.let("i64", high))

    def _keep_side(self, line: _Line, relation: str, bound: str) -> None:
        """Demands that `line <relation> bound` stays as true or as false as it starts."""
        if relation in ("lt", "ge", "eq", "ne"):
            below = f"{line.start} < {bound}"
            low, high = f"{below} ? {line.lowest} : {bound}", f"{below} ? {bound} - 1 : {line.highest}"
            self.confine(line.start, line.slope, low, high)
        if relation in ("le", "gt", "eq", "ne"):
            above = f"{line.start} > {bound}"
            low, high = f"{above} ? {bound} + 1 : {line.lowest}", f"{above} ? {line.highest} : {bound}"
            self.confine(line.start, line.slope, low, high)

    def _keep_order(self, left: _Line, predicate: str, right: _Line) -> None:
        relation = predicate[-2:]
        if not left.slope:
            left, right, relation = right, left, _MIRRORED[relation]
        if predicate[0] == "u" or (right.slope and left.element != "i32"):
            # Between numbers of fixed signs, the unsigned order follows the signed one, and no gap wraps unseen.
            for line in (left, right):
                if line.slope:
                    self._keep_side(line, "ge", "0")
        if not right.slope:
            self._keep_side(left, relation, right.start)
            return
        self._keep_in_range(left)
        self._keep_in_range(right)
        gap = self.code.let("i64", f"(i64){left.start} - {right.start}")
        self._keep_side(_Line(gap, _merge(left, right, "((i64){} - {})"), "i64"), relation, "0")


class _Line:
    def __init__(self, start: str, slope: Slope, element: str) -> None:
        self.start = start
        self.slope = slope
        self.element = element
        self.lowest, self.highest = ("INT32_MIN", "INT32_MAX") if element == "i32" else ("INT64_MIN", "INT64_MAX")


def _merge(first: _Line, second: _Line, template: str) -> Slope:
    axes = sorted(first.slope.keys() | second.slope.keys())
    return {axis: template.format(first.slope.get(axis, "0"), second.slope.get(axis, "0")) for axis in axes}


class WholeBlock(Slopes):
    """The C variable `holds` says whether everything followed is one straight line over the whole block."""

    def __init__(self, context: Context, shape: tuple[int | str, ...], start: Index = ()) -> None:
        super().__init__(context, start or ("0",) * len(shape), tuple(range(len(shape))))
        self.shape = shape
        self.holds = self.code.let("i32", "1", "regular")

    def reach(self, slope: Slope, sign: str) -> str:
        """How far a line gets above ("+") or below ("-") its start."""
        terms = [f"reach({sign}(i64){step}, {self.shape[axis]})" for axis, step in slope.items()]
        return " + ".join(terms) or "0"

    def confine(self, start: str, slope: Slope, low: str, high: str) -> None:
        down, up = self.reach(slope, "-"), self.reach(slope, "+")
        self.code.line(f"{self.holds} &= stays_within({start}, {down}, {up}, {low}, {high});")


class Run(Slopes):
    """Cuts the C variable `length` down to the elements, from `index` along `axis`, that form one straight line."""

    def __init__(self, context: Context, index: Index, axis: int, length: str) -> None:
        super().__init__(context, index, tuple(axis if other == axis else None for other in range(len(index))))
        self.axis = axis
        self.length = length

    def confine(self, start: str, slope: Slope, low: str, high: str) -> None:
        if slope:
            self.code.line(f"{self.length} = run_within({self.length}, {start}, {slope[self.axis]}, {low}, {high});")
