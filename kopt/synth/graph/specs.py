"""`TensorSpec`s of the tensors in a graph. They have no path, and their free sizes are `SymInt`s."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from kopt.judge.task.values import dtype_of
from kopt.records import TensorSpec
from kopt.synth.graph.sizes import Size

__all__ = ["TensorSpec", "allocate", "dense_spec", "dtype_of", "spec_of", "strided_spec"]


def strided_spec(shape: Sequence[Size], stride: Sequence[Size], dtype: torch.dtype) -> TensorSpec:
    return TensorSpec("", str(dtype).removeprefix("torch."), tuple(shape), tuple(stride))


def spec_of(tensor: torch.Tensor) -> TensorSpec:
    return strided_spec(tensor.shape, tensor.stride(), tensor.dtype)


def dense_spec(shape: Sequence[Size], dtype: torch.dtype, memory_format: Any = torch.contiguous_format) -> TensorSpec:
    """What `torch.empty` gives for these arguments."""
    return spec_of(torch.empty(tuple(shape), dtype=dtype, device="meta", memory_format=memory_format))


def allocate(spec: TensorSpec, device: torch.device) -> torch.Tensor:
    return torch.empty_strided(spec.shape, spec.stride, dtype=dtype_of(spec), device=device)
