"""Attention with one query a head, with the norm and the rotation of the query and the key, and the cache's update."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx

from kopt.synth.codegen.grids import ceil_div, power_of_two
from kopt.synth.codegen.knobs import Footprint, Knobs
from kopt.synth.codegen.opcodes import Op
from kopt.synth.codegen.pointwise import operation_of
from kopt.synth.codegen.uses import Name, Use, fusion_summary
from kopt.synth.context import Context
from kopt.synth.elements import indices
from kopt.synth.elements.indices import Count, Index
from kopt.synth.elements.values import FALSE, ZERO, Substitution, Value, where
from kopt.synth.graph.ir import Graph, is_call, value, written_by
from kopt.synth.graph.ordering import move_readers
from kopt.synth.graph.sizes import largest, typical
from kopt.synth.graph.specs import dense_spec, spec_of
from kopt.synth.kernels.decode import attention_kernels as kernels
from kopt.synth.kernels.decode.caches import Append, find_appends
from kopt.synth.kernels.decode.inlining import NormReader, Statements, checks_indices, operations_in, serving, size_of
from kopt.synth.kernels.decode.late_writes import LateWrite, can_wait
from kopt.synth.patterns.attention import Attention, Heads
from kopt.synth.patterns.masks import hides, is_hidden

_WIDEST = 256  # features of a head
_LARGEST_GROUP = 128
_MOST_QUERIES = 32


def may_have_few_queries(anchor: fx.Node) -> bool:
    """A quick test, as matching is slow."""
    shape = value(anchor).shape
    is_built_in = is_call(anchor, torch.ops.aten.scaled_dot_product_attention)
    return any(largest(each) <= _MOST_QUERIES for each in shape[-2 if is_built_in else -3 : -1])


def is_decoding(graph: Graph, attention: Attention) -> bool:
    """The heads that share their keys may have been laid out as the queries of one head, all with the same mask."""
    key, values, queries = attention.key, attention.values, attention.queries
    sizes = (attention.depth, attention.width, attention.heads, queries)
    if not all(type(each) is int for each in sizes) or max(sizes[:2]) > _WIDEST or attention.keys == 1:
        return False
    if queries > 1 and (queries > _MOST_QUERIES or "query" in attention.mask.variables):
        return False
    is_alike = key.group == values.group and value(key.tensor).dtype == value(values.tensor).dtype
    is_long = queries == 1 or largest(size_of(graph, attention.keys)) >= 4 * queries
    return is_alike and is_long and key.group * queries <= _LARGEST_GROUP and attention.heads % key.group == 0


def _with_one_query(attention: Attention) -> tuple[Attention, Index]:
    """Each query counts as a head. With the offset of its "column" in the queries' tensor."""
    count, query = attention.queries, attention.query
    head, row = divmod(Index.counting("head", attention.heads * count), count)
    batch, column = Index.counting("batch", attention.batch), Index.counting("column", attention.depth)
    strides = [query.batch_stride, query.head_stride, query.stride, query.feature_stride]
    address = indices.address([batch, divmod(head, query.group)[0], row, column], strides) + query.offset
    change = Substitution({"head": head, "query": row})
    folded = replace(
        attention,
        key=replace(attention.key, group=attention.key.group * count),
        values=replace(attention.values, group=attention.values.group * count),
        heads=attention.heads * count,
        queries=1,
        scores=change(attention.scores),
        mask=change(attention.mask),
        position=[change.index(each) for each in attention.position],
    )
    return folded, address


