"""Runs a module more exactly than it is written, or as loosely as `--precision` allows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from kopt.records import Precision

aten = torch.ops.aten

AUTOCAST_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_LARGE_ELEMENTS = 2**25


def loosen(precision: Precision) -> None:
    """For the rest of the process. Writing the older flags sets the newer too, so code that reads either works."""
    if precision != "reference":
        torch.backends.cuda.matmul.allow_tf32 = True
        torch.backends.cudnn.allow_tf32 = True


def widen(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return torch.complex128 if value.is_complex else torch.float64 if value.is_floating_point else value
    return value.to(widen(value.dtype)) if isinstance(value, Tensor) else value


def map_plain_tensors(model: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    for module in model.modules():
        vars(module).update({name: change(value) for name, value in vars(module).items() if isinstance(value, Tensor)})


def _is_large(matrix: Tensor) -> bool:
    """As a vocabulary's table is. Only the part of it that is being read is widened."""
    return matrix.numel() > _LARGE_ELEMENTS and matrix.dtype != widen(matrix.dtype)


class _EverythingWide(TorchDispatchMode):
    """Overrides the casts and the constants that a module spells out in narrower types."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten.view.dtype:
            raise NotImplementedError("it reads the bits of its values")
        if func is aten.t.default and _is_large(args[0]):
            return func(*args)
        if func is aten.embedding.default and _is_large(args[0]):
            return widen(func(*args, **(kwargs or {})))
        if func is aten.mm.default and _is_large(args[1]):
            rows, parts = widen(args[0]), args[1].chunk(-(-args[1].numel() // _LARGE_ELEMENTS), 1)
            return torch.cat([func(rows, widen(part)) for part in parts], 1)
        kept = 1 if func._schema.is_mutable else 0  # what is written in place cannot be replaced by a copy
        return func(*args[:kept], *tree_map(widen, args[kept:]), **tree_map(widen, kwargs or {}))


@contextmanager
def in_float64() -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _EverythingWide():
            yield
    finally:
        torch.set_default_dtype(before)


@contextmanager
def float32_arithmetic(precision: Literal["ieee", "tf32"]) -> Iterator[None]:
    """Through `fp32_precision` alone: reading `allow_tf32` raises once a task has used that."""
    libraries = (torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn)
    before = [library.fp32_precision for library in libraries]
    for library in libraries:
        library.fp32_precision = precision
    try:
        yield
    finally:
        for library, value in zip(libraries, before, strict=True):
            library.fp32_precision = value


@contextmanager
def deterministic_cudnn(is_on: bool) -> Iterator[None]:
    """`cudnn.flags` would read and reset the precision too."""
    before, torch.backends.cudnn.deterministic = torch.backends.cudnn.deterministic, is_on
    try:
        yield
    finally:
        torch.backends.cudnn.deterministic = before
