"""Python loops over time become one kernel."""

import pytest

from tests.recipes.recurrences import NOT_SCANS, PARTIAL, SCANS
from tests.recipes.snippets import H100, Whole, assert_accurate, leftovers, rewritten, seed_for
from tests.synth.helpers import assert_agrees, seed_of

SLOW = pytest.mark.slow
LOOPS = SCANS | PARTIAL


@pytest.mark.parametrize("name", [pytest.param(each, marks=[SLOW] * (each != "selective")) for each in LOOPS])
def test_a_loop_becomes_one_kernel(name):
    graph = rewritten(Whole(LOOPS[name]), "scans")
    assert len(graph.launches()) == (
        2 if name in ("two layers", "both directions", "states with axes of their own") else 1
    )
    assert len(leftovers(graph)) <= (8 if name in SCANS else 40)
    assert_accurate(seed_for(Whole(LOOPS[name]), "scans"), calls=1)


@SLOW
@pytest.mark.parametrize("name", ["selective", "the delta rule", "a normaliser", "three states, kept stable"])
def test_chunks_of_steps_and_lanes_of_threads(name):
    assert_accurate(seed_for(Whole(LOOPS[name]), "scans", **H100), calls=1, knobs={"CHUNK": 4})


@pytest.mark.gpu
@pytest.mark.parametrize("name", LOOPS)
def test_on_a_gpu(name):
    assert_accurate(seed_for(Whole(LOOPS[name]), "scans", "cuda"), "cuda", calls=3, knobs={"CHUNK": 4})


@pytest.mark.parametrize("name", NOT_SCANS)
def test_other_loops_are_left_alone(name):
    assert not rewritten(Whole(NOT_SCANS[name]), "scans").launches()


def test_a_state_and_its_normaliser_share_their_threads():
    graph = rewritten(Whole(SCANS["a normaliser"]), "scans", **H100)
    [launch] = graph.launches()
    assert "outer=6," in launch.target.launcher.source
    assert len(launch.meta["val"]) == 2  # and nothing is stored for `ones_like`


def test_states_that_are_discretised_ahead_are_never_stored():
    graph = rewritten(Whole(SCANS["discretised ahead, with time last"]), "scans")
    assert leftovers(graph) == []


@SLOW
def test_the_batch_may_be_free():
    sets = "[[torch.randn(batch, 11, width) for width in (20, 20, 6, 6)] for batch in (2, 7, 3)]"
    seed, applied = seed_of(f"{SCANS['selective']}\n\ndef get_input_sets():\n    return {sets}\n", ["scans"])
    assert applied == ("scans",)
    assert_agrees(seed)
