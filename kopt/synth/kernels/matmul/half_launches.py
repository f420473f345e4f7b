"""Adds the launch of a stage of 16-bit matmuls."""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass
from typing import Any

from torch import fx

from kopt.synth.codegen.grids import ceil_div, power_of_two
from kopt.synth.codegen.opcodes import Op
from kopt.synth.codegen.sizes import emit_size
from kopt.synth.codegen.uses import Name, Parameter, Use, fused_name, fusion_summary
from kopt.synth.elements.values import TRUE, Kind, Value, loads_in
from kopt.synth.graph.ir import Graph, value
from kopt.synth.graph.sizes import is_fixed
from kopt.synth.kernels.layers import tile_kernels
from kopt.synth.kernels.layers.placement import Placement, code_for
from kopt.synth.kernels.layers.planning import readers_of
from kopt.synth.kernels.layers.stages import SUMS, Output, Part, Rows, Stage
from kopt.synth.kernels.matmul import half_kernels, half_tiling, hopper_kernels, hopper_tiling

_TILE = ["row", "column", "has_row", "has_column"]
_MOST_PREFETCHED = 2**21  # elements. More would hold up the loads that the first tiles wait for
_IN_GLUON = {"lanes": "laid_out_lanes", "swap_columns": "swap_laid_out_columns", "store_tile": "store_coalesced"}


@dataclass
class _Matmuls:
    """What the launches of both kernels are made from."""

    placement: Placement
    stage: Stage
    use: Use
    contents: list[list[Value]]  # the results of each part
    problem: half_tiling.Problem
    a: fx.Node
    stride: Any
    matrix: Any  # the launcher's view of `a`

    @property
    def names(self) -> dict[Output, str]:
        return {each: f"out_{at}" for at, each in enumerate(self.stage.outputs)}

    def for_epilogues(self, rows: Rows) -> dict[str, Any]:
        packing = self.placement.packing_of(self.stage)
        return {
            "outs": tuple(tuple(Parameter(self.names[each]) for each in part.outputs) for part in self.stage.parts),
            "rows": self.placement.plan.size(rows.rows),
            "live_rows": packing.count if packing else None,
        }

    def for_sums(self) -> dict[str, Any]:
        numbers, weights = itertools.count(), self.stage.factors[1:]
        spans = [(each, value(each).numel()) for each in weights if _is_one_span(self.placement.graph, each)]
        is_worth_it = self.placement.is_dependent and sum(count for _, count in spans) <= _MOST_PREFETCHED
        return {
            "weights": tuple(tuple(Parameter(f"w_{next(numbers)}") for _ in part.weights) for part in self.stage.parts),
            "depth": self.problem.depth,
            "spans": tuple(spans) if is_worth_it else (),
        }

    def for_launcher(self, kernel: Name) -> dict[str, Any]:
        return {
            "kernel": kernel,
            "knobs": kernel.knobs,
            "a": self.matrix,
            "weights": tuple(tuple(part.weights) for part in self.stage.parts),
            "units": self.placement.context.units,
            "options": self.placement.launch_options(self.stage.values),
        }

    def parts(self, *, in_gluon: bool = False) -> list[tuple[Any, ...]]:
        return [
            (part.width, tuple(value(part.weights[0]).stride()), *_functions(self, part, own, in_gluon))
            for part, own in zip(self.stage.parts, self.contents, strict=True)
        ]


def launch_matmuls(placement: Placement, stage: Stage, rows: Rows) -> None:
    operations = [each for each in stage.operations if each != "cast"]
    use = Use(fused_name(operations, "linear"), fusion_summary(operations))
    context, size, addressing = placement.context, placement.plan.size, placement.by_row(stage)
    a = placement.tensor(rows.tensor)
    stride = value(a).stride(0) if a is not rows.tensor and rows.stride == value(a).shape[1] else size(rows.stride)
    matrix: Any = a
    if (tuple(value(a).shape), value(a).stride(), rows.offset) != ((size(rows.rows), rows.width), (stride, 1), 0):
        view = {"shape": (size(rows.rows), rows.width), "strides": (stride, 1), "offset": size(rows.offset)}
        matrix = use.call(tile_kernels.strided_view, "matrix", tensor=a, **view)
    contents = [[addressing(each.value) for each in part.outputs] for part in stage.parts]
    problem = half_tiling.Problem.of(stage, size(rows.rows), contents, is_packed=bool(placement.packing_of(stage)))
    matmuls = _Matmuls(placement, stage, use, contents, problem, a, stride, matrix)

    addends = _addends(placement, stage, contents)
    is_inner = any(isinstance(user.target, Stage) for each in stage.outputs for user in each.node.users)
    library_first = addends is not None and is_inner and hopper_tiling.is_library_faster(problem, context)
    if not library_first and _has_specialised_warps(matmuls):
        _launch_specialised(matmuls, rows)
    else:
        _launch_alike(matmuls, rows, addends, library_first)


