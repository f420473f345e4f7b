"""Rewrites of the IR that expose structure to the analyses."""

from __future__ import annotations

from dataclasses import replace

from kopt.hw.cpu.analysis.variation import Variation
from kopt.hw.cpu.ir import Block, Kernel, Op, Region, Type, Value, is_view, walk


def carry_offsets(kernel: Kernel) -> None:
    """Makes loops that do `pointers += step` carry one scalar offset instead of the block.

    The block is then `initial + offset` in every iteration, a formula whose strides can be read off.
    """
    _rewrite_region(kernel.body, Variation(kernel))


def _rewrite_region(region: Region, variation: Variation) -> None:
    for block in region:
        for op in list(block.ops):
            # Inner loops first: that turns their results into sums, which the outer loop can follow.
            for nested in op.regions:
                _rewrite_region(nested, variation)
            if op.name == "scf.for":
                for slot in range(len(op.results)):
                    _rewrite_slot(block, op, slot, variation)


def _steps(carried: Value, yielded: Value, variation: Variation) -> list[Value] | None:
    """The uniform blocks that one iteration adds to `carried`, if that is all that it does."""
    steps = []
    while yielded is not carried:
        op = yielded.producer
        if op is None or op.name not in ("tt.addptr", "arith.addi"):
            return None
        yielded, step = op.operands
        if op.name == "arith.addi" and variation.is_uniform(yielded):
            yielded, step = step, yielded
        if not variation.is_uniform(step):
            return None
        steps.append(step)
    return steps


def _rewrite_slot(parent: Block, loop: Op, slot: int, variation: Variation) -> None:
    body = loop.regions[0][0]
    initial, carried, result = loop.operands[3 + slot], body.arguments[1 + slot], loop.results[slot]
    if not carried.type.shape or carried.type.element not in ("ptr", "i32", "i64"):
        return
    steps = _steps(carried, body.terminator.operands[slot], variation)
    if steps is None:
        return

    scalar = Type("i64" if carried.type.element == "ptr" else carried.type.element)
    zero = Op.make("arith.constant", [], scalar, " 0")
    parent.ops.insert(parent.ops.index(loop), zero)
    loop.operands[3 + slot] = zero.result
    offset = body.arguments[1 + slot] = Value(scalar)
    loop.results[slot] = Value(scalar, loop)

    body.ops[:0] = _define_as_sum(carried, initial, offset, variation)
    after = parent.ops.index(loop) + 1
    parent.ops[after:after] = _define_as_sum(result, initial, loop.results[slot], variation)
    for step in steps:
        first = Op.make("tt.unsplat", [step], Type(step.type.element))
        widened = Op.make("arith.extsi", [first.result], scalar)
        total = Op.make("arith.addi", [offset, widened.result], scalar)
        body.ops[-1:-1] = [first, widened, total]
        offset = total.result
    body.terminator.operands[slot] = offset


def _define_as_sum(value: Value, initial: Value, offset: Value, variation: Variation) -> list[Op]:
    splat = Op.make("tt.splat", [offset], Type(offset.type.element, value.type.shape))
    variation.visit(splat)
    name = "tt.addptr" if value.type.element == "ptr" else "arith.addi"
    value.producer = Op(name, [initial, splat.result], [value])
    return [splat, value.producer]


def skip_rounding_before_stores(kernel: Kernel) -> None:
    """Lets a store take the f32 value that was narrowed for it, because writing it rounds in the same way."""
    for op in walk(kernel.body):
        source = op.operands[1].producer if op.name == "tt.store" else None
        if source and source.name == "arith.truncf" and source.operands[0].type.element == "f32":
            op.operands[1] = source.operands[0]


def move_bf16_as_bits(kernel: Kernel) -> None:
    """Makes loads, stores and dots take blocks of bf16 as integers, which can be read and written where they lie.

    Converting them is then a formula, inside the loop that computes with them.
    """
    regions = [kernel.body, *(region for op in walk(kernel.body) for region in op.regions)]
    for block in (block for region in regions for block in region):
        ops, block.ops = block.ops, []
        for op in ops:
            is_access = op.name in ("tt.load", "tt.store") and op.operands[0].type.pointee == "bf16"
            if (is_access and op.operands[0].type.long_axes) or _is_bf16_dot(op):
                op.operands = [_as_bits(each, block) for each in op.operands]
            block.ops.append(op)
            if op.name == "tt.load" and op.operands[0].type.pointee != op.result.type.element == "bf16":
                loaded = op.result
                op.results = [Value(replace(loaded.type, element="i16"), op)]
                loaded.producer = Op("tt.bitcast", [op.result], [loaded])
                block.ops.append(loaded.producer)


def _is_bf16_dot(op: Op) -> bool:
    if op.name != "tt.dot" or any(each.type.element != "bf16" for each in op.operands[:2]):
        return False
    depth, columns = op.operands[1].type.shape[-2:]
    return op.result.type.element == "f32" and depth > 1 and columns >= 16


def _as_bits(value: Value, block: Block) -> Value:
    """For a value in bf16, or a pointer to one. Any other stays as it is."""
    kind, source = value.type, value.producer
    if "bf16" not in (kind.element, kind.pointee):
        return value
    if kind.pointee:
        op = Op.make("tt.bitcast", [value], replace(kind, pointee="i16"))
    elif source and source.name == "tt.bitcast" and source.operands[0].type.element == "i16":
        return source.operands[0]
    elif source and is_view(source) and source.operands[0].type.shape:
        op = Op.make(source.name, [_as_bits(source.operands[0], block)], replace(kind, element="i16"), source.text)
    elif source and source.name == "arith.truncf" and source.operands[0].type.element == "f32":
        wide = Op.make("arith.extf", source.operands, kind)  # relabels it: taking the bits rounds
        block.ops.append(wide)
        op = Op.make("tt.bitcast", [wide.result], replace(kind, element="i16"))
    else:
        op = Op.make("tt.bitcast", [value], replace(kind, element="i16"))
    block.ops.append(op)
    return op.result
