"""Calls that write in place were verified only on tensors that lie apart."""

import bisect
import itertools
from collections.abc import Callable

import torch

from kopt.export.runtime.calls import _Unverified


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


class Writes(frozenset):
    """The paths of the inputs, and of the module's tensors, that a call changes in place."""

    def overlap_check(self, inputs: dict[str, torch.Tensor], state: dict[str, torch.Tensor]) -> Callable[[list], None]:
        """What raises `_Unverified` if inputs laid out as these, and given in this order, overlap where it matters."""
        paths, spans = list(inputs), [*map(_bytes_spanned, inputs.values())]
        exposed = state.values() if self & inputs.keys() else [state[path] for path in self & state.keys()]
        regions = sorted((tensor.data_ptr(), tensor.data_ptr() + _bytes_spanned(tensor)) for tensor in exposed)
        starts = [start for start, _ in regions]
        ends = [0, *itertools.accumulate((end for _, end in regions), max)]

        def check(tensors: list[torch.Tensor]) -> None:
            earlier: list[tuple[int, int]] = []
            for start, place in sorted((tensor.data_ptr(), place) for place, tensor in enumerate(tensors)):
                path, end = paths[place], start + spans[place]
                if start < end and ends[bisect.bisect_left(starts, end)] > start:
                    raise _Unverified("overlap", f"{path} overlaps a tensor of the module; pass a clone of it")
                earlier = [(reach, other) for reach, other in earlier if reach > start]
                for _, other in earlier:
                    if self & {path, paths[other]} and not _interleaved(tensors[other], tensors[place]):
                        raise _Unverified("overlap", f"{path} overlaps {paths[other]}, and the call writes to one")
                earlier.append((end, place))

        return check
