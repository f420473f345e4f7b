"""Launches a kernel again without `JITFunction.run`.

That method does work for GPUs on every call, such as testing each pointer's alignment. A CPU kernel has usually just
emptied the caches, which makes the interpreter several times slower, so there it costs tens of microseconds. A launch
that looks like an earlier one goes straight to that one's compiled kernel; any other takes Triton's way.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
import triton
import triton.language as tl
from triton.runtime.jit import JITFunction

_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})
_CONSTANTS = frozenset({int, float, bool, str, type(None), tl.dtype, JITFunction})

# It takes the kernel's own parameters, so that Python binds the arguments. A prefix keeps its other names apart.
_LAUNCH = """
def launch(_k_grid, /, {parameters}, **_k_options):
    try:
        _k_key = ({key}, *_k_options.items())
        _k_kernel = _k_compiled.get(_k_known.get(_k_key))
    except _k_unusual:
        _k_key = _k_kernel = None
    if _k_kernel is None or _k_needs_triton():
        return _k_through_triton(_k_key, _k_grid, ({names},), _k_options)
    if _k_callable(_k_grid):
        _k_grid = _k_grid({{{by_name}}})
    _k_grid = (*_k_grid, 1, 1)
    _k_kernel.run(_k_grid[0], _k_grid[1], _k_grid[2], 0, _k_kernel.function, (), None, None, None, {names})
    return _k_kernel
"""
_RUN_TIME_KEY = "({0}.dtype if _k_type({0}) in _k_tensors and {0}.is_cpu else _k_kind({0}))"
_CONSTANT_KEY = "({0} if _k_type({0}) is _k_int else _k_constant({0}))"


class _Unusual(Exception):
    """An argument that only Triton can classify."""


def _kind(value: Any) -> Any:
    """What decides how a run-time argument is compiled: its type and, for an integer, its width and whether it is 1."""
    kind = type(value)
    if kind is int and -(1 << 63) <= value < 1 << 63:
        return "one" if value == 1 else "i32" if -(1 << 31) <= value < 1 << 31 else "i64"
    if kind is float or kind is bool or value is None:
        return kind
    raise _Unusual


def _constant(value: Any) -> Any:
    if type(value) not in _CONSTANTS:
        raise _Unusual
    return type(value), value.hex() if type(value) is float else value  # 1.0 is not True, and -0.0 is not 0.0


class _Shortcut:
    def __init__(self, function: Any, compiled: dict[str, Any], plain_run: Any) -> None:
        self.function = function
        self.compiled = compiled  # Triton's own cache, by its own keys
        self.plain_run = plain_run
        self.known: dict[Any, str] = {}  # Triton's key for each of ours

    def needs_triton(self) -> bool:
        """Whether someone watches launches, or a global that was compiled in has changed."""
        function, settings = self.function, triton.knobs.runtime
        on_enter, on_exit = settings.launch_enter_hook, settings.launch_exit_hook
        if JITFunction.run is not self.plain_run or function.pre_run_hooks or settings.debug:
            return True
        if getattr(on_enter, "calls", on_enter) or getattr(on_exit, "calls", on_exit):
            return True
        for (name, _), (value, scope) in function.used_global_vals.items():
            if scope.get(name, _Unusual) != value:
                return True
        return False

    def through_triton(self, key: Any, grid: Any, values: tuple[Any, ...], options: dict[str, Any]) -> Any:
        kernel = self.function.run(*values, grid=grid, warmup=False, **options)
        if key is not None and not self.needs_triton():
            self.known.update((key, name) for name, known in list(self.compiled.items()) if known is kernel)
        return kernel

    def make_launch(self) -> Callable[..., Any] | None:
        kinds = {parameter.kind for parameter in self.function.signature.parameters.values()}
        if kinds != {inspect.Parameter.POSITIONAL_OR_KEYWORD}:
            return None
        helpers = {
            "type": type,
            "int": int,
            "callable": callable,
            "tensors": _TENSORS,
            "kind": _kind,
            "constant": _constant,
            "unusual": (_Unusual, TypeError),
            "compiled": self.compiled,
            "known": self.known,
            "needs_triton": self.needs_triton,
            "through_triton": self.through_triton,
        }
        parameters, key, names = [], [], self.function.arg_names
        for name, parameter in zip(names, self.function.params, strict=True):
            helpers[f"default_{name}"] = parameter.default
            parameters.append(name if parameter.default is inspect.Parameter.empty else f"{name}=_k_default_{name}")
            key.append((_CONSTANT_KEY if parameter.is_constexpr else _RUN_TIME_KEY).format(name))
        scope: dict[str, Any] = {f"_k_{name}": value for name, value in helpers.items()}
        text = _LAUNCH.format(
            parameters=", ".join(parameters),
            key=", ".join(key),
            names=", ".join(names),
            by_name=", ".join(f"{name!r}: {name}" for name in names),
        )
        exec(text, scope)
        scope["launch"].__qualname__ = self.function.__name__  # for Python's complaints about arguments
        return scope["launch"]


def install() -> None:
    """Takes over `kernel[grid]`, for kernels that have been compiled for the CPU."""
    plain_subscript, plain_run = JITFunction.__getitem__, JITFunction.run

    def subscript(function: Any, grid: Any) -> Any:
        caches = function.device_caches.get("cpu")
        if caches is None or grid is None:
            return plain_subscript(function, grid)
        # Kept among Triton's own notes on the kernel, so that both are cleared together.
        notes = caches[1]
        if __name__ not in notes:
            notes[__name__] = _Shortcut(function, caches[0], plain_run).make_launch()
        launch = notes[__name__]
        return MethodType(launch, grid) if launch else plain_subscript(function, grid)

    JITFunction.__getitem__ = subscript
