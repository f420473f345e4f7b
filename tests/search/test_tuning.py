import statistics

import pytest

from kopt.config.search import SearchSettings
from kopt.engine.search import strategies
from kopt.engine.search.tuning import Portfolio, unit
from kopt.records import Candidate, Failure, KernelUse, Measurement, Reason, Seed, Trial
from tests.search.harness import Workers, run, tune
from tests.search.landscape import Landscape, source_of, tables_in

NETWORK = {"mm1": 5.0, "mm2": 2.0, "add1": 1.0, "add2": 0.5, "add3": 0.001}


def distance(landscape, outcome):
    """The winner's true time over the best there is."""
    return landscape.true_ms(outcome.best.candidate.source) / sum(landscape.weights.values())


def settings_of(outcome, kernel):
    return {str(tables_in(trial.candidate.source)[kernel]) for trial in outcome.trials}


@pytest.mark.parametrize("weights", [{"mm": 1.0}, NETWORK], ids=["one kernel", "five kernels"])
def test_twenty_five_noisy_measurements_come_close_to_the_best(tmp_path, weights):
    distances = []
    for seed in range(3):
        landscape = Landscape(weights, seed)
        assert landscape.true_ms(source_of(weights)) > 2 * sum(weights.values())
        outcome = tune(tmp_path / str(seed), landscape, [source_of(weights)], trials=25, seed=seed)
        assert [trial.status for trial in outcome.trials].count("duplicate") == 0
        distances.append(distance(landscape, outcome))
    assert statistics.mean(distances) < 1.25


def test_a_trial_varies_several_hot_kernels_and_leaves_a_cold_one(tmp_path):
    outcome = tune(tmp_path, Landscape(NETWORK), [source_of(NETWORK)], trials=12)
    assert min(len(settings_of(outcome, kernel)) for kernel in ("mm1", "mm2", "add1")) >= 5
    assert len(settings_of(outcome, "add3")) == 1
    assert outcome.made_by("knobs:assemble")


def test_without_kernel_times_the_latency_guides(tmp_path):
    weights = {"mm": 1.0, "add": 1.0}
    landscape = Landscape(weights, timed=False)
    assert distance(landscape, tune(tmp_path, landscape, [source_of(weights)], trials=40)) < 1.3


def test_presets_come_first(tmp_path):
    source = source_of(["add"]) + 'ADD_PRESETS = [{"BLOCK": 64, "num_warps": 1}, {"BLOCK": 8192}]\n'
    outcome = tune(tmp_path, Landscape({"add": 1.0}), [source], trials=3)
    assert [tables_in(trial.candidate.source)["add"]["BLOCK"] for trial in outcome.trials] == [128, 64, 8192]


def test_late_seeds_are_left_their_part_of_the_budget(tmp_path):
    landscape = Landscape({"mm": 1.0}, overheads={"a": 9.0, "b": 5.0})
    sources = [source_of(["mm"], tag) for tag in "abc"]
    outcome = tune(tmp_path, landscape, sources, seed_gap_s=30, trials=18)
    assert len(outcome.made_by("recipe:")) == 3
    assert len(outcome.trials) == 18
    assert "TAG = 'c'" in outcome.best.candidate.source
    assert outcome.best.origin.startswith("knobs:")


def test_many_seeds_leave_some_of_the_budget_to_tuning(tmp_path):
    sources = [source_of(["mm"], str(number)) for number in range(20)]
    seeds = [Seed(f"recipe:{number}", source) for number, source in enumerate(sources)]
    pool = Workers(seeds=seeds, judge=lambda task, source: Landscape({"mm": 1.0}).measure(source), device_s=5)
    outcome = run(tmp_path, "auto", pool, trials=18)
    assert 4 <= len(outcome.made_by("knobs:")) <= 6


def test_a_structure_that_cannot_win_gets_next_to_nothing(tmp_path):
    landscape = Landscape({"mm": 1.0}, overheads={"slow": 20.0})
    outcome = tune(tmp_path, landscape, [source_of(["mm"], "fast"), source_of(["mm"], "slow")], trials=30)
    assert sum("TAG = 'slow'" in trial.candidate.source for trial in outcome.trials) <= 2


def test_tuned_values_carry_over_to_a_sibling(tmp_path):
    landscape = Landscape(NETWORK, overheads={"plain": 5.0})
    sources = [source_of(NETWORK, "plain"), source_of(NETWORK, "graph")]
    outcome = tune(tmp_path, landscape, sources, seed_gap_s=5, time_limit=7)
    first_variant = next(trial for trial in outcome.made_by("knobs:") if "'graph'" in trial.candidate.source)
    assert first_variant.origin == "knobs:carry"
    assert landscape.true_ms(first_variant.candidate.source) < landscape.true_ms(sources[1]) / 2


