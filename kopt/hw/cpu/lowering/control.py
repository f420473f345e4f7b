"""Loops, branches and calls. What flows between them lives in cells, which `assign` overwrites all at once."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

from kopt.hw.cpu.ir import Block, Op, Region, Shape, Value
from kopt.hw.cpu.lowering.buffers import Buffer, c_type
from kopt.hw.cpu.lowering.context import Context, lowers


def assign(context: Context, cells: Sequence[Buffer], values: Sequence[Value]) -> None:
    """Values of one shape share a loop. One that reads a cell at other indices is first copied aside."""
    moves = [(cell, value) for cell, value in zip(cells, values, strict=True) if context.buffers.get(value) != cell]
    overwritten = {cell.name for cell, _ in moves}
    groups: dict[Shape, list[tuple[Buffer, Value, Buffer | None]]] = defaultdict(list)
    for cell, value in moves:
        sources = context.storage.sources(value)
        clashes = any(context.buffers[source].name in overwritten for source in sources if not sources[source])
        groups[value.type.shape].append((cell, value, context.copy_of(value) if clashes else None))
    for shape, group in groups.items():
        with context.sweep(shape) as index:
            elements = [aside.at(index) if aside else context.at(value, index) for _, value, aside in group]
            for (cell, _, _), element in zip(group, elements, strict=True):
                context.code.line(f"{cell.at(index)} = {element};")


def _enter(context: Context, arguments: Sequence[Value], cells: Sequence[Buffer]) -> None:
    for argument, cell in zip(arguments, cells, strict=True):
        if argument.type.shape:
            context.buffers[argument] = cell
        else:
            context.bind(argument, cell.name)  # a copy, which later assignments to the cell leave alone


def _lower_body(context: Context, block: Block) -> list[Value]:
    """Lowers all but the terminator, and returns what that passes on."""
    context.lower(block.ops[:-1])
    context.advance_to(block.terminator)
    return block.terminator.operands


def _result_cells(context: Context, op: Op) -> list[Buffer]:
    return [context.allocate(result, until=context.storage.end[op]) for result in op.results]


@lowers("scf.for")
def for_loop(context: Context, op: Op) -> None:
    start, stop, step = (context.at(bound, ()) for bound in op.operands[:3])
    body = op.regions[0][0]
    cells = _result_cells(context, op)
    assign(context, cells, op.operands[3:])
    counter = context.code.name("k")
    with context.code.block(f"for (i64 {counter} = {start}; {counter} < {stop}; {counter} += {step})"):
        _enter(context, body.arguments, [Buffer(counter), *cells])
        assign(context, cells, _lower_body(context, body))


@lowers("scf.while")
def while_loop(context: Context, op: Op) -> None:
    test, body = op.regions[0][0], op.regions[1][0]
    cells = [context.allocate(argument, until=context.storage.end[op]) for argument in test.arguments]
    results = _result_cells(context, op)
    assign(context, cells, op.operands)
    with context.code.block("for (;;)"):
        _enter(context, test.arguments, cells)
        condition, *passed = _lower_body(context, test)
        assign(context, results, passed)
        context.code.line(f"if (!{context.at(condition, ())}) break;")
        _enter(context, body.arguments, results)
        assign(context, cells, _lower_body(context, body))


@lowers("scf.if")
def branch(context: Context, op: Op) -> None:
    cells = _result_cells(context, op)
    for header, region in zip((f"if ({context.at(op.operands[0], ())})", "else"), op.regions, strict=True):
        if region:
            with context.code.block(header):
                assign(context, cells, _lower_body(context, region[0]))


@lowers("tt.call")
def call(context: Context, op: Op) -> None:
    lower_region(context, op.regions[0], _result_cells(context, op))


@lowers("tt.map_elementwise")
def map_elementwise(context: Context, op: Op) -> None:
    """The function takes `pack` neighbouring elements of each operand at a time."""
    pack, size = int(op.attribute(r"pack = (\d+)")), op.result.type.size
    sources = [context.copy_of(operand) for operand in op.operands]
    targets = _result_cells(context, op)
    with context.code.loop(0, size // pack) as group:
        inputs, outputs = (
            [f"{buffer.name}[{group} * {pack} + {lane}]" for buffer in buffers for lane in range(pack)]
            for buffers in (sources, targets)
        )
        for output, result in zip(outputs, call_region(context, op.regions[0], inputs), strict=True):
            context.code.line(f"{output} = {result};")


def call_region(context: Context, region: Region, arguments: Sequence[str]) -> list[str]:
    """Inlines a function of scalars, and returns the names of its results."""
    for parameter, argument in zip(region[0].arguments, arguments, strict=True):
        context.bind(parameter, argument)
    if len(region) == 1:
        return [context.at(value, ()) for value in _lower_body(context, region[0])]
    returned = next(block.terminator.operands for block in region if block.terminator.name.endswith("return"))
    cells = [Buffer(context.code.let(c_type(value.type.element), "0")) for value in returned]
    lower_region(context, region, cells)
    return [cell.name for cell in cells]


def lower_region(context: Context, region: Region, results: Sequence[Buffer]) -> None:
    """Lowers a function's body. Early returns split it into blocks, which only ever jump forwards."""
    code = context.code
    labels, end = [code.name("part") for _ in region], code.name("end")
    with code.block(""):
        for block in region[1:]:
            for argument in block.arguments:
                context.allocate(argument, until=context.storage.start[block.ops[0]])
        for label, block in zip(labels, region, strict=True):
            if block is not region[0]:
                code.label(label)
            passed, terminator = _lower_body(context, block), block.terminator
            if not terminator.name.startswith("cf."):
                if terminator.name.endswith("return"):
                    assign(context, results, passed)
                code.line(f"goto {end};")
                continue
            headers = [""]
            if terminator.name == "cf.cond_br":
                headers, passed = [f"if ({context.at(passed[0], ())})", "else"], passed[1:]
            for header, number in zip(headers, re.findall(r"\^bb(\d+)", terminator.text), strict=True):
                arguments = region[int(number)].arguments
                with code.block(header):
                    assign(context, [context.buffers[argument] for argument in arguments], passed[: len(arguments)])
                    code.line(f"goto {labels[int(number)]};")
                passed = passed[len(arguments) :]
    code.label(end)
