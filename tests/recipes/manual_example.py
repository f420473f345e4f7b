"""The example of docs/extending.md."""

import torch
import triton
import triton.language as tl

from kopt.synth.codegen.addresses import Tile
from kopt.synth.codegen.formulas import is_pointwise
from kopt.synth.codegen.grids import ceil_div
from kopt.synth.codegen.knobs import Knobs
from kopt.synth.codegen.uses import Use
from kopt.synth.graph.ir import value
from kopt.synth.graph.specs import dense_spec


@triton.jit
def gate_rows(x, out, operands, half, gate: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    left = tl.load(x + row * 2 * half + column, column < half).to(tl.float32)
    right = tl.load(x + row * 2 * half + half + column, column < half).to(tl.float32)
    tl.store(out + row * half + column, gate(left, right, row, column, operands), column < half)


def launch_gate(kernel, knobs, x, out, operands, rows, half):
    kernel[rows, ceil_div(half, knobs["BLOCK"])](x, out, *operands, **knobs)


def substitute(graph, x, left, right, calls):
    rows, half = value(left).shape
    use = Use.fusing(calls)
    gate = use.epilogue("gate", calls, Tile((rows, half), {"row": [0], "column": [1]}), {left: "g", right: "u"})
    kernel = use.kernel(gate_rows, Knobs([{"BLOCK": 1024}], {"BLOCK": (256, 512)}), half=half, gate=gate)
    out = use.output(dense_spec((rows, half), value(left).dtype))
    use.call(launch_gate, kernel=kernel, knobs=kernel.knobs, x=x, out=out, rows=rows, half=half)
    with graph.before(calls[-1]):
        graph.replace(calls[-1], use.launch(graph))


def rewrite(graph, context):
    """For a graph that cuts a matrix in two, and whose next pointwise calls, up to a `mul`, combine the halves."""
    [chunk], last = graph.find(torch.ops.aten.chunk), next(graph.find(torch.ops.aten.mul))
    calls = [node for node in graph.nodes if chunk < node <= last and is_pointwise(node)]
    substitute(graph, chunk.args[0], *chunk.users, calls)
