"""Other values for masks and integers, of the same kind as those that the task gave. Each changes a tensor in place."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from kopt.judge.task.values import without_repeats
from kopt.judge.task.variation import is_continuous, noise, seeded

_MOST_TO_SHUFFLE = 2**24


def mask_values(tensor: Tensor) -> tuple[float, float] | None:
    """The value that keeps an element and the one that drops it, if the tensor may be a mask."""
    is_float8 = tensor.is_floating_point() and tensor.element_size() == 1
    if not tensor.numel() or tensor.is_complex() or is_float8 or is_continuous(tensor):
        return None
    values = without_repeats(tensor)
    first, low, high = (each.item() for each in (values[(0,) * values.dim()], values.min(), values.max()))
    if low == high:
        return (first, 1 - first) if first in (0, 1) else None
    is_additive = tensor.is_floating_point() and high == 0
    if ((low, high) != (0, 1) and not is_additive) or not bool(((values == low) | (values == high)).all()):
        return None
    return (high, low) if is_additive or first == high else (low, high)


def is_blank(tensor: Tensor) -> bool:
    """Floats that are all zero: an initial state, an empty cache, or an additive mask that hides nothing."""
    return tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel() > 0 and not bool(tensor.any())


def fill_(tensor: Tensor, seed: int) -> None:
    values = without_repeats(tensor)
    values.copy_(noise(values, seed))


def pad_(tensor: Tensor, seed: int, *, left: bool) -> None:
    """Each row keeps at least one element and drops one. Padded on the right, every other row has holes too."""
    if (meaning := mask_values(tensor)) is None:
        return
    values = without_repeats(tensor).squeeze()
    kept, dropped = (torch.tensor(each, dtype=tensor.dtype, device=tensor.device) for each in meaning)
    if values.dim() == 0:
        values.copy_(dropped)
        return
    length, draw = values.shape[-1], {"generator": seeded(tensor, seed), "device": tensor.device}
    rows = values.numel() // length
    places = torch.arange(length, device=tensor.device)
    lengths = torch.randint(1, length, (rows, 1), **draw)
    if left:
        lengths[0] = max(1, length // 4)  # whole blocks of it are masked
        keep = places >= length - lengths
    else:
        lengths[0] = max(1, length * 7 // 8)
        keep = places < lengths
        keep[::2, 1:] &= torch.rand(keep[::2, 1:].shape, **draw) < 0.75
        keep[0, 1] = False
    values.copy_(torch.where(keep, kept, dropped).view(values.shape))


def redraw_(tensor: Tensor, seed: int, low: int, high: int) -> None:
    """From `low` to `high`, both ends included. What was distinct stays so, and offsets keep their order and ends."""
    values = without_repeats(tensor)
    old, count = values.flatten().long(), values.numel()
    draw = {"generator": seeded(tensor, seed), "device": tensor.device}
    steps = old.diff()
    are_offsets = count > 2 and bool((steps >= 0).all() and (steps > 1).any())
    if are_offsets:
        low, high = int(old[0]), int(old[-1])
    if count > 1 and len(old.unique()) == count:
        if high - low > _MOST_TO_SHUFFLE:
            new = old[torch.randperm(count, **draw)]
        else:
            new = torch.cat(
                [old.new_tensor([low, high]), low + 1 + torch.randperm(high - low - 1, **draw)[: count - 2]]
            )
    else:
        new = torch.randint(low, high + 1, (count,), **draw)
        if count > 2:
            new[0], new[1] = low, high
    new = new[torch.randperm(count, **draw)]
    if are_offsets or (count > 2 and bool((steps <= 0).all() and (steps < 0).any())):
        new = new.sort(descending=not are_offsets).values
    values.copy_(new.view(values.shape))


def mark_(tensor: Tensor, seed: int, markers: Sequence[int]) -> None:
    """Put the markers into about a quarter of the places."""
    values = without_repeats(tensor)
    new = values.flatten().clone()
    order = torch.randperm(len(new), generator=seeded(tensor, seed), device=tensor.device)
    for number, marker in enumerate(markers):
        new[order[number : max(len(markers), len(new) // 4) : len(markers)]] = marker
    values.copy_(new.view(values.shape))


def set_(tensor: Tensor, value: int) -> None:
    without_repeats(tensor).fill_(value)
