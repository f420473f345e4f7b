"""How each block varies along each of its axes. This decides how a load or a store finds its addresses."""

from __future__ import annotations

from enum import IntEnum

from kopt.hw.cpu.ir import Kernel, Op, Value, constant_integer, is_elementwise, is_view, view_axes, walk

# Pieces shorter than this cost more to find than their elements cost to fetch one by one.
SHORTEST_PIECE = 6


class Trend(IntEnum):
    SAME = 0  # n
    STEPS = 1  # i // 64, i < n: constant, piece by piece
    LINEAR = 2  # 3 * i, i % 64: a straight line, piece by piece
    IRREGULAR = 3  # i * i, loaded data


# These keep a straight line straight.
LINEAR_OPS = frozenset(
    {
        "arith.addi",
        "arith.subi",
        "arith.extsi",
        "arith.extui",
        "arith.trunci",
        "arith.select",
        "arith.minsi",
        "arith.maxsi",
        "tt.addptr",
        "tt.bitcast",
        "tt.int_to_ptr",
        "tt.ptr_to_int",
    }
)
QUOTIENT_OPS = frozenset({"arith.divsi", "arith.divui", "arith.shrsi", "arith.shrui"})
REMAINDER_OPS = frozenset({"arith.remsi", "arith.remui", "arith.andi"})


class Variation:
    def __init__(self, kernel: Kernel, uniform_loads: frozenset[Op] = frozenset()) -> None:
        self.uniform_loads = uniform_loads  # assumed, and checked when they run; see speculation.py
        self._trends: dict[Value, tuple[Trend, ...]] = {}
        for op in walk(kernel.body):
            self.visit(op)

    def __getitem__(self, value: Value) -> tuple[Trend, ...]:
        if value in self._trends:
            return self._trends[value]
        return tuple(Trend.IRREGULAR if extent > 1 else Trend.SAME for extent in value.type.shape)

    def is_uniform(self, value: Value) -> bool:
        return not any(self[value])

    def has_structure(self, value: Value) -> bool:
        return any(trend in (Trend.STEPS, Trend.LINEAR) for trend in self[value])

    def visit(self, op: Op) -> None:
        if len(op.results) != 1:
            return
        shape = op.result.type.shape
        trends = [Trend.SAME] * len(shape)
        if op.name == "tt.make_range":
            trends = [Trend.LINEAR if shape[0] > 1 else Trend.SAME]
        elif is_view(op):
            for trend, axis in zip(self[op.operands[0]], view_axes(op), strict=True):
                if axis is not None and shape:
                    trends[axis] = trend
        elif is_elementwise(op):
            for axis in range(len(shape)):
                # A select's condition may be a scalar.
                operands = [self[operand][axis] if operand.type.shape else Trend.SAME for operand in op.operands]
                trends[axis] = _combine(op, operands)
        elif op.name not in ("arith.constant", "ub.poison") and op not in self.uniform_loads:
            return
        self._trends[op.result] = tuple(trends)


def period(op: Op) -> int | None:
    """After how many values of its first operand a quotient steps or a remainder wraps, if that is a constant."""
    constant = constant_integer(op.operands[1])
    if constant is None or constant < 0:
        return None
    if op.name in ("arith.shrsi", "arith.shrui"):
        return 1 << constant if constant < 31 else None
    if op.name == "arith.andi":
        return constant + 1 if constant & (constant + 1) == 0 and constant < 1 << 31 else None
    return constant


def _combine(op: Op, operands: list[Trend]) -> Trend:
    worst = max(operands, default=Trend.SAME)
    if worst == Trend.SAME:
        return worst
    if op.result.type.element not in ("i1", "i32", "i64", "ptr"):
        return Trend.IRREGULAR
    if worst != Trend.LINEAR:
        return worst
    if op.name == "arith.cmpi":
        return Trend.STEPS
    if op.result.type.element == "i1":
        return Trend.IRREGULAR
    if op.name in LINEAR_OPS or (op.name == "arith.muli" and min(operands) < Trend.LINEAR):
        return Trend.LINEAR
    if op.name == "arith.shli" and operands[1] < Trend.LINEAR:
        return Trend.LINEAR
    if op.name in QUOTIENT_OPS | REMAINDER_OPS and operands[1] < Trend.LINEAR and _has_long_pieces(op):
        return Trend.STEPS if op.name in QUOTIENT_OPS else Trend.LINEAR
    return Trend.IRREGULAR


def _has_long_pieces(op: Op) -> bool:
    length = period(op)
    if length is None:
        return op.name.startswith(("arith.div", "arith.rem"))
    return length >= SHORTEST_PIECE
