import re
import statistics
from contextlib import asynccontextmanager
from dataclasses import replace

import anyio
import pytest

from kopt.engine.search import strategies
from kopt.engine.search.strategies import knob_search
from kopt.engine.search.strategies.knob_search import KnobSearch
from kopt.engine.search.strategies.seed_queue import SeedQueue
from kopt.engine.search.tuning import Tuner
from kopt.records import Failure, Measurement, PointTiming, Reason, Seed, geometric_mean
from kopt.records.sweep import KernelTime
from kopt.records.trial import LONG_SHOT
from tests.search.harness import Workers, run, tune
from tests.search.landscape import Landscape, source_of, tables_in

NETWORK = {"mm1": 5.0, "mm2": 2.0, "add1": 1.0, "add2": 0.5, "add3": 0.001}
FEW = 'ADD_CHOICES = {"BLOCK": (64, 128, 256), "num_warps": (2, 4)}\n'


def distance(landscape, outcome):
    """The winner's true time over the best there is."""
    return landscape.true_ms(outcome.best.candidate.source) / sum(landscape.weights.values())


def swept(landscape, kernel):
    return list(dict.fromkeys(tuple(tables[kernel].values()) for tables in landscape.swept))


@pytest.mark.parametrize("weights", [{"mm": 1.0}, NETWORK], ids=["one kernel", "five kernels"])
def test_twelve_trials_and_their_sweeps_come_close_to_the_best(tmp_path, weights):
    distances = []
    for seed in range(3):
        landscape = Landscape(weights, seed)
        assert landscape.true_ms(source_of(weights)) > 2 * sum(weights.values())
        outcome = tune(tmp_path / str(seed), landscape, [source_of(weights)], trials=12, seed=seed)
        assert {trial.status for trial in outcome.trials} == {"accepted"} and len(outcome.trials) == 12
        distances.append(distance(landscape, outcome))
    assert statistics.mean(distances) < 1.2


def test_sweeps_go_to_the_hot_kernels_and_are_counted_apart_from_trials(tmp_path):
    landscape = Landscape(NETWORK)
    outcome = tune(tmp_path, landscape, [source_of(NETWORK)], trials=6)
    counts = {kernel: len(swept(landscape, kernel)) - 1 for kernel in NETWORK}
    assert counts["mm1"] > counts["add1"] > counts["add3"] == 0
    assert outcome.made_by("knobs:assemble")
    assert (outcome.loads.trials, outcome.loads.settings_timed) == (6, sum(counts.values()))


def test_on_a_gpu_runners_up_are_judged_together_while_sweeps_compile(tmp_path):
    outcome = tune(tmp_path, Landscape(NETWORK), [source_of(NETWORK)], time_limit=5)
    assert len(outcome.made_by("knobs:combine")) > 10
    assert {trial.status for trial in outcome.trials} == {"accepted"}


def test_without_kernel_times_the_latency_guides(tmp_path):
    weights = {"mm": 1.0, "add": 1.0}
    landscape = Landscape(weights, timed=False)
    assert distance(landscape, tune(tmp_path, landscape, [source_of(weights)], trials=40)) < 1.3


def test_presets_come_first(tmp_path):
    source = source_of(["add"]) + 'ADD_PRESETS = [{"BLOCK": 64, "num_warps": 1}, {"BLOCK": 8192}]\n'
    tune(tmp_path, landscape := Landscape({"add": 1.0}), [source], trials=2)
    assert swept(landscape, "add")[:3] == [(128, 4), (64, 1), (8192, 4)]


def test_a_setting_that_is_fast_and_wrong_is_found_among_several_changes(tmp_path):
    class Careless(Landscape):
        def slowdown(self, name, knobs):
            return 0.1 if (name, knobs.get("BLOCK")) == ("add1", 512) else super().slowdown(name, knobs)

        def measure(self, source):
            is_wrong = tables_in(source)["add1"]["BLOCK"] == 512
            return Failure(Reason.WRONG_VALUES, "It skips some.") if is_wrong else super().measure(source)

    outcome = tune(tmp_path, landscape := Careless(NETWORK), [source_of(NETWORK)], trials=30)
    assert 1 <= sum(trial.status == "rejected" for trial in outcome.trials) <= 10
    assert distance(landscape, outcome) < 1.3


