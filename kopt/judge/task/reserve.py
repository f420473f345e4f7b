"""Keeps a small task's GPU memory in its process from one candidate to the next.

The driver makes, ends and serves all contexts under one lock. In a batch, each allocation that reaches it can wait a
second behind other workers' starts.
"""

from __future__ import annotations

from contextlib import suppress

import torch

from kopt.export.runtime.replay import Replay

_MOST_KEPT = 0.025  # of the device's memory
_SMALL_BLOCK_BYTES, _SMALL_BLOCKS = 2**20, 16  # torch serves small tensors from segments of their own


def reserve(device: torch.device, size: int) -> None:
    """One segment for torch's allocator to divide, in place of many."""
    sizes = [size, *[_SMALL_BLOCK_BYTES] * _SMALL_BLOCKS] if size else []
    with suppress(torch.OutOfMemoryError):
        blocks = [torch.empty(each, dtype=torch.uint8, device=device) for each in sizes]
        del blocks


class Reserve:
    """With a `size` of zero it keeps nothing."""

    def __init__(self, device: torch.device, size: int) -> None:
        self._device = device
        self._replay = Replay(device) if size else None
        if self._replay:
            # The pool that graphs share ends with its last graph, and a new one starts by emptying the allocator.
            self._replay.run((), lambda x: (x + 1,), [torch.zeros(1, device=device)])
        reserve(device, size)

    def release(self) -> None:
        """Give unused memory back to the device, unless all of it is little."""
        if self._replay:
            if torch.cuda.memory_reserved() < _MOST_KEPT * torch.cuda.get_device_properties(self._device).total_memory:
                return
            self._replay.graphs.clear()
        torch.cuda.empty_cache()
