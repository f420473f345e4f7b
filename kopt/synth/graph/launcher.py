"""Source code that a recipe adds to a candidate, and the graph node that stands for a call of it."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from typing import Any

import torch

from kopt.synth.graph.specs import TensorSpec, allocate


@dataclass(frozen=True)
class Launcher:
    """A plain Python function, with its kernels and their `_KNOBS`. `torch`, `triton` and `tl` are imported for it.

    The top-level names of `source` are renamed for each distinct use (`fused`, `FUSED_KNOBS` become `fused_2`,
    `FUSED_2_KNOBS`), so that each is tuned by itself. Each text in `shared` appears once in a file.
    """

    name: str  # the function in `source` to call
    source: str
    shared: tuple[str, ...] = ()  # imports and helpers
    kernels: int = 0  # how many it launches
    sizes: tuple[str, ...] = ()  # the free symbols that the function takes, by keyword

    def __post_init__(self) -> None:
        ast.parse(self.source)  # a mistake in a template then counts against its recipe alone


@dataclass(frozen=True, eq=False)
class Launch:
    """A node's target. Calling it only allocates the results, which is all that shape inference needs."""

    launcher: Launcher
    expects: tuple[TensorSpec, ...]  # of the tensor arguments, flattened
    returns: TensorSpec | tuple[TensorSpec, ...] | None
    mutates: tuple[int, ...]
    device: torch.device

    @property
    def __name__(self) -> str:
        return self.launcher.name

    def __call__(self, *args: Any) -> Any:
        if isinstance(self.returns, tuple):
            return tuple(allocate(spec, self.device) for spec in self.returns)
        return allocate(self.returns, self.device) if self.returns else None
