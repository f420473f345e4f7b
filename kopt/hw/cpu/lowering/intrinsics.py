"""A program's place in the grid, barriers, assertions and printing."""

from __future__ import annotations

import re

from kopt.hw.cpu.errors import UnsupportedOp
from kopt.hw.cpu.ir import Op
from kopt.hw.cpu.lowering.context import Context, lowers


@lowers("tt.get_program_id")
def program_id(context: Context, op: Op) -> None:
    context.bind(op.result, op.keyword)


@lowers("tt.get_num_programs")
def num_programs(context: Context, op: Op) -> None:
    context.bind(op.result, f"launch->grid[{'xyz'.index(op.keyword)}]")


@lowers(
    "gpu.barrier", "ttg.barrier", "tt.grid_dependency_wait", "tt.grid_dependency_launch_dependents", "llvm.intr.assume"
)
def nothing(context: Context, op: Op) -> None:
    """One thread runs a whole program and launches never overlap, so there is nothing to wait for."""


@lowers("tt.elementwise_inline_asm")
def assembly(context: Context, op: Op) -> None:
    """PTX cannot run here. But `gdc_wait` and its like only order launches, and a prefetch is only a hint."""
    if not re.fullmatch(r"(griddepcontrol\.\w+|prefetch\.global\.L2 \[\$1\]);( //.*)?", _message(op).decode()):
        raise UnsupportedOp(op.name)
    context.bind(op.result, "0")


@lowers("tt.assert")
def assertion(context: Context, op: Op) -> None:
    condition = op.operands[0]
    context.assertions.append(_message(op).decode(errors="replace"))
    holds = context.code.let("i32", "1", "holds")
    with context.code.loops(condition.type.shape, simd=f"reduction(&:{holds})") as index:
        context.code.line(f"{holds} &= {context.at(condition, index)};")
    context.code.line(f"if (!{holds}) return {len(context.assertions)};")


@lowers("tt.print")
def device_print(context: Context, op: Op) -> None:
    code = context.code
    prefix = '"' + "".join(f"\\{byte:03o}" for byte in _message(op)) + '"'
    if not op.operands:
        code.line(f'printf("pid (%d, %d, %d)%s\\n", x, y, z, {prefix});')
    signs = re.findall(r"[01]", op.attribute(r"isSigned = array<i32([^>]*)>"))
    for operand, signed in zip(op.operands, signs, strict=True):
        if operand.type.is_float:
            style, cast = "%f", "(double)"
        elif operand.type.element == "ptr":
            style, cast = "0x%llx", "(long long)"
        else:
            style = "0x%llx" if "hex = true" in op.text else "%lld" if signed == "1" else "%llu"
            cast = "(long long)" if style == "%lld" else f"(long long)(u{max(8, int(operand.type.element[1:]))})"
        with code.loops(operand.type.shape, simd=False) as index:
            arguments = ", ".join(["x, y, z", *index, prefix, cast + context.at(operand, index)])
            code.line(f'printf("pid (%d, %d, %d) idx ({", ".join("%d" for _ in index)})%s{style}\\n", {arguments});')
    code.line("fflush(0);")


def _message(op: Op) -> bytes:
    """The op's quoted string. MLIR writes a backslash twice, and other special bytes in hexadecimal."""
    quoted = op.attribute(r'"([^"]*)"').encode()
    return re.sub(rb"\\(\\|[0-9A-F]{2})", lambda m: m[1] if m[1] == b"\\" else bytes.fromhex(m[1].decode()), quoted)
