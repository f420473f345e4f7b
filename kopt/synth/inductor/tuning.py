"""Picks the block sizes of lifted kernels on a GPU, by timing each kernel alone on scratch buffers."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from kopt.synth.context import DeviceTurn
from kopt.synth.inductor import Lifted
from kopt.synth.inductor.blocks import distinct, neighbours
from kopt.synth.inductor.kernel import Kernel, Knobs

_SMALL_BYTES = 256 * 1024  # a kernel that moves less takes the time of a launch, whatever its blocks
_SMALL_MS = 0.005
_TURN_S = 0.3
_QUEUE_CYCLES = 150_000  # the device spins while the host queues a launch, so that its overhead is not timed
_MARGIN = 0.98  # a setting must win by this much to be taken


class Tuner:
    """Remembers its results, since the variants of a plan share most of their kernels."""

    def __init__(self, load: Callable[[str], dict[str, Any]], device_turn: DeviceTurn) -> None:
        self.load = load
        self.device_turn = device_turn
        self.tuned: dict[str, Kernel] = {}

    def tune(self, lifted: Lifted, suggestions_s: float, descent_s: float) -> None:
        """The budgets bound the time spent on compiling."""
        fresh = []
        for kernel in lifted.kernels:
            if known := self.tuned.get(kernel.body):
                kernel.knobs, kernel.presets, kernel.time_ms = known.knobs, known.presets, known.time_ms
            elif _bytes(kernel) > _SMALL_BYTES and kernel.kind != "split_scan":
                fresh.append(kernel)
        if fresh:
            search = _Search(lifted, fresh, self.load(lifted.draft.source()), self.device_turn)
            search.try_suggestions(suggestions_s)
            search.descend(descent_s)
            self.tuned |= {kernel.body: kernel for kernel in fresh}


class _Search:
    def __init__(
        self, lifted: Lifted, kernels: list[Kernel], namespace: dict[str, Any], device_turn: DeviceTurn
    ) -> None:
        self.program = lifted.draft.emitter.program
        self.device = lifted.draft.emitter.graph.device
        self.kernels = kernels
        self.namespace = namespace
        self.device_turn = device_turn
        self.times: dict[str, list[tuple[float, Knobs]]] = {kernel.name: [] for kernel in kernels}

    def try_suggestions(self, budget_s: float) -> None:
        """What Inductor's autotuner does, for the kernels that move the most bytes first."""
        ranked = sorted(self.kernels, key=lambda kernel: -_bytes(kernel) * kernel.launches)
        self._try([(kernel, [kernel.knobs, *kernel.presets]) for kernel in ranked], budget_s)

    def descend(self, budget_s: float) -> None:
        """Step to better neighbours, in the kernels that take the most time, until none is better."""
        deadline = time.monotonic() + budget_s
        while (left := deadline - time.monotonic()) > 0:
            total = sum(map(self._cost, self.kernels))
            hot = [kernel for kernel in self.kernels if self._cost(kernel) > 0.02 * total]
            work = []
            for kernel in sorted(hot, key=self._cost, reverse=True):
                tried = [knobs for _, knobs in self.times[kernel.name]]
                if untried := [knobs for knobs in neighbours(kernel) if knobs not in tried]:
                    work.append((kernel, [kernel.knobs, *untried]))
            if not work:
                return
            self._try(work, left)

    def _cost(self, kernel: Kernel) -> float:
        return (kernel.time_ms or 0.0) * kernel.launches

    def _try(self, work: list[tuple[Kernel, list[Knobs]]], budget_s: float) -> None:
        deadline = time.monotonic() + budget_s

        def compiles(kernel: Kernel, knobs: Knobs) -> bool:
            return time.monotonic() < deadline and self._compile(kernel, knobs)

        with ThreadPoolExecutor(min(4, len(os.sched_getaffinity(0)))) as pool:
            jobs = [
                (kernel, [(knobs, pool.submit(compiles, kernel, knobs)) for knobs in many]) for kernel, many in work
            ]
        pending = []
        for kernel, futures in jobs:
            self.times[kernel.name] += [(float("inf"), knobs) for knobs, future in futures if not future.result()]
            if futures[0][1].result():
                pending.append((kernel, [knobs for knobs, future in futures if future.result()]))
        while pending:
            with self.device_turn(), torch.cuda.device(self.device):
                turn_ends = time.monotonic() + _TURN_S
                while pending and time.monotonic() < turn_ends:
                    self._compare(*pending.pop())
                torch.cuda.empty_cache()

    def _compile(self, kernel: Kernel, knobs: Knobs) -> bool:
        dtypes = [dtype for _, dtype in kernel.buffers or []]
        try:
            with torch.cuda.device(self.device):
                function = self.namespace[kernel.name]
                function.warmup(
                    *dtypes, *kernel.symbols.values(), grid=(1,), **kernel.options, num_stages=1, **knobs
                )._init_handles()
        except Exception:  # too many registers or too much shared memory; the other settings still count
            return False
        return True

    def _compare(self, kernel: Kernel, settings: list[Knobs]) -> None:
        """The first setting is the current one."""
        buffers = [torch.empty(size, dtype=dtype, device=self.device) for size, dtype in kernel.buffers or []]
        for buffer in buffers:
            if buffer.is_floating_point() and buffer.element_size() > 1:
                buffer.uniform_(0.5, 1.0)
            else:
                buffer.zero_()  # a valid index
        repeats = 2 if _bytes(kernel) > 2**30 else 5
        events = [[self._launch(kernel, knobs, buffers) for knobs in settings] for _ in range(repeats)]
        torch.cuda.synchronize()
        times = [min(start.elapsed_time(end) for start, end in column) for column in zip(*events, strict=True)]
        self.times[kernel.name] += zip(times, settings, strict=True)
        if min(times) < _MARGIN * times[0]:
            kernel.knobs = settings[times.index(min(times))]
        kernel.time_ms = min(times)
        ranked = sorted(self.times[kernel.name], key=lambda entry: entry[0])
        close = [knobs for ms, knobs in ranked if ms < 1.05 * ranked[0][0] and knobs != kernel.knobs]
        kernel.presets = distinct(close)[:2]

    def _launch(self, kernel: Kernel, knobs: Knobs, buffers: list[torch.Tensor]) -> tuple[Any, Any]:
        grid = eval(kernel.grid(self.program), self.namespace, {kernel.table: knobs, **kernel.symbols})
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(_QUEUE_CYCLES)
        start.record()
        self.namespace[kernel.name][grid](*buffers, *kernel.symbols.values(), **kernel.options, num_stages=1, **knobs)
        end.record()
        return start, end


def kernels_ms(lifted: Lifted) -> float | None:
    """The device time of the lifted kernels in one call; None unless all but the small ones were timed."""
    if any(
        kernel.time_ms is None and (kernel.buffers is None or _bytes(kernel) > _SMALL_BYTES)
        for kernel in lifted.kernels
    ):
        return None
    return sum((kernel.time_ms or _SMALL_MS) * kernel.launches for kernel in lifted.kernels)


def _bytes(kernel: Kernel) -> int:
    return sum(size * dtype.itemsize for size, dtype in kernel.buffers or [])
