"""Describes the device, and measures its ceilings."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import triton

from kopt.hw import cpu
from kopt.judge.task.values import size_of, synchronize
from kopt.records import Device


def describe(device: Device) -> Device:
    device = replace(device, torch_version=str(torch.__version__), triton_version=triton.__version__)
    if device.kind == "cpu":
        backend, isa, _ = cpu.describe()
        return replace(device, backend=backend, arch=isa, cache_bytes=_cpu_cache_bytes())
    gpu = torch.cuda.get_device_properties(0)
    return replace(
        device,
        backend="cuda",
        arch=f"sm_{gpu.major}{gpu.minor}",
        units=gpu.multi_processor_count,
        memory_bytes=gpu.total_memory,
        cache_bytes=gpu.L2_cache_size,
    )


def _cpu_cache_bytes() -> int:
    sizes = [path.read_text().strip() for path in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")]
    return max((int(size[:-1]) * 1024 for size in sizes if size.endswith("K")), default=0)


def ceilings(device: torch.device, tolerance: float, half_inputs: bool) -> Callable[[], tuple[float, float]]:
    """What measures floating-point operations and bytes a second, on a large matmul and a large copy.

    Only that needs the device alone. Allocating, and loading the kernels, take far longer.
    """
    on_gpu = device.type == "cuda"
    side = 4096 if on_gpu else 768
    matrix = torch.randn(side, side, device=device, dtype=torch.bfloat16 if on_gpu else torch.float32)
    product = matrix @ matrix
    source = torch.ones(2**26 if on_gpu else 2**24, device=device)
    target = source.clone()

    def measure() -> tuple[float, float]:
        flops = 2 * side**3 / _fastest(device, lambda: torch.mm(matrix, matrix, out=product))
        if on_gpu and not half_inputs:
            flops /= 2 if tolerance > 1e-4 else 3  # TF32 runs at half that rate; split precision takes three matmuls
        return flops, 2 * size_of([source]) / _fastest(device, lambda: target.copy_(source))

    return measure


def _fastest(device: torch.device, work: Callable[[], Any]) -> float:
    repeats = 8 if device.type == "cuda" else 1
    times = []
    for _ in range(3):
        synchronize(device)
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        synchronize(device)
        times.append((time.perf_counter() - start) / repeats)
    return min(times)
