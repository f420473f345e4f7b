"""Watches what the reference does with its masks and integers, to learn which values it accepts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kopt.judge.reference.operations import named_arguments
from kopt.judge.task.values import address
from kopt.judge.task.variation import is_integral

# The values on either side of a comparison with a number, as offsets from it.
_SIDES = {"eq": (0,), "ne": (0,), "lt": (-1, 0), "ge": (-1, 0), "le": (0, 1), "gt": (0, 1)}
_MASKED_BELOW = -5000.0  # additive masks are -10000 at the weakest


class IndexWatch(TorchDispatchMode):
    """An index out of range raises `IndexError` before it reaches a GPU, where it would end the process."""

    def __init__(self) -> None:
        super().__init__()
        self.limits: dict[int, int] = {}  # by input: the least size that it indexes
        self.markers: defaultdict[int, set[int]] = defaultdict(set)  # by input: values that are treated specially
        self.has_empty_rows = False  # a softmax over nothing but masked scores, whose result is mere convention
        self._origins: dict[int, frozenset[int]] = {}  # by storage: the inputs that its integers were computed from

    def follow(self, inputs: Sequence[Tensor]) -> IndexWatch:
        self._origins = {address(t): frozenset([index]) for index, t in enumerate(inputs) if is_integral(t)}
        return self

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, named = func.overloadpacket.__name__, named_arguments(func, args, kwargs)
        for indices, low, size in _indexing(name, named):
            _check(indices, low, size, named.get("ignore_index"))
            for origin in self._origins_of(indices):
                self.limits[origin] = min(size, self.limits.get(origin, size))
        origins = self._origins_of((args, kwargs))
        for origin in origins:
            self.markers[origin].update(_markers(name, named))
        self.has_empty_rows = self.has_empty_rows or _has_empty_row(name, named)
        result = func(*args, **(kwargs or {}))
        self._origins.update(dict.fromkeys(map(address, _integers(result)), origins))
        return result

    def _origins_of(self, value: Any) -> frozenset[int]:
        return frozenset().union(*(self._origins.get(address(tensor), ()) for tensor in _integers(value)))


def _integers(value: Any) -> list[Tensor]:
    tensors = [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor) and leaf.layout == torch.strided]
    return [tensor for tensor in tensors if is_integral(tensor) and tensor.numel()]


def _indexing(name: str, named: dict[str, Any]) -> Iterator[tuple[Tensor, int, int]]:
    """Each tensor of indices, the least that they may be, and the size that they index."""
    indices, source = named.get("indices"), named.get("self")
    if isinstance(named.get("index"), Tensor) and isinstance(named.get("dim"), int) and source is not None:
        yield named["index"], 0, source.size(named["dim"]) if source.dim() else 1
    elif "embedding" in name and isinstance(indices, Tensor):
        yield indices, 0, len(named["weight"])
    elif name.startswith("nll_loss") and source is not None:
        yield named["target"], 0, source.size(min(1, source.dim() - 1))
    elif "index" in name and isinstance(indices, list | tuple) and source is not None:
        axis = 0
        for index in indices:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield index, -source.size(axis), source.size(axis)
            axis += index.dim() if is_mask else 1


def _check(indices: Tensor, low: int, size: int, ignored: int | None) -> None:
    outside = (indices < low) | (indices >= size)
    if bool((outside if ignored is None else outside & (indices != ignored)).any()):
        raise IndexError(f"an index is outside {low} to {size - 1}")


def _markers(name: str, named: dict[str, Any]) -> list[int]:
    if "ignore_index" in named:
        return [named["ignore_index"]]
    if name.startswith("_embedding_bag") and named.get("padding_idx", -1) >= 0:
        return [named["padding_idx"]]
    other = named.get("other")
    return [other + offset for offset in _SIDES.get(name, ())] if type(other) is int else []


def _has_empty_row(name: str, named: dict[str, Any]) -> bool:
    if name in ("_softmax", "_safe_softmax", "_log_softmax"):
        scores, dim = named["self"], named["dim"]
    else:
        scores, dim = named.get("attn_mask", named.get("attn_bias")), -1
    if not isinstance(scores, Tensor) or not scores.numel() or not scores.is_floating_point():
        return False
    return bool((scores.amax(dim) < _MASKED_BELOW).any())
