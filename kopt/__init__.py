"""Faster, verified Triton replacements for PyTorch modules and Triton operators."""

import importlib
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kopt.api import (
        ModelResult,
        Result,
        Stats,
        TritonOptimizer,
        apply,
        load,
        optimize,
        optimize_model,
        remove,
        stats,
    )
    from kopt.errors import FellBack, InputError, KoptError, Stopped, UnfitTask

__all__ = [
    "FellBack",
    "InputError",
    "KoptError",
    "ModelResult",
    "Result",
    "Stats",
    "Stopped",
    "TritonOptimizer",
    "UnfitTask",
    "apply",
    "load",
    "optimize",
    "optimize_model",
    "remove",
    "stats",
]


def _register_backend(once: str) -> None:
    """Only if that module is loaded: the command line never imports torch, nor an exported file Dynamo."""
    if once in sys.modules:
        importlib.import_module("kopt.backend.registry").register()


def __getattr__(name: str) -> object:
    # Workers and exported files import this package too, and need none of these.
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("kopt")
    if name not in __all__:
        raise AttributeError(f"module 'kopt' has no attribute {name!r}")
    _register_backend(once="torch")
    errors = importlib.import_module("kopt.errors")
    return getattr(errors if hasattr(errors, name) else importlib.import_module("kopt.api"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_register_backend(once="torch._dynamo.eval_frame")
