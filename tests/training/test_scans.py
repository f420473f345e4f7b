"""A loop over time has one kernel in each direction."""

import pytest
import torch
from torch.nn import functional as F

from kopt.synth.codegen.derivatives import pullback
from kopt.synth.codegen.formulas import pointwise_of
from kopt.synth.codegen.opcodes import Op, input_at
from kopt.synth.codegen.pointwise import operation_of
from kopt.synth.training import planner
from tests.recipes.recurrences import SCANS
from tests.recipes.snippets import H100
from tests.synth.helpers import graph_of
from tests.synth.modules import task
from tests.training.steps import assert_trains_alike, loaded_task, seed_of

KINDS = ("the delta rule", "a normaliser", "a normalised state", "three states, kept stable", "both directions")


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_the_backward_scan_gives_the_gradients(name):
    seed, applied = seed_of(SCANS[name], ["scans"], plain=True)
    assert applied == ("scans",) and "fused_scan_backward_kernel" in seed
    assert_trains_alike(seed)


@pytest.mark.slow
def test_programs_share_the_sums_over_channels():
    seed, _ = seed_of(SCANS["selective"].replace("20", "72"), ["scans"], plain=True, **H100)
    assert "channels=36" in seed
    assert_trains_alike(seed)


def test_no_seed_leaves_a_long_loop_unrolled(monkeypatch):
    monkeypatch.setattr(planner, "_LONG_LOOP", 20)
    with loaded_task(SCANS["selective"]) as loaded:
        [seed] = (own := planner.TrainingPlanner(loaded, "compiler")).seeds()
    assert seed.source is None and "unrolled loop" in seed.note
    others = own._alternatives(planner.Choice(planner.RULES), ["scans", "norms"], {})
    assert [{"scans", "norms"} & {rule.name for rule in each.rules} for each in others] == [{"scans"}]


CALLS = """
    x.abs(), x.exp(), x.expm1(), (x + 9).log(), (x + 9).log1p(), x.sin(), x.cos(), x.erf(), x.tanh(), x.sigmoid(),
    (x + 9).rsqrt(), x / y.exp(), x - y, x * y, F.relu(x), F.relu6(x), x.clamp(-1, 2), F.hardtanh(x), F.silu(x),
    F.mish(x), F.gelu(x), F.gelu(x, approximate="tanh"), F.softplus(x, 2, 3), F.elu(x), F.leaky_relu(x),
    F.hardsigmoid(x), F.softshrink(x, 1), torch.maximum(x, y), torch.minimum(x, y), F.logsigmoid(x), x**3
"""
MEANINGS = {
    **{op: getattr(torch, op.name.lower()) for op in Op if hasattr(torch, op.name.lower())},
    Op.MAX: torch.maximum,
    Op.MIN: torch.minimum,
    Op.SOFTPLUS: lambda x, threshold: F.softplus(x, threshold=float(threshold)),
}


def evaluate(formula, inputs):
    if formula.op in (Op.INPUT, Op.CONSTANT):
        return inputs[formula.number] if formula.op is Op.INPUT else torch.tensor(formula.number, dtype=torch.float64)
    return MEANINGS[formula.op](*(evaluate(each, inputs) for each in formula.args))


def test_derivatives_are_pytorchs_even_at_corners():
    graph = graph_of(task(f"return ({CALLS})", "torch.randn(25), torch.randn(25)", signature="x, y"))
    given = [torch.linspace(-6, 6, 25).double(), torch.linspace(6, -6, 25).double()]
    tensors = dict(zip(graph.nodes, given, strict=False))
    for node in graph.nodes[2:-1]:
        call = pointwise_of(node)
        with torch.enable_grad():
            inputs = {each: tensors[each].detach().requires_grad_() for each in call.inputs}
            tensors[node] = node.target(*torch.fx.node.map_arg(node.args, inputs.get), **node.kwargs)
        cotangent = torch.linspace(1, 2, 25).double()
        for at, wanted in enumerate(torch.autograd.grad(tensors[node], [*inputs.values()], cotangent)):
            formula = pullback(call.formula, at, input_at(len(inputs)), operation_of(node))
            torch.testing.assert_close(evaluate(formula, [*inputs.values(), cotangent]), wanted, msg=node.name)
