"""The processor that a campaign tunes for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Device:
    kind: Literal["cpu", "cuda"]
    name: str  # the processor's model; a campaign resumes only on the same one
    index: int = 0  # among the visible GPUs
    arch: str = ""  # "sm_90", "avx512"
    units: int = 1  # multiprocessors of a GPU, threads of a CPU target
    memory_bytes: int = 0
    cache_bytes: int = 0  # the last level
    backend: str = ""  # "cuda", "kopt-cpu" or "triton-cpu"
    torch_version: str = ""
    triton_version: str = ""
