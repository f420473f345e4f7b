"""Adds the launch of a stage of 16-bit attention, and that of its mask's survey."""

from __future__ import annotations

import math

import torch
from torch import fx

from kopt.synth.codegen.grids import power_of_two
from kopt.synth.codegen.knobs import Footprint, Knobs, Setting, dot_footprint
from kopt.synth.codegen.opcodes import Op, Type
from kopt.synth.codegen.uses import Name, Use, fusion_summary
from kopt.synth.context import Context
from kopt.synth.elements import indices
from kopt.synth.elements.indices import Count, Index
from kopt.synth.elements.values import ZERO, Kind, Substitution, Value, apply, integer, load, walk
from kopt.synth.graph.ir import value
from kopt.synth.graph.sizes import largest, typical
from kopt.synth.graph.specs import dense_spec
from kopt.synth.kernels.attention import flash_kernels
from kopt.synth.kernels.layers import tile_kernels
from kopt.synth.kernels.layers.padding import Packing
from kopt.synth.kernels.layers.placement import Placement, code_for
from kopt.synth.kernels.layers.stages import Stage
from kopt.synth.patterns.attention import Attention, Heads
from kopt.synth.patterns.masks import hides

aten = torch.ops.aten

_PLACE = ["scores", "batch", "head", "start", "query", "key", "has_query", "has_key"]


