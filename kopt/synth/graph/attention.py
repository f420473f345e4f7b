"""Brings attention calls to their plainest form, which code that is being traced often hides."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from kopt.synth.graph.ir import Graph, arguments, is_call, storages, value
from kopt.synth.graph.running import values_of_constant

aten = torch.ops.aten


def tidy_attention(graph: Graph) -> None:
    """A constant mask that hides nothing is dropped, and a causal one becomes `is_causal`.

    Without a mask, keys and values that are repeated for each head of a group become `enable_gqa`. With one, or in
    fp32, most GPUs have no fused kernel for that.
    """
    if not (calls := list(graph.find(aten.scaled_dot_product_attention))):
        return
    written = graph.written_storages()
    kinds: dict[fx.Node, str] = {}
    for node in calls:
        named = arguments(node)
        query, key, mask = value([named["query"], named["key"], named["attn_mask"]])
        if mask is not None and not named["is_causal"]:
            if named["attn_mask"] not in kinds:
                found = [_kinds_at(each) for each in values_of_constant(graph, named["attn_mask"], written)]
                kinds[named["attn_mask"]] = max(set.intersection(*found or [set()]), default="other")
            kind = kinds[named["attn_mask"]]
            if kind == "open" or (kind == "causal" and mask.shape[-2] == query.shape[-2] == key.shape[-2]):
                named |= {"attn_mask": None, "is_causal": kind == "causal"}
        groups = [_before_repeating(named[name]) for name in ("key", "value")]
        is_fused = named["attn_mask"] is None and query.itemsize == 2 and query.shape[-1] <= 256
        if is_fused and all(groups) and value(groups[0]).shape == value(groups[1]).shape:
            repeats = [named["key"], named["value"]]
            if not any(storages(each) & written for each in (*groups, *repeats)):
                named |= {"key": groups[0], "value": groups[1], "enable_gqa": True}
        if named != arguments(node):
            options = {name: named.pop(name) for name in ("scale", "enable_gqa")}
            node.args, node.kwargs = tuple(named.values()), options


def _before_repeating(node: fx.Node) -> Any:
    """The tensor whose heads this one repeats, each several times in a row; None if there is none."""
    if is_call(node, aten.repeat_interleave.self_int) and value(node).dim() == 4:
        return node.args[0] if arguments(node)["dim"] in (1, -3) else None
    expanded = node.args[0] if is_call(node, aten.reshape) else None
    unsqueezed = expanded.args[0] if expanded is not None and is_call(expanded, aten.expand) else None
    if unsqueezed is None or not is_call(unsqueezed, aten.unsqueeze) or value(expanded).dim() != 5:
        return None
    batch, heads, repeats, *rest = value(expanded).shape
    is_repeat = unsqueezed.args[1] in (2, -3) and list(value(unsqueezed).shape) == [batch, heads, 1, *rest]
    return unsqueezed.args[0] if is_repeat and list(value(node).shape) == [batch, heads * repeats, *rest] else None


def _kinds_at(mask: torch.Tensor) -> set[str]:
    seen = mask if mask.dtype == torch.bool else mask == 0
    if bool(seen.all()):
        return {"open", "causal"} if mask.shape[-2:] == (1, 1) else {"open"}
    # Beside a row's own key, which is seen, the lowest finite number hides a key as well as infinity does.
    is_clear = mask.dtype == torch.bool or bool((seen | (mask <= torch.finfo(mask.dtype).min)).all())
    is_square = mask.dim() > 1 and mask.shape[-1] == mask.shape[-2]
    is_causal = is_square and bool((seen == torch.ones(mask.shape[-2:], dtype=torch.bool, device="cpu").tril()).all())
    return {"causal"} if is_clear and is_causal else set()
