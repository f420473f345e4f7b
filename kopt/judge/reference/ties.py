"""Near ties in `topk` and `argmax`, as in a mixture of experts' router: rounding may rightly choose either side."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from kopt.judge.reference.operations import named_arguments

aten = torch.ops.aten
CHOOSING_FUNCTIONS = ("topk", "argmax")
_CHOOSING = (aten.topk.default, aten.argmax.default)
# Times the mean rounding error of a score, which makes 4.5 standard deviations of a difference of two.
_NEAR = 8


class Scores(TorchDispatchMode):
    """Notes what each choice was made among, at the reference's own precision."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _CHOOSING:
            self.seen.append(args[0].clone())
        return func(*args, **(kwargs or {}))


class OtherSide(TorchDispatchMode):
    """In float64, takes the runner-up wherever it is as close as those scores were inexact."""

    def __init__(self, scores: list[Tensor]) -> None:
        super().__init__()
        self._scores = scores

    def __enter__(self) -> Any:
        self._rounded, self.ties = iter(self._scores), 0
        return super().__enter__()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in _CHOOSING:
            return result
        scores, rounded, named = args[0], next(self._rounded, None), named_arguments(func, args, kwargs)
        count, dim = named.get("k", 1), named["dim"]
        comparable = rounded is not None and rounded.shape == scores.shape and scores.is_floating_point()
        if not comparable or dim is None or not scores.numel() or not scores.dim() or not 0 < count < scores.size(dim):
            return result
        assert rounded is not None
        values, places = scores.topk(count + 1, dim, named.get("largest", True))
        noise = (rounded.gather(dim, places) - values).narrow(dim, count - 1, 2).abs().nan_to_num(0, 0, 0).mean()
        gap = values.narrow(dim, count - 1, 2).diff(dim=dim).abs()
        # Among equal scores argmax must take the first, while topk may take any.
        near = gap <= _NEAR * noise if "k" in named else (gap < _NEAR * noise) & (gap > 0)
        self.ties += int(near.sum())
        last = places.narrow(dim, count - 1, 1)
        if "k" not in named:
            return torch.where(near, places.narrow(dim, 1, 1), result.reshape(last.shape)).reshape(result.shape)
        last.copy_(torch.where(near, places.narrow(dim, count, 1), last))
        chosen = places.narrow(dim, 0, count).contiguous()
        return scores.gather(dim, chosen), chosen
