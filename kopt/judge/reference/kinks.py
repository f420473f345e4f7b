"""Kinks such as ReLU's: where an input is within rounding of one, a gradient may rightly come from either side.

One such element among millions moves a gradient by more than float32's tolerance, and the reference may have none.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from kopt.judge.task.values import sample, span

_KINKED = {
    *("relu", "leaky_relu", "_prelu_kernel", "threshold", "abs", "elu", "hardtanh", "hardsigmoid", "hardswish"),
    *("clamp", "clamp_min", "clamp_max", "maximum", "minimum", "max", "min", "amax", "amin", "softshrink"),
    *("max_pool2d_with_indices", "max_pool3d_with_indices", "adaptive_max_pool2d", "adaptive_max_pool3d"),
}
_NEAR = 8  # times the mean rounding error of the input


def _kinked_input(func: Any, args: Any) -> Tensor | None:
    is_kinked = func.overloadpacket.__name__.removesuffix("_") in _KINKED
    return args[0] if is_kinked and args[0].requires_grad and args[0].numel() else None


class KinkInputs(TorchDispatchMode):
    """Keeps a sample of each, at the reference's own precision."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (tensor := _kinked_input(func, args)) is not None:
            self.seen.append(sample(tensor.contiguous()).clone())
        return func(*args, **(kwargs or {}))


class Pushed(TorchDispatchMode):
    """In float64, moves each element up or down by as much as it may be off. Zeros are exact, and stay.

    Added up, the runs with either `sign` cross every near kink once, while their smooth effects cancel.
    """

    def __init__(self, rounded: Sequence[Tensor], sign: int) -> None:
        super().__init__()
        self._samples, self._sign = rounded, sign

    def __enter__(self) -> Any:
        self._rounded = enumerate(self._samples)
        return super().__enter__()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (tensor := _kinked_input(func, args)) is not None:
            seed, rounded = next(self._rounded, (0, None))
            exact = sample(tensor.contiguous())
            if rounded is not None and rounded.shape == exact.shape:
                step = self._sign * _NEAR * (rounded - exact).abs().nan_to_num(0, 0, 0).mean()
                memory, chance = span(tensor.data), torch.Generator(tensor.device).manual_seed(seed)
                is_up = torch.randint(2, memory.shape, generator=chance, device=tensor.device, dtype=torch.bool)
                memory.add_(torch.where(is_up, step, -step) * (memory != 0))  # the backward pass may read it too
        return func(*args, **(kwargs or {}))
