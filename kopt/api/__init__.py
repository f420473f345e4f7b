"""The Python API."""

from kopt.api.modules import Result, optimize
from kopt.api.optimizer import TritonOptimizer

__all__ = ["Result", "TritonOptimizer", "optimize"]
