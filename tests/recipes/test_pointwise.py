import pytest
import torch
import torch.nn.functional as F

from kopt.hw import cpu
from kopt.synth.codegen.addresses import Tile
from kopt.synth.codegen.host import shared_by
from kopt.synth.codegen.pointwise import epilogue, prologue
from kopt.synth.graph.ir import value
from tests.recipes.modules import task
from tests.synth.helpers import graph_of, load

FORMULAS = [
    "x.tanh()", "x.sigmoid()", "x.relu()", "x.expm1()", "x.abs().log1p()", "F.mish(x)", "F.silu(x)", "F.softplus(x)",
    "F.softplus(x, 2, 5)", "F.logsigmoid(x)", "F.elu(x, 0.5)", "F.selu(x)", "F.celu(x, 2)", "F.hardswish(x)",
    "F.hardtanh(x, -2, 3)", "F.relu6(x)", "F.leaky_relu(x, 0.2)", "F.gelu(x, approximate='tanh')", "F.softshrink(x)",
    "F.hardshrink(x)", "F.threshold(x, 0.1, 2)", "x.clamp(max=-1)", "torch.min(x, torch.tensor(0.5))", "1 - x**3",
    "torch.sub(x, x.abs().sqrt(), alpha=-2) * x", "x / 0", "x / -3", "torch.addcmul(x, x, x.relu(), value=2)",
    "x.sin()", "x.cos()", "x.abs() ** -0.5", "torch.where((x > 1) | ~(x > -2), x, 3)", "x.masked_fill(x < 0, -1e9)",
    "x.abs() ** 0.125", "0.9**x", "x.exp2()", "x.lerp(2 * x, x.sigmoid())", "x.lerp(x.relu(), 0.75)",
    "torch.logaddexp(x.abs(), x)", "torch.addcdiv(x, x, 1 + x.abs(), value=2)",
]  # fmt: skip

KERNEL = """
@triton.jit
def every_formula(values, out, operand=None):
    lane = tl.arange(0, 256)
{body}
"""


def kernel_of(lines):
    source = KERNEL.format(body="\n".join(f"    {line}" for line in lines))
    return load("\n\n".join(["import triton", "import triton.language as tl", *shared_by(source), source]))


def chain_of(forward, *shapes):
    graph = graph_of(task(forward, *shapes, unused="None"))
    return graph, epilogue(graph, graph.nodes[0])


def test_every_formula_is_accurate_in_each_element():
    cpu.activate()
    body = []
    for row, formula in enumerate(FORMULAS):
        graph, chain = chain_of(formula, (256,))
        assert chain.result is graph.output.args[0][0], formula
        body += ["x = tl.load(values + lane)", *chain.lines("x", None), f"tl.store(out + {row * 256} + lane, x)"]
    module = kernel_of(body)
    sizes = torch.cat([torch.logspace(-12, 1.5, 125), torch.tensor([200, 1e9])])
    x = torch.cat([sizes, -sizes, torch.tensor([0.0, float("nan")])])
    out = torch.empty(len(FORMULAS), 256)
    module.every_formula[(1,)](x, out)
    for got, formula in zip(out, FORMULAS, strict=True):
        wanted = eval(formula, {"torch": torch, "F": F, "x": x.double()})
        # The original itself rounds 1 + tanh to zero far below the origin.
        floor = 1e-9 if "gelu" in formula else 1e-30
        torch.testing.assert_close(got, wanted.float(), rtol=5e-6, atol=floor, equal_nan=True, msg=formula)


@pytest.mark.parametrize(
    ("forward", "other"),
    [
        ("torch.where(y, x, -x)", "torch.rand(256) > 0.5"),
        ("x.masked_fill(x > y, 2)", "torch.randint(-2, 2, (256,), dtype=torch.int8)"),
        ("torch.where(x.half() == y, x, 0)", "torch.linspace(-3, 3, 256).half()"),
        ("(x.bfloat16() > 1.0007).float() + y", "torch.randint(0, 255, (256,), dtype=torch.uint8)"),
        ("(x.bfloat16().float() - x) * y", "torch.randn(256).bfloat16()"),
    ],
)
def test_casts_and_comparisons_mean_what_they_do_in_torch(forward, other):
    cpu.activate()
    graph, chain = chain_of(forward, (256,), other)
    assert chain.result is graph.output.args[0][0]
    tile = Tile(value(chain.source).shape, {"lane": [0]}, unmasked=["lane"])
    lines = chain.lines("x", lambda operand: tile.load("operand", operand))
    x, y, out = torch.linspace(-3, 3, 256), eval(other), torch.empty(256)
    x[:8] = 1 + torch.arange(8) / 1024
    kernel_of(["x = tl.load(values + lane)", *lines, "tl.store(out + lane, x)"]).every_formula[(1,)](x, out, y)
    assert torch.equal(out, eval(forward))


@pytest.mark.parametrize(
    ("forward", "calls"),
    [
        ("h = x.relu(); (h * h.sigmoid()).sum()", 3),
        ("h = x.relu(); h.tanh(), h", 1),
        ("x.relu() - x.mean()", 0),
        ("x.relu() + y", 1),  # the sum is larger than x
        ("h = x.relu(); x.add_(1); h.tanh()", 0),
        ("x.relu().double().tanh()", 1),
        ("x.half().tanh().float()", 3),
        ("x.relu() > 0", 1),  # a kernel's result is floats
        ("x.relu().long() * 0.5", 1),
    ],
)
def test_an_epilogue_ends_where_its_value_is_needed(forward, calls):
    _, chain = chain_of(forward, (4,), (3, 4))
    assert len(chain.nodes) == calls


def test_a_prologue_leaves_out_what_others_read():
    graph = graph_of(task("h = x.exp(); (h.relu() * y).sum(), h", (3, 4), (4,), unused="None"))
    reader = graph.output.args[0][0]
    chain = prologue(graph, reader.args[0], reader)
    assert chain.source is graph.output.args[0][1]
    assert [operand.name for operand in chain.operands] == ["y"]
