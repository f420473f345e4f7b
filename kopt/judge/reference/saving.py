"""Keeps what a step in float64 saves for its backward pass from filling the device."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from kopt.judge.task.precision import widen
from kopt.judge.task.values import address, span

_WORTH_MOVING_BYTES = 2**22


class _ViewsOfWeights(TorchDispatchMode):
    """A view of a narrow weight, such as its transpose, is one of a widened copy. This notes whose copy that is."""

    def __init__(self, weights: Collection[Tensor]) -> None:
        super().__init__()
        self.addresses = set(map(address, weights))
        self.sources: dict[StorageWeakRef, Tensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.is_view and address(args[0]) in self.addresses:
            for view in result if isinstance(result, list | tuple) else [result]:
                self.sources[StorageWeakRef(view.untyped_storage())] = args[0]
        return result


@contextmanager
def saving_little(weights: Collection[Tensor], most_bytes: int) -> Iterator[None]:
    """Widened weights are made again when they are needed. Beyond `most_bytes` on a GPU, the rest waits on the host."""
    views = _ViewsOfWeights(weights)

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        kept = tensor.detach()
        if tensor.layout != torch.strided or address(tensor) in views.addresses:
            return lambda: kept
        layout, device = (tensor.shape, tensor.stride()), tensor.device
        if (source := views.sources.get(StorageWeakRef(tensor.untyped_storage()))) is not None:
            offset = tensor.storage_offset()
            return lambda: widen(source.data).as_strided(*layout, offset)
        if not tensor.is_cuda or tensor.nbytes < _WORTH_MOVING_BYTES or torch.cuda.memory_allocated() < most_bytes:
            return lambda: kept
        moved = span(kept).cpu()
        return lambda: moved.to(device).as_strided(*layout)

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack()), views:
        yield
