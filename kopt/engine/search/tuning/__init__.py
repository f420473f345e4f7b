"""Chooses knob values so that few measurements go far.

A `Portfolio` picks the structure, its `Tuner` picks the kernels, and each kernel's `Unit` picks a setting.
Sweeps time those settings, and trials judge the best of them together.
"""

from kopt.engine.search.tuning.portfolio import Portfolio
from kopt.engine.search.tuning.tuner import Tuner, is_too_large

__all__ = ["Portfolio", "Tuner", "is_too_large"]
