"""Fresh, signed and rescaled inputs, and perturbed weights."""

from __future__ import annotations

from collections.abc import Collection, Sequence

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


def _generator(tensor: Tensor, seed: int) -> torch.Generator:
    return torch.Generator(tensor.device).manual_seed(seed)


def _noise(memory: Tensor, seed: int) -> Tensor:
    """Uniform in [-1, 1)."""
    return torch.empty_like(memory).uniform_(-1, 1, generator=_generator(memory, seed))


def rescale_(tensors: Sequence[Tensor], seed: int, scale: float, signed: Collection[int]) -> None:
    """Scale the continuous tensors, and flip signs at random in those of them that `signed` lists."""
    for index, tensor in enumerate(tensors):
        if is_continuous(tensor):
            for number, memory in enumerate(span(tensor).split(2**26)):
                memory.mul_(scale)
                if index in signed:
                    memory.copysign_(_noise(memory, seed + 1000 * index + number))


def draw_like(tensors: Sequence[Tensor], seed: int) -> list[Tensor]:
    """New values for inputs that are always the same, keeping their range, their zeros, and any indices and masks."""
    fresh = [copy_of(tensor) for tensor in tensors]
    floats = [tensor for tensor in fresh if tensor.is_floating_point() and tensor.numel() and tensor.element_size() > 1]
    for index, tensor in enumerate([tensor for tensor in floats if is_continuous(tensor)] or floats):
        memory = span(tensor)
        low, high = memory.min(), memory.max()
        if low == high:
            memory.add_(_noise(memory, seed + index) * (0.5 * low.abs() if low else 1.0))
        else:
            memory.mul_(1 + 0.5 * _noise(memory, seed + index))
            if low.isfinite() and high.isfinite():
                memory.clamp_(low, high)
    if not floats:
        for index, memory in enumerate(map(span, fresh)):
            order = torch.randperm(memory.numel(), generator=_generator(memory, seed + index), device=memory.device)
            memory.copy_(memory[order])
    return fresh


def perturb(state: dict[str, Tensor], parameters: Collection[str], seed: int, *, boldly: bool) -> dict[str, Tensor]:
    """Other weights of the same size. Bold ones also move zeros off zero, and turn some unit gains negative."""
    perturbed = {}
    for index, (name, tensor) in enumerate(state.items()):
        perturbed[name] = value = tensor.clone()
        if not tensor.is_floating_point() or tensor.numel() == 0 or tensor.element_size() == 1:
            continue
        values = sample(tensor)
        uniform = bool((values == values[0]).all())
        if name not in parameters and not uniform and not is_continuous(tensor):
            continue  # a mask or a table
        noise = _noise(value, seed + 2 * index)
        value.mul_(1 + 0.25 * noise)
        if boldly and uniform and values[0] == 0:
            value.add_(0.25 * noise)
        elif boldly and uniform and name in parameters and value.numel() > 1:
            value.copy_(torch.where(_noise(value, seed + 2 * index + 1) < -0.6, -value, value))
    # Tied weights appear under several names, and must stay tied.
    first = {(tensor.data_ptr(), tensor.shape, tensor.stride()): name for name, tensor in reversed(state.items())}
    return {name: perturbed[first[tensor.data_ptr(), tensor.shape, tensor.stride()]] for name, tensor in state.items()}