def test_a_variant_that_fails_in_a_sweep_costs_its_other_settings_nothing(tmp_path):
    class Fragile(Landscape):
        def kernel_times(self, source):
            is_bad = tables_in(source)["mm2"]["BLOCK_M"] == 128
            return Failure(Reason.CRASH, "It crashes.") if is_bad else super().kernel_times(source)

    outcome = tune(tmp_path, landscape := Fragile(NETWORK), [source_of(NETWORK)], trials=8)
    assert (128, 128, 32, 8, 3) in swept(landscape, "mm1")  # the first of both kernels' opening moves
    assert all(tables_in(trial.candidate.source)["mm2"]["BLOCK_M"] != 128 for trial in outcome.trials)


def test_a_launcher_is_charged_for_the_library_call_that_its_table_chooses(tmp_path):
    source = source_of(["add"]).replace("'BLOCK': 128,", "'LIBRARY': 0,") + (
        'ADD_CHOICES = {"LIBRARY": (0, 1), "num_warps": (4,)}\ndef launch(x):\n    return either(x, add, ADD_KNOBS)\n'
    )

    def kernel_times(library_ms, source):
        if tables_in(source)["add"]["LIBRARY"]:
            return ((KernelTime("", "launch", library_ms), KernelTime("finish", "launch", 0.3)),)
        return ((KernelTime("add", "launch", 1.0),),)

    for library_ms, trials in ((0.5, 2), (0.9, 1)):
        pool = Workers(seeds=[Seed("recipe", source)], judge=lambda *_: 1.0)
        pool.kernel_times = lambda task, source, library_ms=library_ms: kernel_times(library_ms, source)
        assert len(run(tmp_path / str(library_ms), "auto", pool).trials) == trials


def test_over_ranges_each_point_gets_a_trial_of_its_own_best(tmp_path):
    def times(source):
        block = tables_in(source)["add"]["BLOCK"]
        return [{64: 1.0, 128: 1.1, 256: 2.0}[block], {64: 200.0, 128: 110.0, 256: 100.0}[block]]

    def judge(task, source):
        points = tuple(PointTiming({}, (), ms, {"eager": ms}) for ms in times(source))
        return replace(Measurement(geometric_mean(times(source), [1, 1])), points=points, baselines_ms={"eager": 1.0})

    source = source_of(["add"]).replace("128", "256") + FEW.replace("(2, 4)", "(4,)")
    pool = Workers(seeds=[Seed("recipe", source)], judge=judge)
    pool.kernel_times = lambda task, source: tuple((KernelTime("add", "", ms),) for ms in times(source))
    outcome = run(tmp_path, "auto", pool)
    assert [tables_in(trial.candidate.source)["add"]["BLOCK"] for trial in outcome.trials] == [256, 128, 64]


def test_tuning_that_has_stopped_paying_waits_while_seeds_may_still_come(tmp_path):
    class Flat(Landscape):
        def slowdown(self, name, knobs):
            return 1.0

    tune(tmp_path, landscape := Flat({"mm": 1.0}, noise=0), [source_of(["mm"])], seed_gap_s=100, time_limit=60)
    assert 15 < len(swept(landscape, "mm")) < 40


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
    outcome = tune(tmp_path, landscape, sources, seed_gap_s=3, time_limit=7)
    first_variant = next(trial for trial in outcome.made_by("knobs:") if "'graph'" in trial.candidate.source)
    assert landscape.true_ms(first_variant.candidate.source) < landscape.true_ms(sources[1]) / 2


@pytest.mark.parametrize("name", ["auto", "ga", "de"])
@pytest.mark.parametrize("timed", [True, False])
def test_a_setting_that_does_not_fit_costs_no_trial(tmp_path, name, timed):
    refused = []

    class Cramped(Landscape):
        def slowdown(self, name, knobs):
            return super().slowdown(name, knobs) * (1 if knobs["BLOCK_M"] * knobs["BLOCK_K"] <= 2048 else float("inf"))

        def faults(self, source):
            refused.extend(faults := super().faults(source))
            return faults

    outcome = tune(tmp_path, Cramped({"mm": 1.0}, timed=timed), [source_of(["mm"])], name, trials=15)
    assert refused and [trial.status for trial in outcome.trials] == ["accepted"] * 15


def test_a_seed_that_races_is_tried_with_other_tiles(tmp_path):
    source, landscape = source_of(["mm"]).replace("'BLOCK_M': 32", "'BLOCK_M': 64"), Landscape({"mm": 1.0})
    race = Failure(Reason.RACE, "In the kernel `mm`: it races.")
    pool = Workers(seeds=[Seed("a", source)], judge=lambda _, text: race if text == source else landscape.measure(text))
    first, second, *_ = run(tmp_path, "auto", pool, trials=3).trials
    assert (first.failure, second.origin, second.status) == (race, "knobs:shrink", "accepted")


