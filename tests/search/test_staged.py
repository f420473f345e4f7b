import pytest

from kopt.config.search import DEFAULT_RULES
from kopt.records import Seed
from tests.engine.fakes import kernel
from tests.search.harness import Script, code, scripted

STAGES = ["grid_and_parallel", "block_tiling", "memory_and_tuning"]
GRID, TILING, MEMORY = (f"stage/{name}/1" for name in STAGES)
FULL = {"sm__maximum_warps_per_active_cycle_pct": 100, "launch__grid_size": 1000}


def stages_of(outcome):
    return [(stage.name, stage.skipped) for stage in outcome.stages]


def rescues(outcome):
    return sorted(trial.key for trial in outcome.made_by("llm:rescue"))


def test_hybrid_skips_the_stages_for_a_persistent_rescue(tmp_path):
    script = Script({"seed/1": 0.13, "seed/2": 0.09, "rescue/1": (1.37, "persistent"), "rescue/2": 0.2})
    outcome = scripted(tmp_path, "hybrid", script)
    assert outcome.keys == ["rescue/1", "rescue/2", "seed/1", "seed/2"]
    assert outcome.best.score == pytest.approx(1.37)
    assert stages_of(outcome) == [(name, True) for name in STAGES]
    assert "persistent" in outcome.stages[0].reason
    assert "Loop inside." in script.requests["rescue/1"].prompt


def test_hybrid_takes_the_best_seed_through_the_stages_when_rescues_are_worse(tmp_path):
    script = Script({"seed/1": 0.73, "seed/2": 0.67, "rescue/1": 0.60, "rescue/2": 0.55})
    outcome = scripted(tmp_path, "hybrid", script)
    assert [outcome.parent_of(key) for key in (GRID, TILING, MEMORY)] == ["seed/1"] * 3
    assert stages_of(outcome) == [(name, False) for name in STAGES]


def test_hybrid_rescues_only_seeds_that_run_and_score_under_one(tmp_path):
    scores = {"seed/1": 1.0, "seed/2": 0.99, "seed/3": 0, "seed/3/repair/0": 0, "seed/3/repair/1": 0}
    outcome = scripted(tmp_path, "hybrid", Script(scores), search={"num_seeds": 3})
    assert rescues(outcome) == ["rescue/2"]


@pytest.mark.parametrize(
    ("score", "search", "start"),
    [(0.69, {}, "rescue/1"), (0.7, {}, "seed/1"), (0.7, {"analysis_rescue_below": 0.8}, "rescue/1")],
)
def test_analysis_rescues_under_its_threshold(tmp_path, score, search, start):
    outcome = scripted(tmp_path, "analysis", Script({"seed/1": score, "rescue/1": 2}), search=search)
    assert len(outcome.made_by("llm:seed")) == 1
    assert outcome.parent_of(GRID) == start


@pytest.mark.parametrize(
    ("seeds", "rescue", "rescued", "starts"),
    [
        ((0.1, 0.7, 0.1), 5, False, ["seed/2"]),
        ((0.69, 0.4, 0.02), 5, False, ["seed/1", "seed/2"]),
        ((0.5, 0.45, 0.4), 1.01, True, ["rescue/1"]),
        ((0.5, 0.45, 0.4), 1.0, True, ["seed/1"]),
        ((0.39, 0.01, 0.01), 0.9, True, ["rescue/1"]),
    ],
    ids=["good", "varied", "alike, doubled", "alike, not doubled", "poor"],
)
def test_adaptive_branches(tmp_path, seeds, rescue, rescued, starts):
    scores = {f"seed/{number}": score for number, score in enumerate(seeds, 1)}
    outcome = scripted(tmp_path, "adaptive", Script({**scores, "rescue/1": rescue}))
    assert bool(rescues(outcome)) == rescued
    assert [outcome.parent_of(key) for key in outcome.keys if "grid" in key] == starts


def test_adaptive_needs_a_fair_seed_as_well_as_variance(tmp_path):
    script = Script({"seed/1": 0.39, "seed/2": 0.01, "seed/3": 0.01})
    assert rescues(scripted(tmp_path, "adaptive", script, search={"adaptive_variance": 0.01})) == ["rescue/1"]


