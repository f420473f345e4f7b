"""Faster, verified Triton replacements for PyTorch modules and Triton operators."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kopt.api import Result, Stats, TritonOptimizer, optimize, stats
    from kopt.errors import InputError, KoptError, Stopped, UnfitTask

__all__ = ["InputError", "KoptError", "Result", "Stats", "Stopped", "TritonOptimizer", "UnfitTask", "optimize", "stats"]


def __getattr__(name: str) -> object:
    # Workers and exported files import this package too, and need none of these.
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("kopt")
    if name not in __all__:
        raise AttributeError(f"module 'kopt' has no attribute {name!r}")
    errors = importlib.import_module("kopt.errors")
    return getattr(errors if hasattr(errors, name) else importlib.import_module("kopt.api"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
