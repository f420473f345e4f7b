"""Describes a task without judging anything: its memory, and the device's ceilings."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kopt.errors import InputError
from kopt.hw import cpu
from kopt.hw.worker.messages import Footprint
from kopt.judge.reference.coverage import SIZES_FOR_LEADERS
from kopt.judge.reference.extras import KEEP_VARIED_BELOW
from kopt.judge.reference.oracle import LARGE_BYTES
from kopt.judge.reference.risks import Overran, processor_limit
from kopt.judge.task import tasks
from kopt.judge.task.state import carried_state
from kopt.judge.task.values import size_of, synchronize
from kopt.records import Device, Task

_SURVEY_SECONDS = 1.5
_LOOP_SECONDS = 5.0  # for a loop in which no tensor is made
_VARIED_CASES = 6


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


class _LargestTensor(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.size = self.total = 0
        self._deadline = time.monotonic() + _SURVEY_SECONDS

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if time.monotonic() > self._deadline:
            raise TimeoutError  # a long loop over time steps, whose tensors have all been seen
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.size = max([self.size, *map(_size_within, tree_leaves(result))])
            self.total += _size_within(result)
        return result


def _size_within(value: Any) -> int:
    return size_of([leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)])


def footprint(task: Task) -> Footprint:
    """An estimate from a run on tensors that have shapes but no memory."""
    try:
        loaded = tasks.load(task, torch.device("meta"))
        model, inputs = loaded.reference(), loaded.examples.without_values()
        points = len(loaded.workload.points)
    except InputError:  # if the task is really at fault, the real run will say so
        return Footprint()
    given, weights = size_of(inputs.tensors), size_of(list(carried_state(model).values()))
    returned, largest = given, _LargestTensor()
    if task.kind == "module":
        with suppress(Exception, Overran), processor_limit(_LOOP_SECONDS), largest:
            args, kwargs = inputs.arguments()
            returned = _size_within(model(*args, **kwargs))
    working = 3 * max(largest.size, returned)
    if task.backward:  # every intermediate may be saved, also in float64, and gradients are results
        given, returned, working = (
            given + returned,
            returned + given + 2 * weights,
            working + 2 * largest.total + 4 * weights,
        )
    large = given + returned > 2 * LARGE_BYTES
    case = returned + (given if given < 2**28 else 0)
    # Other sizes are mostly smaller than the main point's, and their cases are counted at half.
    cases = (3 if large else 5) + (points > 1) * (points + SIZES_FOR_LEADERS) // 2
    cases += _VARIED_CASES * (given + returned < KEEP_VARIED_BELOW)
    return Footprint(
        resident=cases * case + weights + min(weights, 2**29),
        preparing=min(4 * given + 2 * weights + 2 * working, 3 * given + 2 * weights + working + 8 * LARGE_BYTES),
        judging=4 * given + 3 * weights + 2 * working + (1 if large else 4) * returned,
        weights=weights,
    )


def ceilings(device: torch.device, tolerance: float, half_inputs: bool) -> tuple[float, float]:
    """Floating-point operations and bytes a second, measured on a large matmul and a large copy."""
    on_gpu = device.type == "cuda"
    side = 4096 if on_gpu else 768
    matrix = torch.randn(side, side, device=device, dtype=torch.bfloat16 if on_gpu else torch.float32)
    flops = 2 * side**3 / _fastest(device, lambda: matrix @ matrix)
    if on_gpu and not half_inputs:
        flops /= 2 if tolerance > 1e-4 else 3  # TF32 runs at half that rate; split precision takes three matmuls
    source = torch.ones(2**26 if on_gpu else 2**24, device=device)
    target = torch.empty_like(source)
    return flops, 2 * size_of([source]) / _fastest(device, lambda: target.copy_(source))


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
