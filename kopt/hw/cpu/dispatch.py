"""Puts the backend into Triton. Beside a GPU, each launch goes to the device that holds its tensors."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import triton
from triton.runtime.autotuner import Autotuner
from triton.runtime.driver import DriverConfig
from triton.runtime.jit import JITFunction

from kopt.hw.cpu import shortcut
from kopt.hw.cpu.compiler import CpuBackend
from kopt.hw.cpu.driver import CpuDriver


class _Choice(threading.local):
    driver: Any = None  # for the launch that this thread is in


_choice = _Choice()


def is_fork() -> bool:
    """Whether the installed Triton brings a CPU backend of its own, as triton-cpu does."""
    backend = triton.backends.backends.get("cpu")
    return backend is not None and backend.driver is not CpuDriver


@functools.cache
def install() -> None:
    # PyTorch looks the backend up by this name.
    backend = triton.backends.backends.setdefault("cpu", triton.backends.Backend(CpuBackend, CpuDriver))
    if torch.cuda.device_count():  # unlike `is_available`, this leaves the process fit to fork
        _route_by_device(backend.driver())
    else:
        triton.runtime.driver.set_active(backend.driver())
    if not is_fork():
        shortcut.install()


def _route_by_device(cpu_driver: Any) -> None:
    usual = DriverConfig.active.fget
    DriverConfig.active = property(lambda config: _choice.driver or usual(config))

    def routed(run: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(run)
        def run_on_own_device(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            devices = set(_device_types((*args, *kwargs.values())))
            before = _choice.driver
            if devices:
                # The default, not the active driver: Inductor leaves the CPU's active after its own launches.
                _choice.driver = cpu_driver if devices == {"cpu"} else triton.runtime.driver.default
            try:
                return run(self, *args, **kwargs)
            finally:
                _choice.driver = before

        return run_on_own_device

    JITFunction.run = routed(JITFunction.run)
    Autotuner.run = routed(Autotuner.run)


def _device_types(arguments: Iterable[Any]) -> Iterator[str]:
    for argument in arguments:
        if isinstance(argument, torch.Tensor):
            yield "cpu" if argument.is_cpu else "gpu"
        elif isinstance(argument, tuple):
            yield from _device_types(argument)
        elif isinstance(base := getattr(argument, "base", None), torch.Tensor):  # a descriptor, or a reinterpretation
            yield from _device_types([base])
