"""The Python API."""

from kopt.api.counts import Stats, stats
from kopt.api.models import ModelResult, optimize_model
from kopt.api.modules import Result, optimize
from kopt.api.optimizer import TritonOptimizer
from kopt.api.saved import apply, load, remove

__all__ = [
    "ModelResult",
    "Result",
    "Stats",
    "TritonOptimizer",
    "apply",
    "load",
    "optimize",
    "optimize_model",
    "remove",
    "stats",
]
