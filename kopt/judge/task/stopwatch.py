"""Times calls. Baselines and candidates go through this same code, each in their own process.

A sample is the wall time of one call, from an idle device until the device is idle again. Before each, the inputs get
new values, and a GPU's cache is filled with something else.
"""

from __future__ import annotations

import ctypes
import gc
import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kopt.judge.task.values import Inputs, result_leaves, span
from kopt.judge.task.variation import is_continuous, overlaps

_OPENMP = ctypes.CDLL(torch._C.__file__)  # finds the runtime that torch itself is linked to
_REGION = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@dataclass(frozen=True)
class Stir:
    """How one input changes between timed calls, so that no earlier result is of any use."""

    continuous: bool
    scale: bool
    roll_dim: int | None
    overwritten: bool  # the reference writes to it


@dataclass(frozen=True)
class Round:
    calls: int
    stirs: tuple[Stir, ...]
    seed: int
    contiguous: tuple[bool, ...]  # for each result tensor, whether the reference's is
    end_unstirred: bool = False  # the last call gets the case's own inputs, so that its result can be checked


def plan_stirs(tensors: Sequence[Tensor], overwritten: Collection[int], *, roll: bool, scale: bool) -> tuple[Stir, ...]:
    continuous = [is_continuous(tensor) for tensor in tensors]
    stirs = []
    for index, tensor in enumerate(tensors):
        # Indices stay as they are, unless there is nothing else to change.
        rolls = roll and (continuous[index] or not any(continuous)) and not overlaps(tensor)
        dim = next((dim for dim, size in enumerate(tensor.shape) if size > 1), None) if rolls else None
        stirs.append(Stir(continuous[index], scale and continuous[index], dim, index in overwritten))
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
        on_last: Callable[[Any], None] | None = None,
    ) -> list[float]:
        """The calls' times in milliseconds. `on_last` receives the result of an unstirred last call."""
        clock, wait, times = self._clock, self._wait, []
        usual_cores = os.sched_getaffinity(0)
        self._pin(lambda index: [self._cores[index]])
        gc.disable()
        try:
            for number in range(1, plan.calls + 1):
                checked = plan.end_unstirred and number == plan.calls
                stir(base.tensors, work.tensors, plan.stirs, None if checked else plan.seed + number)
                if reset is not None:
                    reset()
                args, kwargs = work.arguments()
                if self._ballast is not None:
                    self._ballast.sum()  # reading leaves no dirty lines for the timed call to write back
                wait()
                start = clock()
                result = call(*args, **kwargs)
                _pay_for_layout(result, plan.contiguous)
                wait()
                times.append((clock() - start) / 1e6)
                if checked and on_last is not None:
                    on_last(result)
                del result
        finally:
            gc.enable()
            self._pin(lambda _: usual_cores)
        return times

    @contextmanager
    def keeping_close(self, runner: int) -> Iterator[None]:
        """Keep this process and a runner on the timing cores between turns too, where they wake at once."""
        usual_cores = os.sched_getaffinity(0)

        def move(cores: Collection[int]) -> None:
            for process in (0, runner):
                with suppress(OSError):  # the runner may have crashed
                    os.sched_setaffinity(process, cores)

        move(self._cores)
        try:
            yield
        finally:
            move(usual_cores)

    def _pin(self, cores_of: Callable[[int], Collection[int]]) -> None:
        """Two OpenMP threads that the scheduler leaves on one core wait a time slice for each other."""
        os.sched_setaffinity(0, cores_of(0))
        if len(self._cores) > 1 and hasattr(_OPENMP, "GOMP_parallel"):
            # Only inside a parallel region can the team's threads be told from the process's others.
            pin_myself = _REGION(lambda _: os.sched_setaffinity(0, cores_of(_OPENMP.omp_get_thread_num())))
            _OPENMP.GOMP_parallel(pin_myself, None, len(self._cores), 0)


def _pay_for_layout(result: Any, contiguous: Sequence[bool]) -> None:
    """Handing back another layout than the reference's leaves work to the caller, which counts."""
    tensors = (
        (result,) if type(result) is Tensor else (leaf for _, leaf in result_leaves(result) if isinstance(leaf, Tensor))
    )
    for tensor, wanted in zip(tensors, contiguous, strict=False):
        if wanted:
            tensor.contiguous()