def test_tiles_larger_than_one_that_did_not_fit_are_not_tried(tmp_path):
    def sizes(trial):
        return [value for name, value in tables_in(trial.candidate.source)["mm"].items() if name != "num_warps"]

    class Cramped(Landscape):
        def slowdown(self, name, knobs):
            return super().slowdown(name, knobs) * (1 if knobs["BLOCK_M"] * knobs["BLOCK_K"] <= 2048 else float("inf"))

    outcome = tune(tmp_path, Cramped({"mm": 1.0}), [source_of(["mm"])], trials=23)
    failed = [trial for trial in outcome.trials if trial.failure]
    assert failed
    for failure in failed:
        for later in outcome.trials[failure.number + 1 :]:  # the next one was in flight already
            assert any(new < old for new, old in zip(sizes(later), sizes(failure), strict=True))


def test_a_seed_that_does_not_fit_is_shrunk(tmp_path):
    source = source_of(["mm"]).replace("'BLOCK_M': 32", "'BLOCK_M': 256").replace("'BLOCK_K': 16", "'BLOCK_K': 256")
    outcome = tune(tmp_path, Landscape({"mm": 1.0}), [source], trials=6)
    assert outcome.trials[0].failure.reason is Reason.COMPILE_ERROR
    assert (outcome.trials[1].origin, outcome.trials[1].status) == ("knobs:shrink", "accepted")


@pytest.mark.parametrize("name", strategies.NAMES)
def test_with_no_budget_the_search_ends_when_every_setting_is_tried(tmp_path, name):
    source = source_of(["add"]) + 'ADD_CHOICES = {"BLOCK": (64, 128, 256), "num_warps": (2, 4)}\n'
    outcome = tune(tmp_path, Landscape({"add": 1.0}), [source], name)
    assert len(outcome.trials) == len(settings_of(outcome, "add")) == 6


@pytest.mark.parametrize("name", ["auto", "de", "hybrid"])
@pytest.mark.parametrize(
    "seeds", [[], [Seed("compiler", None, "no kernels")], [Seed("compiler", "class ModelNew: ...")]]
)
def test_nothing_to_tune_ends_at_once(tmp_path, name, seeds):
    outcome = run(tmp_path, name, Workers(seeds=seeds))
    assert len(outcome.trials) == sum(seed.source is not None for seed in seeds)


@pytest.mark.slow
def test_fast_trials_are_chosen_without_the_surrogate(tmp_path, monkeypatch):
    choices = []
    monkeypatch.setattr(unit, "most_promising", lambda *points: choices.append(points) or 0)
    landscape = Landscape({"mm1": 1.0, "mm2": 1.0})
    seeds = [Seed("compiler", source_of(landscape.weights))]
    pool = Workers(seeds=seeds, judge=lambda task, source: landscape.measure(source), device_s=0.001, compile_s=0)
    outcome = run(tmp_path, "auto", pool, trials=120)
    assert len({trial.candidate.source for trial in outcome.trials}) == 120
    assert len(choices) < 80


def test_a_structure_that_fails_its_audits_stops_leading_the_search(tmp_path):
    landscape = Landscape({"mm": 1.0}, overheads={"right": 20.0})
    pool = Workers(
        seeds=[Seed(tag, source_of(["mm"], tag)) for tag in ("right", "wrong")],
        judge=lambda task, source: landscape.measure(source),
        audit=lambda task, source: Failure(Reason.WRONG_VALUES, "on new inputs") if "'wrong'" in source else 0.5,
        baselines_ms={"eager": 100.0},
        device_s=6,
    )
    outcome = run(tmp_path, "auto", pool, trials=45)
    assert all("'right'" in trial.candidate.source for trial in outcome.trials[-5:])


def test_a_busy_cpu_does_not_make_a_better_setting_look_worse():
    def measured(number, block, kernel_ms, baseline_ms):
        source = source_of(["add"]).replace("128", str(block))
        figures = Measurement(10, baselines_ms={"eager": baseline_ms}, kernels=(KernelUse("add", time_ms=kernel_ms),))
        return Trial(number, "", "accepted", "", candidate=Candidate(source, "s"), measurement=figures, score=1)

    portfolio = Portfolio(SearchSettings(), gpu=False)
    portfolio.observe(measured(1, 128, 1.0, 10))
    portfolio.observe(measured(2, 512, 1.5, 20))
    (kernel,) = portfolio.by_prospect()[0].units
    assert kernel.best[0] == 512


def test_a_resume_goes_on_from_the_best_and_repeats_nothing(tmp_path):
    landscape = Landscape(NETWORK)
    first = tune(tmp_path, landscape, [source_of(NETWORK)], trials=4)
    second = tune(tmp_path, landscape, [source_of(NETWORK)], trials=20)
    assert second.trials[:4] == first.trials
    assert len({trial.candidate.source for trial in second.trials}) == 20
    assert second.best.score > first.best.score
