"""Plans one launch for the linear layers that share an input, each with the calls that follow it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import fx

from kopt.synth.codegen.grids import ceil_div
from kopt.synth.context import Context
from kopt.synth.elements import indices
from kopt.synth.elements.indices import Index, count_of
from kopt.synth.elements.reader import Position, Reader, Unreadable
from kopt.synth.elements.values import TRUE, Kind, Substitution, integer
from kopt.synth.graph.ir import Graph, is_view, storages, value
from kopt.synth.graph.sizes import depends_on_data, is_fixed
from kopt.synth.kernels.layers.fusion import Fusion, Held, digits_of
from kopt.synth.kernels.layers.planning import Plan
from kopt.synth.kernels.layers.stages import SUMS, Part, Rows, Stage, producer_of, tensors_in
from kopt.synth.kernels.matmul.half_tiling import Problem
from kopt.synth.kernels.matmul.hopper_tiling import is_library_faster
from kopt.synth.patterns.linears import Linear, linear_of, sharing_input
from kopt.synth.patterns.norms import Norm

aten = torch.ops.aten

_MOST_LAYERS = 4  # in one launch; each is compiled into it
_LEAST_SIZE = 16  # of a weight's sides
_ALIGNMENT = 8  # elements


@dataclass(frozen=True)
class _Columns:
    """Some columns of a layer's result, and the tensor that they make up."""

    linear: Linear
    node: fx.Node
    width: int
    position: Position  # in `node`
    whole: Position  # in the layer's result

    @property
    def are_adjacent(self) -> bool:
        return self.whole[-1] == Index.counting("column", self.width) + self.whole[-1].start


def plain_linear_of(graph: Graph, node: fx.Node, dtypes: Collection[torch.dtype]) -> Linear | None:
    linear = linear_of(node)
    if linear is None or graph.is_weight(node):
        return None
    given, weight, result = value([linear.input, linear.weight, node])
    is_large = all(is_fixed(size) and size >= _LEAST_SIZE for size in weight.shape)
    is_taken = given.dtype == weight.dtype == result.dtype and given.dtype in dtypes
    is_dense = 1 in map(count_of, weight.stride()) and all(map(is_fixed, weight.stride()))
    return linear if is_large and is_taken and is_dense and not any(map(depends_on_data, given.shape)) else None


def add_projections(plan: Plan, node: fx.Node, context: Context) -> None:
    def can_take(linear: Linear) -> bool:
        is_free = plain_linear_of(plan.graph, linear.node, plan.dtypes) and not storages(linear.node) & plan.written
        return bool(is_free) and plan.are_ready(filter(None, [linear.input, linear.weight, linear.bias]), node)

    first = plain_linear_of(plan.graph, node, plan.dtypes)
    if first is None or not can_take(first) or (found := _rows_of(plan.graph, first.input)) is None:
        return
    rows, leading = found
    linears = [each for each in sharing_input(first) if not each.node < node and can_take(each)][:_MOST_LAYERS]
    try:
        columns = [each for linear in linears for each in _columns_of(plan, linear, rows, leading, node)]
        fusions = _paired(plan, columns, rows, node)
    except Unreadable:
        return
    if len(columns) == 1 and _is_for_the_library(plan, fusions[0][0], rows, context):
        fusions[0][0].steps.clear()
    plan.bring_forward([linear.weight for linear in linears], node)
    with plan.graph.before(node):
        for fusion, own in fusions:
            fusion.part.weights = [_weight_of(plan.graph, each) for each in own]
    operations = [name for fusion, own in fusions for name in (*["linear"] * len(own), *fusion.operations)]
    stage = Stage(operations, [fusion.part for fusion, _ in fusions], rows)
    plan.commit(stage, [fusion for fusion, _ in fusions], node)