def test_a_seed_that_does_not_fit_is_shrunk(tmp_path):
    source = source_of(["mm"]).replace("'BLOCK_M': 32", "'BLOCK_M': 256").replace("'BLOCK_K': 16", "'BLOCK_K': 256")
    outcome = tune(tmp_path, Landscape({"mm": 1.0}), [source], trials=6)
    assert outcome.trials[0].failure.reason is Reason.COMPILE_ERROR
    assert (outcome.trials[1].origin, outcome.trials[1].status) == ("knobs:shrink", "accepted")


@pytest.mark.parametrize("name", strategies.NAMES)
def test_with_no_budget_the_search_ends_when_every_setting_is_tried(tmp_path, name):
    landscape = Landscape({"add": 1.0})
    outcome = tune(tmp_path, landscape, [source_of(["add"]) + FEW], name)
    judged = {tuple(tables_in(trial.candidate.source)["add"].values()) for trial in outcome.trials}
    assert len(judged) == len(outcome.trials) and len({*judged, *swept(landscape, "add")}) == 6


@pytest.mark.parametrize("name", ["auto", "de", "hybrid"])
@pytest.mark.parametrize(
    "seeds", [[], [Seed("compiler", None, "no kernels")], [Seed("compiler", "class ModelNew: ...")]]
)
def test_nothing_to_tune_ends_at_once(tmp_path, name, seeds):
    outcome = run(tmp_path, name, Workers(seeds=seeds))
    assert len(outcome.trials) == sum(seed.source is not None for seed in seeds)


def test_a_structure_that_fails_its_audits_stops_leading_the_search(tmp_path):
    landscape = Landscape({"mm": 1.0}, overheads={"right": 20.0})
    pool = Workers(
        seeds=[Seed(tag, source_of(["mm"], tag)) for tag in ("right", "wrong_one")],
        judge=lambda task, source: landscape.measure(source),
        audit=lambda task, source: Failure(Reason.WRONG_VALUES, "on new inputs") if "wrong_one" in source else 0.5,
        baselines_ms={"eager": 100.0},
        device_s=6,
    )
    outcome = run(tmp_path, "auto", pool, trials=45)
    assert all("'right'" in trial.candidate.source for trial in outcome.trials[-5:])


def test_a_machine_that_slows_down_does_not_make_later_settings_look_worse(tmp_path):
    class Tiring(Landscape):
        def kernel_times(self, source):
            self.slowness = getattr(self, "slowness", 1.0) * 1.01
            return (
                tuple(replace(each, time_ms=each.time_ms * self.slowness) for each in super().kernel_times(source)[0]),
            )

    landscape = Tiring({"mm": 1.0})
    assert distance(landscape, tune(tmp_path, landscape, [source_of(["mm"])], trials=14)) < 1.25


def test_a_resume_goes_on_from_the_best_and_repeats_nothing(tmp_path):
    landscape = Landscape(NETWORK)
    first = tune(tmp_path, landscape, [source_of(NETWORK)], trials=4)
    before, landscape.swept = swept(landscape, "mm1"), []
    second = tune(tmp_path, landscape, [source_of(NETWORK)], trials=20)
    assert second.trials[:4] == first.trials
    assert len({trial.candidate.source for trial in second.trials}) == 20
    assert second.best.score > first.best.score
    assert len(set(before) & set(swept(landscape, "mm1"))) <= 4 < len(before)  # the leaders, and the first trial's


def tag_of(source):
    return re.search(r"TAG = '(\w+)'", source)[1]


def slow_to_compile(seeds, seconds, **options):
    """Workers on which each seed takes the `seconds` of its tag to compile, and its tag decides its time."""
    landscape = Landscape({"mm": 1.0}, overheads={"behind": 50.0, "behind_too": 50.0, "ahead_too": 0.1})

    class Slow(Workers):
        @asynccontextmanager
        async def open(self, task, *, seeds=True):
            async with super().open(task, seeds=seeds) as evaluator:
                evaluator.compile = lambda each: anyio.sleep(seconds[tag_of(each.source)])
                yield evaluator

    seeds = [Seed(origin, source_of(["mm"], tag), "", "", *rest) for origin, tag, *rest in seeds]
    return Slow(seeds=seeds, judge=lambda task, source: landscape.measure(source), compile_slots=3, **options)