def test_a_stage_is_kept_only_if_it_is_faster(tmp_path):
    outcome = scripted(tmp_path, "analysis", Script({"seed/1": 1, GRID: 1.5, TILING: 1.4}))
    assert [outcome.parent_of(key) for key in (GRID, TILING, MEMORY)] == ["seed/1", GRID, GRID]


@pytest.mark.parametrize(("other", "survivor"), [(0.8, "seed/2"), (0.5, "seed/1")])
def test_the_beam_keeps_a_slower_lineage_unless_it_is_far_behind(tmp_path, other, survivor):
    outcome = scripted(tmp_path, "search", Script({"seed/1": 1, "seed/2": other, GRID: 1.2}))
    assert [outcome.parent_of(f"stage/block_tiling/{lane}") for lane in (1, 2)] == [GRID, survivor]


def test_four_stages(tmp_path):
    outcome = scripted(tmp_path, "analysis", Script({"seed/1": 1}), search={"stages": 4})
    assert [stage.name for stage in outcome.stages] == [*STAGES[:2], "memory_access", "advanced_memory"]


def test_counters_skip_a_stage_and_say_why(tmp_path):
    outcome = scripted(tmp_path, "analysis", Script({"seed/1": 1}), counters=FULL)
    assert outcome.keys == ["seed/1", MEMORY]
    assert [skipped for _, skipped in stages_of(outcome)] == [True, True, False]
    assert DEFAULT_RULES["block_tiling"] in outcome.stages[1].reason


def test_a_failure_gets_two_repairs_that_are_told_its_cause(tmp_path):
    script = Script(otherwise=0)
    outcome = scripted(tmp_path, "analysis", script)
    assert outcome.keys == ["seed/1", "seed/1/repair/0", "seed/1/repair/1"]
    assert outcome.parent_of("seed/1/repair/1") == "seed/1/repair/0"
    assert "off by a mile" in script.requests["seed/1/repair/1"].prompt


def test_a_reply_with_no_code_is_asked_for_again(tmp_path):
    script = Script({"seed/1": "I would use Triton.", "seed/1/repair/0": 1})
    outcome = scripted(tmp_path, "analysis", script)
    assert script.requests["seed/1/repair/0"].prompt.startswith(script.requests["seed/1"].prompt)
    assert outcome.parent_of(GRID) == "seed/1/repair/0"


def test_two_equal_seeds_are_rescued_once(tmp_path):
    outcome = scripted(tmp_path, "hybrid", Script({"seed/1": code(0.5, 1), "seed/2": code(0.5, 1)}))
    assert len(rescues(outcome)) == 1


def test_a_built_in_seed_competes_for_the_stages(tmp_path):
    seeds = [Seed("compiler", kernel(0.25))]
    outcome = scripted(tmp_path, "hybrid", Script({"seed/1": 1, "seed/2": 1.1}), seeds=seeds, kind="both")
    assert outcome.trials[outcome.trial(GRID).parents[0] - 1].score == 4
    assert outcome.made_by("knobs:")


@pytest.mark.parametrize("stop_after", range(1, 7))
def test_a_resume_buys_no_reply_twice(tmp_path, stop_after):
    script = Script({"seed/1": "Prose.", "seed/1/repair/0": 0.5, "seed/2": 0.4, "rescue/2": 2, GRID: 3})
    scripted(tmp_path, "hybrid", script, trials=stop_after)
    outcome = scripted(tmp_path, "hybrid", script)
    assert len(script.asked) == len(set(script.asked)) == 10
    assert [outcome.parent_of(key) for key in (GRID, TILING, MEMORY)] == ["rescue/2", GRID, GRID]
    assert stages_of(outcome) == [(name, False) for name in STAGES]


@pytest.mark.parametrize(("ops", "seeds"), [({"gru": 1}, 1), ({"conv2d": 13, "relu": 15}, 2)])
def test_route_goes_by_the_graph(tmp_path, ops, seeds):
    outcome = scripted(tmp_path, "route", Script(otherwise=0.5), ops=ops)
    assert len(outcome.made_by("llm:seed")) == seeds
    assert bool(rescues(outcome)) == (seeds == 1)
