"""Sums up timing samples: medians, whether other work disturbed them, and confidence intervals for speed-ups."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy

from kopt.judge.task.stopwatch import Sample

CANDIDATE = "candidate"
TF32 = "tf32"  # eager with TF32 on. It is timed and shown, but is less exact, and so is no baseline
# Waking a thread takes less than this, and losing the core to another program takes more.
_HARMLESS_WAIT_MS, _HARMLESS_WAIT_SHARE = 0.25, 0.03
_ENOUGH_CLEAN_TURNS = 5
# An empty launch takes a tenth of this on an idle GPU, and a time slice where another program works on it.
_SHARED_GPU_MS = 0.15
_RESAMPLES = 1000
# The same code times this differently in two processes, however many samples there are.
_BIAS_SHARE, _BIAS_MS = 0.015, 0.0005
# An interval whose ends are further apart than this says too little to be a measurement.
_WIDEST_INTERVAL = 1.3


@dataclass
class Timings:
    turns: dict[str, list[list[Sample]]] = field(default_factory=dict)  # by side, then by round
    cut_short: bool = False
    on_gpu: bool = False
    empty_launches_ms: list[float] = field(default_factory=list)  # one after each round of an audit

    def had_the_device(self) -> bool:
        """Another program's turns on a GPU are so regular that they leave the samples close together."""
        return statistics.median(self.empty_launches_ms or [0.0]) < _SHARED_GPU_MS

    def is_clean(self, side: str) -> bool:
        """Whether enough of its calls had their cores to themselves."""
        return len(self._clean_turns(side)) >= min(_ENOUGH_CLEAN_TURNS, len(self.turns[side]) / 2)

    def _clean_turns(self, side: str) -> list[list[float]]:
        turns = [[sample.ms for sample in turn if is_harmless(sample)] for turn in self.turns[side]]
        return [turn for turn in turns if turn]

    def _usable_turns(self, side: str) -> list[list[float]]:
        if self.is_clean(side):
            return self._clean_turns(side)
        # Only an estimate: the other work also emptied the caches, and one late thread holds up the rest.
        # A GPU works on while its thread waits, so there no call counts as shorter than the shortest that was seen.
        least = min(sample.ms for turn in self.turns[side] for sample in turn) if self.on_gpu else 0.0
        return [[max(ms - waited_ms, ms / 100, least) for ms, waited_ms in turn] for turn in self.turns[side]]

    def samples(self, side: str) -> list[float]:
        return [ms for turn in self._usable_turns(side) for ms in turn]

    def median(self, side: str) -> float:
        return statistics.median(_without_outliers(self.samples(side)))

    def quietest(self, side: str) -> float:
        """The median of its best turn."""
        return min(map(statistics.median, self._usable_turns(side)))

    def spread(self, side: str) -> float:
        low, high = _quartiles(_without_outliers(self.samples(side)))
        return (high - low) / self.median(side)

    def strongest(self, among: Sequence[str] | None = None) -> str:
        return min(among or [side for side in self.turns if side not in (CANDIDATE, TF32)], key=self.median)

    def log_speedups(self, rival: str, seed: int = 0) -> numpy.ndarray:
        """The bootstrap over rounds. Calls within a turn share their luck, and so do the turns of a round."""
        picks = numpy.random.default_rng(seed).random((_RESAMPLES, max(map(len, self.turns.values()))))
        resampled = []
        for side in (rival, CANDIDATE):
            medians = numpy.array([statistics.median(turn) for turn in self._usable_turns(side)])
            resampled.append(numpy.median(medians[(picks[:, : len(medians)] * len(medians)).astype(int)], axis=1))
        logs = numpy.log(resampled[0] / resampled[1])
        return logs - numpy.median(logs) + math.log(self.median(rival) / self.median(CANDIDATE))


def is_measured(points: Sequence[Timings], weights: Sequence[float]) -> bool:
    """Whether the candidate and its strongest rivals had their cores and device, and the interval is narrow."""
    low, high = interval(points, weights)
    are_clean = all(each.is_clean(CANDIDATE) and each.is_clean(each.strongest()) for each in points)
    return are_clean and all(map(Timings.had_the_device, points)) and high < _WIDEST_INTERVAL * low


def interval(
    points: Sequence[Timings], weights: Sequence[float], among: Sequence[str] | None = None
) -> tuple[float, float]:
    """95%, of the geometric mean of the candidate's speed-ups over each point's strongest baseline."""
    logs = [each.log_speedups(each.strongest(among), seed) for seed, each in enumerate(points)]
    low, high = numpy.quantile(numpy.average(logs, axis=0, weights=weights), [0.025, 0.975])
    bias = numpy.average([_BIAS_SHARE + _BIAS_MS / each.median(CANDIDATE) for each in points], weights=weights)
    return math.exp(low - bias), math.exp(high + bias)


def is_harmless(sample: Sample) -> bool:
    return sample.waited_ms <= max(_HARMLESS_WAIT_MS, _HARMLESS_WAIT_SHARE * sample.ms)


def _without_outliers(samples: Sequence[float]) -> list[float]:
    """Tukey's fences."""
    low, high = _quartiles(samples)
    margin = 1.5 * (high - low)
    return [sample for sample in samples if low - margin <= sample <= high + margin]


def _quartiles(samples: Sequence[float]) -> tuple[float, float]:
    if len(samples) < 2:
        return samples[0], samples[0]
    low, _, high = statistics.quantiles(samples, n=4, method="inclusive")
    return low, high
