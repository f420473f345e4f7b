"""Matrix products, by the register-tiled kernel in runtime/dot.h. Every input precision computes in full."""

from __future__ import annotations

from kopt.hw.cpu.ir import NARROW_FLOATS, Op, Value, is_view, view_axes
from kopt.hw.cpu.lowering.buffers import Buffer, c_type
from kopt.hw.cpu.lowering.context import Context, lowers

# The widest panel of the right factor that runtime/dot.h packs, in elements.
_PANEL_COLUMNS = 64


@lowers("tt.dot")
def dot(context: Context, op: Op) -> None:
    left, right, addend = op.operands
    element = op.result.type.element
    kind = c_type(element)
    *batch, rows, columns = op.result.type.shape
    depth = left.type.shape[-1]
    is_bits = _takes_bits(op)
    factors = [_factor(context, factor, "i16" if is_bits else kind) for factor in (left, right)]
    if _can_overwrite(context, op, addend):
        total = context.buffers[op.result] = context.buffers[addend]
    else:
        total = context.fill(context.allocate(op.result), addend)
    packed_left = context.temporary(kind, (rows, depth))
    panel = context.temporary(kind, (depth, min(columns, _PANEL_COLUMNS)))

    name, sizes = f"dot_{'bf16' if is_bits else kind}_{rows}x{columns}x{depth}", f"{rows}, {columns}, {depth}"
    context.definitions.add(f"DEFINE_BF16_DOT({name}, {sizes})" if is_bits else f"DEFINE_DOT({name}, {kind}, {sizes})")
    with context.code.loops(tuple(batch), simd=False) as outer:
        corner = (*outer, "0", "0")
        matrices = ", ".join(f"&{factor.at(corner)}, {factor.strides[-2]}, {factor.strides[-1]}" for factor in factors)
        live = factors[0].rows or rows
        context.code.line(f"{name}(&{total.at(corner)}, {live}, {matrices}, {packed_left.name}, {panel.name});")
    if element in NARROW_FLOATS:
        with context.code.loops(op.result.type.shape) as index:
            context.code.line(f"{total.at(index)} = round_{element}({total.at(index)});")


def is_only_a_left_factor(context: Context, value: Value) -> bool:
    """Whether nothing reads the matrix but dots, on their left and from its own buffer."""

    def takes_it(op: Op) -> bool:
        if op.name != "tt.dot" or op.operands[0] is not value:
            return False
        is_as_stored = _takes_bits(op) or c_type(value.type.element) == c_type(op.result.type.element)
        return is_as_stored and not any(value in context.storage.sources(each) for each in op.operands[1:])

    return len(value.type.shape) == 2 and all(map(takes_it, context.storage.consumers(value)))


def _takes_bits(op: Op) -> bool:
    """See `move_bf16_as_bits`."""
    return op.operands[0].type.element == "i16" and op.result.type.element == "f32"


def _factor(context: Context, value: Value, kind: str) -> Buffer:
    if c_type(value.type.element) == kind and (existing := _existing_buffer(context, value)):
        return existing
    return context.fill(context.temporary(kind, value.type.shape), value)


def _existing_buffer(context: Context, value: Value) -> Buffer | None:
    """The value's buffer; for a transpose or another view, its operand's buffer with the strides rearranged."""
    op = value.producer
    if op is None or not context.storage.is_inlined(value):
        return context.buffers[value] if context.buffers[value].strides else None
    source = _existing_buffer(context, op.operands[0]) if is_view(op) else None
    if source is None:
        return None
    strides = dict(zip(view_axes(op), source.strides, strict=True))
    return Buffer(source.name, tuple(strides.get(axis, "0") for axis in range(len(value.type.shape))))


def _can_overwrite(context: Context, op: Op, addend: Value) -> bool:
    """Whether the addend is the enclosing loop's accumulator, which nothing else reads."""
    loops = context.storage.loops[op]
    return bool(loops) and addend in loops[-1].regions[0][0].arguments and context.storage.users[addend] == [op]
