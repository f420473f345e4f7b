"""Adds the launch of a stage that works on whole rows: embeddings, sums, norms and rotations."""

from __future__ import annotations

from kopt.synth.codegen.grids import power_of_two
from kopt.synth.codegen.knobs import Knobs
from kopt.synth.codegen.opcodes import Op
from kopt.synth.codegen.uses import Name, Parameter, Use, fused_name, fusion_summary
from kopt.synth.elements.indices import Index
from kopt.synth.elements.values import TRUE, Kind, Value, apply, integer, load, loads_in, walk
from kopt.synth.graph.sizes import typical
from kopt.synth.kernels.layers import tile_kernels
from kopt.synth.kernels.layers.padding import without_padding
from kopt.synth.kernels.layers.placement import Placement, code_for
from kopt.synth.kernels.layers.stages import Part, Stage, is_read_across, tensors_in
from kopt.synth.kernels.layers.sums import Terms, terms_in

_NARROWEST_TILE, _WIDEST_TILE = 128, 1024  # where nothing needs the whole row
_MOST_TERMS = 8192  # of the sums in one tile
_ELEMENTS_A_THREAD = 16


def launch_rows(placement: Placement, stage: Stage) -> None:
    operations = [each for each in stage.operations if each != "cast"]
    use = Use(fused_name(operations), fusion_summary(operations))
    packing, size = placement.packing_of(stage), placement.plan.size
    # A bad index raises even at a token that is padding.
    is_by_token = packing is not None and (
        not packing.matrices.issuperset(each.node for each in stage.outputs)
        or packing.matrices.isdisjoint(tensors_in(stage.values))
        or any(each.op is Kind.CHECKED for each in walk(stage.values))
    )
    outs = {each: use.output(placement.layout(each), f"out_{at}") for at, each in enumerate(stage.outputs)}
    shapes = tuple((size(part.rows), part.width, _tile_width(part), _most_rows(part)) for part in stage.parts)
    functions = [_function(placement, use, stage, part, is_by_token) for part in stage.parts]
    kernel = use.kernel(
        tile_kernels.row_pass,
        _knobs(placement, stage),
        outs=tuple(tuple(Parameter(outs[each].text) for each in part.outputs) for part in stage.parts),
        live_rows=packing.count if packing and not is_by_token else None,
        parts=tuple((*shape, function) for shape, function in zip(shapes, functions, strict=True)),
        IS_DEPENDENT=placement.is_dependent,
        INDEX=use.index_type(),
    )
    use.call(
        tile_kernels.launch_row_pass,
        kernel=kernel,
        knobs=kernel.knobs,
        outs=tuple(outs.values()),
        parts=shapes,
        options=placement.launch_options(stage.values),
    )
    placement.settle(stage, placement.results_of(use.launch(placement.graph)))


def _tile_width(part: Part) -> int:
    pooled = [max(16, _MOST_TERMS // each.block) for each in _terms_of(part) if each.axis == 0]
    tile = power_of_two(part.width, 1, min([_WIDEST_TILE, *pooled]))
    while tile > _NARROWEST_TILE and -part.width % tile > part.width // 8:  # too much of the last would be masked
        tile //= 2
    return max(power_of_two(part.run), tile)


def _most_rows(part: Part) -> int:
    return min([_MOST_TERMS, *(_MOST_TERMS // each.block if each.axis else 1 for each in _terms_of(part))])


def _terms_of(part: Part) -> list[Terms]:
    return terms_in(each.value for each in part.outputs)


def _function(placement: Placement, use: Use, stage: Stage, part: Part, is_by_token: bool) -> Name:
    packing, row, is_kept = placement.packing_of(stage), part.row, TRUE
    addressing = placement.by_row(stage)
    if packing and is_by_token:
        slot = load(packing.slots, part.row)
        row, is_kept = Index.counting(slot, part.rows), apply(Op.GE, slot, 0)
        addressing = placement.addressing({}, row, is_kept)
    stores: list[tuple[Value, Value, Value]] = []
    for output in part.outputs:
        pitch = placement.layout(output).stride[0]
        if packing and output.node not in packing.matrices:
            content = addressing(without_padding(output.value, packing.matrices, is_kept))
            stores.append((content, integer(part.row * pitch + part.column), TRUE))
        else:
            stores.append((addressing(output.value), integer(row * pitch + part.column), is_kept))
    code = code_for(use, (each for store in stores for each in store[:2]), ["row", "column"])
    statements = []
    for at, (content, offset, condition) in enumerate(stores):
        place = f"outs[{at}] + ({code.text(offset)}){' + 0 * row' * (part.rows == 1)}"
        mask = "has_row & has_column" + (f" & ({code.text(condition)})" if condition is not TRUE else "")
        statements.append(f"tl.store({place}, {code.text(content)}, mask={mask})")
    role = "row" if len(stage.parts) == 1 else f"row_{stage.parts.index(part)}"
    return use.function(role, ["outs", "row", "column", "has_row", "has_column"], [*code.lines, *statements])


def _knobs(placement: Placement, stage: Stage) -> Knobs:
    widest = max(map(_tile_width, stage.parts))
    if not placement.context.target.is_gpu:
        return Knobs([{"BLOCK": max(widest, 4096)}], {"BLOCK": (1024, 16384)})
    elements = sum(typical(placement.plan.size(part.rows)) * _tile_width(part) for part in stage.parts)
    block = max(widest, 2048 if elements >= 2048 * 2 * placement.context.units else 1024)
    if any(is_read_across(each) and "row" in each.variables for each in loads_in(stage.values)):
        block = max(block, min(16 * widest, 16384))  # so that adjacent rows share their sectors
    setting = {"BLOCK": block, "num_warps": min(16, max(4, block // 32 // _ELEMENTS_A_THREAD))}
    setting |= {"RELEASE": 1} if placement.is_dependent else {}
    choices = {"BLOCK": (max(widest, block // 2), block * 2, block * 4), "num_warps": (2, 4, 8, 16), "RELEASE": (0, 1)}
    return Knobs([setting], choices)
