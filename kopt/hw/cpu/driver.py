"""The device, as Triton sees it: loads libraries, and times calls for `triton.autotune` and `triton.testing`."""

from __future__ import annotations

import ctypes
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from triton.backends.compiler import GPUTarget
from triton.backends.driver import DriverBase

from kopt.hw.cpu import compiler, launcher, toolchain

_NO_LIMIT = 1 << 30
_TUNING_SECONDS = 0.03  # for each configuration
_TUNING_CALLS = range(3, 200)


class _Utilities:
    def get_device_properties(self, device: Any) -> dict[str, int]:
        return {"max_shared_mem": _NO_LIMIT, "multiprocessor_count": launcher.thread_count(), "warpSize": 1}

    def load_binary(self, name: str, library: bytes, shared: int, device: Any) -> tuple[Any, Any, int, int, int]:
        """Returns the module, its entry point, registers, spills and the most threads a program may have."""
        module = ctypes.CDLL(compiler.library_path(library))
        return module, module.kopt_launch, 0, 0, _NO_LIMIT

    def unload_module(self, module: Any) -> None:
        """Libraries stay mapped: they are small, and kernels with the same C share one."""


class _Event:
    def __init__(self, enable_timing: bool = True) -> None:
        self._time = 0.0

    def record(self) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end: _Event) -> float:
        return (end._time - self._time) * 1e3


class _DeviceInterface:
    """What `triton.testing.do_bench` uses of `torch.cuda`."""

    Event = _Event

    def synchronize(self) -> None:
        """Launches return when they are done."""


def _benchmark(call: Callable[[], object], quantiles: Sequence[float] | None = None, **_: Any) -> Any:
    call()
    times: list[float] = []
    while len(times) < _TUNING_CALLS.start or (len(times) in _TUNING_CALLS and sum(times) < _TUNING_SECONDS * 1e3):
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1e3)
    times.sort()
    return [times[round(q * (len(times) - 1))] for q in quantiles] if quantiles else statistics.median(times)


class CpuDriver(DriverBase):
    utils = _Utilities()
    launcher_cls = staticmethod(launcher.make_launcher)

    @classmethod
    def is_active(cls) -> bool:
        return False  # Triton refuses to choose between two active drivers, so this one is only ever set

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cpu", toolchain.isa(), 1)

    def get_current_device(self) -> str:
        return "cpu"  # keys each kernel's cache, where 0 would be the first GPU

    def set_current_device(self, device: Any) -> None:
        """There is only one."""

    def get_current_stream(self, device: Any = None) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def map_python_to_cpp_type(self, kind: str) -> str:
        if kind.startswith("*"):
            return "void*"
        return "double" if kind.startswith(("f", "bf")) else "uint64_t" if kind.startswith("u") else "int64_t"

    def get_benchmarker(self) -> Callable[..., Any]:
        return _benchmark

    def get_device_interface(self) -> _DeviceInterface:
        return _DeviceInterface()

    def get_empty_cache_for_benchmark(self) -> None:
        return None

    def clear_cache(self, cache: None) -> None:
        """Timings on the CPU are taken with warm caches."""
