"""Sets of weights that cases run on. All but the task's own are made a tensor at a time, as they are needed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from kopt.judge.task.values import size_of

Change = Callable[[str, Tensor], Tensor]  # gives the same values every time, and leaves its argument alone

_KEEP_BELOW = 2**29
_GROUP_BYTES = 2**27


class Weights(Mapping[str, Tensor]):
    """A `state_dict` on the device. `own` may lie on the host."""

    def __init__(self, own: dict[str, Tensor], device: torch.device, change: Change | None = None) -> None:
        self.own = own
        self._device = device
        self._change = change
        # Tied weights appear under several names, and must stay tied.
        first = {_place(tensor): name for name, tensor in reversed(own.items())}
        self._first = {name: first[_place(tensor)] for name, tensor in own.items()}
        self.size = size_of([own[name] for name in first.values()])
        self._kept: dict[str, Tensor] | None = None

    def changed(self, change: Change, *, often_used: bool = False) -> Weights:
        weights = Weights(self.own, self._device, change)
        weights._kept = {} if often_used and self.size < _KEEP_BELOW else None
        return weights

    def scaled(self, factor: float) -> Weights:
        return self.changed(lambda name, own: self[name] * factor if own.is_floating_point() else self[name])

    def __getitem__(self, name: str) -> Tensor:
        name = self._first[name]
        if self._kept and name in self._kept:
            return self._kept[name]
        value = self.own[name].to(self._device)
        if self._change is not None:
            value = self._change(name, value)
        if self._kept is not None:
            self._kept[name] = value
        return value

    def __contains__(self, name: object) -> bool:
        return name in self.own

    def __iter__(self) -> Iterator[str]:
        return iter(self.own)

    def __len__(self) -> int:
        return len(self.own)

    def groups(self) -> list[list[str]]:
        """The names, in groups that are small enough to hold at once."""
        groups: list[list[str]] = []
        room = 0
        for name, tensor in self.own.items():
            if not groups or size_of([tensor]) > room:
                groups.append([])
                room = _GROUP_BYTES
            groups[-1].append(name)
            room -= size_of([tensor])
        return groups


def _place(tensor: Tensor) -> tuple:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
