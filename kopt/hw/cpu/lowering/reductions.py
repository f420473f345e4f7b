"""Reductions and scans, with any number of operands and any combining function."""

from __future__ import annotations

from collections.abc import Sequence

from kopt.hw.cpu.ir import Op, Shape
from kopt.hw.cpu.lowering.buffers import Buffer, c_type
from kopt.hw.cpu.lowering.code import Index, with_entry
from kopt.hw.cpu.lowering.context import Context, lowers
from kopt.hw.cpu.lowering.control import call_region

# Partial results that a row keeps: several vectors' worth, so that no addition waits for the one before.
_PARTIALS = 64
# An axis this short is folded in one expression.
_SHORT_AXIS = 4


def _combine(context: Context, op: Op, left: Sequence[str], right: Sequence[str]) -> list[str]:
    return call_region(context, op.regions[0], [*left, *right])


def _elements(context: Context, op: Op, index: Index) -> list[str]:
    return [context.at(operand, index) for operand in op.operands]


def _read(buffers: Sequence[Buffer], index: Index) -> list[str]:
    return [buffer.at(index) for buffer in buffers]


def _write(context: Context, buffers: Sequence[Buffer], index: Index, values: Sequence[str]) -> None:
    for buffer, value in zip(buffers, values, strict=True):
        context.code.line(f"{buffer.at(index)} = {value};")


def _without(index: Index, axis: int) -> Index:
    return index[:axis] + index[axis + 1 :]


def _split_at(shape: Shape, axis: int) -> tuple[Shape, Shape]:
    return shape[:axis], shape[axis + 1 :]


@lowers("tt.reduce")
def reduce(context: Context, op: Op) -> None:
    source = op.operands[0].type
    results = [context.allocate(result) for result in op.results]
    if source.shape[op.axis] <= _SHORT_AXIS:
        _reduce_short(context, op, results)
    elif op.axis == source.long_axes[-1]:
        _reduce_rows(context, op, results)
    else:
        _reduce_columns(context, op, results)


def _reduce_short(context: Context, op: Op, results: list[Buffer]) -> None:
    shape, axis = op.operands[0].type.shape, op.axis
    with context.code.loops(with_entry(shape, axis, 1)) as index:
        total = _elements(context, op, index)
        for position in range(1, shape[axis]):
            total = _combine(context, op, total, _elements(context, op, with_entry(index, axis, str(position))))
        _write(context, results, _without(index, axis), total)


def _reduce_rows(context: Context, op: Op, results: list[Buffer]) -> None:
    """Along the vectorised axis: folds each row into partial results, then halves those until one is left."""
    code, shape, axis = context.code, op.operands[0].type.shape, op.axis
    width = min(shape[axis], _PARTIALS)
    with code.loops(with_entry(shape, axis, 1), simd=False) as row:
        partials = [Buffer(code.name("partial"), ("1",)) for _ in results]
        for partial, result in zip(partials, op.results, strict=True):
            code.line(f"{c_type(result.type.element)} {partial.name}[{width}] ALIGNED;")
        with code.loops((width,)) as lane:
            _write(context, partials, lane, _elements(context, op, with_entry(row, axis, lane[0])))
        if shape[axis] > width:
            with code.loop(1, shape[axis] // width) as strip:
                context.prefetcher.advance(op)
                with code.loops((width,)) as lane:
                    elements = _elements(context, op, with_entry(row, axis, f"{strip} * {width} + {lane[0]}"))
                    _write(context, partials, lane, _combine(context, op, _read(partials, lane), elements))
        while width := width // 2:
            with code.loops((width,)) as lane:
                upper = _read(partials, (f"{lane[0]} + {width}",))
                _write(context, partials, lane, _combine(context, op, _read(partials, lane), upper))
        _write(context, results, _without(row, axis), _read(partials, ("0",)))


def _reduce_columns(context: Context, op: Op, results: list[Buffer]) -> None:
    code, shape = context.code, op.operands[0].type.shape
    outer_shape, inner_shape = _split_at(shape, op.axis)
    with code.loops(outer_shape, simd=False) as outer:
        with code.loops(inner_shape) as inner:
            _write(context, results, outer + inner, _elements(context, op, (*outer, "0", *inner)))
        with code.loop(1, shape[op.axis]) as position, code.loops(inner_shape) as inner:
            elements = _elements(context, op, (*outer, position, *inner))
            _write(context, results, outer + inner, _combine(context, op, _read(results, outer + inner), elements))


@lowers("tt.scan")
def scan(context: Context, op: Op) -> None:
    code, shape = context.code, op.operands[0].type.shape
    extent = shape[op.axis]
    outer_shape, inner_shape = _split_at(shape, op.axis)
    results = [
        context.fill(context.allocate(result), operand) for result, operand in zip(op.results, op.operands, strict=True)
    ]
    reverse = "reverse = true" in op.text
    with code.loops(outer_shape, simd=False) as outer, code.loop(1, extent) as step, code.loops(inner_shape) as inner:
        here, before = (f"{extent - 1} - {step}", f"{extent} - {step}") if reverse else (step, f"{step} - 1")
        index = (*outer, here, *inner)
        total = _combine(context, op, _read(results, (*outer, before, *inner)), _read(results, index))
        _write(context, results, index, total)
