"""Reads what a concatenation of channels, an upsampling or a padding would hold from where its parts lie."""

from __future__ import annotations

import itertools

import torch
from torch import fx

from kopt.synth.codegen.addresses import Tile, digits, load, offset, strides_over
from kopt.synth.codegen.formulas import HALVES
from kopt.synth.codegen.opcodes import literal
from kopt.synth.codegen.pointwise import Chain
from kopt.synth.codegen.uses import Name, Use
from kopt.synth.graph.ir import Graph, arguments, is_call, only_user, value
from kopt.synth.kernels.conv.matching import NEAREST

aten = torch.ops.aten

UPSAMPLINGS = (*NEAREST, aten.upsample_bilinear2d.vec)
RESIZINGS = (*UPSAMPLINGS, aten.pad.default)
_MOST_PARTS = 8
_EDGES = {
    "reflect": "{last} - tl.abs({last} - tl.abs({at}))",
    "replicate": "tl.minimum(tl.maximum({at}, 0), {last})",
    "circular": "({at} + {last} + 1) % ({last} + 1)",
}


def gathered_calls(graph: Graph, node: fx.Node) -> list[fx.Node]:
    """`node` and the upsamplings that only it reads, in order. Empty unless `reader` can stand in for them."""
    if not is_call(node, aten.cat.default, *RESIZINGS) or graph.is_weight(node):
        return []
    tensor, calls = value(node), [node]
    if tensor.dtype not in HALVES or tensor.dim() not in (4, 5) or not _is_fixed(node):
        return []
    if is_call(node, aten.cat):
        parts = node.args[0]
        is_alike = all(value(each).dtype == tensor.dtype and value(each).numel() > 0 for each in parts)
        if arguments(node)["dim"] % tensor.dim() != 1 or len(parts) > _MOST_PARTS or not is_alike:
            return []
        inner = {each for each in parts if is_call(each, *UPSAMPLINGS) and only_user(each) is node}
        calls = [*sorted(each for each in inner if gathered_calls(graph, each)), node]
    elif not _is_fixed(node.args[0]) or not (_pads_places if is_call(node, aten.pad) else _has_plain_scales)(node):
        return []
    return calls if graph.can_delay_all(calls, graph.output) else []


def reader(use: Use, calls: list[fx.Node], chain: Chain, tile: Tile) -> Name:
    """As `use.reader` gives it, of a chain whose source these calls compute. The tile has `n`, `place` and `c`."""
    node = calls[-1]
    lines, start = [*tile.mask_lines(), "x = tl.zeros((place + c).shape, tl.float32)"], 0
    for part in node.args[0] if is_call(node, aten.cat) else [node]:
        end = start + value(part).shape[1]
        lines += [f"own_c = c - {start}", f"has_own_c = (c >= {start}) & (c < {end})"]
        if part in calls:
            lines += _padding_lines(use, part) if is_call(part, aten.pad) else _upsampling_lines(use, part)
        else:
            own = Tile(value(part).shape, {"n": [0], "place": tile.indices["place"], "own_c": [1]}, unmasked=["n"])
            offsets = own.offsets(strides_over(part, own.shape)).values()
            lines.append(f"x += {load(use.operand(part, 'part'), offsets, 'has_place & has_own_c', value(part).dtype)}")
        start = end
    lines += chain.lines("x", lambda each: tile.load(use.operand(each), each))
    return use.function("input", tile.parameters, [*lines, "return x"])


def _is_fixed(node: fx.Node) -> bool:
    return all(isinstance(size, int) and size > 0 for size in value(node).shape[1:])


def _has_plain_scales(node: fx.Node) -> bool:
    """Otherwise the factors, and not the sizes, would say where each output lies."""
    factors, old, new = arguments(node)["scale_factors"], value(node.args[0]).shape[2:], value(node).shape[2:]
    return factors is None or all(each * size == wanted for each, size, wanted in zip(factors, old, new, strict=True))


def _pads_places(node: fx.Node) -> bool:
    """With copies of the input's own."""
    named = arguments(node)
    is_spatial = len(named["pad"]) == 2 * (value(node).dim() - 2)
    return is_spatial and named["mode"] in _EDGES and all(isinstance(each, int) and each >= 0 for each in named["pad"])


def _padding_lines(use: Use, node: fx.Node) -> list[str]:
    source, named = node.args[0], arguments(node)
    axes = zip(digits("place", value(node).shape[2:]), named["pad"][-2::-2], value(source).shape[2:], strict=True)
    places = [_EDGES[named["mode"]].format(at=f"{at} - {before}", last=size - 1) for at, before, size in axes]
    address = offset(strides_over(source, value(source).shape), ["n", "own_c", *(f"({each})" for each in places)])
    return [f"x += {load(use.operand(source, 'source'), [address], 'has_place & has_own_c', value(source).dtype)}"]


def _upsampling_lines(use: Use, node: fx.Node) -> list[str]:
    source, sizes = node.args[0], value(node).shape[2:]
    lines, corners = [], []
    for axis, (at, old, new) in enumerate(zip(digits("place", sizes), value(source).shape[2:], sizes, strict=True)):
        low, share, at = f"low_{axis}", f"share_{axis}", f"({at}).to(tl.float32)"
        if is_call(node, *NEAREST):
            centre = 0.0 if is_call(node, aten.upsample_nearest2d, aten.upsample_nearest3d) else 0.5
            lines.append(f"{low} = tl.minimum((({at} + {centre}) * {literal(old / new)}).to(place.dtype), {old - 1})")
            corners.append([(low, "")])
            continue
        if arguments(node)["align_corners"]:
            lines.append(f"{share} = {at} * {literal((old - 1) / max(new - 1, 1))}")
        else:
            lines.append(f"{share} = tl.maximum(({at} + 0.5) * {literal(old / new)} - 0.5, 0.0)")
        lines += [f"{low} = {share}.to(place.dtype)", f"{share} -= {low}"]
        corners.append([(low, f"(1.0 - {share})"), (f"tl.minimum({low} + 1, {old - 1})", share)])
    pointer, strides = use.operand(source, "source"), strides_over(source, value(source).shape)
    for corner in itertools.product(*corners):
        indices, shares = zip(*corner, strict=True)
        seen = load(pointer, [offset(strides, ["n", "own_c", *indices])], "has_place & has_own_c", value(source).dtype)
        lines.append(f"x += {' * '.join(filter(None, [*shares, seen]))}")
    return lines
