"""Rewrites of the IR that expose structure to the analyses."""

from __future__ import annotations

from kopt.hw.cpu.analysis.variation import Variation
from kopt.hw.cpu.ir import Block, Kernel, Op, Region, Type, Value, walk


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
