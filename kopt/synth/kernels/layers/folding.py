"""Removes the launch of a norm that stands between two matmuls.

The matmul before it also stores its result times the gain, and the statistics of each 64 columns. Those after it read
that, and scale their sums: `norm(x) @ w.T = scale * ((x * gain) @ w.T - mean * (w @ gain)) + w @ bias`. The weights
stay as they are. Each chunk's squares are taken about its own mean, so nothing cancels in a row that is far from zero.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import fx

from kopt.synth.codegen.grids import ceil_div
from kopt.synth.codegen.opcodes import Op, Type
from kopt.synth.elements import values
from kopt.synth.elements.indices import Index
from kopt.synth.elements.reader import root_of
from kopt.synth.elements.values import TRUE, Kind, Substitution, Value, load, loads_in
from kopt.synth.graph.ir import Graph, value
from kopt.synth.graph.ordering import move_before
from kopt.synth.kernels.layers.planning import PlainNorm, readers_of
from kopt.synth.kernels.layers.stages import CHUNK, SUMS, Part, Stage, producer_of, stages_of

aten = torch.ops.aten

_WIDEST = 2048  # every tile reads its rows' statistics, which costs more than the launch in wider models


def foldable_norms(graph: Graph) -> list[Stage]:
    return [stage for stage in stages_of(graph) if _can_fold(graph, stage)]


def _can_fold(graph: Graph, stage: Stage) -> bool:
    found: PlainNorm | None = stage.plain_norm
    if found is None or found.source.op is not Kind.LOAD:
        return False
    [part], [output], source = stage.parts, stage.outputs, found.source.detail
    before, whole = producer_of(source), part.row * part.width + part.column
    if before is None or before.input is None or found.source.index != whole or part.width > _WIDEST:
        return False
    if value(source).shape[1] != part.width or len(_part_of(before, source).weights) > 1:
        return False
    if not all(graph.is_weight(each) and value(each).numel() == part.width for each in found.norm.operands):
        return False

    def can_take(reader: Stage) -> bool:
        rows = reader.input
        is_factor = rows is not None and rows.tensor is output.node
        if rows is None or output.node in map(root_of, reader.factors[1:]):
            return False
        if is_factor and (rows.offset, rows.stride, rows.width, rows.rows) != (0, part.width, part.width, part.rows):
            return False
        is_constant = all(graph.is_weight(each) for each in reader.factors[1:])
        loads = [each for each in loads_in(reader.values) if each.detail is output.node]
        return (is_constant or not is_factor) and all(_is_one_row(each, part) for each in loads)

    readers = [each.target for each in readers_of(output.node)]
    is_alike = value(source).dtype == value(output.node).dtype
    return is_alike and all(isinstance(each, Stage) and can_take(each) for each in readers)


def _is_one_row(item: Value, part: Part) -> bool:
    """Whether a tile's row loads one row of the norm's result, with its columns in their places."""
    row, column = divmod(item.index or Index(), part.width)
    return column == part.column and item.args == (TRUE,) and "column" not in values.integer(row).variables


def fold(graph: Graph, stage: Stage) -> None:
    found: PlainNorm = stage.plain_norm
    norm, [part], [output], source = found.norm, stage.parts, stage.outputs, found.source.detail
    before = producer_of(source)
    assert before is not None
    made_by = _part_of(before, source)
    content = next(each.value for each in made_by.outputs if each.node is source)
    rows, chunks, dtype = value(source).shape[0], ceil_div(part.width, CHUNK), value(source).dtype
    form = "moments" if norm.is_centred else "squares"
    statistics = before.add_output(graph, made_by, content, rows, chunks << norm.is_centred, torch.float32, form=form)
    made_by.run = max(made_by.run, CHUNK)

    factor, gain, unit = source, None, values.constant(1.0)
    if norm.gain is not None:
        move_before([norm.gain], before.node)
        with graph.before(before.node):
            gain, peak = _gain_of(graph, norm.gain, dtype)
        unit = load(peak, Index()) if peak else unit
        factor = before.add_output(graph, made_by, content * load(gain, part.column), rows, part.width, dtype)
    before.declare_reads()

    mean, scale = _mean_and_scale(statistics, part, found)
    normed = (found.source - mean) * scale if mean else found.source * scale
    normed = normed * found.gain if found.gain else normed
    normed = normed + found.bias if found.bias else normed

    def recomputed(item: Value) -> Value | None:
        if item.index is None or item.detail is not output.node:
            return None
        return Substitution({"row": divmod(item.index, part.width)[0]})(normed)

    for reader in dict.fromkeys(each.target for each in readers_of(output.node)):
        reader.change_values(Substitution(rule=recomputed))
        if reader.input.tensor is not output.node:
            continue
        reader.input = replace(reader.input, tensor=factor)
        reader.operations = ["layer_norm" if norm.is_centred else "rms_norm", *reader.operations]
        with graph.before(reader.node):
            for own in reader.parts:
                _scale_sums(graph, own, mean, scale * unit, gain, norm.bias)
        reader.declare_reads()
    for user in list(output.node.users):
        graph.remove(user)
    graph.remove(output.node)


def _part_of(stage: Stage, node: fx.Node) -> Part:
    return next(part for part in stage.parts if any(each.node is node for each in part.outputs))


def _gain_of(graph: Graph, gain: fx.Node, dtype: torch.dtype) -> tuple[fx.Node, fx.Node | None]:
    """As an fp32 vector. For fp16, which a product could overflow, it is divided by a peak, which comes second."""
    vector = graph.call(aten.contiguous.default, graph.call(aten.reshape.default, gain, [-1]))
    vector = graph.call(aten._to_copy.default, vector, dtype=torch.float32)
    if dtype != torch.float16:
        return graph.once(vector), None
    peak = graph.call(aten.amax.default, graph.call(aten.abs.default, vector), [0], True)
    peak = graph.once(graph.call(aten.clamp_min.default, peak, 1e-30))
    return graph.once(graph.call(aten.div.Tensor, vector, peak)), peak


def _mean_and_scale(statistics: fx.Node, part: Part, found: PlainNorm) -> tuple[Value | None, Value]:
    chunks = ceil_div(part.width, CHUNK)
    chunk = Index.counting("chunk", chunks)
    start = (part.row * chunks + chunk) * (1 + found.norm.is_centred)

    def over_chunks(item: Value) -> Value:
        if chunks == 1:
            return item * (1 / part.width)
        return values.make(Kind.ROW, Type.FLOAT, [item], f"row_mean({{}}, has_chunk, {part.width})")

    squares, mean = load(statistics, start), None
    if found.norm.is_centred:
        means = load(statistics, start + 1)
        is_whole = values.apply(Op.LT, values.integer(chunk), part.width // CHUNK)
        count = values.where(is_whole, float(CHUNK), float(part.width % CHUNK))
        mean = over_chunks(means * count)
        squares += (means - mean) * (means - mean) * count
    return mean, values.evaluated(found.norm.scale, [over_chunks(squares)])


def _scale_sums(
    graph: Graph, part: Part, mean: Value | None, scale: Value, gain: fx.Node | None, bias: fx.Node | None
) -> None:
    """Makes the part's epilogue start from what the sums would have been."""
    changed = {}
    for sums, weight in zip(SUMS, part.weights, strict=False):
        scaled = (sums - mean * load(_times(graph, weight, gain), part.column) if mean else sums) * scale
        changed[sums] = scaled
        if bias is None:
            continue
        # Each vector costs a thread many registers, so the layer's own bias joins that of the norm.
        shift, [biased] = _times(graph, weight, bias), [each for each in part.starts if sums in (each, *each.args)]
        own = biased.args[1] if biased.args else None
        if own and own.index and own.index - own.index.start == part.column and _is_vector(graph, own.detail):
            piece = graph.call(aten.slice.Tensor, own.detail, 0, own.index.start, own.index.start + part.width)
            shift.meta.pop("once")
            changed[biased] = scaled + load(graph.once(graph.call(aten.add.Tensor, shift, piece)), part.column)
        else:
            changed[sums] = scaled + load(shift, part.column)
    for output in part.outputs:
        output.value = Substitution(rule=changed.get)(output.value)


def _is_vector(graph: Graph, node: fx.Node) -> bool:
    return value(node).stride() == (1,) and graph.is_weight(node)


def _times(graph: Graph, weight: fx.Node, vector: fx.Node | None) -> fx.Node:
    """`weight @ vector` in fp32, prepared once. No vector stands for ones."""
    wide = graph.call(aten._to_copy.default, weight, dtype=torch.float32)
    if vector is not None:
        wide = graph.call(aten.mul.Tensor, wide, graph.call(aten.reshape.default, vector, [-1]))
    return graph.once(graph.call(aten.sum.dim_IntList, wide, [1]))
