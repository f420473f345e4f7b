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
    assert "bmm" not in leftovers(graph)
    assert leftovers(graph).count("index") == 2 * ("norms" in name)  # their weights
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
def test_a_router_ranks_nan_first_and_the_earlier_of_equal_scores():
    source = mixture(WHERE.strip() + ", chosen, weights", routing="weights, chosen = scores.topk(3)\n")
    task = load(seed_for(Whole(source), "experts", **H100))
    x, scores = task.get_inputs()
    scores = scores.round() + 0.5
    scores[0], scores[1, 2], scores[2, 3] = -torch.inf, torch.nan, torch.inf
    with torch.no_grad():
        _, chosen, weights = task.ModelNew()(x, scores)
    wanted = scores.sort(stable=True, descending=True)
    torch.testing.assert_close((weights, chosen), (wanted.values[:, :3], wanted.indices[:, :3]), equal_nan=True)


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
