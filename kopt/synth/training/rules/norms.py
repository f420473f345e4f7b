"""A norm's backward pass as one kernel. The compiler reads the rows once for the input and again for each weight.

The kernel also adds the gradient that comes round the norm, by a residual connection. The forward pass stays the
compiler's, and saves only the norm's input.
"""

from __future__ import annotations

import torch
from torch import fx

from kopt.synth.codegen.derivatives import pullback
from kopt.synth.codegen.grids import ceil_div, launch_programs, power_of_two
from kopt.synth.codegen.knobs import Knobs
from kopt.synth.codegen.opcodes import Y
from kopt.synth.codegen.uses import Use
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, storages, value
from kopt.synth.graph.sizes import typical
from kopt.synth.graph.specs import dense_spec
from kopt.synth.patterns.norms import Norm, find_norms
from kopt.synth.training.derived import Derived
from kopt.synth.training.forward import with_gradient
from kopt.synth.training.rules import norm_kernels as kernels

aten = torch.ops.aten

_WIDEST = 8192  # a program holds a whole row, and a sum for each of its columns
_LEAST_ROWS = 256  # fewer stay in the cache between the compiler's kernels
_PROGRAMS_A_UNIT = 4


def rewrite(graph: Graph, context: Context) -> None:
    trained, written, replaced = with_gradient(graph), graph.written_storages(), dict[fx.Node, fx.Node]()
    for norm in find_norms(graph).values():
        *_, width = (tensor := value(norm.source)).shape
        is_fit = width <= _WIDEST and typical(tensor.numel()) >= _LEAST_ROWS * width and tensor.is_contiguous()
        is_fit &= all(value(each).numel() == width for each in norm.operands) and not storages(norm.source) & written
        if is_fit and norm.gain in trained and norm.source in trained:
            replaced[norm.result] = _substitute(graph, norm, replaced.get(norm.source, norm.source), context)


def _substitute(graph: Graph, norm: Norm, source: fx.Node, context: Context) -> fx.Node:
    derived = Derived(graph, "norm")
    inner, x = derived.graph, derived.take(source)
    result = derived.copy(norm.calls)
    later = {user for user in source.users if user > norm.result and user.op != "output"}
    dense = [inner.call(aten.contiguous.default, each) for each in derived.returns(result, *[x] * bool(later))]
    weights = [derived.take(each) for each in norm.operands]
    for_x, sums = _backward(inner, norm, x, weights[0], dense, context)
    gradients = {x: for_x}
    for at, weight in enumerate(weights):
        total = inner.call(aten.sum.dim_IntList, inner.call(aten.select.int, sums, 1, at), [0])
        total = inner.call(aten.reshape.default, total, list(value(weight).shape))
        gradients[weight] = inner.call(aten.to.dtype, total, value(weight).dtype)
    with graph.before(norm.result):
        result, *bypass = derived.call(gradients)
    for user in later:
        user.replace_input_with(source, bypass[0])
    graph.replace(norm.result, result)
    return result


def _backward(
    graph: Graph, norm: Norm, x: fx.Node, gain: fx.Node, cotangents: list[fx.Node], context: Context
) -> tuple[fx.Node, fx.Node]:
    width = value(x).shape[-1]
    rows, block = value(x).numel() // width, power_of_two(width, 16)
    tall = max(1, 2048 // block)
    programs = min(_PROGRAMS_A_UNIT * context.units, ceil_div(typical(rows), 2 * tall))
    use = Use("fused_norm_backward", "The gradients of a norm's input and weights.")
    results = {
        "for_x": use.output(dense_spec(value(x).shape, value(x).dtype), "for_x"),
        "sums": use.output(dense_spec((programs, len(norm.operands), width), torch.float32), "sums"),
    }
    slope = pullback(norm.scale, 0, Y)
    formulas = norm.scale.emit(["square"]), slope.emit(["square", "cotangent"]) if slope else "0.0"
    setting = {"BLOCK_ROWS": tall, "STAGES": 1, "num_warps": power_of_two(tall * block // 512, 4, 16)}
    pipelined = [{**setting, "STAGES": 3}] * (context.target.is_gpu and block <= 4096)
    kernel = use.kernel(
        kernels.differentiate_norm,
        Knobs([*pipelined, setting], {"BLOCK_ROWS": (2 * tall,), "num_warps": (4, 8, 16)}),
        gain=graph.call(aten.contiguous.default, gain),
        residual=cotangents[1] if cotangents[1:] else None,
        rows=rows,
        width=width,
        scale=use.function("scale", ["square", "cotangent"], [f"return {', '.join(formulas)}"]),
        IS_CENTRED=norm.is_centred,
        HAS_BIAS=int(norm.bias is not None),
        INDEX=use.index_type(x),
        WIDTH=block,
    )
    tensors = {"x": x, "cotangent": cotangents[0], **results}
    use.call(launch_programs, kernel=kernel, knobs=kernel.knobs, programs=programs, tensors=tensors)
    both = use.launch(graph)
    return graph.item(both, 0), graph.item(both, 1)