def _is_for_the_library(plan: Plan, fusion: Fusion, rows: Rows, context: Context) -> bool:
    """Whether the norm that follows had better add the residual, so that the library can do the rest."""
    results = fusion.results()
    is_normed = any(isinstance(each, Norm) and [each.source] == results for each in plan.patterns.values())
    if plan.may_skip_rows or not is_normed or not set(fusion.operations) <= {"add", "mul", "cast"}:
        return False
    problem = Problem.of(Stage([], [fusion.part], rows), plan.size(rows.rows), [[]], is_packed=False)
    makers = map(producer_of, tensors_in([fusion.held[results[0]].value]))
    follows_norm = any(each and each.plain_norm for each in makers)  # which only an epilogue can apply again
    return not problem.has_free_rows and is_library_faster(problem, context, row_passes=1 + follows_norm)


def _rows_of(graph: Graph, node: fx.Node) -> tuple[Rows, Position] | None:
    """The input as rows in the order in which they lie in memory, and the position of each of those rows in it."""
    *leading, depth = value(node).shape
    row, k = Index.counting("row", indices.product(leading)), Index.counting("k", depth)
    position = indices.unflatten(row, leading)
    for reader in (Reader(graph), Reader(graph, lambda _: False)):
        element = reader.element(node, [*position, k])
        if element.op is not Kind.LOAD or element.args != (TRUE,) or element.index is None:
            continue
        steps = sorted((element.index - k).steps, key=lambda each: indices.magnitude(each[1]))
        if len(steps) > 2 and reader.inlined:
            continue  # rows in such an order, as of an image's windows, would leave attention no strides to read by
        stride, inner, own_row = steps[0][1] if steps else depth, 1, Index()
        for digit, step in steps:
            if digit.counter.source != "row" or step != indices.product([stride, inner]):
                break
            own_row += divmod(divmod(row, inner)[0], digit.size)[1] * digit.unit
            inner = indices.product([inner, digit.size])
        else:
            if inner == indices.product(leading) and indices.at_most(depth, stride):
                rows = Rows(element.detail, element.index.start, stride, inner, depth)
                return rows, [Substitution({"row": own_row}).index(each) for each in position]
    return None


def _columns_of(plan: Plan, linear: Linear, rows: Rows, leading: Position, at: fx.Node) -> list[_Columns]:
    """Its whole result; or its slices, where those have epilogues of their own, as fused queries and keys have."""
    result = value(linear.node)
    whole = [*leading, Index.counting("column", result.shape[-1])]
    slices = [_slice(linear, each, leading) for each in _leaves(plan, linear.node)] if result.is_contiguous() else []
    found = sorted(filter(None, slices), key=lambda each: each.whole[-1].start)
    is_split = 1 < len(found) == len(slices) <= _MOST_LAYERS and sum(each.width for each in found) <= result.shape[-1]
    is_split = is_split and (plan.graph.is_weight(linear.weight) or all(each.are_adjacent for each in found))
    if is_split and any(fusion.operations for fusion, _ in _paired(plan, found, rows, at)):
        return found
    return [_Columns(linear, linear.node, result.shape[-1], whole, whole)]


def _leaves(plan: Plan, node: fx.Node) -> list[fx.Node]:
    """The views of it that calls compute from. One that is read whole as well as in slices is a leaf itself."""
    views = [user for user in node.users if user.op == "call_function" and is_view(user) and user not in plan.patterns]
    return [leaf for view in views for leaf in _leaves(plan, view)] if len(views) == len(node.users) else [node]


def _slice(linear: Linear, node: fx.Node, leading: Position) -> _Columns | None:
    tensor, result = value(node), value(linear.node)
    if not torch.is_tensor(tensor) or tensor.dtype != result.dtype or not is_fixed(tensor.storage_offset()):
        return None
    total, start = result.shape[-1], tensor.storage_offset()
    strides = [count_of(each) for each in tensor.stride()]
    order = sorted(range(tensor.dim()), key=lambda dim: -indices.magnitude(strides[dim]))
    down = [dim for dim in order if indices.magnitude(strides[dim]) >= total]
    across = [dim for dim in order if dim not in down]
    width, rows = (indices.product(tensor.shape[dim] for dim in dims) for dims in (across, down))
    if type(width) is not int or rows != indices.product(result.shape[:-1]):
        return None
    row, column = indices.flatten(leading, result.shape[:-1]), Index.counting("column", width)
    found = {
        dim: index
        for dims, flat in ((down, row), (across, column))
        for dim, index in zip(dims, indices.unflatten(flat, [tensor.shape[dim] for dim in dims]), strict=True)
    }
    position = [found[dim] for dim in range(tensor.dim())]
    own = indices.address(position, strides) - row * total + start
    is_block = integer(own).variables == {"column"} and own.is_below(total) and digits_of(position, Part(rows, width))
    is_aligned = width >= _LEAST_SIZE and not (linear.is_transposed and start % _ALIGNMENT)
    return _Columns(linear, node, width, position, [*leading, own]) if is_block and is_aligned else None


