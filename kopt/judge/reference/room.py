"""Decides what the referee keeps on the device, by the share of its memory that each thing would take."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn

WIDE_BYTES, ANSWER_BYTES = 8, 4  # of an element
_HEAVY = 1 / 4
_ANSWERS_AT_HAND, _SPARE_ANSWERS = 1 / 16, 1 / 64  # of one case
_WIDE_GRADIENTS = 1 / 8
_SAVED = 1 / 2  # with all else that the referee holds
_MUCH_CACHED = 2**32


def is_heavy(weights_bytes: int, memory_bytes: int) -> bool:
    return 0 < _HEAVY * memory_bytes < weights_bytes


def has_much_cached() -> bool:
    """No other process can use what this one keeps in its allocator."""
    return torch.cuda.is_initialized() and torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > _MUCH_CACHED


@dataclass
class StepRoom:
    """For a training step, whose answers are as many as its weights. With no `memory_bytes`, everything fits."""

    trained: dict[str, int]  # the elements of each weight
    memory_bytes: int
    is_short: bool = False  # whether float64 lacks the room for all weights and gradients at once

    @classmethod
    def of(cls, model: nn.Module, memory_bytes: int) -> StepRoom:
        room = cls({name: each.numel() for name, each in model.named_parameters() if each.requires_grad}, memory_bytes)
        room.is_short = room._exceeds(sum(each.numel() for each in model.parameters()) * WIDE_BYTES, _WIDE_GRADIENTS)
        return room

    @property
    def parks_all(self) -> bool:
        """Whether answers go to the host as they are made."""
        return self._exceeds(sum(self.trained.values()) * ANSWER_BYTES, _ANSWERS_AT_HAND)

    @property
    def parks_spares(self) -> bool:
        """Whether those do that are kept for later, but for the timed case's."""
        return self._exceeds(sum(self.trained.values()) * ANSWER_BYTES, _SPARE_ANSWERS)

    @property
    def saved_bytes(self) -> int:
        return int(_SAVED * self.memory_bytes)

    def wide_bytes(self, saved_bytes: int) -> int:
        """The weights of a step in float64, their gradients, those that are added to these, and what it saves."""
        if self.is_short:
            return min(saved_bytes, self.saved_bytes) + int(2 * _WIDE_GRADIENTS * self.memory_bytes)
        return saved_bytes + 3 * WIDE_BYTES * sum(self.trained.values())

    def groups(self) -> list[list[str]]:
        """The weights whose gradients are made together."""
        groups: list[list[str]] = [[]]
        size = 0
        for name, elements in self.trained.items():
            if groups[-1] and self._exceeds(size + elements * WIDE_BYTES, _WIDE_GRADIENTS):
                groups.append([])
                size = 0
            groups[-1].append(name)
            size += elements * WIDE_BYTES
        return groups

    @contextmanager
    def cleared(self) -> Iterator[None]:
        """The blocks that one precision has left in the allocator seldom fit the other."""
        if self.parks_spares:
            torch.cuda.empty_cache()
        yield
        if self.parks_spares:
            torch.cuda.empty_cache()

    def _exceeds(self, size: int, share: float) -> bool:
        return 0 < share * self.memory_bytes < size
