"""What each kernel's settings do to a whole call, learnt from the trials that combined them.

A sweep times kernels one by one. In a call they overlap, and each leaves the cache to the next, so runners-up may do
better there. One trial is too noisy to tell, but a regression over them all is not.
"""

from __future__ import annotations

import math
import random
from collections import deque
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from kopt.engine.search.knobs import Values
from kopt.engine.search.tuning.unit import Unit
from kopt.records import Measurement

_TRIALS_KEPT = 128
_SWEEP_ERROR = 0.05  # of a kernel's time: how far its effect on the call may be from what a sweep says
_UNSWEPT_ERROR = 0.5
_USUAL_NOISE, _LEAST_NOISE = 0.01, 0.002
_TRIALS_TO_TELL_NOISE = 8


class Effects:
    def __init__(self) -> None:
        self._trials: deque[tuple[Values, float, bool]] = deque(maxlen=_TRIALS_KEPT)

    def observe(self, values: Values, measurement: Measurement) -> None:
        self._trials.append((values, math.log(measurement.latency_ms), measurement.provisional))

    def draws(
        self, options: Mapping[Unit, Sequence[Values]], latency_ms: float, rng: random.Random, boldness: Sequence[float]
    ) -> Iterator[dict[Unit, Values]]:
        """Thompson sampling: each is the best combination under one guess at the effects, so many deviations out."""
        rows = [[(unit, unit.within(values)) for unit in options] for values, _, _ in self._trials]
        offered = [(unit, setting) for unit, settings in options.items() for setting in settings]
        pairs = list(dict.fromkeys([*offered, *(pair for row in rows for pair in row)]))
        columns = {pair: column for column, pair in enumerate(pairs)}
        # The last two stand for the call's usual time, before and after the baselines are all there.
        design = np.zeros((len(rows), len(pairs) + 2))
        for place, (row, (_, _, is_provisional)) in enumerate(zip(rows, self._trials, strict=True)):
            design[place, [*map(columns.__getitem__, row), len(pairs) + is_provisional]] = 1
        priors = np.array([*(_prior(unit, setting, latency_ms) for unit, setting in pairs), (0, 1), (0, 1)])
        logs = np.array([log - math.log(latency_ms) for _, log, _ in self._trials])
        mean, spread = _posterior(design, logs, priors[:, 0], priors[:, 1])
        generator = np.random.default_rng(rng.getrandbits(64))
        for scale in boldness:
            guess = dict(zip(pairs, mean + scale * spread @ generator.standard_normal(len(mean)), strict=False))
            yield {unit: min(settings, key=lambda each: guess[unit, each]) for unit, settings in options.items()}


def _prior(unit: Unit, setting: Values, latency_ms: float) -> tuple[float, float]:
    """The mean and the deviation of its effect, as shares of the latency."""
    share = min(1.0, unit.cost / latency_ms)
    if setting not in unit.costs:
        return 0.0, _UNSWEPT_ERROR * share
    return math.log1p(share * (unit.costs[setting] / unit.cost - 1)), _SWEEP_ERROR * share + _LEAST_NOISE


def _posterior(
    design: np.ndarray, logs: np.ndarray, prior: np.ndarray, deviations: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The mean, and a square root of the covariance. A timing that was disturbed counts for little."""
    scaled, surprises = design * deviations, logs - design @ prior
    errors = np.abs(surprises - np.median(surprises)) if len(logs) else surprises
    for _ in range(4):
        noise = max(_LEAST_NOISE, 2 * float(np.median(errors))) if len(logs) >= _TRIALS_TO_TELL_NOISE else _USUAL_NOISE
        weights = 1 / (noise**2 + errors**2 / 2)
        precision = np.eye(len(prior)) + scaled.T @ (scaled * weights[:, None])
        mean = np.linalg.solve(precision, scaled.T @ (weights * surprises))
        errors = np.abs(surprises - scaled @ mean)
    return prior + deviations * mean, deviations[:, None] * np.linalg.inv(np.linalg.cholesky(precision)).T
