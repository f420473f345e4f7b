"""Times calls. Baselines and candidates go through this same code, each in their own process.

A sample is the wall time of one call, from an idle device until the device is idle again. Before each, the inputs get
new values, and a GPU's cache is filled with something else.
"""

from __future__ import annotations

import ctypes
import gc
import operator
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kopt.judge.task.run_queue import Waits
from kopt.judge.task.step import staged
from kopt.judge.task.values import Arguments, Inputs, results_by_path, span
from kopt.judge.task.variation import is_continuous, overlaps

_OPENMP = ctypes.CDLL(torch._C.__file__)  # finds the runtime that torch itself is linked to
_REGION = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_THREADS_WATCHED = 8  # reading more would leave the others time to fall asleep before the call


@dataclass(frozen=True)
class Stir:
    """How one input changes between timed calls, so that no earlier result is of any use."""

    scale: bool
    roll_dim: int | None


class Sample(NamedTuple):
    ms: float
    waited_ms: float = 0.0  # how much of that a thread of the call spent waiting for its core


@dataclass(frozen=True)
class Round:
    calls: int
    stirs: tuple[Stir, ...]
    seed: int
    contiguous: tuple[str, ...]  # the paths of the results that the reference returns contiguous
    end_unstirred: bool = False  # the last call gets the case's own inputs, so that its result can be checked


def plan_stirs(tensors: Sequence[Tensor], *, roll: bool, scale: bool) -> tuple[Stir, ...]:
    continuous = [is_continuous(tensor) for tensor in tensors]
    stirs = []
    for index, tensor in enumerate(tensors):
        # Indices stay as they are, unless there is nothing else to change.
        rolls = roll and (continuous[index] or not any(continuous)) and not overlaps(tensor)
        dim = next((dim for dim, size in enumerate(tensor.shape) if size > 1), None) if rolls else None
        stirs.append(Stir(scale and continuous[index], dim))
    return tuple(stirs)


def stir(base: Sequence[Tensor], work: Sequence[Tensor], stirs: Sequence[Stir], seed: int | None) -> None:
    """Fill `work` from `base`: rolled and scaled, or as it is with no seed."""
    for source, target, how in zip(base, work, stirs, strict=True):
        pairs = [(span(source), span(target))]
        if seed is not None and how.roll_dim is not None:
            size = source.shape[how.roll_dim]
            shift = 1 + seed % (size - 1)
            head, tail = source.split([shift, size - shift], how.roll_dim)
            pairs = list(zip((tail, head), target.split([size - shift, shift], how.roll_dim), strict=True))
        for old, new in pairs:
            if seed is not None and how.scale:
                torch.mul(old, 0.7 + 0.29 * (seed * 0.6180339887 % 1), out=new)
            else:
                new.copy_(old)


class Stopwatch:
    def __init__(self, device: torch.device, timing_cores: Sequence[int]) -> None:
        self._cores = timing_cores
        # Bound now, before any candidate is imported.
        self._clock = time.perf_counter_ns
        self._wait: Callable[[], Any] = torch._C._cuda_synchronize if device.type == "cuda" else lambda: None
        self._ballast = None
        if device.type == "cuda":
            self._ballast = torch.ones(torch.cuda.get_device_properties(device).L2_cache_size // 2, device=device)

    def run(
        self,
        call: Callable[..., Any],
        base: Inputs,
        work: Inputs,
        plan: Round,
        reset: Callable[[], None] | None = None,
        check: Callable[[Arguments], Callable[[Any], None]] | None = None,
    ) -> list[Sample]:
        """`check` sees the arguments of an unstirred last call, and returns what then receives its result."""
        clock, wait, samples = self._clock, self._wait, []
        usual_cores = os.sched_getaffinity(0)
        waits = Waits(self._pin(lambda index: [self._cores[index]])[:_THREADS_WATCHED])
        gc.disable()
        try:
            for number in range(1, plan.calls + 1):
                checked = plan.end_unstirred and number == plan.calls
                stir(base.tensors, work.tensors, plan.stirs, None if checked else plan.seed + number)
                if reset is not None:
                    reset()
                args, kwargs = work.arguments()
                on_result = check((args, kwargs)) if checked and check is not None else None
                if self._ballast is not None:
                    self._ballast.sum()  # reading leaves no dirty lines for the timed call to write back
                with staged(call, args, kwargs) as (timed, finish):
                    before = waits.read_ms()
                    wait()
                    start = clock()
                    result = timed()
                    wait()
                    ms = (clock() - start) / 1e6
                    waited_ms = max(map(operator.sub, waits.read_ms(), before), default=0.0)
                result = finish(result)
                samples.append(Sample(ms + self._layout_ms(result, plan.contiguous), min(waited_ms, ms)))
                if on_result is not None:
                    on_result(result)
                del result
        finally:
            gc.enable()
            waits.close()
            self._pin(lambda _: usual_cores)
        return samples

    def empty_launch_ms(self) -> float:
        """Some microseconds, unless the GPU takes turns with another program."""
        assert self._ballast is not None
        element = self._ballast[:1]
        for _ in range(2):  # the first pays for the switch from a runner's context
            start = self._clock()
            element.fill_(1)
            self._wait()
        return (self._clock() - start) / 1e6

    def _layout_ms(self, result: Any, contiguous: Sequence[str]) -> float:
        """Handing back another layout than the reference's leaves work to the caller, which counts."""
        leaves = results_by_path(result)
        wanted = [leaf for leaf in map(leaves.get, contiguous) if isinstance(leaf, Tensor) and not leaf.is_contiguous()]
        if not wanted:
            return 0.0
        start = self._clock()
        for tensor in wanted:
            tensor.contiguous()
        self._wait()
        return (self._clock() - start) / 1e6

    @contextmanager
    def keeping_close(self, runner: int) -> Iterator[None]:
        """Keep this process and a runner on the timing cores between turns too, where they wake at once."""
        usual_cores = {}
        for process in (0, runner):
            with suppress(OSError):  # the runner may have crashed
                usual_cores[process] = os.sched_getaffinity(process)
                os.sched_setaffinity(process, self._cores)
        try:
            yield
        finally:
            for process, cores in usual_cores.items():
                with suppress(OSError):
                    os.sched_setaffinity(process, cores)

    def _pin(self, cores_of: Callable[[int], Collection[int]]) -> list[int]:
        """Two OpenMP threads that the scheduler leaves on one core wait a time slice for each other. Returns them."""
        threads = {0: threading.get_native_id()}

        def pin_myself(_: Any) -> None:
            number = _OPENMP.omp_get_thread_num()
            threads[number] = threading.get_native_id()
            os.sched_setaffinity(0, cores_of(number))

        os.sched_setaffinity(0, cores_of(0))
        if len(self._cores) > 1 and hasattr(_OPENMP, "GOMP_parallel"):
            # Only inside a parallel region can the team's threads be told from the process's others.
            _OPENMP.GOMP_parallel(_REGION(pin_myself), None, len(self._cores), 0)
        return list(threads.values())
