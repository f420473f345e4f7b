"""Measures what a piece of work allocates on the device. Baselines and candidates go through this same code."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Allocated(NamedTuple):
    """Bytes, beyond what was allocated before."""

    peak: int
    kept: int  # once the work's result is gone


def allocated_by(work: Callable[[], Any], device: torch.device) -> Allocated:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return Allocated(torch.cuda.max_memory_allocated() - before, torch.cuda.memory_allocated() - before)
    # The host's allocator keeps no statistics, but tells a profiler of every block.
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        work()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    totals = [0, *itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]")]
    return Allocated(max(totals), totals[-1])


def held_by_graphs(device: torch.device) -> int:
    """A CUDA graph's intermediates count as free, though nothing else may use their memory."""
    if device.type != "cuda":
        return 0
    pooled = [segment for segment in torch.cuda.memory_snapshot() if tuple(segment["segment_pool_id"]) != (0, 0)]
    return sum(segment["total_size"] - segment["allocated_size"] for segment in pooled)
