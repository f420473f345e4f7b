"""Loads and stores. Each takes the best of three ways that its addresses and its mask allow.

1. The whole block is unmasked and evenly strided. A load then points at the tensor instead of copying it, and a
   store computes straight into the tensor; or the block moves as a tile, which may transpose or convert it.
2. Each row falls into runs that are evenly strided, and masked either wholly or not at all.
3. Elements move one by one.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from kopt.hw.cpu.analysis.variation import Trend
from kopt.hw.cpu.ir import ELEMENT_BYTES, NARROW_FLOATS, Op, Value
from kopt.hw.cpu.lowering.buffers import Buffer, c_type
from kopt.hw.cpu.lowering.code import Index, with_entry
from kopt.hw.cpu.lowering.context import Context, lowers
from kopt.hw.cpu.lowering.slopes import Run, Slope, WholeBlock


@dataclass
class _Tile:
    """A block's place in a tensor. The rest holds only where the C condition `regular` does."""

    regular: str
    address: str
    steps: Slope  # in bytes
    first_byte: str
    last_byte: str


@dataclass
class _RowRun:
    index: Index  # of its first element
    length: str
    enabled: str
    address: str
    step: str  # in bytes


class _Access:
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

    def _is_piecewise(self, axis: int) -> bool:
        operands = [self.pointer, self.mask] if self.mask else [self.pointer]
        return all(self.context.variation[operand][axis] != Trend.IRREGULAR for operand in operands)

    @property
    def has_runs(self) -> bool:
        return bool(self.axes) and self._is_piecewise(self.axes[-1])

    @property
    def may_be_tile(self) -> bool:
        return self.has_runs and all(self._is_piecewise(axis) for axis in self.axes)

    def enabled(self, index: Index) -> str:
        return self.context.at(self.mask, index) if self.mask else "1"

    def tile(self) -> _Tile:
        block = WholeBlock(self.context, self.shape)
        address, steps = block.follow(self.pointer)
        conditions = [block.holds, block.follow(self.mask)[0]] if self.mask else [block.holds]
        conditions += [f"{step} % {self.size} == 0" for step in steps.values()]
        first = f"{address} - (i64)({block.reach(steps, '-')})"
        last = f"{address} + (i64)({block.reach(steps, '+')}) + {self.size - 1}"
        return _Tile(self.code.let("i32", " && ".join(conditions), "regular"), address, steps, first, last)

    def is_contiguous(self, tile: _Tile) -> str:
        return f"{tile.regular} && {tile.steps.get(self.axes[-1], 0)} == {self.size}"

    def window(self, tile: _Tile, condition: str, otherwise: Buffer, *, any_strides: bool = False) -> Buffer:
        """A buffer that is the tile itself where the condition holds."""
        name = self.code.let(
            f"{self.kind} *", f"{condition} ? ({self.kind} *){tile.address} : {otherwise.name}", "block"
        )
        strides = list(otherwise.strides)
        for axis in self.axes if any_strides else self.axes[:-1]:
            stride = f"{condition} ? {tile.steps.get(axis, 0)} / {self.size} : {strides[axis]}"
            strides[axis] = self.code.let("i64", stride, "stride")
        return Buffer(name, tuple(strides), borrowed=True)

    def move_tile(self, verb: str, tile: _Tile, buffer: Buffer) -> None:
        """Copies between a dense buffer and the tile, two axes at a time."""
        *outer, rows = (None, *self.axes[:-1])
        planes = tuple(extent if axis in outer else 1 for axis, extent in enumerate(self.shape))
        with self.code.loops(planes, simd=False) as index:
            offsets = [f"{index[axis]} * {step}" for axis, step in tile.steps.items() if axis in outer]
            row_step, row_count = (0, 1) if rows is None else (tile.steps.get(rows, 0), self.shape[rows])
            arguments = (
                f"&{buffer.at(index)}, {' + '.join([tile.address, *offsets])}, "
                f"{row_step}, {tile.steps.get(self.axes[-1], 0)}, {row_count}, {self.shape[self.axes[-1]]}"
            )
            self.code.line(f"{verb}_tile_{self.element}({arguments});")

    @contextmanager
    def runs(self) -> Iterator[_RowRun]:
        axis = self.axes[-1]
        extent = self.shape[axis]
        with self.code.loops(with_entry(self.shape, axis, 1), simd=False) as row:
            start, length = self.code.name("at"), self.code.name("length")
            with self.code.block(f"for (int {start} = 0, {length}; {start} < {extent}; {start} += {length})", start):
                self.code.line(f"{length} = {extent} - {start};")
                index = with_entry(row, axis, start)
                run = Run(self.context, index, axis, length)
                enabled = run.follow(self.mask)[0] if self.mask else "1"
                address, steps = run.follow(self.pointer)
                yield _RowRun(index, length, enabled, address, steps.get(axis, "0"))


def memory_element(pointer: Value) -> str:
    return "i64" if pointer.type.pointee == "ptr" else pointer.type.pointee


