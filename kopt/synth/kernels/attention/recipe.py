"""Attention as one streaming kernel: the scores never reach memory.

Where the reference is true fp32, large matmuls run on fp16 halves (high + low, three dots of the four), which
keeps fp32's accuracy at several times its speed. Keys that a fixed mask hides from a whole tile are skipped.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx

from kopt.records.target import Dot
from kopt.synth.codegen.addresses import digits, load, merged_axes, offset
from kopt.synth.codegen.formulas import FLOATS
from kopt.synth.codegen.grids import ceil_div, power_of_two
from kopt.synth.codegen.knobs import Footprint, Knobs, Setting, dot_footprint
from kopt.synth.codegen.pointwise import operation_of
from kopt.synth.codegen.uses import Name, Use, fusion_summary
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, arguments, is_call, only_user, storages, value
from kopt.synth.graph.specs import TensorSpec, spec_of
from kopt.synth.kernels.attention import kernels
from kopt.synth.kernels.attention.matching import SCORES, Attention, Matrices, built_in, written_out
from kopt.synth.kernels.reduction import expressions
from kopt.synth.kernels.reduction.expressions import Unsupported

aten = torch.ops.aten


_WIDEST_TILE = 128  # features
_WIDEST_HEAD = 256  # beyond it, recomputing the scores for each tile of the result costs more than storing them
_WORTH_SPLITTING = 2**31  # multiply-adds, below which three more launches cost more than they save


def rewrite(graph: Graph, context: Context) -> None:
    for node in graph.find(aten.softmax.int, aten._softmax, aten.scaled_dot_product_attention):
        is_built_in = is_call(node, aten.scaled_dot_product_attention)
        if is_built_in and (not context.target.is_gpu or value(node).dtype != torch.float32):
            continue  # the library streams these as well as we could
        try:
            found = built_in(node) if is_built_in else written_out(graph, node)
        except Unsupported:
            continue
        operands = [value(each.node) for each in (found.query, found.key, found.values)] if found else []
        if not found or not all(each.numel() and each.dtype in FLOATS for each in operands):
            continue
        is_wide = context.target.is_gpu and found.values.shape[-1] > _WIDEST_HEAD
        if not is_wide or context.choose("wide heads", ("stored scores", "streamed")) == "streamed":
            _substitute(graph, found, context)
        elif is_built_in:
            _write_out(graph, node)


def _write_out(graph: Graph, node: fx.Node) -> None:
    """Leaves the two matmuls and the softmax to their own recipes."""
    named = arguments(node)
    if named["attn_mask"] is not None or named["is_causal"] or named["enable_gqa"]:
        return
    scale = value(named["query"]).shape[-1] ** -0.5 if named["scale"] is None else named["scale"]
    with graph.before(node):
        scores = graph.call(aten.matmul.default, named["query"], graph.call(aten.transpose.int, named["key"], -2, -1))
        weights = graph.call(aten.softmax.int, graph.call(aten.mul.Tensor, scores, scale), -1)
        graph.replace(node, graph.call(aten.matmul.default, weights, named["value"]))


def _substitute(graph: Graph, found: Attention, context: Context) -> None:
    matrices = {"q": found.query, "k": found.key, "v": found.values}
    layout = _result_layout(graph, found)
    out = Matrices(found.result, *(tuple(each[at] for at in found.order) for each in (layout.shape, layout.stride)))
    (*batch, queries, depth), (keys, width) = found.query.shape, found.values.shape[-2:]
    heads = math.prod(batch)
    dot = context.dot(value(found.query.node).dtype, value(found.values.node).dtype)
    planes = _planes(found, heads * queries * keys * depth, context)

    use = Use("fused_attention", fusion_summary([operation_of(each) for each in found.calls]))
    result, change_scores = use.output(layout), _score_function(graph, use, found)
    tensors: Any = {name: each.node for name, each in matrices.items()}
    layouts = {f"{name}_layout": _layout_of(each) for name, each in matrices.items()}
    padded = {name: _padded(each) for name, each in matrices.items()}
    common: dict[str, Any] = {"queries": queries, "keys": keys, "depth": depth, "width": width, "PLANES": planes}
    common |= {"DEPTH_TILE": _tile(depth), "WIDTH_TILE": _tile(width)}
    common["INDEX"] = use.index_type(*tensors.values(), *(2 * heads * math.prod(each) for each in padded.values()))
    if planes:
        knobs, summary = Knobs([{"num_warps": 8}]), "Scales each head, and splits it into fp16 planes."
        split = use.kernel(kernels.split_heads, knobs, "split", summary, **layouts, **common)
        sizes = {name: planes * math.prod(each) for name, each in padded.items()}
        tensors = use.call(
            kernels.launch_split_heads,
            "planes",
            kernel=split,
            knobs=split.knobs,
            matrices=tensors,
            sizes=tuple(heads * each for each in sizes.values()),
            heads=heads,
        )
        layouts = {f"{name}_layout": (((heads, sizes[name]),), padded[name][1], 1) for name in matrices}
    with graph.before(found.result):
        kernel = use.kernel(
            kernels.streaming_attention,
            _knobs(queries, keys, heads, max(_tile(depth), _tile(width)), planes, dot, context),
            ends=_ends(graph, found),
            **layouts,
            out_layout=_layout_of(out),
            **common,
            change_scores=change_scores,
            IS_CAUSAL=found.is_causal,
            EMPTY_ROWS_ARE_ZERO=is_call(found.result, aten.scaled_dot_product_attention),
            DTYPE=torch.float16 if planes else getattr(torch, dot.dtype),
            PRECISION="ieee" if planes else dot.precision,
        )
        use.call(
            kernels.launch_attention,
            kernel=kernel,
            knobs=kernel.knobs,
            matrices=tensors if planes else {**tensors, "scales": None},
            out=result,
            heads=heads,
            queries=queries,
            width_tiles=ceil_div(width, _tile(width)),
        )
        graph.replace(found.result, use.launch(graph))


def _planes(found: Attention, work: int, context: Context) -> int:
    """How many fp16 planes each operand is split into, if any."""
    is_fp32 = all(value(each.node).dtype == torch.float32 for each in (found.query, found.values))
    if not is_fp32 or work < _WORTH_SPLITTING or found.query.shape[-2] < 128:
        return 0
    return context.dot(torch.float32, torch.float32, may_round=context.matmul_tf32).planes


def _tile(features: int) -> int:
    return power_of_two(features, 16, _WIDEST_TILE)


def _padded(each: Matrices) -> tuple[int, int]:
    length, width = each.shape[-2:]
    return ceil_div(length, 128) * 128, ceil_div(width, _tile(width)) * _tile(width)


def _layout_of(each: Matrices) -> tuple[Any, ...]:
    return merged_axes(each.shape[:-2], each.strides[:-2]), *each.strides[-2:]


def _result_layout(graph: Graph, found: Attention) -> TensorSpec:
    """Heads are usually moved next to their features afterwards; written that way, the move copies nothing."""
    tensor, reader = value(found.result), only_user(found.result)
    order = list(range(tensor.dim()))
    is_free = reader is not None and not storages(found.result) & graph.written_storages()
    if reader and is_free and is_call(reader, aten.transpose.int, aten.permute):
        moved = reader.target(torch.empty(tuple(range(2, 2 + tensor.dim())), device="meta"), *reader.args[1:])
        order = [size - 2 for size in moved.shape] if moved.shape[-1] - 2 == order[-1] else order
    return spec_of(torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device="meta"))


def _ends(graph: Graph, found: Attention) -> fx.Node | None:
    """For each query, one past the last key that a fixed mask lets it see."""
    if found.hidden is None or not graph.is_weight(found.hidden[0]):
        return None
    mask, hiding = found.hidden
    queries, keys = found.scores.shape[-2:]
    if value(mask).shape[-2:] != (queries, keys):
        return None
    seen = graph.call(aten.reshape.default, graph.call(aten.ne.Scalar, mask, hiding), [-1, queries, keys])
    positions = graph.call(aten.arange.start, 1, keys + 1, dtype=torch.int32, device=graph.device)
    return graph.once(graph.call(aten.amax.default, graph.call(aten.mul.Tensor, seen, positions), [0, 2]))


def _score_function(graph: Graph, use: Use, found: Attention) -> Name:
    """It turns a tile of raw scores into what the softmax reads."""
    dims = found.scores.dims
    batch = [axis for dim in dims[:-2] for axis in dim]
    index = dict(zip(batch, digits("head", [axis.size for axis in batch]), strict=True))
    index |= {axis: name for name, dim in zip(("query", "key"), dims[-2:], strict=True) for axis in dim}
    counts = dict(zip(("query", "key"), found.scores.shape[-2:], strict=True))
    pointers = {buffer: use.operand(graph.once(node)) for node, buffer in found.operands.items()}
    names = {}
    lines: list[str] = []
    for expr in expressions.walk([found.scores.expr]):
        names[expr] = "scores" if expr.detail is SCORES else f"changed_{len(lines)}"
        if expr.op == "map":
            lines.append(f"{names[expr]} = {expr.detail.emit([names[each] for each in expr.args])}")
        elif expr.detail is not SCORES:
            indices = [index[axis] for axis, _ in expr.address.steps]
            address = offset([step for _, step in expr.address.steps], indices)
            mask = " & ".join(f"({name} < {count})" for name, count in counts.items() if name in indices)
            lines.append(f"{names[expr]} = {load(pointers[expr.detail], [address], mask, None)}.to(tl.float32)")
    return use.function("scores", ["scores", "head", "query", "key"], [*lines, f"return {names[found.scores.expr]}"])


def _knobs(queries: int, keys: int, heads: int, width: int, planes: int, dot: Dot, context: Context) -> Knobs:
    def setting(rows: int, columns: int, warps: int, stages: int) -> Setting:
        tile = {"BLOCK_M": power_of_two(queries, 16, rows), "BLOCK_N": power_of_two(keys, 16, columns)}
        return tile | {"num_warps": warps, "num_stages": stages} if context.target.is_gpu else tile

    def footprint(setting: Setting) -> Footprint:
        rows, columns = setting["BLOCK_M"], setting["BLOCK_N"]
        # Keys and values stream through, as a matmul's operands do, beside the queries.
        streamed = dot_footprint(context.target, dot, (columns, columns, width), setting.get("num_stages", 1), planes)
        is_split = planes == 2 if planes else dot.precision == "tf32x3"
        held = rows * width * (2 if planes else dot.operand_bytes) * (2 if is_split else 1)
        return Footprint(held + streamed.shared_bytes, (columns + width) * (3 if is_split else 1))

    is_plain_fp32 = not planes and dot.dtype == "float32"
    if not context.target.is_gpu:
        settings = [setting(64, 64, 1, 1), setting(32, 128, 1, 1)]
    elif is_plain_fp32 or heads * ceil_div(queries, 128) < context.units or context.target.shared_bytes < 200_000:
        settings = [setting(64, 32 if width > 64 else 64, 4, 2), setting(64, 32, 4, 1), setting(32, 32, 2, 2)]
    elif width > 64 and planes == 2:
        settings = [setting(128, 64, 8, 2), setting(128, 32, 8, 3), setting(64, 32, 4, 2)]
    else:
        settings = [setting(128, 64, 8, 3), setting(64, 64, 4, 2), setting(128, 128, 8, 2), setting(128, 64, 4, 2)]
    choices = {
        "BLOCK_M": (16, 32, 64, 128),
        "BLOCK_N": (16, 32, 64, 128),
        "num_warps": (2, 4, 8),
        "num_stages": (1, 2, 3, 4),
    }
    return Knobs(settings, choices).within(context.target, footprint)