def test_no_seed_waits_for_one_of_a_family_that_is_far_behind(tmp_path):
    seeds = [("compiler", "behind", 0), ("recipe:a", "ahead", 0)]
    seeds += [("compiler+tiled", "behind_too", 1), ("recipe:a+other", "ahead_too", 2)]
    pool = slow_to_compile(seeds, {"behind": 2, "ahead": 1, "behind_too": 100, "ahead_too": 1})
    outcome = run(tmp_path, "auto", pool, time_limit=20)
    assert [trial.origin for trial in outcome.trials if not trial.parents] == ["recipe:a", "compiler", "recipe:a+other"]


@pytest.mark.parametrize(("is_crowded", "seconds", "judged"), [(False, 20, 3), (True, 20, 2), (True, 40, 3)])
def test_a_long_shot_waits_on_a_crowded_gpu(tmp_path, monkeypatch, is_crowded, seconds, judged):
    monkeypatch.setattr(SeedQueue, "_is_crowded", is_crowded)
    seeds = [("recipe:a+graph", "ahead", 0), ("recipe:a", "behind", LONG_SHOT), ("recipe:a+other", "ahead_too", 2)]
    pool = slow_to_compile(seeds, {"ahead": 1, "behind": 1, "ahead_too": 1})
    assert len(run(tmp_path, "auto", pool, time_limit=seconds).made_by("recipe:")) == judged


@pytest.mark.parametrize(("compilers", "is_judged"), [("behind", False), ("ahead_too", True)])
def test_a_mostly_compiled_seed_waits_on_a_crowded_gpu_if_the_compilers_trails(
    tmp_path, monkeypatch, compilers, is_judged
):
    monkeypatch.setattr(SeedQueue, "_is_crowded", True)
    seeds = [("recipe:a", "ahead", 0), ("compiler", compilers, 0), ("recipe:b+compiler", "behind_too", 2, True)]
    pool = slow_to_compile(seeds, {"ahead": 1, compilers: 2, "behind_too": 1})
    assert bool(run(tmp_path, "auto", pool, time_limit=20).made_by("recipe:b")) == is_judged


@pytest.mark.parametrize("is_crowded", [False, True])
def test_a_crowded_gpu_tunes_no_seed_of_the_compilers_that_only_came_first(tmp_path, monkeypatch, is_crowded):
    monkeypatch.setattr(knob_search, "is_crowded", lambda session: is_crowded)
    landscape = Landscape({"mm": 1.0}, overheads={"behind": 50.0})
    seeds = [("compiler", "behind", 0), ("recipe:a", "ahead", 0)]
    pool = slow_to_compile(
        seeds, {"behind": 1, "ahead": 10}, kernel_times=lambda task, source: landscape.kernel_times(source)
    )
    tuned = {tag_of(trial.candidate.source) for trial in run(tmp_path, "auto", pool, time_limit=30).made_by("knobs:")}
    assert tuned == ({"ahead"} if is_crowded else {"ahead", "behind"})


@pytest.mark.parametrize(("rank", "seconds", "is_judged"), [(0, 28, True), (0, 32, False), (1, 28, False)])
def test_a_plans_best_seed_gets_half_the_time_limit_again(tmp_path, rank, seconds, is_judged):
    pool = slow_to_compile([("compiler", "behind", 0), ("recipe:a", "ahead", rank)], {"behind": 1, "ahead": seconds})
    assert bool(run(tmp_path, "auto", pool, time_limit=20).made_by("recipe:")) == is_judged


def test_a_bug_in_the_tuner_costs_only_the_tuning(tmp_path, monkeypatch):
    monkeypatch.setattr(Tuner, "credit", lambda *_: 1 / 0)
    outcome = tune(tmp_path, Landscape({"mm": 1.0}), [source_of(["mm"], tag) for tag in "ab"], seed_gap_s=30)
    assert len(outcome.trials) == 2 and outcome.record.status == "done"
    assert "ZeroDivisionError" in (tmp_path / "kopt.log").read_text()


def test_sweeps_do_not_wait_for_trials_that_cannot_be_bred(tmp_path, monkeypatch):
    start = KnobSearch.run

    def run_in_debt(search):  # as after the first tuning of several replies
        search._session.trials_owed = 9
        return start(search)

    monkeypatch.setattr(KnobSearch, "run", run_in_debt)
    assert len(tune(tmp_path, Landscape({"mm": 1.0}), [source_of(["mm"])], trials=5, time_limit=60).trials) == 5