def substitute(graph: Graph, attention: Attention, context: Context) -> LateWrite | None:
    """It returns the cache's update, if that is still to be made."""
    attention, address = _with_one_query(attention)
    appends = find_appends(graph, attention)
    result, sized = attention.result, partial(size_of, graph)
    own = {*attention.calls, *(each.call for each in appends)}
    calls = serving([x for each in own for x in each.all_input_nodes if x not in own], own)
    calls = {each for each in calls if graph.can_delay(each, result)}
    readers = [NormReader(graph, calls, width, result) for width in (attention.depth, attention.width)]
    read = [readers[0].at(attention.query.tensor, address)]
    read += [reader.element(each.new, each.position) for reader, each in zip(readers, appends, strict=False)]

    operations = [*map(operation_of, operations_in(readers)), *(operation_of(each.call) for each in appends[:1])]
    use = Use("fused_cached_attention", fusion_summary([*dict.fromkeys(operations), "attention"]))
    out = use.output(spec_of(value(result)))
    copies = bool(appends) and not appends[0].is_in_place
    olds = [each.old for each in appends] or [attention.key, attention.values]
    for old, name in zip(olds, ("keys", "values"), strict=True):
        use.operand(old.tensor, name)
    news = {"keys": attention.key, "values": attention.values} if copies else {}
    grown = {name: use.output(spec_of(value(each.tensor)), f"new_{name}") for name, each in news.items()}
    layouts = tuple(_layout(graph, each) for each in (*olds, *(news.values() or olds)))
    group, overlaps = attention.key.group, context.target.has_dependent_launch
    programs, dtype = sized(attention.batch) * (attention.heads // group), value(attention.key.tensor).dtype
    if sets_aside := context.target.is_gpu and can_wait(graph, appends, result):
        grown["rows"] = use.output(dense_spec((programs, attention.depth + attention.width), dtype), "newest")
        grown["places"] = use.output(dense_spec((programs,), torch.int64), "places")

    functions = _functions(use, attention, appends, read)
    has_checks = checks_indices([*read, attention.scores, attention.mask, *(each.place for each in appends)])
    least_rows = 16 if context.target.is_gpu else 1  # of a dot
    blocks = {"BLOCK_G": power_of_two(group, least_rows), "BLOCK_D": power_of_two(attention.depth, 16)}
    common = {"write": functions.pop("write"), "OVERLAPS": overlaps, "BLOCK_W": power_of_two(attention.width, 16)}
    row_bytes = (blocks["BLOCK_D"] + power_of_two(attention.width, 16)) * dtype.itemsize
    kernel = use.kernel(
        kernels.attend_to_cache,
        _tiling(typical(programs), sized(attention.keys), row_bytes, context),
        keys=olds[0].tensor,
        values=olds[1].tensor,
        layouts=layouts,
        length=sized(attention.keys - int(copies)),
        visible=sized(attention.keys),
        heads=attention.heads // group,
        group=group,
        depth=attention.depth,
        width=attention.width,
        **functions,
        **common,
        **blocks,
        COPIES=copies,
        SETS_ASIDE=sets_aside,
        LONGEST=largest(sized(attention.keys - int(copies))),
        PREFETCHES=overlaps and not checks_indices([attention.mask]),
        PRECISION=context.dot(dtype, dtype, may_round=context.matmul_tf32).precision,
        INDEX=use.index_type(),
    )
    summary = "Merges the parts of each head's attention."
    merge_kernel = use.kernel(kernels.merge_cache_parts, None, "merge", summary, heads=attention.heads, **common)
    use.call(
        kernels.launch_attend_to_cache,
        kernel=kernel,
        knobs=kernel.knobs,
        merge_kernel=merge_kernel,
        out=out,
        grown=grown,
        programs=programs,
        group=group,
        block_w=common["BLOCK_W"],
        overlaps=overlaps,
        checks=has_checks,
    )
    end = result.next
    with graph.before(end):
        launch = use.launch(graph, mutates=[each.old.tensor for each in appends if not grown])
        results = [graph.item(launch, at) for at in range(3)] if grown else [launch]
    for at, each in enumerate(appends):
        each.call.replace_all_uses_with(results[1 + at] if copies else written_by(each.call)[0])
    graph.replace(result, results[0], absorbed=[each.call for each in appends])
    move_readers(results, end)
    if not sets_aside:
        return None
    sizes = (attention.heads // group, attention.depth, attention.width)
    return LateWrite((olds[0].tensor, olds[1].tensor), layouts[:2], results[1], results[2], sizes)


def _layout(graph: Graph, heads: Heads) -> tuple[Any, ...]:
    counts = (heads.offset, heads.batch_stride, heads.head_stride, heads.stride, heads.feature_stride)
    return tuple(size_of(graph, each) for each in counts)


def _functions(
    use: Use, attention: Attention, appends: Sequence[Append], read: Sequence[Value]
) -> dict[str, Name | None]:
    def reading(role: str, parameters: Sequence[str], item: Value, width: Count, shape: str) -> Name:
        body = Statements(use, [item], ["column", *["head"] * ("has_head" in parameters)]).limit("column", width)
        lines = body.ending(f"return tl.where({shape}, {{}}, 0.0)", item)
        return use.function(role, [*parameters, "column"], lines)

    found: dict[str, Name | None] = dict.fromkeys(("read_key", "read_value", "locate", "hides"))
    parameters = ["batch", "head", "has_head"]
    found["read_query"] = reading("query", parameters, read[0], attention.depth, "has_head & has_column")
    if appends:
        found["read_key"] = reading("key", ["batch", "own"], read[1], attention.depth, "has_column")
        found["read_value"] = reading("value", ["batch", "own"], read[2], attention.width, "has_column")
        place = appends[0].place
        found["locate"] = use.function("place", ["batch"], Statements(use, [place], []).ending("return {}", place))

    hidden = is_hidden(attention.mask)
    is_choice = attention.mask.op is Op.WHERE and all(each is ZERO or hides(each) for each in attention.mask.args[1:])
    bias = ZERO if is_choice else attention.mask
    scores = where(hidden, -math.inf, attention.scores + bias)
    lines = Statements(use, [scores], ["head", "key"]).ending('return tl.where(has_key, {}, float("-inf"))', scores)
    found["adjust"] = use.function("scores", ["scores", *parameters, "key", "has_key"], lines)
    is_copied = bool(appends) and not appends[0].is_in_place  # whole, whatever is hidden
    if hidden is not FALSE and not is_copied and "key" in hidden.variables and "head" not in hidden.variables:
        lines = Statements(use, [hidden], ["key"]).ending("return {}", hidden)
        found["hides"] = use.function("hides", ["batch", "key", "has_key"], lines)

    body = Statements(use, [], []).limit("feature", attention.width)
    address = body.code.index(indices.address(attention.position, value(attention.result).stride()))
    store = f"tl.store(out + 0 * head + {address}, result, mask=has_head & has_feature)"
    found["write"] = use.function("write", ["out", "result", *parameters, "feature"], [*body.code.lines, store])
    return found


def _tiling(programs: int, keys: Any, row_bytes: int, context: Context) -> Knobs:
    block = power_of_two(min(typical(keys), 16384 // row_bytes), 16, 64)
    most = power_of_two(ceil_div(largest(keys), block), 1, 64)
    if not context.target.is_gpu:
        splits = power_of_two(context.units // programs, 1, most)
        return Knobs([{"BLOCK": block, "SPLITS": splits, "AHEAD": 0}], {"BLOCK": (32, 128)})
    # One more kernel costs as much as three more turns.
    splits = 1 if most <= 4 else power_of_two(ceil_div(context.units, programs) * 3 // 4, 1, most)

    def setting(size: int, count: int) -> dict[str, int]:
        stages = 1 if typical(keys) <= 2 * size * count else 3
        return {"BLOCK": size, "SPLITS": count, "AHEAD": 4, "num_warps": 4, "num_stages": stages}

    settings = [setting(block, splits), setting(2 * block, splits), setting(max(block // 2, 16), min(2 * splits, 64))]
    if typical(keys) > 4 * block * splits:
        settings.insert(0, settings.pop(1))

    def footprint(each: dict[str, int]) -> Footprint:
        return Footprint(each["num_stages"] * each["BLOCK"] * row_bytes + 16384)

    choices = {"SPLITS": (max(splits // 2, 1),), "num_stages": (1, 2, 3)}
    return Knobs(settings, choices).within(context.target, footprint)
