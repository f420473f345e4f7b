"""Fresh, signed, rescaled and shifted floats, and perturbed weights."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from kopt.judge.task.values import copy_of, extent, sample, span


def is_continuous(tensor: Tensor) -> bool:
    """False for what may be indices, labels or a mask, even when it is stored as floats."""
    if not tensor.is_floating_point() or tensor.numel() == 0 or tensor.element_size() == 1:
        return False
    values = sample(tensor)
    return bool(((values != values.round()) & values.isfinite()).any())


def is_integral(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() and not tensor.is_complex() and tensor.dtype != torch.bool


def overlaps(tensor: Tensor) -> bool:
    return tensor.numel() > extent(tensor.shape, tensor.stride())


def seeded(tensor: Tensor, seed: int) -> torch.Generator:
    return torch.Generator(tensor.device).manual_seed(seed)


def noise(memory: Tensor, seed: int) -> Tensor:
    """Uniform in [-1, 1)."""
    return torch.empty_like(memory).uniform_(-1, 1, generator=seeded(memory, seed))


def rescale_(tensors: Sequence[Tensor], seed: int, scale: float, signed: Collection[int]) -> None:
    """Scale the continuous tensors, and flip signs at random in those of them that `signed` lists."""
    for index, tensor in enumerate(tensors):
        if is_continuous(tensor):
            for number, memory in enumerate(span(tensor).split(2**26)):
                memory.mul_(scale)
                if index in signed:
                    memory.copysign_(noise(memory, seed + 1000 * index + number))


def scale_(tensor: Tensor, scale: float) -> None:
    span(tensor).mul_(scale)


def shift_(tensor: Tensor, deviations: float) -> None:
    values = sample(tensor).float().nan_to_num(0, 0, 0)
    spread = float(values.std()) if len(values) > 1 else 0.0
    span(tensor).add_(deviations * (spread or float(values.abs().max())))


def nudged(tensor: Tensor, seed: int, sign: int, least_step: float) -> Tensor:
    """A copy in which each element has moved up or down by a unit or two in its last place; `sign` mirrors that."""
    copy, step = copy_of(tensor), max(torch.finfo(tensor.dtype).eps, least_step)
    for number, memory in enumerate(span(copy).split(2**26)):
        memory.addcmul_(memory, noise(memory, seed + number).sign_(), value=sign * step)
    return copy


def draw_like(tensors: Sequence[Tensor], seed: int) -> list[Tensor]:
    """New values for inputs that are always the same, keeping their range, their zeros, and any indices and masks."""
    fresh = [copy_of(tensor) for tensor in tensors]
    floats = [tensor for tensor in fresh if tensor.is_floating_point() and tensor.numel() and tensor.element_size() > 1]
    integers = [tensor for tensor in fresh if tensor.numel() > 1 and not any(tensor is each for each in floats)]
    # Zeros are more often a buffer for the result than something that it depends on.
    shuffles = not any(bool(tensor.any()) for tensor in floats) and not (floats and all(map(_is_sorted, integers)))
    for index, tensor in enumerate([tensor for tensor in floats if is_continuous(tensor)] or floats):
        memory = span(tensor)
        low, high = memory.min(), memory.max()
        if low == high:
            memory.add_(noise(memory, seed + index) * (0.5 * low.abs() if low else 1.0))
        else:
            memory.mul_(1 + 0.5 * noise(memory, seed + index))
            if low.isfinite() and high.isfinite():
                memory.clamp_(low, high)
    if shuffles:
        unsorted = [tensor for tensor in integers if not _is_sorted(tensor)]  # offsets and lengths must stay valid
        for index, memory in enumerate(map(span, unsorted or integers)):
            order = torch.randperm(memory.numel(), generator=seeded(memory, seed + index), device=memory.device)
            memory.copy_(memory[order])
    return fresh


def _is_sorted(tensor: Tensor) -> bool:
    return is_integral(tensor) and tensor.dim() == 1 and bool((tensor.long().diff() >= 0).all())


def perturbation(
    names: Sequence[str], parameters: Collection[str], seed: int, boldly: bool
) -> Callable[[str, Tensor], Tensor]:
    """Makes other weights of the same size. Bold ones also move zeros off zero, and turn some unit gains negative."""
    seeds = {name: seed + 2 * index for index, name in enumerate(names)}

    def perturbed(name: str, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point() or tensor.numel() == 0 or tensor.element_size() == 1:
            return tensor
        values = sample(tensor)
        uniform = bool((values == values[0]).all())
        if name not in parameters and not uniform and not is_continuous(tensor):
            return tensor  # a mask or a table
        jitter = noise(tensor, seeds[name]).mul_(0.25)
        if boldly and uniform and values[0] == 0:
            return jitter.add_(tensor)
        value = jitter.add_(1).mul_(tensor)
        if boldly and uniform and name in parameters and value.numel() > 1:
            value.copy_(torch.where(noise(value, seeds[name] + 1) < -0.6, -value, value))
        return value

    return perturbed