def _is_one_span(graph: Graph, weight: fx.Node) -> bool:
    return graph.is_weight(weight) and (value(weight).is_contiguous() or value(weight).t().is_contiguous())


def _has_specialised_warps(matmuls: _Matmuls) -> bool:
    context = matmuls.placement.context
    pitches = [matmuls.stride, *(max(value(each).stride()) for each in matmuls.stage.factors[1:])]
    if not hopper_tiling.suits(matmuls.problem, context) or not all(is_fixed(n) and n % 8 == 0 for n in pitches):
        return False
    return context.chooses_gpu_only("warps", "specialised", "alike")


def _launch_specialised(matmuls: _Matmuls, rows: Rows) -> None:
    placement, stage, use = matmuls.placement, matmuls.stage, matmuls.use
    outs = tuple(use.output(placement.layout(each), name) for each, name in matmuls.names.items())
    parts = zip(matmuls.parts(in_gluon=True), stage.parts, strict=True)
    kernel = use.kernel(
        hopper_kernels.hopper_matmul,
        hopper_tiling.knobs_for(matmuls.problem, placement.context),
        parts=tuple((*common, power_of_two(part.run), len(part.weights)) for common, part in parts),
        INDEX=use.index_type(),
        RING_BYTES=hopper_tiling.ring_bytes(matmuls.problem, placement.context),
        **matmuls.for_sums(),
        **matmuls.for_epilogues(rows),
    )
    use.call(hopper_kernels.launch_hopper_matmul, outs=outs, **matmuls.for_launcher(kernel))
    placement.settle(stage, placement.results_of(use.launch(placement.graph)))


def _launch_alike(
    matmuls: _Matmuls, rows: Rows, addends: tuple[fx.Node | None, ...] | None, library_first: bool
) -> None:
    placement, stage, use = matmuls.placement, matmuls.stage, matmuls.use
    # Only a sum that is made in place spares the library a copy.
    overwritten = addends[0] if addends and addends[0] and value(addends[0]).dim() == 2 else None
    outs = {each: overwritten or use.output(placement.layout(each), name) for each, name in matmuls.names.items()}
    widths = [ceil_div(part.width, 16) * 16 * len(part.weights) for part in stage.parts]
    common = matmuls.for_epilogues(rows) | {
        "sum_strides": (placement.plan.size(rows.rows) * sum(widths), sum(widths)),
        "sum_starts": tuple(itertools.accumulate(widths[:-1], initial=0)),
        "parts": tuple(matmuls.parts()),
        "IS_DEPENDENT": placement.is_dependent,
        "INDEX": use.index_type(matmuls.a, *stage.factors[1:]),
    }
    kernel = use.kernel(
        half_kernels.half_matmul,
        half_tiling.knobs_for(matmuls.problem, placement.context, library_first=library_first),
        a_stride=matmuls.stride,
        units=placement.context.units,
        **matmuls.for_sums(),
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
    use.call(
        half_kernels.launch_half_matmul,
        finish_kernel=finish_kernel,
        finish_width=finish_width,
        outs=tuple(tuple(outs[each] for each in part.outputs) for part in stage.parts),
        addends=addends,
        **matmuls.for_launcher(kernel),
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


def _functions(matmuls: _Matmuls, part: Part, contents: list[Value], in_gluon: bool) -> tuple[Name, Name]:
    placement, stage, use = matmuls.placement, matmuls.stage, matmuls.use

    def function(role: str, parameters: list[str], lines: list[str]) -> Name:
        if in_gluon:
            lines = [re.sub(r"\w+", lambda word: _IN_GLUON.get(word[0], word[0]), each) for each in lines]
        return use.function(role + suffix, parameters, lines)

    suffix = "" if len(stage.parts) == 1 else f"_{stage.parts.index(part)}"
    loads = [each for each in loads_in(contents) if each.variables]
    code = code_for(use, loads, ["row", "column"])
    names = [code.loaded(each) for each in loads]
    fetch = function("fetch", _TILE, [*code.lines, f"return {', '.join(names) or '0'},"])

    code = code_for(
        use,
        contents,
        ["row", "column"],
        dict(zip(loads, names, strict=True)),
        "" if in_gluon else placement.layout_of("y"),
    )
    statements = []
    for at, (output, content) in enumerate(zip(part.outputs, contents, strict=True)):
        given = f"outs[{at}], {code.text(content)}, corner, row"
        if output.form == "elements":
            pitch = emit_size(placement.layout(output).stride[0])
            statements.append(f"store_tile({given}, column, has_row & has_column, {pitch})")
        else:
            statements.append(f"store_moments({given}, has_row, {part.width}, {output.form == 'moments'}, lanes)")
    unpacking = [f"{', '.join(names)}, = fetched"] if names else []
    parameters = ["outs", "y", "gated", "fetched", "corner", *_TILE]
    return fetch, function("epilogue", parameters, [*unpacking, *code.lines, *statements])
