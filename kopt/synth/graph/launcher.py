"""Source code that a recipe adds to a candidate, and the graph node that stands for a call of it."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Layout:
        return cls(tuple(tensor.shape), tuple(tensor.stride()), tensor.dtype)

    @classmethod
    def dense(cls, shape: Sequence[int], dtype: torch.dtype, memory_format: Any = torch.contiguous_format) -> Layout:
        """What `torch.empty` gives for these arguments."""
        return cls.of(torch.empty(tuple(shape), dtype=dtype, device="meta", memory_format=memory_format))

    def empty(self, device: torch.device) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=device)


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
    expects: tuple[Layout, ...]  # of the tensor arguments, flattened
    returns: Layout | tuple[Layout, ...] | None
    mutates: tuple[int, ...]
    device: torch.device

    @property
    def __name__(self) -> str:
        return self.launcher.name

    def __call__(self, *args: Any) -> Any:
        if isinstance(self.returns, tuple):
            return tuple(layout.empty(self.device) for layout in self.returns)
        return self.returns.empty(self.device) if self.returns else None
