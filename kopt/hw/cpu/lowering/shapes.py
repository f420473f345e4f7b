"""Ops that move a block's elements in ways that are not mere views."""

from __future__ import annotations

from kopt.hw.cpu.ir import Op
from kopt.hw.cpu.lowering.buffers import Buffer, dense_strides
from kopt.hw.cpu.lowering.code import with_entry
from kopt.hw.cpu.lowering.context import Context, lowers


@lowers("tt.reshape")
def reshape(context: Context, op: Op) -> None:
    source = op.operands[0]
    context.fill(Buffer(context.allocate(op.result).name, dense_strides(source.type.shape)), source)


@lowers("tt.cat")
def concatenate(context: Context, op: Op) -> None:
    first, second = op.operands
    target = context.fill(context.allocate(op.result), first)
    context.fill(Buffer(f"({target.name} + {first.type.size})", target.strides), second)


@lowers("tt.join")
def join(context: Context, op: Op) -> None:
    target = context.allocate(op.result)
    with context.code.loops(op.operands[0].type.shape) as index:
        for side, operand in zip("01", op.operands, strict=True):
            context.code.line(f"{target.at((*index, side))} = {context.at(operand, index)};")


@lowers("tt.split")
def split(context: Context, op: Op) -> None:
    targets = [context.allocate(result) for result in op.results]
    with context.code.loops(op.result.type.shape) as index:
        for side, target in zip("01", targets, strict=True):
            context.code.line(f"{target.at(index)} = {context.at(op.operands[0], (*index, side))};")


@lowers("tt.gather")
def gather(context: Context, op: Op) -> None:
    source, positions = op.operands
    table, target = context.copy_of(source), context.allocate(op.result)
    last = source.type.shape[op.axis] - 1
    with context.code.loops(positions.type.shape) as index:
        # Out of range is undefined in Triton; here it stays inside the block.
        position = f"(i32)MIN((u32){context.at(positions, index)}, {last}u)"
        context.code.line(f"{target.at(index)} = {table.at(with_entry(index, op.axis, position))};")


@lowers("tt.histogram")
def histogram(context: Context, op: Op) -> None:
    source, *masks = op.operands
    code, counts, bins = context.code, context.allocate(op.result), op.result.type.size
    code.line(f"fill_i32({counts.name}, 0, {bins});")
    with code.loops(source.type.shape, simd=False) as index:
        value = context.at(source, index)
        conditions = [f"(u64){value} < {bins}", *(context.at(mask, index) for mask in masks)]
        code.line(f"if ({' && '.join(conditions)}) {counts.name}[{value}]++;")
