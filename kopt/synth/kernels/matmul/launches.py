"""Adds the launches that compute an fp32 matmul."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import fx

from kopt.synth.codegen.addresses import Tile
from kopt.synth.codegen.grids import ceil_div, power_of_two
from kopt.synth.codegen.knobs import ONLY_WARPS
from kopt.synth.codegen.pointwise import Chain, operation_of
from kopt.synth.codegen.uses import Name, Use
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph
from kopt.synth.graph.specs import TensorSpec, dense_spec
from kopt.synth.kernels.matmul import fp32_kernels as kernels
from kopt.synth.kernels.matmul import tiling
from kopt.synth.kernels.matmul.matching import Factor, Matmul

aten = torch.ops.aten

_SLAB = 64
_FEW_STEPS = 8
_CHUNK = 256  # of the summed axis, which is summed by itself before it joins the total


def split_matmul(graph: Graph, matmul: Matmul, tail: Chain, layout: TensorSpec, context: Context) -> fx.Node:
    planes = context.dot(torch.float32, torch.float32, may_round=context.matmul_tf32).planes
    a, a_scales = _split_rows(graph, matmul.a, planes, context.units)
    b, b_scales = _split_rows(graph, matmul.b, planes, context.units)
    use = Use.fusing([matmul.node, *tail.nodes])
    out, write = _result(use, matmul, tail, layout)
    kernel = use.kernel(
        kernels.planes_matmul,
        tiling.for_planes(matmul, planes, context),
        **_sizes(matmul),
        write=write,
        PLANES=planes,
        TMA=context.target.has_tma,
        CHUNK=_CHUNK if planes == 2 and matmul.depth > _CHUNK else 0,
        INDEX=use.index_type(a, b),
    )
    factors: Any = {"a": a, "b": b, "a_scales": a_scales, "b_scales": b_scales}
    if context.target.has_tma:
        factors = use.call(kernels.describe_planes, "described", planes=factors, knobs=kernel.knobs)
    return _launch(graph, use, matmul, kernel, factors, out, write)


def direct_matmul(graph: Graph, matmul: Matmul, tail: Chain, layout: TensorSpec, context: Context) -> fx.Node:
    a, b = matmul.a, matmul.b
    if not context.target.is_gpu and b.is_along_rows and len(b.shape) == 2 and graph.is_weight(b.chain.result):
        # A CPU's vectors run along the output's rows.
        turned = graph.call(aten.contiguous.default, graph.call(aten.t.default, b.chain.result))
        b = replace(b, chain=Chain(graph.once(turned)), shape=b.shape[::-1], summed=-3 - b.summed)
    use = Use.fusing([*a.chain.nodes, *b.chain.nodes, matmul.node, *tail.nodes], matmul.node)
    read_a = use.reader("left", a.chain, replace(a.tile, unmasked=["row"]))
    read_b = use.reader("right", b.chain, b.tile)
    out, write = _result(use, matmul, tail, layout)
    kernel = use.kernel(
        kernels.direct_matmul,
        tiling.for_floats(matmul, context),
        **_sizes(matmul),
        read_a=read_a,
        read_b=read_b,
        write=write,
        PRECISION=context.dot(torch.float32, torch.float32).precision,
        CHUNK=1024 if matmul.depth > 4096 and not context.target.has_tensor_cores else 0,
        INDEX=use.index_type(),
    )
    return _launch(graph, use, matmul, kernel, (), out, write)


def _sizes(matmul: Matmul) -> dict[str, Any]:
    return {"batch": matmul.batch, "m": matmul.m, "n": matmul.n, "depth": matmul.depth}


def _result(use: Use, matmul: Matmul, tail: Chain, layout: TensorSpec) -> tuple[Name, Name]:
    tile = Tile(layout.shape, {"row": range(len(layout.shape) - 1), "column": [-1]})
    return use.output(layout), use.writer("epilogue", tail, tile, layout.stride, matmul.bias)


def _launch(graph: Graph, use: Use, matmul: Matmul, kernel: Name, planes: Any, out: Name, write: Name) -> fx.Node:
    sum_kernel = use.kernel(
        kernels.sum_matmul_parts,
        None,
        "sum",
        "Adds up the parts of a split sum, and applies the epilogue.",
        rows=matmul.batch * matmul.m,
        n=matmul.n,
        write=write,
        INDEX=use.index_type(),
    )
    use.call(
        kernels.launch_matmul,
        kernel=kernel,
        knobs=kernel.knobs,
        sum_kernel=sum_kernel,
        planes=planes,
        out=out,
        batch=matmul.batch,
        m=matmul.m,
        n=matmul.n,
    )
    return use.launch(graph)


def _split_rows(graph: Graph, factor: Factor, planes: int, units: int) -> tuple[fx.Node, fx.Node]:
    block_k = power_of_two(factor.depth, _SLAB, 4096 if factor.is_along_rows else 256)
    block_rows = max(1, 2048 // block_k) if factor.is_along_rows else 16
    programs, steps = ceil_div(factor.rows, block_rows), ceil_div(factor.depth, block_k)
    # A few long rows would leave most of the device idle.
    is_starved = programs < 4 * units and steps > _FEW_STEPS
    parts = power_of_two(min(steps // 2, 8 * units // programs), 1, 128) if is_starved else 1

    before = "".join(f"{operation_of(each)}, " for each in factor.chain.nodes)
    use = Use("to_planes", f"Fuses {before}the scaling of each row, and its split into fp16 planes.")
    outputs = {
        "planes": dense_spec((ceil_div(factor.depth, _SLAB) * planes * factor.rows, _SLAB), torch.float16),
        "scales": dense_spec((factor.rows,), torch.float32),
    }
    results = {name: use.output(layout, name) for name, layout in outputs.items()}
    read = use.reader("input", factor.chain, factor.tile)
    common: dict[str, Any] = {"rows": factor.rows, "depth": factor.depth, "read": read, "PARTS": parts}
    common |= {"INDEX": use.index_type(), "BLOCK_ROWS": block_rows, "BLOCK_K": block_k}
    kernel = use.kernel(kernels.split_rows, ONLY_WARPS, **common, PLANES=planes)
    peaks = None
    if parts > 1:
        peaks = use.kernel(kernels.find_row_peaks, None, "peaks", "Finds each row's largest size.", **common)
    use.call(
        kernels.launch_split_rows,
        kernel=kernel,
        knobs=kernel.knobs,
        peaks_kernel=peaks,
        **results,
        programs=programs,
        parts=parts,
    )
    both = graph.once(use.launch(graph))
    return graph.once(graph.item(both, 0)), graph.once(graph.item(both, 1))
