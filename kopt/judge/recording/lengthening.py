"""Mends a test's call whose tensors are too short for the sizes and indices that come with them.

On a GPU such a test passes, as long as it does not look at the result. With longer tensors the same launches stay
inside them, and the call can be judged like any other.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kopt.judge.candidate.launches import Watch, Watcher
from kopt.judge.reference.oracle import Oracle
from kopt.judge.task.values import Inputs, extent, size_of
from kopt.judge.task.variation import is_integral

_FACTORS = (2, 4, 16, 64, 256)
_MOST_BYTES = 2**28


class _Group(NamedTuple):
    """Tensors that grow together, by their places among the inputs."""

    members: frozenset[int]
    depth: int  # of the axis that grows: 0 is the outermost in memory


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
        if factor * size_of([inputs.tensors[index] for group in groups for index in group.members]) > _MOST_BYTES:
            break
        if not fault_of(_repeated(inputs, groups, factor)):
            for group in list(groups):
                others = [each for each in groups if each != group]
                if others and not fault_of(_repeated(inputs, others, factor)):
                    groups = others
            return _repeated(inputs, groups, factor)
    return None


def _free_groups(oracle: Oracle, inputs: Inputs) -> list[_Group]:
    """The tensors whose length changes no launch. Those of one shape go together where the launcher insists."""
    watcher = Watcher()

    def launches(call: Inputs) -> list[Any]:
        with suppress(Exception), watcher.watching(muted := _Muted(set())):
            oracle.run(call, oracle.weights)
            return muted.seen
        return []

    def is_free(group: _Group) -> bool:
        longer = _repeated(inputs, [group], 2)
        cut_back = [t.as_strided(old.shape, t.stride()) for t, old in zip(longer.tensors, inputs.tensors, strict=True)]
        return bool(seen := launches(longer)) and seen == launches(inputs.holding(cut_back))

    groups = list[_Group]()
    shapes = {i: each.shape for i, each in enumerate(inputs.tensors) if each.dim() and each.numel()}
    depths = (0, 1) if any(map(is_integral, inputs.tensors)) else (0,)  # indices may also lead along a row
    for index, shape in shapes.items():
        sets = dict.fromkeys([frozenset([index]), frozenset(other for other in shapes if shapes[other] == shape)])
        choices = (_Group(members, depth) for depth in depths[: len(shape)] for members in sets)
        if not any(index in group.members for group in groups) and (free := next(filter(is_free, choices), None)):
            groups.append(free)
    return groups


def _repeated(inputs: Inputs, groups: Sequence[_Group], factor: int) -> Inputs:
    depths = {index: group.depth for group in groups for index in group.members}
    return inputs.holding([_longer(t, factor, depths[i]) if i in depths else t for i, t in enumerate(inputs.tensors)])


def _longer(tensor: Tensor, factor: int, depth: int) -> Tensor:
    """Its values again and again."""
    shape, stride = list(tensor.shape), list(tensor.stride())
    *outer, axis = sorted(range(len(shape)), key=lambda axis: -stride[axis])[: depth + 1]
    shape[axis] *= factor
    for each in outer:
        stride[each] *= factor
    memory = tensor.new_zeros(extent(shape, stride))
    places = torch.arange(len(memory), device=tensor.device).as_strided(shape, stride)
    memory[places] = torch.cat([tensor] * factor, axis)  # by index, since an expanded view cannot be written to
    return memory.as_strided(shape, stride)
