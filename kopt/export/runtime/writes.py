"""Calls that write in place were verified only on tensors that lie apart."""

import bisect
import collections
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from kopt.export.runtime.calls import _Call, _Unverified


def _bytes_spanned(tensor: torch.Tensor, below: float = float("inf")) -> int:
    """From its first byte to its last, along the axes whose steps are `below` so many bytes."""
    axes = [(size, step * tensor.itemsize) for size, step in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.numel() and tensor.itemsize + sum((size - 1) * step for size, step in axes if step < below)


def _interleaved(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether they are different columns of one matrix, as the parts of a fused projection are."""
    axes = [(size, step * t.itemsize) for t in (first, second) for size, step in zip(t.shape, t.stride(), strict=True)]
    steps = {step for size, step in axes if size > 1 and step}
    for row in steps:
        start = (second.data_ptr() - first.data_ptr()) % row
        apart = _bytes_spanned(first, row) <= start <= row - _bytes_spanned(second, row)
        if apart and all(step % row == 0 for step in steps if step > row):
            return True
    return False


def overlap_check(writes: Collection[str], inputs: dict[str, Any], state: dict[str, Any]) -> Callable[[Sequence], None]:
    """What raises `_Unverified` if tensors laid out as `inputs`, and given in that order, overlap where it matters."""
    written, layouts = {*writes}, [(place, path, _bytes_spanned(inputs[path])) for place, path in enumerate(inputs)]
    exposed = state.values() if written & inputs.keys() else [state[path] for path in written & state.keys()]
    regions = sorted((tensor.data_ptr(), tensor.data_ptr() + _bytes_spanned(tensor)) for tensor in exposed)
    starts = [start for start, _ in regions]
    ends = [0, *itertools.accumulate((end for _, end in regions), max)]
    accepted: collections.deque[list[int]] = collections.deque(maxlen=8)  # small inputs take turns at a few addresses

    def check(tensors: Sequence) -> None:
        if (addresses := [*map(torch.Tensor.data_ptr, tensors)]) in accepted:
            return
        earlier: list[tuple[int, int, str]] = []
        for start, place, path, size in sorted((addresses[each[0]], *each) for each in layouts if each[2]):
            if ends[bisect.bisect_left(starts, start + size)] > start:
                raise _Unverified("overlap", f"{path} overlaps a tensor of the module; pass a clone of it")
            earlier = [each for each in earlier if each[0] > start]
            for _, its_place, other in earlier:
                if written & {path, other} and not _interleaved(tensors[its_place], tensors[place]):
                    raise _Unverified("overlap", f"{path} overlaps {other}, and the call writes to one of them")
            earlier.append((start + size, place, path))
        accepted.appendleft(addresses)

    return check


def _apart(*repeats: str) -> Callable:
    """The guard's step for that. `repeats` are inputs that are another one over again."""

    def step(guard: Any, call: _Call, run: Callable) -> Callable:
        places = {path: place for path, place in call.places.items() if path not in repeats}
        check = overlap_check(guard.verified.writes, {path: call.leaves[path] for path in places}, guard.state)

        def checked(tensors: list, *given: Any) -> Any:
            check([*map(tensors.__getitem__, places.values())])
            return run(tensors, *given)

        return checked

    return step
