"""The Python API."""

from kopt.api.counts import Stats, stats
from kopt.api.modules import Result, optimize
from kopt.api.optimizer import TritonOptimizer

__all__ = ["Result", "Stats", "TritonOptimizer", "optimize", "stats"]
