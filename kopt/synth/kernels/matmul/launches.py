"""Adds the launches that compute a product."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import fx

from kopt.synth.codegen.pointwise import Chain, offset, strides_over
from kopt.synth.codegen.templates import ceil_div, flat_offset, launcher, load, pointers_for, power_of_two, widening
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, value
from kopt.synth.graph.launcher import Layout
from kopt.synth.kernels.matmul import tiling
from kopt.synth.kernels.matmul.matching import Factor, Product

aten = torch.ops.aten

_SLAB = 64
_FEW_STEPS = 8
_CHUNK = 256  # terms that are summed before they join the total
_DESCRIPTORS = "from triton.tools.tensor_descriptor import TensorDescriptor\n"


def split_product(graph: Graph, product: Product, tail: Chain, layout: Layout, context: Context) -> fx.Node:
    planes = 1 if context.matmul_tf32 else 2  # one fp16 plane has the 11 bits of TF32
    a, a_scales = _split_rows(graph, product.a, planes, context.units)
    b, b_scales = _split_rows(graph, product.b, planes, context.units)
    descriptors = context.target.has_tma
    return _launch(
        graph,
        product,
        tail,
        layout,
        {"a": a, "b": b, "a_scales": a_scales, "b_scales": b_scales},
        knobs=tiling.for_planes(product, planes, context),
        summary=f"A product of {'split' if planes == 2 else 'scaled'} fp16 planes, and its epilogue.",
        planes=planes,
        descriptors=descriptors,
        shared=[_DESCRIPTORS] if descriptors else [],
        chunk=_CHUNK if planes == 2 and product.depth > _CHUNK else 0,
    )


def direct_product(graph: Graph, product: Product, tail: Chain, layout: Layout, context: Context) -> fx.Node:
    has_tensor_cores = context.target.has_tensor_cores
    a, b = product.a, product.b
    if not has_tensor_cores and b.is_along_rows and len(b.shape) == 2 and graph.is_weight(b.chain.result):
        # A CPU's vectors run along the output's rows.
        turned = graph.call(aten.contiguous.default, graph.call(aten.t.default, b.chain.result))
        b = replace(b, chain=Chain(graph.once(turned)), shape=b.shape[::-1], summed=-3 - b.summed)
    pointers = {node: name.replace("operand", "factor") for node, name in pointers_for(a.tensors + b.tensors).items()}
    masks = {"k": "in_depth", "b_row": "in_columns"}
    return _launch(
        graph,
        product,
        tail,
        layout,
        {name: node for node, name in pointers.items()},
        knobs=tiling.for_floats(product, context),
        summary="A product of fp32 operands, with its prologue and epilogue.",
        planes=0,
        descriptors=False,
        a_tile=_whole_tile(a, "a", "(BLOCK_M, BLOCK_K)", pointers, masks),
        b_tile=_whole_tile(b, "b", "(BLOCK_K, BLOCK_N)", pointers, masks),
        precision="tf32x3" if has_tensor_cores else "ieee",
        chunk=1024 if product.depth > 4096 and not has_tensor_cores else 0,
    )


def _whole_tile(
    factor: Factor, side: str, shape: str, pointers: dict[fx.Node, str], masks: dict[str, str]
) -> list[str]:
    """A tile of full size, with zeros past the summed axis whatever the prologue makes of them."""
    lines = factor.tile(f"{side}_tile", f"{side}_row", pointers, masks)
    varies = strides_over(factor.chain.source, factor.shape)[-2:]
    if factor.chain.nodes or not all(varies):
        lines.append(f"{side}_tile = tl.where(in_depth, {side}_tile, tl.zeros({shape}, tl.float32))")
    return lines


def _split_rows(graph: Graph, factor: Factor, planes: int, units: int) -> tuple[fx.Node, fx.Node]:
    pointers = pointers_for(factor.tensors)
    slabs = ceil_div(factor.depth, _SLAB)
    block_k = power_of_two(factor.depth, _SLAB, 4096 if factor.is_along_rows else 256)
    block_rows = max(1, 2048 // block_k) if factor.is_along_rows else 16
    programs, steps = ceil_div(factor.rows, block_rows), ceil_div(factor.depth, block_k)
    # A few long rows would leave most of the device idle.
    is_starved = programs < 4 * units and steps > _FEW_STEPS
    split = launcher(
        "split_rows",
        pointers=", ".join(pointers.values()),
        tile=factor.tile("x", "row", pointers, {"row": "in_rows", "k": "in_depth"}),
        rows=factor.rows,
        depth=factor.depth,
        slabs=slabs,
        planes=planes,
        block_rows=block_rows,
        block_k=block_k,
        programs=programs,
        parts=power_of_two(min(steps // 2, 8 * units // programs), 1, 128) if is_starved else 1,
        wide=widening(pointers, slabs * planes * factor.rows * _SLAB),
    )
    returns = (
        Layout.dense((slabs * planes * factor.rows, _SLAB), torch.float16),
        Layout.dense((factor.rows,), torch.float32),
    )
    both = graph.once(graph.launch(split, *pointers, returns=returns))
    return graph.once(graph.item(both, 0)), graph.once(graph.item(both, 1))


def _launch(
    graph: Graph, product: Product, tail: Chain, layout: Layout, factors: dict[str, fx.Node], **fields: Any
) -> fx.Node:
    shape = layout.shape
    pointers = pointers_for([*([product.bias] if product.bias else []), *tail.operands])

    def address(strides: tuple[int, ...]) -> list[str]:
        return [flat_offset(shape[:-1], strides[:-1], "row"), offset(strides[-1:], ["column"])]

    def read(operand: fx.Node) -> str:
        masks = {"row": "in_rows", "column": "in_columns"}
        return load(pointers[operand], address(strides_over(operand, shape)), masks, operand)

    row_term, column_term = address(layout.stride)
    kernel = launcher(
        "product",
        before=", ".join(factors),
        after="".join(f", {name}" for name in pointers.values()),
        epilogue=[*([f"y += {read(product.bias)}"] if product.bias else []), *tail.lines("y", read)],
        target=f"{row_term or 'row * 0'} + {column_term or 'column * 0'}",
        batch=product.batch,
        m=product.m,
        n=product.n,
        depth=product.depth,
        layout=layout,
        wide=widening([*factors.values(), *pointers], value(tail.result).numel()),
        **fields,
    )
    return graph.launch(kernel, *factors.values(), *pointers, returns=layout)
