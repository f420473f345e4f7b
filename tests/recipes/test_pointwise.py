import pytest
import torch
import torch.nn.functional as F

from kopt.hw import cpu
from kopt.synth.codegen.activations import functions_for
from kopt.synth.codegen.pointwise import epilogue, prologue
from tests.recipes.modules import task
from tests.synth.helpers import graph_of, load

FORMULAS = [
    "x.tanh()", "x.sigmoid()", "x.relu()", "x.expm1()", "x.abs().log1p()", "F.mish(x)", "F.silu(x)", "F.softplus(x)",
    "F.softplus(x, 2, 5)", "F.logsigmoid(x)", "F.elu(x, 0.5)", "F.selu(x)", "F.celu(x, 2)", "F.hardswish(x)",
    "F.hardtanh(x, -2, 3)", "F.relu6(x)", "F.leaky_relu(x, 0.2)", "F.gelu(x, approximate='tanh')", "F.softshrink(x)",
    "F.hardshrink(x)", "F.threshold(x, 0.1, 2)", "x.clamp(max=-1)", "torch.min(x, torch.tensor(0.5))", "1 - x**3",
    "torch.sub(x, x.abs().sqrt(), alpha=-2) * x", "x / 0", "x / -3", "torch.addcmul(x, x, x.relu(), value=2)",
]  # fmt: skip

KERNEL = """
import triton
import triton.language as tl
{functions}

@triton.jit
def every_formula(values, out):
    lane = tl.arange(0, 256)
{body}
"""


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
    body = "\n".join(f"    {line}" for line in body)
    module = load(KERNEL.format(functions="\n".join(functions_for(body)), body=body))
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
    ("forward", "calls"),
    [
        ("h = x.relu(); (h * h.sigmoid()).sum()", 3),
        ("h = x.relu(); h.tanh(), h", 1),
        ("x.relu() - x.mean()", 0),
        ("x.relu() + y", 1),  # the sum is larger than x
        ("h = x.relu(); x.add_(1); h.tanh()", 0),
        ("x.relu().double().tanh()", 1),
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
