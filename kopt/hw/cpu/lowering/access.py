"""The ways to visit the elements that a load or a store touches: as a tile, in runs, or one by one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from kopt.hw.cpu.analysis.variation import QUOTIENT_OPS, REMAINDER_OPS, SHORTEST_PIECE, Trend, period
from kopt.hw.cpu.ir import ELEMENT_BYTES, NARROW_FLOATS, Value
from kopt.hw.cpu.lowering.buffers import Buffer, c_type
from kopt.hw.cpu.lowering.code import Index, origin, with_entry
from kopt.hw.cpu.lowering.context import Context
from kopt.hw.cpu.lowering.slopes import Run, Slope, WholeBlock


@dataclass
class Tile:
    """A block's place in a tensor. The rest holds only where the C condition `regular` does."""

    regular: str
    address: str
    steps: Slope  # in bytes
    first_byte: str
    last_byte: str
    rows: str = ""  # if it may be ragged: so many come first, and the others are masked off


@dataclass
class RowRun:
    index: Index  # of its first element
    length: str
    enabled: str
    address: str
    step: str  # in bytes


class Access:
    def __init__(self, context: Context, pointer: Value, mask: Value | None) -> None:
        self.context = context
        self.code = context.code
        self.pointer = pointer
        self.mask = mask
        self.shape = pointer.type.shape
        self.axes = pointer.type.long_axes
        self.element = memory_element(pointer)
        self.size = ELEMENT_BYTES[self.element]
        self.kind = c_type(self.element)
        self.converts = self.element in NARROW_FLOATS or self.element == "i1"
        self.operands = [pointer, mask] if mask else [pointer]

    def _is_piecewise(self, axis: int) -> bool:
        return all(self.context.variation[operand][axis] != Trend.IRREGULAR for operand in self.operands)

    @property
    def has_runs(self) -> bool:
        return bool(self.axes) and self._is_piecewise(self.axes[-1])

    @property
    def may_be_tile(self) -> bool:
        return self.has_runs and all(self._is_piecewise(axis) for axis in self.axes)

    def enabled(self, index: Index) -> str:
        return self.context.at(self.mask, index) if self.mask else "1"

    @property
    def may_be_ragged(self) -> bool:
        """A dot's tiles are tall, so that the mask often cuts many rows off."""
        if self.mask is None or len(self.axes) != 2 or not self.context.variation[self.mask][self.axes[0]]:
            return False
        return any(op.name == "tt.dot" for op in self.context.storage.start)

    def tile(self, *, ragged: bool = False) -> Tile:
        block = WholeBlock(self.context, self.shape)
        address, steps = block.follow(self.pointer)
        conditions = [block.holds, block.follow(self.mask)[0]] if self.mask else [block.holds]
        aligned = [f"{step} % {self.size} == 0" for step in steps.values()]
        first = f"{address} - (i64)({block.reach(steps, '-')})"
        last = f"{address} + (i64)({block.reach(steps, '+')}) + {self.size - 1}"
        regular = self.code.let("i32", " && ".join([*conditions, *aligned]), "regular")
        return Tile(regular, address, steps, first, last, self._leading_rows(regular, aligned) if ragged else "")

    def _leading_rows(self, regular: str, conditions: list[str]) -> str:
        """Makes `regular` hold too if those rows are regular, and no other is enabled."""
        context, code, axis, start = self.context, self.code, self.axes[0], origin(self.shape)
        assert self.mask is not None
        height = self.shape[axis]
        rows = code.let("i32", str(height), "rows")
        with code.block(f"if (!{regular})"):
            enabled, _ = Run(context, start, axis, rows).follow(self.mask)
            with code.block(f"if ({rows} < {height})"):
                head = WholeBlock(context, with_entry(self.shape, axis, rows))
                tail = WholeBlock(
                    context, with_entry(self.shape, axis, f"{height} - {rows}"), with_entry(start, axis, rows)
                )
                for operand in self.operands:
                    head.follow(operand)
                conditions = [*conditions, enabled, f"!{tail.follow(self.mask)[0]}", head.holds, tail.holds]
                code.line(f"{regular} = {' && '.join(conditions)};")
                code.line(f"if (!{regular}) {rows} = {height};")
        return rows

    def is_contiguous(self, tile: Tile) -> str:
        return f"{tile.regular} && {tile.steps.get(self.axes[-1], 0)} == {self.size}"

    def window(self, tile: Tile, condition: str, otherwise: Buffer, *, any_strides: bool = False) -> Buffer:
        """A buffer that is the tile itself where the condition holds."""
        name = self.code.let(
            f"{self.kind} *", f"{condition} ? ({self.kind} *){tile.address} : {otherwise.name}", "block"
        )
        strides = list(otherwise.strides)
        for axis in self.axes if any_strides else self.axes[:-1]:
            stride = f"{condition} ? {tile.steps.get(axis, 0)} / {self.size} : {strides[axis]}"
            strides[axis] = self.code.let("i64", stride, "stride")
        return Buffer(name, tuple(strides), borrowed=True)

    def move_tile(self, verb: str, tile: Tile, buffer: Buffer) -> None:
        """Copies between a dense buffer and the tile, two axes at a time."""
        *outer, rows = (None, *self.axes[:-1])
        planes = tuple(extent if axis in outer else 1 for axis, extent in enumerate(self.shape))
        with self.code.loops(planes, simd=False) as index:
            offsets = [f"{index[axis]} * {step}" for axis, step in tile.steps.items() if axis in outer]
            row_step, row_count = (0, 1) if rows is None else (tile.steps.get(rows, 0), tile.rows or self.shape[rows])
            arguments = (
                f"&{buffer.at(index)}, {' + '.join([tile.address, *offsets])}, "
                f"{row_step}, {tile.steps.get(self.axes[-1], 0)}, {row_count}, {self.shape[self.axes[-1]]}"
            )
            self.code.line(f"{verb}_tile_{self.element}({arguments});")

    def run_budget(self) -> str | None:
        """Where a divisor known only at run time may make runs too short to pay, a counter for `runs` to spend."""
        for op in self.context.storage.formulas(self.operands):
            divides = op.name in QUOTIENT_OPS | REMAINDER_OPS and period(op) is None
            if divides and Trend.LINEAR in self.context.variation[op.operands[0]]:
                return self.code.let("i32", str(4 * SHORTEST_PIECE), "budget")
        return None

    @contextmanager
    def runs(self, budget: str | None) -> Iterator[RowRun]:
        """Gives up once the budget is negative."""
        code, axis = self.code, self.axes[-1]
        extent = self.shape[axis]
        with code.loops(with_entry(self.shape, axis, 1), simd=False) as row:
            start, length = code.name("at"), code.name("length")
            condition = f"{start} < {extent}" + (f" && {budget} >= 0" if budget else "")
            with code.block(f"for (int {start} = 0, {length}; {condition}; {start} += {length})", start):
                code.line(f"{length} = {extent} - {start};")
                index = with_entry(row, axis, start)
                run = Run(self.context, index, axis, length)
                enabled = run.follow(self.mask)[0] if self.mask else "1"
                address, steps = run.follow(self.pointer)
                yield RowRun(index, length, enabled, address, steps.get(axis, "0"))
                if budget:
                    code.line(f"{budget} += {length} - {SHORTEST_PIECE};")

    def move_elements(self, verb: str, buffer: Buffer) -> None:
        """Works out each row's addresses in a vector loop, and then visits them."""
        context, axis = self.context, self.axes[-1]
        addresses = context.temporary("ptr", (self.shape[axis],))
        # What is the same in every row is computed once. As a formula, it could hold a division for each element.
        repeated = [
            op.operands[0]
            for op in context.storage.formulas(self.operands)
            if op.name == "tt.broadcast" and op.operands[0].type.long_axes == (axis,)
        ]
        with context.tabulated(repeated), self.code.loops(with_entry(self.shape, axis, 1), simd=False) as row:
            with self.code.loop(0, self.shape[axis], simd=True) as position:
                index = with_entry(row, axis, position)
                address = f"{self.enabled(index)} ? {context.at(self.pointer, index)} : MASKED_OFF"
                self.code.line(f"{addresses.at((position,))} = {address};")
            self.code.line(f"{verb}_each_{self.element}(&{buffer.at(row)}, {addresses.name}, {self.shape[axis]});")


def memory_element(pointer: Value) -> str:
    return "i64" if pointer.type.pointee == "ptr" else pointer.type.pointee
