"""Adds the launch of a stage of 16-bit matmuls."""

from __future__ import annotations

import itertools
from typing import Any

from torch import fx

from kopt.synth.codegen.grids import ceil_div, power_of_two
from kopt.synth.codegen.opcodes import Op
from kopt.synth.codegen.sizes import emit_size
from kopt.synth.codegen.uses import Name, Parameter, Use, fused_name, fusion_summary
from kopt.synth.elements.values import TRUE, Kind, Value, loads_in
from kopt.synth.graph.ir import value
from kopt.synth.graph.sizes import typical
from kopt.synth.kernels.layers import tile_kernels
from kopt.synth.kernels.layers.placement import Placement, code_for
from kopt.synth.kernels.layers.planning import readers_of
from kopt.synth.kernels.layers.stages import SUMS, Part, Rows, Stage
from kopt.synth.kernels.matmul import half_kernels, half_tiling

_TILE = ["row", "column", "has_row", "has_column"]


def launch_matmuls(placement: Placement, stage: Stage, rows: Rows) -> None:
    operations = [each for each in stage.operations if each != "cast"]
    use = Use(fused_name(operations, "linear"), fusion_summary(operations))
    packing, size, addressing = placement.packing_of(stage), placement.plan.size, placement.by_row(stage)
    a = placement.tensor(rows.tensor)
    stride = value(a).stride(0) if a is not rows.tensor and rows.stride == value(a).shape[1] else size(rows.stride)
    contents = [[addressing(each.value) for each in part.outputs] for part in stage.parts]
    addends = _addends(placement, stage, contents)
    # Only a sum that is made in place spares the library a copy.
    overwritten = addends[0] if addends and addends[0] and value(addends[0]).dim() == 2 else None

    names = {each: f"out_{at}" for at, each in enumerate(stage.outputs)}
    layouts = {each: placement.layout(each) for each in stage.outputs}
    outs = {each: overwritten or use.output(layouts[each], name) for each, name in names.items()}
    numbers = itertools.count()
    widths = [ceil_div(part.width, 16) * 16 * len(part.weights) for part in stage.parts]
    common: dict[str, Any] = {
        "outs": tuple(tuple(Parameter(names[each]) for each in part.outputs) for part in stage.parts),
        "rows": size(rows.rows),
        "live_rows": packing.count if packing else None,
        "sum_strides": (size(rows.rows) * sum(widths), sum(widths)),
        "sum_starts": tuple(itertools.accumulate(widths[:-1], initial=0)),
        "parts": tuple(
            (part.width, tuple(value(part.weights[0]).stride()), *_functions(placement, use, stage, part, own))
            for part, own in zip(stage.parts, contents, strict=True)
        ),
        "IS_DEPENDENT": placement.is_dependent,
        "INDEX": use.index_type(a, *stage.factors[1:]),
    }
    problem = half_tiling.Problem(
        rows=typical(size(rows.rows)) * (3 if packing else 5) // 5 or 1,
        depth=rows.width,
        parts=tuple((part.width, len(part.weights), part.run) for part in stage.parts),
        is_plain=addends is not None,
        is_packed=packing is not None,
    )
    kernel = use.kernel(
        half_kernels.half_matmul,
        half_tiling.knobs_for(problem, placement.context),
        weights=tuple(tuple(Parameter(f"w_{next(numbers)}") for _ in part.weights) for part in stage.parts),
        depth=rows.width,
        a_stride=stride,
        **common,
    )
    finish_width = max(128, *(power_of_two(part.run) for part in stage.parts))
    finish_kernel = use.kernel(
        half_kernels.finish_sums,
        None,
        "finish",
        "Applies the epilogue to sums that the library made, or that were made in parts.",
        gates=tuple(len(part.weights) == 2 for part in stage.parts),
        BLOCK_N=finish_width,
        **common,
    )
    matrix: Any = a
    if (tuple(value(a).shape), value(a).stride(), rows.offset) != ((size(rows.rows), rows.width), (stride, 1), 0):
        view = {"shape": (size(rows.rows), rows.width), "strides": (stride, 1), "offset": size(rows.offset)}
        matrix = use.call(tile_kernels.strided_view, "matrix", tensor=a, **view)
    use.call(
        half_kernels.launch_half_matmul,
        kernel=kernel,
        knobs=kernel.knobs,
        finish_kernel=finish_kernel,
        finish_width=finish_width,
        a=matrix,
        weights=tuple(tuple(part.weights) for part in stage.parts),
        outs=tuple(tuple(outs[each] for each in part.outputs) for part in stage.parts),
        addends=addends,
        units=placement.context.units,
        options=placement.launch_options(stage.values),
    )
    launch = use.launch(placement.graph, mutates=[overwritten] if overwritten else [])
    placement.settle(stage, [overwritten] if overwritten else placement.results_of(launch))


def _addends(placement: Placement, stage: Stage, contents: list[list[Value]]) -> tuple[fx.Node | None, ...] | None:
    """If the library can do it all: for each part a bias, None, or a matrix that nothing reads afterwards."""
    found: list[fx.Node | None] = []
    for part, own in zip(stage.parts, contents, strict=True):
        dtype, content = value(part.weights[0]).dtype, own[0]
        if len(own) > 1 or len(part.weights) > 1 or value(part.outputs[0].node).dtype != dtype:
            return None
        if content is SUMS[0]:
            found.append(None)
            continue
        others = [each for each in content.args if each is not SUMS[0]]
        if content.op is not Op.ADD or len(others) != 1 or others[0].op is not Kind.LOAD or others[0].args != (TRUE,):
            return None
        node, index, tensor = others[0].detail, others[0].index, value(others[0].detail)
        is_bias = tuple(tensor.shape) == (part.width,) and index == part.column
        is_spent = (
            len(stage.parts) == 1
            and node in placement.stored.values()
            and node not in map(placement.tensor, stage.factors)
            and (tuple(tensor.shape), tensor.stride()) == (placement.layout(part.outputs[0]).shape, (part.width, 1))
            and placement.layout(part.outputs[0]).stride[0] == part.width
            and index == part.row * part.width + part.column
            and all(not stage.node < reader for reader in readers_of(node))
        )
        if tensor.dtype != dtype or not (is_bias or is_spent):
            return None
        found.append(node)
    return tuple(found)


def _functions(placement: Placement, use: Use, stage: Stage, part: Part, contents: list[Value]) -> tuple[Name, Name]:
    suffix = "" if len(stage.parts) == 1 else f"_{stage.parts.index(part)}"
    loads = [each for each in loads_in(contents) if each.variables]
    code = code_for(use, loads, ["row", "column"])
    names = [code.loaded(each) for each in loads]
    fetch = use.function(f"fetch{suffix}", _TILE, [*code.lines, f"return {', '.join(names) or '0'},"])

    code = code_for(use, contents, ["row", "column"], dict(zip(loads, names, strict=True)), placement.layout_of("y"))
    statements = []
    for at, (output, content) in enumerate(zip(part.outputs, contents, strict=True)):
        given = f"outs[{at}], {code.text(content)}, corner, row"
        if output.form == "elements":
            pitch = emit_size(placement.layout(output).stride[0])
            statements.append(f"store_tile({given}, column, has_row & has_column, {pitch})")
        else:
            statements.append(f"store_moments({given}, has_row, {part.width}, {output.form == 'moments'})")
    unpacking = [f"{', '.join(names)}, = fetched"] if names else []
    parameters = ["outs", "y", "gated", "fetched", "corner", *_TILE]
    return fetch, use.function(f"epilogue{suffix}", parameters, [*unpacking, *code.lines, *statements])
