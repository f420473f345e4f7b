"""A small Gaussian process that ranks untried settings by their expected improvement."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

Point = Sequence[float]

_NOISE = 0.03  # of a measurement's logarithm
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
    observed, wanted = np.array(known), np.array(options)
    noise = (_NOISE / scale) ** 2 + 0.01

    weights = np.linalg.solve(_similarity(observed, observed) + noise * np.eye(len(observed)), logs - prior)
    mean = prior + _similarity(wanted, observed) @ weights

    taken = np.array([*known, *pending])
    between = _similarity(wanted, taken)
    explained = np.linalg.solve(_similarity(taken, taken) + noise * np.eye(len(taken)), between.T)
    deviation = scale * np.sqrt(np.maximum(1 - (between * explained.T).sum(axis=1), 1e-9))

    z = -mean / deviation
    improvement = deviation * (z * (1 + _erf(z / math.sqrt(2))) / 2 + np.exp(-z * z / 2) / math.sqrt(2 * math.pi))
    return int(improvement.argmax())


def _similarity(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Half for each feature alone, which carries a lesson across the space, and half for all of them together."""
    gaps = np.abs(left[:, None, :] - right[None, :, :])
    return (_matern(1.5 * gaps).mean(axis=2) + _matern(np.sqrt((gaps * gaps).sum(axis=2)))) / 2


def _matern(distance: np.ndarray) -> np.ndarray:
    scaled = math.sqrt(5) * distance
    return (1 + scaled + scaled * scaled / 3) * np.exp(-scaled)
