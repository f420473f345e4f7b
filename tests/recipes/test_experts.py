"""Mixtures of experts become a sort, grouped matmuls and a sum."""

import pytest
import torch

from kopt.synth.graph.ir import reads_data
from tests.recipes.mixtures import GATED, HEADER, LOOPS, NOT_MIXTURES, TOP, WHERE, mixture
from tests.recipes.snippets import H100, Whole, assert_accurate, leftovers, rewritten, seed_for
from tests.synth.helpers import assert_agrees, load, seed_of
from tests.synth.modules import ranged

SLOW = pytest.mark.slow


@pytest.mark.parametrize("name", [pytest.param(each, marks=[SLOW] * (each != "where")) for each in LOOPS])
def test_a_loop_over_experts_waits_for_nothing(name):
    graph = rewritten(Whole(LOOPS[name]), "experts", **H100)
    assert not any(map(reads_data, graph.nodes))
    assert leftovers(graph).count("linear") == 3 * ("shared" in name)
    assert not {"index", "bmm"} & set(leftovers(graph))
    assert_accurate(seed_for(Whole(LOOPS[name]), "experts", **H100), calls=1)


@pytest.mark.parametrize("name", NOT_MIXTURES)
def test_what_only_looks_like_a_mixture_is_left_alone(name):
    assert not rewritten(Whole(NOT_MIXTURES[name]), "experts", **H100).launches()


@SLOW
@pytest.mark.parametrize("dtype", ["half", "bfloat16"])
def test_in_16_bits_with_experts_that_get_everything_or_nothing(dtype):
    inputs = f"torch.randn(150, 24).{dtype}(), torch.randn(150, 5) + torch.tensor([-99, 99, 0, 0, -99])"
    assert_accurate(seed_for(Whole(mixture(WHERE, f"{GATED}\nself.{dtype}()", inputs=inputs)), "experts", **H100))


@SLOW
def test_a_choice_that_one_hot_refuses_raises():
    source = mixture(
        WHERE.replace("chosen == number", "F.one_hot(chosen, 5)[..., number]"),
        routing="",
        inputs="torch.randn(37, 24), torch.randint(5, (37, 2)), torch.randn(37, 2)",
        signature="x, chosen, weights",
    )
    task = load(seed_for(Whole(source), "experts"))
    x, chosen, weights = task.get_inputs()
    chosen[20, 1] = 5
    with torch.no_grad(), pytest.raises(IndexError):
        task.ModelNew()(x, chosen, weights)


@SLOW
def test_the_tokens_may_be_free():
    source = ranged(
        f"shape, x, scores = x.shape, x.flatten(0, 1), scores.flatten(0, 1)\n{TOP}{WHERE.strip()}.view(shape)",
        [(2, 2), (4, 50), (3, 7)],
        inputs="torch.randn(*shape, 24), torch.randn(*shape, 5)",
        init=GATED,
        signature="x, scores",
        header=HEADER,
    )
    seed, applied = seed_of(source, ["experts"])
    assert applied == ("experts",)
    assert_agrees(seed)
