"""What a sweep finds: the times of a candidate's kernels under several settings. They guide, and are no trials."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class KernelTime:
    kernel: str  # empty for torch's own calls
    launcher: str  # the host function that it ran in, if that is one whose knobs choose what it launches
    time_ms: float  # over one call


Reading = tuple[tuple[KernelTime, ...], ...]  # of one source, at each point of the workload