@lowers("tt.load")
def load(context: Context, op: Op) -> None:
    pointer, mask, other = (*op.operands, None, None)[:3]
    assert pointer is not None
    access, code = _Access(context, pointer, mask), context.code
    if op in context.variation.uniform_loads:
        _load_uniform(access, op.result)
        return
    target = context.allocate(op.result)
    volatile = "isVolatile = true" in op.text
    if volatile or not access.has_runs:
        if volatile:
            code.line("__atomic_thread_fence(__ATOMIC_ACQUIRE);")
        with code.loops(access.shape, simd=False) as index:
            fetched = f"read_{access.element}({context.at(pointer, index)})"
            fallback = context.at(other, index) if other else "0"
            code.line(f"{target.at(index)} = {access.enabled(index)} ? {fetched} : {fallback};")
        return
    if not access.may_be_tile:
        _load_runs(access, target, other)
        return

    tile = access.tile()
    context.prefetcher.observe(op, tile.address)
    copied = "1"
    if not access.converts and context.storage.can_stay_in_place(op):
        # A dot packs its factors itself, from any strides.
        only_dots = all(user.name == "tt.dot" for user in context.storage.consumers(op.result))
        borrowed = code.let("i32", tile.regular if only_dots else access.is_contiguous(tile), "in_place")
        context.buffers[op.result] = access.window(tile, borrowed, target, any_strides=only_dots)
        copied = f"!{borrowed}"
    with code.block(f"if (!{tile.regular})"):
        _load_runs(access, target, other)
    with code.block(f"else if ({copied})"):
        access.move_tile("read", tile, target)


def _load_uniform(access: _Access, result: Value) -> None:
    tile = access.tile()
    access.code.line(f"if (!{tile.regular} || {tile.steps.get(access.axes[-1], 0)}) return WRONG_GUESS;")
    access.context.bind(result, f"read_{access.element}({tile.address})")


def _load_runs(access: _Access, target: Buffer, other: Value | None) -> None:
    context, code, axis = access.context, access.code, access.axes[-1]
    with access.runs() as run:
        with code.block(f"if ({run.enabled})"):
            code.line(f"read_run_{access.element}(&{target.at(run.index)}, {run.address}, {run.step}, {run.length});")
        with code.block("else"):
            if other is None or not context.variation[other][axis]:
                filler = context.at(other, run.index) if other else "0"
                code.line(f"fill_{access.kind}(&{target.at(run.index)}, {filler}, {run.length});")
                return
            with code.loop(run.index[axis], f"{run.index[axis]} + {run.length}") as position:
                index = with_entry(run.index, axis, position)
                code.line(f"{target.at(index)} = {context.at(other, index)};")


@lowers("tt.store")
def store(context: Context, op: Op) -> None:
    pointer, value, *masks = op.operands
    access, code = _Access(context, pointer, masks[0] if masks else None), context.code
    for operand in (pointer, *masks):
        _release_tensors(context, operand)
    if not access.has_runs:
        staged = context.copy_of(value)
        with code.loops(access.shape, simd=False) as index:
            write = f"write_{access.element}({context.at(pointer, index)}, {staged.at(index)});"
            code.line(f"if ({access.enabled(index)}) {write}")
        return
    if not access.may_be_tile:
        _store_runs(access, context.copy_of(value))
        return

    tile = access.tile()
    staged = context.temporary(value.type.element, access.shape)
    direct, target = "0", staged
    if not access.converts:
        conditions = [access.is_contiguous(tile), *_spares_sources(access, tile, value)]
        direct = code.let("i32", " && ".join(conditions), "in_place")
        target = access.window(tile, direct, staged)
    context.fill(target, value)
    context.prefetcher.observe(op, tile.address)
    with code.block(f"if (!{tile.regular})"):
        _store_runs(access, staged)
    with code.block(f"else if (!{direct})"):
        access.move_tile("write", tile, staged)


def _store_runs(access: _Access, staged: Buffer) -> None:
    with access.runs() as run:
        arguments = f"&{staged.at(run.index)}, {run.address}, {run.step}, {run.length}"
        access.code.line(f"if ({run.enabled}) write_run_{access.element}({arguments});")


def _release_tensors(context: Context, value: Value) -> None:
    """Copies the loads that a store's addresses or mask read in place, since the store might overwrite them."""
    for source in context.storage.sources(value):
        if context.buffers[source].borrowed:
            context.buffers[source] = context.copy_of(source)


def _spares_sources(access: _Access, tile: _Tile, value: Value) -> Iterator[str]:
    """Conditions under which writing the tile changes no element that `value` has yet to read."""
    for source, aligned in access.context.storage.sources(value).items():
        buffer = access.context.buffers[source]
        if not buffer.borrowed:
            continue
        size, start = ELEMENT_BYTES[source.type.element], f"(i64){buffer.name}"
        spans = [(buffer.strides[axis], source.type.shape[axis]) for axis in source.type.long_axes]
        down = " + ".join(f"reach(-{stride}, {extent})" for stride, extent in spans)
        up = " + ".join(f"reach({stride}, {extent})" for stride, extent in spans)
        apart = f"{start} + (i64)({up} + 1) * {size} <= {tile.first_byte}"
        apart += f" || {start} - (i64)({down}) * {size} > {tile.last_byte}"
        if aligned and size == access.size:
            same = [f"{buffer.strides[axis]} * {size} == {tile.steps.get(axis, 0)}" for axis in access.axes]
            same += [f"{buffer.strides[axis]} != 0" for axis in access.axes[:-1]]
            apart += f" || ({start} == {tile.address} && {' && '.join(same)})"
        yield f"({apart})"
