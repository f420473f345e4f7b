"""A small Gaussian process that ranks untried settings by their expected improvement."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

Point = Sequence[float]

_NOISES = (0.02, 0.1, 0.4)  # shares of the variance: from a quiet GPU to a busy CPU
_WORST = math.log(3)  # how much slower a bad setting is says little about where the good ones are
_erf = np.vectorize(math.erf)


def most_promising(
    known: Sequence[Point], costs: Sequence[float], pending: Sequence[Point], options: Sequence[Point]
) -> int:
    """The index of the best option. A failure's cost is infinite, and points in flight repel the choice."""
    logs = np.log(np.array(costs))
    logs = np.minimum(logs - logs.min(), _WORST)
    scale = max(float(logs.std()), 0.1)
    prior = float(logs.mean())
    taken = np.array([*known, *pending])
    among, between = _similarity(taken, taken), _similarity(np.array(options), taken)
    count = len(known)
    noise = _likeliest_noise(among[:count, :count], (logs - prior) / scale)

    among += noise * np.eye(len(taken))
    mean = prior + between[:, :count] @ np.linalg.solve(among[:count, :count], logs - prior)
    explained = np.linalg.solve(among, between.T)
    deviation = scale * np.sqrt(np.maximum(1 - (between * explained.T).sum(axis=1), 1e-9))

    z = -mean / deviation
    improvement = deviation * (z * (1 + _erf(z / math.sqrt(2))) / 2 + np.exp(-z * z / 2) / math.sqrt(2 * math.pi))
    return int(improvement.argmax())


def _likeliest_noise(similarity: np.ndarray, values: np.ndarray) -> float:
    def misfit(noise: float) -> float:
        covariance = similarity + noise * np.eye(len(values))
        size = values @ np.linalg.solve(covariance, values)
        return float(len(values) * math.log(size + 1e-9) + np.linalg.slogdet(covariance)[1])

    return min(_NOISES, key=misfit) if len(values) >= 10 else _NOISES[0]


def _similarity(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Half for each feature alone, which carries a lesson across the space, and half for all of them together."""
    gaps = np.abs(left[:, None, :] - right[None, :, :])
    return (_matern(1.5 * gaps).mean(axis=2) + _matern(np.sqrt((gaps * gaps).sum(axis=2)))) / 2


def _matern(distance: np.ndarray) -> np.ndarray:
    scaled = math.sqrt(5) * distance
    return (1 + scaled + scaled * scaled / 3) * np.exp(-scaled)
