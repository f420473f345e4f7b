"""Turns dropout off, on the reference and on candidates alike."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_FUNCTIONS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")


class FunctionalDropout:
    """Replaces the functional forms for the rest of the process, and notes whether any would have dropped."""

    installed = False
    was_active = False
    is_on = False

    @classmethod
    def turn_off(cls) -> None:
        if cls.installed:
            return
        cls.installed = True
        for name in _FUNCTIONS:
            setattr(functional, name, _identity(getattr(functional, name), active_by_default="alpha" not in name))
        torch.dropout = _identity(torch.dropout, active_by_default=True)
        functional.scaled_dot_product_attention = _without_dropout(functional.scaled_dot_product_attention)


@contextmanager
def turned_on(seed: int | None) -> Iterator[None]:
    """The functions drop again, with torch's generators at this seed. With None, they stay off."""
    if seed is not None:
        torch.manual_seed(seed)
    FunctionalDropout.is_on = seed is not None
    try:
        yield
    finally:
        FunctionalDropout.is_on = False


def _note(active: bool) -> None:
    if active and not torch.compiler.is_compiling():
        FunctionalDropout.was_active = True


def _identity(original: Callable[..., Tensor], *, active_by_default: bool) -> Callable[..., Tensor]:
    def dropout(input: Tensor, p: float = 0.5, training: bool = active_by_default, *more: Any, **named: Any) -> Tensor:
        training = named.pop("train", training)
        _note(p > 0 and training)
        return original(input, p, training, *more, **named) if FunctionalDropout.is_on else input

    return dropout


def _without_dropout(attention: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(attention, assigned=("__name__", "__doc__"))
    def plain(
        query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0.0, *more: Any, **named: Any
    ) -> Tensor:
        _note(dropout_p > 0)
        return attention(query, key, value, attn_mask, dropout_p if FunctionalDropout.is_on else 0.0, *more, **named)

    return plain


def turn_off_modules(model: nn.Module) -> bool:
    """Returns whether any of them would have dropped in the mode that it is in."""
    was_active = False
    for module in model.modules():
        if isinstance(module, nn.modules.dropout._DropoutNd):
            was_active |= module.training and module.p > 0
            module.p = 0.0
        elif isinstance(module, nn.RNNBase | nn.MultiheadAttention):
            was_active |= module.training and module.dropout > 0
            module.dropout = 0.0
    return was_active
