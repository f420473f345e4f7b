"""What a sweep finds: the times of a candidate's kernels under several settings. They guide, and are no trials."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Anatomy:
    """A kernel as it was compiled and launched."""

    programs: int
    warps: int
    registers: int  # of a thread
    spills: int
    shared_bytes: int
    tensor_bytes: int  # of its arguments, however much of them it touches
    outside_loops: dict[str, int]  # its PTX instructions, by kind
    in_loops: dict[str, int]


@dataclass(frozen=True)
class KernelTime:
    kernel: str  # empty for torch's own calls
    launcher: str  # the host function that it ran in, if the sweep follows that one
    time_ms: float  # over one call
    launches: int = 1
    operation: str = ""  # of a torch call
    anatomy: Anatomy | None = None  # at the workload's main point, and only in a sweep of one source


Reading = tuple[tuple[KernelTime, ...], ...]  # of one source, at each point of the workload
