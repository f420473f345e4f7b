"""The arguments and results of a call, without their values."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class ValueSpec:
    """One leaf of a call's arguments or result: a tensor's layout, or a plain value's `repr`."""

    path: str  # "args[0]", "kwargs['mask']", "output[1]"
    dtype: str | None = None  # "float32"; None for what is not a tensor
    shape: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    value: str | None = None

    @property
    def is_contiguous(self) -> bool:
        axes = enumerate(zip(self.shape, self.stride, strict=False))
        return all(size <= 1 or step == math.prod(self.shape[axis + 1 :]) for axis, (size, step) in axes)
