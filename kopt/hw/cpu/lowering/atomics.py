"""Atomic updates. All are sequentially consistent, which covers every ordering that Triton can ask for."""

from __future__ import annotations

from kopt.hw.cpu.errors import UnsupportedOp
from kopt.hw.cpu.ir import Op
from kopt.hw.cpu.lowering.access import Access, memory_element
from kopt.hw.cpu.lowering.context import Context, lowers

_UPDATES = {
    "add": "{old} + {new}",
    "fadd": "{old} + {new}",
    "and": "{old} & {new}",
    "or": "{old} | {new}",
    "xor": "{old} ^ {new}",
    "max": "MAX({old}, {new})",
    "min": "MIN({old}, {new})",
    "umax": "MAX(({U}){old}, ({U}){new})",
    "umin": "MIN(({U}){old}, ({U}){new})",
    "exch": "{new}",
}


@lowers("tt.atomic_rmw")
def read_modify_write(context: Context, op: Op) -> None:
    if op.keyword not in _UPDATES:
        raise UnsupportedOp(f"tt.atomic_rmw {op.keyword}")
    pointer, value, *masks = op.operands
    code, access = context.code, Access(context, pointer, masks[0] if masks else None)
    element, kind = access.element, access.kind
    previous = context.allocate(op.result)
    with code.loops(pointer.type.shape, simd=False) as index:
        address, new = context.at(pointer, index), context.at(value, index)
        old = code.let(kind, "0", "old")
        with code.block(f"if ({access.enabled(index)})"):
            updated = _UPDATES[op.keyword].format(old=old, new=new, U=f"u{kind[1:]}")
            code.line(f"UPDATE({element}, {address}, {old}, {updated}, alone);")
        if context.storage.users[op.result]:
            code.line(f"{previous.at(index)} = {old};")


@lowers("tt.atomic_cas")
def compare_and_swap(context: Context, op: Op) -> None:
    element = memory_element(op.operands[0])
    previous = context.allocate(op.result)
    with context.code.loops(op.result.type.shape, simd=False) as index:
        arguments = ", ".join(context.at(operand, index) for operand in op.operands)
        context.code.line(f"{previous.at(index)} = swap_{element}({arguments});")


@lowers("tt.atomic_load")
def atomic_load(context: Context, op: Op) -> None:
    pointer, *masks = op.operands
    access = Access(context, pointer, masks[0] if masks else None)
    target = context.allocate(op.result)
    with context.code.loops(pointer.type.shape, simd=False) as index:
        fetched = f"acquire_{access.element}({context.at(pointer, index)})"
        context.code.line(f"{target.at(index)} = {access.enabled(index)} ? {fetched} : 0;")


@lowers("tt.atomic_store")
def atomic_store(context: Context, op: Op) -> None:
    pointer, value, *masks = op.operands
    access = Access(context, pointer, masks[0] if masks else None)
    with context.code.loops(pointer.type.shape, simd=False) as index:
        write = f"release_{access.element}({context.at(pointer, index)}, {context.at(value, index)});"
        context.code.line(f"if ({access.enabled(index)}) {write}")


@lowers("tt.atomic_poll")
def poll(context: Context, op: Op) -> None:
    pointer, expected, *timeouts = op.operands
    code, seen = context.code, context.allocate(op.result)
    in_time = "1"
    if timeouts:
        in_time = f"nanoseconds() - {code.let('i64', 'nanoseconds()', 'start')} < (u64){context.at(timeouts[0], ())}"
    with code.loops(pointer.type.shape, simd=False) as index:
        found = f"acquire_{memory_element(pointer)}({context.at(pointer, index)}) == {context.at(expected, index)}"
        code.line(f"do {seen.at(index)} = {found}; while (!{seen.at(index)} && {in_time});")