def _paired(plan: Plan, columns: list[_Columns], rows: Rows, at: fx.Node) -> list[tuple[Fusion, Sequence[_Columns]]]:
    """Each with its epilogue. Two share one where it makes one result of both."""
    found: list[tuple[Fusion, Sequence[_Columns]]] = []
    waiting = list(columns)
    while waiting:
        first = waiting.pop(0)
        pairs = [(first, other) for other in waiting if _are_alike(first, other)]
        for own in (*pairs, (first,)):
            fusion = _fusion(plan, own, rows, at)
            if len(own) == 1 or len(fusion.results()) == 1:
                waiting = [each for each in waiting if each not in own]
                found.append((fusion, own))
                break
    return found


def _are_alike(first: _Columns, other: _Columns) -> bool:
    weights = [(value(each.linear.weight).stride(), each.linear.is_transposed) for each in (first, other)]
    return (first.width, first.are_adjacent, weights[0]) == (other.width, other.are_adjacent, weights[1])


def _fusion(plan: Plan, columns: Sequence[_Columns], rows: Rows, at: fx.Node) -> Fusion:
    held = {}
    for each, sums in zip(columns, SUMS, strict=False):
        bias = each.linear.bias
        held[each.node] = Held(
            each.position, sums + plan.reader().element(bias, each.whole) if bias else sums, each.node
        )
    part = Part(rows.rows, columns[0].width, weights=[each.linear.weight for each in columns])
    part.starts = [each.value for each in held.values()]
    fusion = plan.fusion(part, held, at)
    fusion.keep_one_result()
    return fusion


def _weight_of(graph: Graph, columns: _Columns) -> fx.Node:
    """As [outputs, inputs]. Rows that start at odd addresses load several times more slowly, so those are copied."""
    weight, start = columns.linear.weight, columns.whole[-1].start
    is_transposed = columns.linear.is_transposed
    if not columns.are_adjacent:  # as where each head's query, key and value lie together
        chosen = _numbers_of(graph, columns.whole[-1])
        weight = graph.once(graph.call(aten.index_select.default, weight, int(is_transposed), chosen))
    tensor = value(weight)
    inner = 1 if tensor.stride(1) == 1 else 0
    if tensor.stride(1 - inner) % _ALIGNMENT and graph.is_weight(weight):
        size = tensor.shape[inner]
        rows = weight if inner else graph.call(aten.t.default, weight)
        padding = [0, ceil_div(size, _ALIGNMENT) * _ALIGNMENT - size]
        padded = graph.once(
            graph.call(aten.contiguous.default, graph.call(aten.constant_pad_nd.default, rows, padding))
        )
        rows = graph.call(aten.slice.Tensor, padded, 1, 0, size)
        weight = rows if inner else graph.call(aten.t.default, rows)
    if is_transposed:
        weight = graph.call(aten.t.default, weight)
    if columns.width != value(weight).shape[0]:
        weight = graph.call(aten.slice.Tensor, weight, 0, start, start + columns.width)
    return weight


def _numbers_of(graph: Graph, index: Index) -> fx.Node:
    """All its values, in the order of its counter."""
    numbers = graph.call(aten.full.default, [1], index.start, dtype=torch.int64, device=graph.device)
    for digit, step in reversed(index.steps):
        own = graph.call(aten.arange.start_step, 0, digit.size * step, step, device=graph.device)
        numbers = graph.call(aten.add.Tensor, graph.call(aten.unsqueeze.default, numbers, -1), own)
    return graph.call(aten.reshape.default, numbers, [-1])
