"""Mends a test's call whose tensors are too short for the sizes and indices that come with them.

On a GPU such a test passes, as long as it does not look at the result. With longer tensors the same launches stay
inside them, and the call can be judged like any other.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kopt.judge.candidate.launches import Watch, Watcher
from kopt.judge.reference.oracle import Oracle
from kopt.judge.task.values import Inputs, extent, size_of

_FACTORS = (2, 4, 16, 64, 256)
_MOST_BYTES = 2**28


@dataclass
class _Muted(Watch):
    """Notes each launch's grid and numbers, and runs none."""

    seen: list[list[Any]] = field(default_factory=list)

    def launch(self, kernel: Any, launcher: Callable[..., Any], args: Sequence[Any]) -> None:
        self.seen.append([kernel.hash, *(each for each in args if isinstance(each, int | float))])


def lengthened(oracle: Oracle, inputs: Inputs, fault_of: Callable[[Inputs], object]) -> Inputs | None:
    """Only tensors that need it are longer. None if no length helps, as when a mask is missing."""
    groups = _free_groups(oracle, inputs)
    for factor in _FACTORS if groups else ():
        if factor * size_of([inputs.tensors[index] for index in set().union(*groups)]) > _MOST_BYTES:
            break
        if not fault_of(_repeated(inputs, groups, factor)):
            for group in list(groups):
                others = [each for each in groups if each != group]
                if others and not fault_of(_repeated(inputs, others, factor)):
                    groups = others
            return _repeated(inputs, groups, factor)
    return None


def _free_groups(oracle: Oracle, inputs: Inputs) -> list[frozenset[int]]:
    """The tensors whose length changes no launch. Those of one shape go together where the launcher insists."""
    watcher = Watcher()

    def launches(groups: list[frozenset[int]]) -> list[list[Any]] | None:
        with suppress(Exception), watcher.watching(muted := _Muted(set())):
            oracle.run(_repeated(inputs, groups, 2), oracle.weights)
            return muted.seen
        return None

    usual, groups = launches([]), list[frozenset[int]]()
    shapes = {i: each.shape for i, each in enumerate(inputs.tensors) if each.dim() and each.numel()}
    for index, shape in shapes.items() if usual else ():
        choices = (frozenset([index]), frozenset(other for other in shapes if shapes[other] == shape))
        if not any(index in group for group in groups):
            groups += next(([group] for group in choices if launches([group]) == usual), [])
    return groups


def _repeated(inputs: Inputs, groups: Collection[frozenset[int]], factor: int) -> Inputs:
    chosen = set().union(*groups)
    return inputs.holding([_longer(t, factor) if index in chosen else t for index, t in enumerate(inputs.tensors)])


def _longer(tensor: Tensor, factor: int) -> Tensor:
    """Its values again and again, along the axis that is outermost in memory."""
    shape, stride = list(tensor.shape), list(tensor.stride())
    axis = stride.index(max(stride))
    shape[axis] *= factor
    memory = tensor.new_zeros(extent(shape, stride))
    places = torch.arange(len(memory), device=tensor.device).as_strided(shape, stride)
    memory[places] = torch.cat([tensor] * factor, axis)  # by index, since an expanded view cannot be written to
    return memory.as_strided(shape, stride)
