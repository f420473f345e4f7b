"""Attention as one streaming kernel: the scores never reach memory.

Where the reference is true fp32, large products run on fp16 halves (high + low, three products of the four), which
keeps fp32's accuracy at several times its speed. Keys that a fixed mask hides from a whole tile are skipped.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx

from kopt.synth.codegen.pointwise import offset
from kopt.synth.codegen.templates import (
    Knobs,
    ceil_div,
    digits,
    flat_offset,
    knob_tables,
    launcher,
    power_of_two,
    widening,
)
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, arguments, is_call, only_user, storages, value
from kopt.synth.graph.launcher import Layout
from kopt.synth.kernels.attention.matching import SCORES, Attention, Matrices, built_in, written_out
from kopt.synth.kernels.reduction import terms
from kopt.synth.kernels.reduction.lowering import FLOATS
from kopt.synth.kernels.reduction.terms import Unsupported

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
    """Leaves the two products and the softmax to their own recipes."""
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
    queries, keys, heads = found.query.shape[-2], found.key.shape[-2], math.prod(found.query.shape[:-2])
    planes, precision = _arithmetic(found, heads * queries * keys * found.query.shape[-1], context)
    tiles = {name: power_of_two(each.shape[-1], 16, _WIDEST_TILE) for name, each in matrices.items()}
    described = {name: _described(each, tiles[name]) for name, each in matrices.items()}
    nodes = [*(each.node for each in matrices.values()), *(graph.once(each) for each in found.operands)]
    padded = max(heads * 2 * each["padded_length"] * each["padded_width"] for each in described.values())
    with graph.before(found.result):
        ends = _ends(graph, found)
        kernel = launcher(
            "attention",
            q=described["q"],
            k=described["k"],
            v=described["v"],
            out=_described(out, tiles["v"]),
            layout=layout,
            heads=heads,
            planes=planes,
            precision=precision,
            changes=_score_lines(found),
            operands=[*(each.name for each in found.operands.values()), *["ends"] * len(ends)],
            is_causal=found.is_causal,
            empty_rows_are_zero=is_call(found.result, aten.scaled_dot_product_attention),
            wide=widening([*nodes, found.result], padded),
            knobs=_knobs(queries, keys, heads, max(tiles.values()), planes, precision, context),
        )
        graph.replace(found.result, graph.launch(kernel, *nodes, *ends, returns=layout))


def _arithmetic(found: Attention, work: int, context: Context) -> tuple[int, str]:
    """How many fp16 planes each operand is split into, if any; otherwise, the precision to ask of `tl.dot`."""
    if any(value(each.node).dtype != torch.float32 for each in (found.query, found.values)):
        is_mixed = value(found.query.node).dtype != value(found.values.node).dtype
        return 0, "ieee" if is_mixed else ""
    if not context.target.has_tensor_cores:
        return 0, "ieee"
    if work >= _WORTH_SPLITTING and found.query.shape[-2] >= 128:
        return 1 if context.matmul_tf32 else 2, ""
    return 0, "tf32x3"


def _described(each: Matrices, tile: int) -> dict[str, Any]:
    length, width = each.shape[-2:]
    return {
        "head": flat_offset(each.shape[:-2], each.strides[:-2], "head") or "0",
        "strides": each.strides[-2:],
        "length": length,
        "width": width,
        "tile": tile,
        "padded_length": ceil_div(length, 128) * 128,
        "padded_width": ceil_div(width, tile) * tile,
    }


def _result_layout(graph: Graph, found: Attention) -> Layout:
    """Heads are usually moved next to their features afterwards; written that way, the move copies nothing."""
    tensor, reader = value(found.result), only_user(found.result)
    order = list(range(tensor.dim()))
    is_free = reader is not None and not storages(found.result) & graph.written_storages()
    if reader and is_free and is_call(reader, aten.transpose.int, aten.permute):
        moved = reader.target(torch.empty(tuple(range(2, 2 + tensor.dim())), device="meta"), *reader.args[1:])
        order = [size - 2 for size in moved.shape] if moved.shape[-1] - 2 == order[-1] else order
    return Layout.of(torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device="meta"))


def _ends(graph: Graph, found: Attention) -> list[fx.Node]:
    """For each query, one past the last key that a fixed mask lets it see."""
    if found.hidden is None or not graph.is_weight(found.hidden[0]):
        return []
    mask, hiding = found.hidden
    queries, keys = found.scores.shape[-2:]
    if value(mask).shape[-2:] != (queries, keys):
        return []
    seen = graph.call(aten.reshape.default, graph.call(aten.ne.Scalar, mask, hiding), [-1, queries, keys])
    positions = graph.call(aten.arange.start, 1, keys + 1, dtype=torch.int32, device=graph.device)
    return [graph.once(graph.call(aten.amax.default, graph.call(aten.mul.Tensor, seen, positions), [0, 2]))]


def _score_lines(found: Attention) -> list[str]:
    """Statements that turn the tile `scores` of raw products into what the softmax reads."""
    dims = found.scores.dims
    batch = [axis for dim in dims[:-2] for axis in dim]
    index = dict(zip(batch, digits("head", [axis.size for axis in batch]), strict=True))
    index |= {axis: name for name, dim in zip(("query", "key"), dims[-2:], strict=True) for axis in dim}
    names = {}
    lines: list[str] = []
    for term in terms.walk([found.scores.term]):
        names[term] = "scores" if term.detail is SCORES else f"changed_{len(lines)}"
        if term.op == "map":
            lines.append(f"{names[term]} = {term.detail.format(*(names[each] for each in term.args))}")
        elif term.detail is not SCORES:
            indices = [index[axis] for axis, _ in term.address.steps]
            address = " + ".join(
                filter(None, [term.detail.name, offset([step for _, step in term.address.steps], indices)])
            )
            masks = " & ".join(f"is_{name}" for name in ("query", "key") if name in indices)
            lines.append(f"{names[term]} = tl.load({address}{masks and f', mask={masks}, other=0'}).to(tl.float32)")
    return [*lines, f"scores = {names[found.scores.term]}"] if lines else []


def _knobs(queries: int, keys: int, heads: int, width: int, planes: int, precision: str, context: Context) -> str:
    def setting(rows: int, columns: int, warps: int, stages: int) -> Knobs:
        tile = {"BLOCK_M": power_of_two(queries, 16, rows), "BLOCK_N": power_of_two(keys, 16, columns)}
        return tile | {"num_warps": warps, "num_stages": stages} if context.target.is_gpu else tile

    if not context.target.is_gpu:
        settings = [setting(64, 64, 1, 1), setting(32, 128, 1, 1)]
    elif precision or heads * ceil_div(queries, 128) < context.units or context.target.shared_bytes < 200_000:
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
    return knob_tables("attention_kernel", settings, choices)
