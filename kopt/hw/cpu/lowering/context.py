"""The state of one kernel's lowering, and the table of rules by op."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from kopt.hw.cpu.analysis.storage import Storage
from kopt.hw.cpu.analysis.variation import Variation
from kopt.hw.cpu.errors import UnsupportedOp
from kopt.hw.cpu.ir import Kernel, Op, Shape, Value, is_formula, is_view, view_axes
from kopt.hw.cpu.lowering import arithmetic
from kopt.hw.cpu.lowering.buffers import Buffer, Scratch, c_bytes, c_type, dense_strides
from kopt.hw.cpu.lowering.code import Code, Index, with_entry
from kopt.hw.cpu.lowering.prefetch import STRIP, Prefetcher

Rule = Callable[["Context", Op], None]
_RULES: dict[str, Rule] = {}


def lowers(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


class Context:
    def __init__(self, kernel: Kernel, uniform_loads: frozenset[Op] = frozenset()) -> None:
        self.variation = Variation(kernel, uniform_loads)
        self.storage = Storage(kernel, self.variation)
        self.code = Code()
        self.scratch = Scratch()
        self.buffers: dict[Value, Buffer] = {}
        self.assertions: list[str] = []  # a program returns 1 + the index of the one that failed
        self.definitions: set[str] = set()  # uses of the runtime's macros that define functions
        self.prefetcher = Prefetcher(self.code, self.scratch, self.storage, self.variation)
        self._current = kernel.body[0].ops[0]

    def lower(self, ops: Sequence[Op]) -> None:
        for op in ops:
            self.advance_to(op)
            if not is_formula(op):
                if op.name not in _RULES:
                    raise UnsupportedOp(op.name)
                _RULES[op.name](self, op)
            elif not op.result.type.shape:
                self.bind(op.result, self._formula(op, ()))
            elif not self.storage.is_inlined(op.result):
                self._store_formula(op)

    def advance_to(self, op: Op) -> None:
        """Frees the scratch memory of values that are dead when `op` runs."""
        self._current = op

    def at(self, value: Value, index: Index) -> str:
        """The name of a C variable that holds one element of a value."""
        if not value.type.shape:
            return self.buffers[value].name
        index = tuple(entry if trend else "0" for entry, trend in zip(index, self.variation[value], strict=True))
        op = value.producer if value not in self.buffers else None
        if op and is_view(op):
            return self._formula(op, index)

        def expression() -> str:
            return self._formula(op, index) if op else self.buffers[value].at(index)

        return self.code.let_once(value, index, c_type(value.type.element), expression)

    def bind(self, scalar: Value, expression: str) -> None:
        self.buffers[scalar] = Buffer(self.code.let(c_type(scalar.type.element), expression))

    def temporary(self, element: str, shape: Shape, until: int = 0) -> Buffer:
        """Memory that lasts through the current op, or until a later position."""
        kind = c_type(element)
        if not shape:
            return Buffer(self.code.let(kind, "0"))
        offset = self.scratch.reserve(math.prod(shape) * c_bytes(element), self.storage.start[self._current], until)
        return Buffer(self.code.let(f"{kind} *", f"({kind} *)(scratch + {offset})", "block"), dense_strides(shape))

    def allocate(self, value: Value, until: int = 0) -> Buffer:
        """Gives a value memory of its own for as long as it is used."""
        until = max(until, self.storage.last_use(value))
        self.buffers[value] = self.temporary(value.type.element, value.type.shape, until)
        return self.buffers[value]

    @contextmanager
    def sweep(self, shape: Shape, tensors: Sequence[Buffer] = ()) -> Iterator[Index]:
        """A vectorised pass over a shape. Long rows go strip by strip, with prefetching in between.

        `tensors` are buffers of this shape that the pass reads or writes in place.
        """
        code, between_passes = self.code, self.prefetcher.has_streams(self._current)
        axis = max((axis for axis, extent in enumerate(shape) if extent > 1), default=None)
        if axis is None or shape[axis] <= STRIP or not (between_passes or tensors):
            with code.loops(shape) as index:
                yield index
            return
        element_bytes = " + ".join(f"sizeof *{tensor.name}" for tensor in tensors)
        large = not between_passes and code.let("i32", f"worth_prefetching(launch, {shape[axis]} * ({element_bytes}))")
        with code.loops(with_entry(shape, axis, shape[axis] // STRIP), simd=False) as strip:
            self.prefetcher.advance(self._current)
            for tensor in tensors if large else ():
                first = tensor.at(with_entry(strip, axis, f"{strip[axis]} * {STRIP}"))
                code.line(f"if ({large}) prefetch_ahead(&{first}, {STRIP} * sizeof *{tensor.name});")
            with code.loop(0, STRIP, simd=True) as lane:
                yield with_entry(strip, axis, f"{strip[axis]} * {STRIP} + {lane}")

    def fill(self, target: Buffer, value: Value, tensors: Sequence[Buffer] = ()) -> Buffer:
        with self.sweep(value.type.shape, tensors) as index:
            self.code.line(f"{target.at(index)} = {self.at(value, index)};")
        return target

    def copy_of(self, value: Value) -> Buffer:
        return self.fill(self.temporary(value.type.element, value.type.shape), value)

    @contextmanager
    def tabulated(self, values: Sequence[Value]) -> Iterator[None]:
        """Keeps inlined values in memory for a part of the current op."""
        tables = [value for value in dict.fromkeys(values) if value not in self.buffers and any(self.variation[value])]
        for value in tables:
            self.buffers[value] = self.copy_of(value)
        yield
        for value in tables:
            del self.buffers[value]

    def _store_formula(self, op: Op) -> None:
        value = op.result
        trends = self.variation[value]
        shape = tuple(extent if trend else 1 for extent, trend in zip(value.type.shape, trends, strict=True))
        target = self.buffers[value] = self.temporary(value.type.element, shape, self.storage.last_use(value))
        with self.sweep(shape) as index:
            self.code.line(f"{target.at(index)} = {self._formula(op, index)};")

    def _formula(self, op: Op, index: Index) -> str:
        if is_view(op):
            return self.at(op.operands[0], tuple("0" if axis is None else index[axis] for axis in view_axes(op)))
        if op.name == "tt.make_range":
            start = op.attribute(r"start = (-?\d+)")
            return index[0] if start == "0" else f"{index[0]} + {start}"
        return arithmetic.expression(op, [self.at(operand, index) for operand in op.operands])
