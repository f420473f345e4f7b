"""Adds the launches that compute a projection."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from kopt.synth.codegen.formulas import FLOATS, is_pointwise
from kopt.synth.codegen.grids import ceil_div, power_of_two
from kopt.synth.codegen.knobs import Footprint, Knobs, Setting
from kopt.synth.codegen.uses import Name, Use
from kopt.synth.context import Context
from kopt.synth.elements import indices
from kopt.synth.elements.indices import Index
from kopt.synth.elements.reader import root_of
from kopt.synth.elements.values import Kind, Value, loads_in
from kopt.synth.graph.ir import Graph, only_user, storages, value
from kopt.synth.graph.ordering import move_before
from kopt.synth.graph.sizes import is_fixed
from kopt.synth.graph.specs import dense_spec
from kopt.synth.kernels.decode import projection_kernels as kernels
from kopt.synth.kernels.decode import streaming
from kopt.synth.kernels.decode.inlining import (
    NormReader,
    Statements,
    checks_indices,
    operations_in,
    plain_loads,
    serving,
)
from kopt.synth.kernels.decode.projections import Projection, row_stride, rows_of
from kopt.synth.patterns.linears import Linear, sharing_input
from kopt.synth.patterns.norms import Norm

aten = torch.ops.aten

_MOST_VECTORS = 2  # with more rows, arithmetic outside tensor cores no longer hides behind the loads
_LONGEST_VECTOR = 32768
_HELD_BYTES = 256  # of weights, in a thread's registers


def substitute(graph: Graph, projection: Projection, context: Context) -> None:
    linears = [each.linear for each in (*projection.parts, projection.second) if each]
    place = projection.calls[-1] if projection.calls else linears[0].node
    move_before([x for each in linears for x in (each.weight, each.bias) if x], place)
    with graph.before(place):
        out = _launch(graph, projection, place, context)
        news, start = dict.fromkeys([place] if projection.calls else [each.node for each in linears], out), 0
        for old in news if len(news) > 1 else ():
            part = graph.call(aten.narrow.default, out, 0, start, value(old).numel())
            news[old], start = graph.call(aten.view.default, part, list(value(old).shape)), start + value(old).numel()
    for old, new in news.items():
        graph.replace(old, new)


def substitute_norm(graph: Graph, norm: Norm, context: Context) -> None:
    """One that no projection took, as after a block, with the residual that is added to it."""
    end = norm.result
    while (user := only_user(end)) and is_pointwise(user) and value(user).shape == value(end).shape:
        end = user
    tensor = value(end)
    if not tensor.is_contiguous() or tensor.dtype not in FLOATS or tensor.shape[-1] > _LONGEST_VECTOR:
        return
    if storages(end) & graph.written_storages() or graph.is_weight(end):
        return
    element, calls = _row_of(graph, end, set(end.users), end)
    if not any(each.detail in (end, norm.result) for each in loads_in([element])):
        with graph.before(end):
            rows = _prepared(graph, end, element, calls, context)
            graph.replace(end, graph.call(aten.view.default, rows, list(tensor.shape)))


def _row_of(graph: Graph, x: fx.Node, readers: set[fx.Node], place: fx.Node) -> tuple[Value, list[fx.Node]]:
    """Its element at a "row" and a "column", through the calls that only these readers need; and those calls."""
    calls = {each for each in serving([x], readers) if graph.can_delay(each, place) or each is place}
    *rows, depth = value(x).shape
    reader = NormReader(graph, calls, depth, place)
    position = [*indices.unflatten(Index.counting("row", rows_of(x)), rows), Index.counting("column", depth)]
    return reader.element(x, position), operations_in([reader])


def are_vectors(x: fx.Node) -> bool:
    """Whether a layer with this input does without dots."""
    most = 2 * _MOST_VECTORS if value(x).dtype == torch.float32 else _MOST_VECTORS
    return is_fixed(rows_of(x)) and rows_of(x) <= most and value(x).shape[-1] <= _LONGEST_VECTOR


def _launch(graph: Graph, projection: Projection, place: fx.Node, context: Context) -> fx.Node:
    x, linear = projection.input, projection.parts[0].linear
    rows, depth, dtype = rows_of(x), value(x).shape[-1], value(x).dtype
    is_vector = are_vectors(x)
    # Its siblings compute the same calls for themselves, which is cheaper than a kernel between.
    element, before = _row_of(graph, x, {each.node for each in sharing_input(linear)}, place)
    if not is_vector:
        x, before = _prepared(graph, x, element, before, context), []

    use = Use.fusing([*before, linear.node, *filter(is_pointwise, projection.calls)], linear.node)
    shape = (rows * projection.width,) if len(projection.parts) > 1 else value(place).shape
    out = use.output(dense_spec(shape, value(place).dtype))
    columns = [each for each in (*projection.parts, projection.second) if each]
    weights = [_by_rows(graph, each.linear) for each in columns]
    if streams := is_vector and not context.target.is_gpu:
        weights = streaming.narrowed(graph, weights, context)
    for weight in weights:
        use.operand(weight, "weight")
    matrices = [(w, each.start * row_stride(each.linear), each.count) for w, each in zip(weights, columns, strict=True)]
    counts, overlaps = tuple(each.count for each in projection.parts), context.target.has_dependent_launch
    checks = checks_indices([projection.result, *[element] * is_vector])
    common: dict[str, Any] = {
        "parts": tuple(matrices[: len(counts)]),
        "second": projection.second and matrices[-1],
        "stride": row_stride(linear) * projection.parts[0].step,
        "rows": rows,
        "depth": depth,
        **_epilogue(graph, use, projection),
        **(_prologue(graph, use, element, depth) if is_vector else {}),
    }
    if streams:
        return streaming.launch(graph, use, out, common, counts, checks, context.units)
    common |= {"OVERLAPS": overlaps, "IS_CONSTANT": all(_is_constant(graph, each.linear.weight) for each in columns)}
    held = (2 if projection.second else 1) * dtype.itemsize
    if is_vector:
        knobs = _vector_tiling(projection.width, power_of_two(depth), held, context)
        kernel = use.kernel(kernels.project_vectors, knobs, **common, INDEX=use.index_type())
    else:
        kernel = use.kernel(
            kernels.project_rows,
            _row_tiling(projection.width, depth, held, dtype.itemsize, context),
            **common,
            x_stride=value(x).stride(0),
            PRECISION=context.dot(dtype, dtype, may_round=context.matmul_tf32).precision,
            INDEX=use.index_type(x),
        )
    use.call(
        kernels.launch_projection,
        kernel=kernel,
        knobs=kernel.knobs,
        tensors={"out": out} if is_vector else {"x": x, "out": out},
        counts=counts,
        overlaps=overlaps,
        checks=checks,
    )
    return use.launch(graph)


def _by_rows(graph: Graph, linear: Linear) -> fx.Node:
    """Its weight, with those of each output side by side."""
    weight = linear.weight
    if value(weight).stride(0 if linear.is_transposed else 1) != 1:
        weight = graph.call(aten.t.default, weight) if linear.is_transposed else weight
        weight = graph.once(graph.call(aten.contiguous.default, weight))
    return weight


def _is_constant(graph: Graph, tensor: fx.Node) -> bool:
    """Whether it exists before the call starts, and stays as it is, so that a kernel may read it before it waits."""
    root = root_of(tensor)
    return (root.op == "placeholder" or bool(root.meta.get("once"))) and graph.is_weight(root)


def _constant_loads(graph: Graph, item: Value) -> list[Value]:
    return [each for each in plain_loads([item]) if _is_constant(graph, each.detail) and each.variables <= {"column"}]


def _prologue(graph: Graph, use: Use, element: Value, depth: int) -> dict[str, Any]:
    gains = _constant_loads(graph, element)
    loading = Statements(use, gains, ["column"]).limit("column", depth).loading(gains)
    body = Statements(use, [element], ["column"], {"gains": gains}).limit("column", depth)
    reading = body.ending("return tl.where(has_column, {}, 0.0)", element)
    return {
        "read_weights": use.function("gains", ["column"], loading),
        "read": use.function("input", ["row", "column", "gains"], reading),
        "BLOCK_K": power_of_two(depth),
    }


def _epilogue(graph: Graph, use: Use, projection: Projection) -> dict[str, Name]:
    result, masked = projection.result, ["row", "column"]
    biases = _constant_loads(graph, result)
    fetched = [each for each in plain_loads([result]) if each not in biases]
    indices = ["row", "column", "has_column", "has_row", "biases"]
    writing = Statements(use, [result], masked, {"biases": biases, "fetched": fetched}).ending("return {}", result)
    return {
        "fetch_weights": use.function("biases", indices[1:3], Statements(use, biases, masked).loading(biases)),
        "fetch": use.function("fetch", indices, Statements(use, fetched, masked).loading(fetched)),
        "finish": use.function("epilogue", ["y", "z", *indices, "fetched"], writing),
    }


def _prepared(graph: Graph, x: fx.Node, element: Value, calls: Sequence[fx.Node], context: Context) -> fx.Node:
    """The input as a matrix with plain rows."""
    rows, depth = rows_of(x), value(x).shape[-1]
    if (not calls and element.op is Kind.LOAD) or depth > _LONGEST_VECTOR:
        matrix = graph.call(aten.reshape.default, x, [rows, depth])
        return matrix if value(matrix).stride(1) == 1 else graph.call(aten.contiguous.default, matrix)
    use = Use.fusing(calls)
    out, overlaps = use.output(dense_spec((rows, depth), value(x).dtype)), context.target.has_dependent_launch
    knobs = Knobs([{"num_warps": power_of_two(depth // 256, 1, 16)}])
    kernel = use.kernel(
        kernels.prepare_rows, knobs, depth=depth, **_prologue(graph, use, element, depth), OVERLAPS=overlaps
    )
    use.call(
        kernels.launch_prepare_rows,
        kernel=kernel,
        knobs=kernel.knobs,
        out=out,
        rows=rows,
        overlaps=overlaps,
        checks=checks_indices([element]),
    )
    return use.launch(graph)


def _vector_tiling(width: int, block_k: int, held: int, context: Context) -> Knobs:
    """`held` is the bytes of weights for each element of the input and column of the result."""
    warps = power_of_two(block_k // 512, 1, 4 if block_k <= 4096 else 8 if block_k <= 16384 else 16)
    block_n = max(1, _HELD_BYTES * 32 * warps // (block_k * held))
    block_n = min(block_n, power_of_two(ceil_div(width, 2 * context.units)))
    tiles = [(block_n, warps), (2 * block_n, warps), (max(block_n // 2, 1), warps), (2 * block_n, min(2 * warps, 16))]
    if 0.9 * context.units <= ceil_div(width, 2 * block_n) <= context.units:  # just one program for each
        tiles.insert(0, tiles.pop())
    return Knobs([{"BLOCK_N": columns, "num_warps": each} for columns, each in tiles])


def _row_tiling(width: int, depth: int, held: int, itemsize: int, context: Context) -> Knobs:
    names = ("BLOCK_N", "BLOCK_K", "SHARES", "AHEAD", "num_warps", "num_stages")
    if not context.target.is_gpu:
        setting = dict(zip(names, (32, 128, 1, 0, 1, 1), strict=True))
        return Knobs([setting], {"BLOCK_N": (16, 64), "BLOCK_K": (64, 256)})
    # Long runs of each column matter most. A program that has a multiprocessor to itself keeps more of them in flight.
    block_k = power_of_two(min(depth, 1024 // held), 64)
    stages = 6 if ceil_div(width, 16) <= context.units else 4
    ahead = 1024 if context.target.has_dependent_launch else 0
    settings = [(16, block_k, 4, ahead, 4, stages), (16, 2 * block_k, 4, ahead, 4, 3), (32, block_k, 4, ahead, 4, 3)]

    def footprint(setting: Setting) -> Footprint:
        return Footprint((setting["num_stages"] - 1) * setting["BLOCK_K"] * (setting["BLOCK_N"] * held + 16 * itemsize))

    knobs = Knobs([dict(zip(names, each, strict=True)) for each in settings], {"AHEAD": (0,), "num_stages": (4, 5)})
    return knobs.within(context.target, footprint)
