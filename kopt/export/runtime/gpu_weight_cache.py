"""On a GPU the weights are sampled by a kernel, on a stream of its own beside the call's work."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import triton
import triton.language as tl
from torch.utils import _pytree

from kopt.export.runtime.weight_cache import WeightCache, _Updates
from kopt.export.runtime.writes import _bytes_spanned


@triton.jit
def _kopt_sample_weights(table, marks):  # type: ignore[no-untyped-def]
    """A checksum of each weight: of all of it up to 4 KiB, or else of 64 runs of 64 bytes that are spread over it."""
    weight = tl.program_id(0)
    start = tl.load(table + 2 * weight).to(tl.pointer_type(tl.uint8))
    size = tl.load(table + 2 * weight + 1)
    run, byte = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    at = tl.maximum(run * 64, run * (size - 64) // 63) + byte
    factor = (run * 64 + byte + 1).to(tl.uint32) * 0x2C1B3C6D
    terms = tl.load(start + at, mask=at < size, other=0).to(tl.uint32) * ((factor ^ (factor >> 15)) | 1)
    tl.store(marks + weight, tl.sum(terms).to(tl.int32))


class _GpuUpdates(_Updates):
    def __init__(self, weights: Iterable[torch.Tensor], device: torch.device, frozen: Any) -> None:
        weights = list(weights)
        self.device = device
        self.regions = [(each.data_ptr(), _bytes_spanned(each)) for each in weights if each.is_cuda and not frozen]
        if self.regions:
            grid, self.table = (len(self.regions), 1, 1), torch.tensor(self.regions, device=device)
            self.marks = torch.zeros(grid[0], dtype=torch.int32, device="cpu", pin_memory=True)
            self.read_marks = self.marks.numpy().tobytes
            self.side, self.ready = torch.cuda.Stream(device, priority=-1), torch.cuda.Event()
            self.kernel = kernel = _kopt_sample_weights[grid](self.table, self.marks)
            self.arguments = *grid, self.side.cuda_stream, kernel.function, kernel.packed_metadata, None, None, None
            self.streams: dict[int, Any] = {}
        super().__init__(weights, device, frozen)

    def start(self) -> None:
        """The sample waits for what was queued before the call, and not for the call's own work."""
        if self.regions:
            handle = torch._C._cuda_getCurrentRawStream(self.device.index)
            if handle not in self.streams:
                self.streams[handle] = torch.cuda.current_stream(self.device)
            self.ready.record(self.streams[handle])

    def can_check(self) -> bool:
        """Nothing may wait for the device while a graph is being recorded."""
        return not _in_capture(self.device)

    def take_sample(self, meanwhile: Callable[[], None] = lambda: None) -> list[bytes]:
        if not self.regions:
            return super().take_sample(meanwhile)
        self.ready.wait(self.side)
        self.kernel.run(*self.arguments, self.table, self.marks)
        try:
            on_host = super().take_sample(meanwhile)
        finally:
            self.side.synchronize()  # whatever was raised may free the table
        return [self.read_marks(), *on_host]


def _in_capture(device: torch.device) -> bool:
    is_side_stream = device.type == "cuda" and torch._C._cuda_getCurrentRawStream(device.index)
    return bool(is_side_stream) and torch.cuda.is_current_stream_capturing()


class GpuWeightCache(WeightCache):
    updates_type = _GpuUpdates

    def run(self, work: Callable, check: Callable[[], None], ahead: bool = False) -> Any:
        if not _in_capture(self.device):
            return super().run(work, check, ahead)
        # Nothing is checked when the caller's own graph is replayed, so preparing becomes a part of that graph.
        is_kept = self.frozen and self.updates and not self.updates.happened()
        return work(self.values if is_kept else self.prepare(self.weights), check)

    def compute(self) -> Any:
        values = super().compute()
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()  # a call on any stream may use them
        return values

    def refresh(self) -> None:
        values = self.compute()
        (old, before), (new, after) = _pytree.tree_flatten(self.values), _pytree.tree_flatten(values)
        if before == after and all(map(_can_overwrite, old, new)):  # so recorded graphs still hold
            for target, source in zip(old, new, strict=True):
                if torch.is_tensor(target) and target.data_ptr() != source.data_ptr():
                    target.untyped_storage().copy_(source.untyped_storage())
        else:
            self.values = values
            if self.replay:
                self.replay.graphs.clear()
        self.updates.accept()


def _can_overwrite(old: Any, new: Any) -> bool:
    def layout(tensor: torch.Tensor) -> tuple:
        return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.untyped_storage().nbytes()

    return layout(old) == layout(new) if torch.is_tensor(old) and torch.is_tensor(new) else old is new
