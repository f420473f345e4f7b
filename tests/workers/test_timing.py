import itertools
import random

import pytest

from kopt.judge.reference import timing
from kopt.judge.reference.samples import CANDIDATE, Timings, interval, is_measured
from kopt.judge.reference.timing import Effort, take_turns
from kopt.judge.task.stopwatch import Round, Sample

PLAN, EFFORT = Round(1, (), 0, ()), Effort(6, 6, 10.0, 100.0)


class Scripted:
    """A side on a clock of the test's own, which takes one time and reports another."""

    now_ms = 0.0

    def __init__(self, log, name, takes_ms, reports_ms=None):
        self.log, self.name, self.takes_ms, self.reports_ms = log, name, takes_ms, reports_ms or takes_ms

    def run(self, plan):
        self.log.append(self.name)
        Scripted.now_ms += plan.calls * (self.takes_ms + 0.1)
        return [Sample(self.reports_ms)] * plan.calls


@pytest.fixture
def log(monkeypatch):
    monkeypatch.setattr(timing, "time", type("Clock", (), {"perf_counter": lambda: Scripted.now_ms / 1e3}))
    return []


def sides(log, *candidate):
    return {CANDIDATE: Scripted(log, "c", *candidate), "eager": Scripted(log, "e", 4.0)}


def test_sides_alternate_and_take_turns_going_first(log):
    timings = take_turns(sides(log, 3.0), PLAN, EFFORT)
    assert "".join(log) == "ce" + "ceec" * 3
    assert (timings.median(CANDIDATE), timings.median("eager"), timings.cut_short) == (3.0, 4.0, False)


def test_time_that_is_not_reported_is_charged(log):
    assert take_turns(sides(log, 8.0, 0.5), PLAN, EFFORT).median(CANDIDATE) == pytest.approx(8.0, rel=0.05)


def test_a_clear_loser_stops_early_but_has_a_timed_call_checked(log):
    checks = []
    timings = take_turns(sides(log, 8.0), PLAN, EFFORT, check_last=lambda: checks.append(1), give_up_above=1.0)
    assert timings.cut_short and checks == [1] and log.count("c") <= 3


def test_outliers_do_not_reach_the_spread():
    timings = Timings({"side": [list(map(Sample, [1.0, 1.01, 0.99, 1.0, 1.02, 0.98, 50.0]))]})
    assert timings.median("side") == 1.0 and timings.spread("side") < 0.03


def test_a_few_late_wake_ups_are_not_charged(log):
    both = sides(log, 8.0)
    run = both[CANDIDATE].run

    def late_at_first(plan):
        Scripted.now_ms += 6.0 * (log.count("c") < 5)
        return run(plan)

    both[CANDIDATE].run = late_at_first
    assert take_turns(both, PLAN, EFFORT, give_up_above=1.0).median(CANDIDATE) == 8.0


def test_a_baseline_that_is_slower_than_usual_gets_more_rounds(log):
    effort = Effort(3, 3, 4.0, 1.0, spare_rounds=4)
    assert len(take_turns(sides(log, 3.0), PLAN, effort, known_ms={"eager": 4.0}).samples("eager")) == 3
    assert len(take_turns(sides(log, 3.0), PLAN, effort, known_ms={"eager": 2.0}).samples("eager")) == 7


@pytest.mark.parametrize(("best_ratio", "rounds"), [(0.8, 9), (0.7, 3)])
def test_on_a_cpu_only_a_leader_gets_more_rounds(log, best_ratio, rounds):
    effort = Effort(3, 3, 4.0, 1.0, spare_rounds=6, spares_for_losers=False)
    timings = take_turns(sides(log, 3.0), PLAN, effort, give_up_above=best_ratio, known_ms={"eager": 2.0})
    assert len(timings.samples("eager")) == rounds


def noisy(chance, ms, noise=0.1, rounds=12):
    """Calls within a turn share their luck, as they do on a real machine."""
    return [[Sample(ms * chance.lognormvariate(0, noise))] * 5 for _ in range(rounds)]


def test_the_interval_holds_the_true_speed_up_nine_times_in_ten_or_more():
    chance = random.Random(0)
    runs = [Timings({CANDIDATE: noisy(chance, 1.0), "eager": noisy(chance, 1.5)}) for _ in range(100)]
    intervals = [interval([each], [1.0]) for each in runs]
    assert sum(low <= 1.5 <= high for low, high in intervals) >= 90
    assert all(low > 1 for low, _ in intervals)


def test_equal_code_with_a_steady_edge_of_one_percent_is_a_tie():
    chance = random.Random(0)
    low, high = interval([Timings({CANDIDATE: noisy(chance, 1.0, 0), "eager": noisy(chance, 1.01, 0)})], [1.0])
    assert low < 1 < high


@pytest.mark.parametrize(("crowded_turns", "measured"), [(8, True), (99, False)])
def test_a_crowded_core_means_more_rounds_and_never_a_flattering_figure(log, crowded_turns, measured):
    both = sides(log, 2.0)
    run = both["eager"].run

    def crowded(plan):
        samples = run(plan)
        waited_ms = 6.0 * (log.count("e") <= crowded_turns)
        Scripted.now_ms += waited_ms * plan.calls
        return [Sample(ms + waited_ms, waited_ms) for ms, _ in samples]

    both["eager"].run = crowded
    timings = take_turns(both, PLAN, Effort(7, 7, 4.0, 1.0, patience=2))
    assert len(timings.turns["eager"]) == (14 if measured else 21)
    assert (timings.median("eager"), is_measured([timings], [1.0])) == (4.0, measured)


def test_a_wait_during_which_the_gpu_worked_is_not_taken_off():
    turns = {"graph": [[Sample(2.5, 1.6)], [Sample(3.5, 2.9)], [Sample(2.4, 1.5)]]}
    assert (Timings(turns).median("graph"), Timings(turns, on_gpu=True).median("graph")) == pytest.approx((0.9, 2.4))


def test_a_short_call_outlasts_a_spell_of_noise_without_the_baselines_far_behind(log):
    three = sides(log, 0.03) | {"graph": Scripted(log, "g", 0.2)}
    run = three[CANDIDATE].run
    three[CANDIDATE].run = lambda plan: [
        Sample(ms * (1 + log.count("c") % 2 * (log.count("c") < 200))) for ms, _ in run(plan)
    ]
    timings = take_turns(three, PLAN, timing.AUDIT["cuda"])
    assert is_measured([timings], [1.0])
    assert (timings.median(CANDIDATE), len(timings.turns["eager"])) == (0.03, 24)
    assert len(timings.turns["graph"]) == len(timings.turns[CANDIDATE]) > 200


@pytest.mark.parametrize(
    ("launches_ms", "counts"), [([0.01], True), ([0.01, 2.0, 0.01], True), ([2.0, 0.01, 0.4], False)]
)
def test_steady_samples_do_not_count_while_another_program_has_the_gpu(log, launches_ms, counts):
    timings = take_turns(sides(log, 3.0), PLAN, EFFORT, empty_launch=itertools.cycle(launches_ms).__next__)
    assert is_measured([timings], [1.0]) == counts
