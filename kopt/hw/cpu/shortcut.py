"""Launches a kernel again without most of `JITFunction.run`.

That method does work for GPUs on every call, such as testing each pointer's alignment. A CPU kernel has usually just
emptied the caches, which makes the interpreter several times slower, so there it costs tens of microseconds. A launch
that looks like an earlier one goes straight to that one's compiled kernel; any other takes Triton's way.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from triton.runtime.jit import JITFunction

_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})
_CONSTANTS = frozenset({int, float, bool, str, type(None), tl.dtype, JITFunction})

# Takes the kernel's own parameters, so that Python binds the arguments. Its other names avoid theirs by a prefix.
_BINDER = """
def bind({parameters}, **_kopt_options):
    return ({key}, *_kopt_options.items()), ({names},)
"""
_RUN_TIME_KEY = "({0}.dtype if _kopt_type({0}) in _kopt_tensors and {0}.is_cpu else _kopt_kind({0}))"
_CONSTANT_KEY = "({0} if _kopt_type({0}) is _kopt_int else _kopt_constant({0}))"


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


def _make_binder(function: Any) -> Callable[..., Any]:
    namespace = {"type": type, "int": int, "tensors": _TENSORS, "kind": _kind, "constant": _constant}
    parameters, key = [], []
    for parameter in function.params:
        name = parameter.name
        namespace[f"default_{name}"] = parameter.default
        parameters.append(name if parameter.default is inspect.Parameter.empty else f"{name}=_kopt_default_{name}")
        key.append((_CONSTANT_KEY if parameter.is_constexpr else _RUN_TIME_KEY).format(name))
    scope: dict[str, Any] = {f"_kopt_{name}": value for name, value in namespace.items()}
    text = _BINDER.format(parameters=", ".join(parameters), key=", ".join(key), names=", ".join(function.arg_names))
    exec(text, scope)
    return scope["bind"]


def shorten(run: Callable[..., Any], cpu_driver: type) -> Callable[..., Any]:
    """Wraps `JITFunction.run`."""
    settings, drivers = triton.knobs.runtime, triton.runtime.driver

    @functools.wraps(run)
    def run_again(self: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if warmup or type(drivers.active) is not cpu_driver or _is_watched(self, settings) or not self.params:
            return run(self, *args, grid=grid, warmup=warmup, **kwargs)
        compiled, notes = self.device_caches["cpu"][:2]
        # Kept among Triton's own notes on the kernel, so that both are cleared together.
        bind, known = notes.get(__name__) or notes.setdefault(__name__, (_make_binder(self), {}))
        try:
            key, values = bind(*args, **kwargs)
            kernel = compiled.get(known.get(key))
        except (_Unusual, TypeError):
            return run(self, *args, grid=grid, warmup=False, **kwargs)
        if kernel is None or (self.used_global_vals and _globals_changed(self)):
            kernel = run(self, *args, grid=grid, warmup=False, **kwargs)
            known[key] = next((name for name, candidate in list(compiled.items()) if candidate is kernel), None)
            return kernel
        if callable(grid):
            grid = grid(dict(zip(self.arg_names, values, strict=True)))
        x, y, z = (*grid, 1, 1)[:3]
        kernel.run(x, y, z, 0, kernel.function, (), None, None, None, *values)
        return kernel

    return run_again


def _is_watched(function: Any, settings: Any) -> bool:
    on_enter, on_exit = settings.launch_enter_hook, settings.launch_exit_hook
    return bool(
        function.pre_run_hooks
        or settings.debug
        or getattr(on_enter, "calls", on_enter)
        or getattr(on_exit, "calls", on_exit)
    )


def _globals_changed(function: Any) -> bool:
    return any(scope.get(name, _Unusual) != value for (name, _), (value, scope) in function.used_global_vals.items())
