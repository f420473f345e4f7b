"""Pointwise calls that are left between other kernels."""

import kopt.hw.cpu
from tests.recipes.snippets import Snippet, assert_accurate, leftovers, rewritten, seed_for

RECIPES = "reductions pointwise_runs"
BETWEEN = Snippet(
    "randn(5, 33), randn(33, 7), randn(7)", "w = (x.softmax(1) @ y * z + 2).tanh(); w @ y.T, (w - z).relu() / 3"
)


def test_a_run_becomes_one_kernel():
    assert leftovers(rewritten(BETWEEN, RECIPES)).count("matmul") == 2
    assert not {"mul", "add", "tanh", "sub", "relu", "div"} & set(leftovers(rewritten(BETWEEN, RECIPES)))
    kopt.hw.cpu.activate()
    assert_accurate(seed_for(BETWEEN, RECIPES))


def test_the_compiler_keeps_them_where_it_writes_the_rest():
    assert {"tanh", "relu"} <= set(leftovers(rewritten(BETWEEN, RECIPES, compiled=True)))


def test_a_single_call_stays_with_torch():
    assert "tanh" in leftovers(rewritten(Snippet("randn(5, 33), randn(33, 7)", "(x.softmax(1) @ y).tanh()"), RECIPES))
