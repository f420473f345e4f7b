"""Over a range of shapes, each part goes to the trial or the baseline that is fastest there."""

import itertools
import random
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from kopt.engine.campaign.variants import MOST_VARIANTS, choose_parts
from kopt.engine.pools.simulated import SimulatedWorkers
from kopt.records import Failure, Measurement, Reason, Trial, Variant
from kopt.records.trial import PointTiming
from kopt.records.workload import Point, Range, Region, Workload, geometric_mean
from kopt.store import Part
from kopt.store.bundles import load_bundles
from tests.engine.fakes import Given, campaign, kernel, stated_latency
from tests.export.samples import ROWS

TIMES = {0.5: (2.0, 0.5, 0.1), 0.6: (2.0, 0.3, 0.4), 1.3: (4.0, 4.0, 0.2)}  # at 4, 64 and 4096 rows, by a kernel's mark
SMALL = Region((Range("n", 4, 10),), "eager")


def timing(times, workload=ROWS, **fields):
    points = [
        PointTiming(point.sizes, (), ms, {"eager": 1.0}) for point, ms in zip(workload.points, times, strict=True)
    ]
    mean = geometric_mean(times, [1] * len(times))
    return Measurement(mean, baselines_ms={"eager": 1.0}, points=tuple(points), **fields)


class RangedWorkers(SimulatedWorkers):
    def __init__(self, refuses_variants=False):
        super().__init__(judge=lambda task, source: timing(TIMES[stated_latency(task, source)]))
        self.audited = []
        self.refuses_variants = refuses_variants

    @asynccontextmanager
    async def open(self, task, **options):
        async with super().open(task, **options) as evaluator:
            evaluator.info, evaluator.audit = replace(evaluator.info, workload=ROWS), self.audit_file
            yield evaluator

    async def audit_file(self, source, ceded, is_baseline, final):
        marks = [mark for mark in TIMES if f" = {mark}\n" in source]
        self.audited.append((marks, ceded))
        if self.refuses_variants and len(marks) > 1:
            return Failure(Reason.WRONG_VALUES, "They clash.")
        times = [min(1.0 if ceded else 9.0, *each) for each in zip(*(TIMES[mark] for mark in marks), strict=True)]
        return timing(times, ceded=ceded, losing=() if ceded else (SMALL,))


def finish(out, marks, pool):
    async def strategy(study):
        for mark in marks:
            await study.attempt(f"given/{mark}", Given(kernel(mark)))

    return campaign(out, strategy, pool=pool).tasks[0].winner


def test_the_assembled_file_is_audited_and_its_figures_are_reported(tmp_path):
    pool = RangedWorkers()
    winner = finish(tmp_path, [0.5, 0.6], pool)
    assert pool.audited == [([0.5], ()), ([0.5, 0.6], ()), ([0.5, 0.6], (SMALL,))]
    assert winner.parts == (Part(SMALL.bounds, baseline="eager"), Part((Range("n", 17, 512),), 2), Part(trial=1))
    assert [point.latency_ms for point in winner.audit.points] == [1.0, 0.3, 0.1]
    (bundle,) = load_bundles(tmp_path / "double/bundle").values()
    assert [stated_latency(None, bundle.variant_at({"n": n}).source or "") for n in (10, 11, 64, 513)] == [
        None,
        0.5,
        0.6,
        0.5,
    ]
    assert "n = 64: 300 us, 3.33x eager" in (tmp_path / "double/best_operator.py").read_text()

    again = RangedWorkers()
    assert (finish(tmp_path, [], again), again.audited) == (winner, [])


def test_variants_that_fail_together_leave_the_lead_with_the_baseline(tmp_path):
    winner = finish(tmp_path, [0.5, 0.6], RangedWorkers(refuses_variants=True))
    assert winner.parts == (Part(SMALL.bounds, baseline="eager"), Part(trial=1))


def test_a_kernel_that_loses_on_the_whole_keeps_the_part_that_it_wins(tmp_path):
    winner = finish(tmp_path, [1.3], RangedWorkers())
    assert (winner.trial, winner.speedup["strongest"]) == (1, pytest.approx(5 ** (1 / 3)))


@pytest.mark.parametrize("seed", range(20))
def test_parts_never_overlap_and_no_point_gets_slower(seed):
    rng = random.Random(seed)
    grid = [{"b": b, "n": n} for b, n in itertools.product(range(1, 5), range(1, 30))]
    workload = Workload((), (Range("b", 1, 4), Range("n", 1, 29)), tuple(map(Point, rng.sample(grid, 6))))
    trials = [
        Trial(number, "", "accepted", "", measurement=timing([rng.uniform(1, 3) for _ in range(6)], workload))
        for number in range(1, 9)
    ]
    parts = choose_parts(workload, trials[0], trials[1:])
    assert 1 < len({part.trial for part in parts}) <= MOST_VARIANTS
    assert all(sum(Variant(part.bounds).holds(sizes) for part in parts[:-1]) <= 1 for sizes in grid)
    for index, point in enumerate(workload.points):
        serving = next(part.trial for part in parts if Variant(part.bounds).holds(point.sizes))
        assert (
            trials[serving - 1].measurement.points[index].latency_ms <= trials[0].measurement.points[index].latency_ms
        )