def launch_attention(placement: Placement, stage: Stage, found: Attention) -> None:
    use = Use("fused_attention", fusion_summary(stage.operations))
    packing, size = placement.packing_of(stage), placement.plan.size
    addressing = _addressing(placement, found, packing)
    is_causal, sums = _is_causal(found), placement.layout_of("scores")
    has_mask = found.mask is not ZERO and not is_causal
    is_even = packing is not None and found.mask is packing.mask and "query" not in found.mask.variables
    ranges = _survey(placement, found, packing) if has_mask and not is_even else None

    operands = {"q": found.query, "k": found.key, "v": found.values}
    extents = [(found.queries, found.depth), (found.keys, found.depth), (found.keys, found.width)]
    views = {
        name: use.call(
            tile_kernels.strided_view,
            name,
            tensor=placement.tensor(each.tensor),
            shape=tuple(map(size, (found.batch, found.heads // each.group, *extent))),
            strides=tuple(map(size, _strides_of(each, found, extent))),
            offset=size(each.offset),
        )
        for (name, each), extent in zip(operands.items(), extents, strict=True)
    }
    layouts = {
        f"{name}_layout": (
            0 if packing else size(each.batch_stride),
            size(each.head_stride),
            size(each.stride),
            each.group,
        )
        for name, each in operands.items()
    }
    [output] = stage.outputs
    layout, tiles = placement.layout(output), (power_of_two(found.depth, 16), power_of_two(found.width, 16))
    is_usual = found.scale is not None and not has_mask and not packing and layout.stride[0] == layout.shape[1]
    is_usual = is_usual and found.key.group == found.values.group and found.query.group == 1
    kernel = use.kernel(
        flash_kernels.flash_attention,
        _knobs(placement, found, max(tiles), has_library=is_usual, is_packed=packing is not None),
        **layouts,
        matrices=size(indices.product([found.batch, found.heads])),
        heads=found.heads,
        queries=size(found.queries),
        keys=size(found.keys),
        pitch=layout.stride[0],
        starts=packing and packing.starts,
        uneven=packing.uneven if packing and is_even else None,
        ranges=ranges,
        range_strides=ranges
        and tuple(0 if n == 1 else step for n, step in zip(value(ranges).shape, value(ranges).stride(), strict=True)),
        change_scores=None if found.scale else _function(use, "scores", addressing(found.scores), sums),
        mask=_function(use, "mask", addressing(found.mask), sums) if has_mask else None,
        SCALE=found.scale or 1.0,
        LEAST=_least(found),
        IS_CAUSAL=is_causal,
        EMPTY_ROWS_ARE_ZERO=found.empty_rows_are_zero and has_mask,
        DEPTH=found.depth,
        WIDTH=found.width,
        DEPTH_TILE=tiles[0],
        WIDTH_TILE=tiles[1],
        IS_DEPENDENT=placement.is_dependent,
        INDEX=use.index_type(*map(placement.tensor, stage.factors), layout.shape[0] * layout.stride[0]),
    )
    use.call(
        flash_kernels.launch_flash_attention,
        kernel=kernel,
        knobs=kernel.knobs,
        **views,
        tiles=tiles,
        pitch=layout.stride[0],
        scale=found.scale,
        is_causal=is_causal,
        options=placement.launch_options(stage.values),
    )
    placement.settle(stage, [use.launch(placement.graph, returns=layout)])


def _strides_of(each: Heads, found: Attention, extent: tuple[Count, Count]) -> tuple[Count, ...]:
    """Where a size is one, any stride would do, but descriptors and libraries do not take zero."""
    sizes = (found.batch, found.heads // each.group, extent[0])
    strides = zip(sizes, (each.batch_stride, each.head_stride, each.stride), strict=True)
    return *(each.stride or extent[1] if size == 1 else stride for size, stride in strides), 1


def _is_causal(found: Attention) -> bool:
    query, key = (integer(Index.counting(*each)) for each in (("query", found.queries), ("key", found.keys)))
    if found.mask.op is not Op.WHERE:
        return False
    condition, chosen, other = found.mask.args
    if chosen is ZERO and hides(other):
        return condition in (apply(Op.LE, key, query), apply(Op.GE, query, key), apply(Op.LE, key - query, 0))
    return other is ZERO and hides(chosen) and condition in (apply(Op.GT, key, query), apply(Op.GE, key - query - 1, 0))


def _least(found: Attention) -> float:
    """The lowest that the mask can add without the reference's reaching minus infinity."""
    parts = walk([found.mask])
    numbers = [each.detail for each in parts if hides(each) and math.isfinite(each.detail)]
    tensors = [found.query.tensor, *(each.detail for each in parts if each.op is Kind.LOAD and each.type is Type.FLOAT)]
    return min(*numbers, *(torch.finfo(value(each).dtype).min for each in tensors), 0.0)


def _addressing(placement: Placement, found: Attention, packing: Packing | None) -> Substitution:
    """Among packed tokens, a query's or a key's number is not its position."""
    if packing is None:
        return placement.addressing({})
    start = Index.counting("start", indices.product([found.batch, found.keys]))
    first = integer(Index.counting("batch", found.batch) * found.keys)
    tokens = {name: load(packing.tokens, start + Index.counting(name, found.keys)) for name in ("query", "key")}
    return placement.addressing({name: Index.counting(each - first, found.keys) for name, each in tokens.items()})


def _function(use: Use, role: str, result: Value, sums: str = "") -> Name:
    code = code_for(use, [result], ["query", "key"], sums=sums)
    text = code.text(result)
    return use.function(role, _PLACE, [*code.lines, f"return {text}"])


def _survey(placement: Placement, found: Attention, packing: Packing | None) -> fx.Node:
    """All layers with one mask share it, and a mask that is the same in every call is surveyed once."""
    mask, size = _addressing(placement, found, packing)(found.mask), placement.plan.size
    sizes = {"batch": found.batch, "head": found.heads, "query": found.queries}
    shape = [count if name in mask.variables else 1 for name, count in sizes.items()]
    if (key := (mask, *shape, found.keys, _least(found))) in placement.surveys:
        return placement.surveys[key]
    use = Use("find_visible_keys", "Finds the keys that each query sees.")
    ranges = use.output(dense_spec([*map(size, shape), 3], torch.int32), "ranges")
    block_n = power_of_two(largest(size(found.keys)), 16, 256)
    kernel = use.kernel(
        flash_kernels.survey_mask,
        Knobs([{"BLOCK_M": 1 if shape[2] == 1 else 8, "num_warps": 4}]),
        starts=packing and packing.starts,
        heads=shape[1],
        queries=size(shape[2]),
        keys=size(found.keys),
        mask=_function(use, "mask", mask),
        LEAST=_least(found),
        INDEX=use.index_type(),
        BLOCK_N=block_n,
    )
    options = placement.launch_options([mask], is_dependent=False)
    # A mask that is made of positions alone reads no tensor, and one is needed to name the device.
    if not use.operands:
        use.operand(placement.graph.once(placement.graph.call(aten.zeros.default, [1], device=placement.graph.device)))
    use.call(flash_kernels.launch_survey, kernel=kernel, knobs=kernel.knobs, ranges=ranges, options=options)
    placement.surveys[key] = placement.graph.once(use.launch(placement.graph))
    return placement.surveys[key]


def _knobs(placement: Placement, found: Attention, tile: int, *, has_library: bool, is_packed: bool) -> Knobs:
    context: Context = placement.context
    queries, keys = (typical(placement.plan.size(each)) for each in (found.queries, found.keys))
    target, is_plain = context.target, has_library  # masks and changes of the scores need registers of their own

    def setting(rows: int, columns: int, warps: int, stages: int) -> Setting:
        own = {"LIBRARY": 0} if has_library else {}
        own |= {"BLOCK_M": power_of_two(queries, 16, rows), "BLOCK_N": power_of_two(keys, 16, columns)}
        own |= {"TMA": 1} if target.has_tma and not is_packed else {}
        own |= {"RELEASE": 1} if target.has_dependent_launch else {}
        return own | {"num_warps": warps, "num_stages": stages} if target.is_gpu else own

    def footprint(own: Setting) -> Footprint:
        rows, columns, dot = own["BLOCK_M"], own["BLOCK_N"], context.dot(torch.float16, torch.float16)
        streamed = dot_footprint(target, dot, (columns, columns, tile), own.get("num_stages", 1))
        return Footprint(rows * tile * 2 + streamed.shared_bytes, columns + tile)

    if not target.is_gpu:
        settings = [setting(64, 64, 1, 1), setting(32, 128, 1, 1)]
        settings.insert(0 if keys < 128 else 2, setting(32, 32, 1, 1))  # masked scores are computed too
    elif tile > 128:
        settings = [setting(64, 32, 4, 2), setting(128, 64, 8, 2)]
    else:
        # Small programs, several to a multiprocessor, overlap one's softmax with another's dots.
        settings = [setting(64, 64, 4, 3 if keys > 128 else 2), setting(64, 32, 4, 3), setting(128, 64, 8, 3)]
        if tile <= 64 and is_plain and keys >= 128 and (keys >= 512 or -keys % 128 <= 32):
            settings.insert(0, setting(64, 128, 4, 2))
        elif tile <= 64 and 0 < keys % 64 <= 32 and 64 < keys < 256:
            settings[:2] = settings[1::-1]  # a last step that is mostly empty would be much of the work
    if has_library:
        settings.insert(1, {**settings[0], "LIBRARY": 1})
    choices = {
        **dict.fromkeys(("BLOCK_M", "BLOCK_N"), (32, 64, 128)),
        "TMA": (0, 1),
        "RELEASE": (0, 1, 2),
        "num_warps": (4, 8),
        "num_stages": (1, 2, 3, 4),
    }
    return Knobs(settings, choices).within(target, footprint)
