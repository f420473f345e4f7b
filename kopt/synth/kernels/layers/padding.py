"""Finds the tokens of a padded batch that nothing reads, so that no kernel computes them.

A token is wanted if attention may see it as a key, or if it reaches a result: through a pooling weight that is not
zero, or at a position that is picked out. The wanted ones are moved to the first rows of every matrix between the
stages, and kernels read their count from memory.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial, reduce

import torch
from torch import fx

from kopt.synth.codegen.grids import power_of_two
from kopt.synth.codegen.knobs import Knobs
from kopt.synth.codegen.opcodes import Op
from kopt.synth.codegen.uses import Use
from kopt.synth.elements import indices, values
from kopt.synth.elements.code import Code
from kopt.synth.elements.indices import Count, Index
from kopt.synth.elements.reader import root_of
from kopt.synth.elements.values import FALSE, TRUE, Kind, Substitution, Value, apply, integer, load, loads_in
from kopt.synth.graph.ir import Graph, is_view, storages, value, written_by
from kopt.synth.graph.sizes import largest
from kopt.synth.graph.specs import dense_spec
from kopt.synth.kernels.layers import packing_kernels
from kopt.synth.kernels.layers.planning import Plan, readers_of
from kopt.synth.kernels.layers.stages import Part, Rows, Stage, add_stage, producer_of, stages_of, tensors_in
from kopt.synth.patterns.masks import hides, is_hidden

_LONGEST = 16384  # a program holds a whole sequence
_MOST_RECOUNTED = 2**31  # sequences times tokens
_MOST_ELEMENTS = 2**30  # of a matrix; rows are numbered in 32 bits
_BLOCK = 4096  # tokens


@dataclass
class Packing:
    stages: list[Stage]  # that work on the wanted tokens
    matrices: set[fx.Node]  # whose rows are packed
    mask: Value | None  # of all attention, if there is only one
    slots: fx.Node  # for each token its row, or -1
    tokens: fx.Node  # for each row its token
    starts: fx.Node  # each sequence's first row, and then the count
    uneven: fx.Node  # whether the mask does anything within a sequence
    count: fx.Node


def pack(plan: Plan, is_dependent: bool) -> Packing | None:
    """Adds the launch that numbers the tokens, and the stages that move rows in and out."""
    stages = stages_of(plan.graph)
    first = next((each.attention for each in stages if each.attention), None)
    if first is None or first.queries != first.keys or largest(plan.size(first.keys)) > _LONGEST:
        return None
    batch, length, rows = first.batch, first.keys, indices.product([first.batch, first.keys])
    if largest(plan.size(batch)) * largest(plan.size(rows)) > _MOST_RECOUNTED:
        return None
    members = [each for each in stages if all(part.rows == rows for part in each.parts)]
    matrices = {output.node for each in members for output in each.outputs}
    by_torch = _pointwise_calls(plan.graph, matrices)
    masks = list(dict.fromkeys(each.attention.mask for each in members if each.attention))
    visible = {_visible_keys(mask) for mask in masks}
    if len(visible) != 1 or TRUE in visible or any("head" in mask.variables for mask in masks):
        return None
    if any(largest(value(each).numel()) > _MOST_ELEMENTS for each in matrices):
        return None
    if not all(_keeps_to_its_rows(each, matrices, batch, length) for each in members):
        return None

    key = Index.counting("key", length)
    token = Substitution({"row": Index.counting("batch", batch) * length + key})
    inside = {*(each.node for each in members), *by_torch}
    exits = {node: read for node in sorted(matrices) if (read := _read_outside(node, inside, key)) is not FALSE}
    wanted = visible.pop()
    for node, read in exits.items():
        maker = producer_of(node)
        if maker is None or not by_torch.isdisjoint(readers_of(node)):
            return None
        content = next(each.value for each in maker.outputs if each.node is node)
        wanted |= read & (token(_depends_on(content, matrices)) if _scatters(node, members) else TRUE)
    own_score = reduce(Value.__add__, map(Substitution({"query": key}), masks))
    reads = tensors_in([wanted, own_score])
    if wanted is TRUE or not plan.are_ready(reads, members[0].node):
        return None

    plan.bring_forward(reads, members[0].node)
    with plan.graph.before(members[0].node):
        numbered = _number_tokens(plan, batch, length, wanted, own_score, is_dependent)
    packing = Packing(members, matrices, masks[0] if len(masks) == 1 else None, **numbered)
    for stage in stages:
        if stage.input and stage not in members and stage.input.tensor in matrices:
            _copy_input(plan, stage, stage.input, "pick")
    for node in exits:
        _unpack(plan, packing, node)
    for stage in members.copy():
        if stage.input and stage.input.tensor not in matrices:
            members.append(_copy_input(plan, stage, stage.input, "pack"))
            matrices.add(stage.input.tensor)
    return packing


def _pointwise_calls(graph: Graph, matrices: set[fx.Node]) -> set[fx.Node]:
    """Those that are left to PyTorch, and treat all rows alike. Their results join the matrices."""

    def is_packed(node: fx.Node, like: torch.Tensor) -> bool:
        tensor, root = value(node), value(root_of(node))
        is_whole = tensor.shape == like.shape and tensor.is_contiguous() and tensor.numel() == root.numel()
        return root_of(node) in matrices and is_whole and tensor.shape[-1] == root.shape[-1]

    found = set()
    for node in graph.fx.nodes:
        if torch.Tag.pointwise not in getattr(node.target, "tags", ()) or written_by(node) or is_view(node):
            continue
        result = value(node)
        varying = [each for each in node.all_input_nodes if not (graph.is_weight(each) and value(each).dim() <= 1)]
        if torch.is_tensor(result) and varying and all(is_packed(each, result) for each in varying):
            found.add(node)
            matrices.add(node)
    return found


def _visible_keys(mask: Value) -> Value:
    """It holds for every key that any query may see, and varies only with the batch and the key."""
    if "key" not in mask.variables or "batch" not in mask.variables:
        return TRUE
    if mask.variables == {"batch", "key"}:
        return ~is_hidden(mask)
    if mask.op is Op.ADD:
        return _visible_keys(mask.args[0]) & _visible_keys(mask.args[1])
    if mask.op is Op.WHERE and hides(mask.args[2]):
        return _implied(mask.args[0], True) & _visible_keys(mask.args[1])
    if mask.op is Op.WHERE and hides(mask.args[1]):
        return _implied(mask.args[0], False) & _visible_keys(mask.args[2])
    return TRUE


def _implied(condition: Value, holds: bool) -> Value:
    """What follows for a key by itself, where the condition holds, or where it does not."""
    if condition.variables == {"batch", "key"}:
        return ~~condition if holds else ~condition
    if condition.op is (Op.AND if holds else Op.OR):
        return _implied(condition.args[0], holds) & _implied(condition.args[1], holds)
    if condition.op in (Op.EQ, Op.NE) and condition.args[1].detail == 0 and holds == (condition.op is Op.NE):
        inner = condition.args[0]
        if inner.op in (Op.MUL, Op.CONVERT):
            return reduce(Value.__and__, (_implied(each.to(TRUE.type), True) for each in inner.args))
    return TRUE


def _keeps_to_its_rows(stage: Stage, matrices: set[fx.Node], batch: Count, length: Count) -> bool:
    if found := stage.attention:
        is_own = (found.batch, found.queries, found.keys) == (batch, length, length)
        return (
            is_own
            and matrices.isdisjoint(tensors_in(stage.values))
            and all(
                each.tensor in matrices
                and each.stride == value(each.tensor).shape[-1]
                and each.batch_stride == indices.product([each.stride, length])
                and indices.at_most(each.offset + each.head_stride * (found.heads // each.group - 1) + 1, each.stride)
                for each in (found.query, found.key, found.values)
            )
        )
    rows = stage.input
    if rows and rows.tensor in matrices and rows.stride != value(rows.tensor).shape[-1]:
        return False
    loads = [each for each in loads_in(stage.values) if each.detail in matrices]
    return matrices.isdisjoint(stage.factors[1:]) and all(_row_of(each) == stage.parts[0].row for each in loads)


def _row_of(item: Value) -> Index:
    assert item.index is not None
    return divmod(item.index, value(item.detail).shape[-1])[0]


def _read_outside(matrix: fx.Node, inside: set[fx.Node], key: Index) -> Value:
    """For which positions anything but these calls reads the matrix."""

    def positions(rows: Index) -> Value:
        position = divmod(rows, key.bounds[1] + 1)[1]
        return TRUE if position.steps else apply(Op.EQ, integer(key), integer(position))

    def through(node: fx.Node) -> Value:
        found = FALSE
        for user in node.users:
            if user in inside and (node is matrix or not isinstance(user.target, Stage)):
                continue
            if isinstance(stage := user.target, Stage) and node is matrix:
                rows = [_row_of(each) for each in loads_in(stage.values) if each.detail is matrix]
                if stage.input and stage.factors.count(matrix) == 1 and stage.input.tensor is matrix:
                    rows.append(_row_of(_element_of(stage.input, stage.parts[0].row)))
                elif matrix in stage.factors:
                    return TRUE
                found = reduce(Value.__or__, map(positions, rows), found)
            elif user.op == "call_function" and storages(user) and is_view(user):
                found |= through(user)
            elif torch.is_tensor(tensor := value(node)) and tensor.dtype == value(matrix).dtype:
                index = [Index.counting(f"dim_{at}", size) for at, size in enumerate(tensor.shape)]
                offset = indices.address(index, tensor.stride()) + tensor.storage_offset()
                found |= positions(_row_of(load(matrix, offset)))
            else:
                return TRUE
        return found

    return through(matrix)


def _element_of(rows: Rows, row: Index) -> Value:
    return load(rows.tensor, row * rows.stride + Index.counting("column", rows.width) + rows.offset)


def _depends_on(content: Value, matrices: set[fx.Node]) -> Value:
    """It holds for every row in which the value needs what these matrices hold."""
    is_known = partial(_is_known, matrices)
    if is_known(content):
        return FALSE
    if content.op is Op.MUL and any(map(is_known, content.args)):
        weight = next(filter(is_known, content.args))
        return apply(Op.NE, weight, 0)
    if content.op is Op.WHERE and is_known(condition := content.args[0]):
        return (condition & _depends_on(content.args[1], matrices)) | (
            ~condition & _depends_on(content.args[2], matrices)
        )
    return TRUE


def without_padding(content: Value, matrices: set[fx.Node], is_kept: Value) -> Value:
    """The value, with zero for what a row that was not kept multiplies by zero. That need not be finite."""
    if content.op is Op.MUL and any(_is_known(matrices, each) for each in content.args):
        return values.where(is_kept, content, 0.0)
    if content.op is Op.WHERE:
        return values.where(content.args[0], *(without_padding(each, matrices, is_kept) for each in content.args[1:]))
    return content


def _is_known(matrices: set[fx.Node], item: Value) -> bool:
    """Whether it is one number a token, which can be had before any stage has run."""
    is_computed = any(each.op is Kind.ROW or each.detail in matrices for each in values.walk([item]))
    return "column" not in item.variables and not is_computed


def _scatters(matrix: fx.Node, members: list[Stage]) -> bool:
    """Whether its own stage can store it with a row for every token."""
    maker = producer_of(matrix)
    return maker is not None and not maker.factors and not any(user.target in members for user in matrix.users)


def _unpack(plan: Plan, packing: Packing, matrix: fx.Node) -> None:
    if _scatters(matrix, packing.stages):
        packing.matrices.remove(matrix)
        return
    others = [user.target for user in matrix.users if user.target not in packing.stages]
    if all(isinstance(each, Stage) and matrix not in each.factors and not each.attention for each in others):
        return  # these look each token's row up
    # The members go on reading a packed twin, and a copy of that takes the matrix's place for the others.
    maker, tensor = producer_of(matrix), value(matrix)
    assert maker is not None
    [(part, output)] = ((part, each) for part in maker.parts for each in part.outputs if each.node is matrix)
    part.outputs.remove(output)
    twin = maker.add_output(plan.graph, part, output.value, tensor.shape[0], part.width, tensor.dtype)
    for stage in packing.stages:
        stage.redirect(matrix, twin)
    own = Part(part.rows, part.width)
    copy = add_stage(plan.graph, Stage(["unpack"], [own]), matrix)
    matrix.args, output.value = (copy.node,), load(twin, own.row * own.width + own.column)
    own.outputs.append(output)
    copy.declare_reads()
    packing.stages.append(copy)
    packing.matrices ^= {matrix, twin}


def _copy_input(plan: Plan, stage: Stage, rows: Rows, name: str) -> Stage:
    """A matmul loads whole tiles, so its rows must be put in order first."""
    part = Part(rows.rows, rows.width)
    copy = add_stage(plan.graph, Stage([name], [part]), stage.node)
    content, dtype = _element_of(rows, part.row), value(rows.tensor).dtype
    matrix = copy.add_output(plan.graph, part, content, plan.size(rows.rows), rows.width, dtype)
    stage.input = Rows(matrix, 0, rows.width, rows.rows, rows.width)
    for each in (copy, stage):
        each.declare_reads()
    return copy


def _number_tokens(
    plan: Plan, batch: Count, length: Count, wanted: Value, own_score: Value, is_dependent: bool
) -> dict[str, fx.Node]:
    use = Use("skip_padding", "Numbers the tokens that are not padding.")
    code = Code(use.operand, [wanted, own_score], ["batch", "key"])
    result = f"return {code.text(wanted)}, {code.text(own_score)}"
    judge = use.function("wanted", ["batch", "key", "has_batch", "has_key"], [*code.lines, result])
    sequences, positions = plan.size(batch), plan.size(length)
    sizes = {"slots": sequences * positions, "tokens": sequences * positions, "starts": sequences + 1}
    sizes |= {"uneven": sequences, "count": 1}
    outs = tuple(use.output(dense_spec((size,), torch.int32), name) for name, size in sizes.items())
    block = power_of_two(largest(positions), 16)
    kernel = use.kernel(
        packing_kernels.number_tokens,
        Knobs([{"num_warps": 8}], {"num_warps": (4, 16)}),
        sequences=sequences,
        length=positions,
        judge=judge,
        IS_DEPENDENT=is_dependent,
        BLOCK_B=power_of_two(largest(sequences), 1, max(1, _BLOCK // block)),
        BLOCK_S=block,
    )
    use.call(packing_kernels.launch_number_tokens, kernel=kernel, knobs=kernel.knobs, outs=outs, sequences=sequences)
    launch = use.launch(plan.graph)
    return {name: plan.graph.item(launch, at) for at, name in enumerate(sizes)}
