"""Values that are computed from weights alone, and kept until a weight changes in any way."""

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import triton
import triton.language as tl

from kopt.export.runtime.flatten import flatten
from kopt.export.runtime.writes import _bytes_spanned

_version_of = operator.attrgetter("_version")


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


class _Updates:
    """Notices updates in place. Fused optimisers, batch norm and `.data` count none, so it also samples the values."""

    def __init__(self, weights: Iterable[torch.Tensor], device: torch.device, frozen: Any) -> None:
        self.weights, self.device = list(weights), device
        self.counted = [weight for weight in self.weights if not weight.is_inference()]
        sampled = [] if frozen else [weight for weight in self.weights if weight.device == device]
        self.grid, self.beside = (len(sampled), 1, 1), bool(sampled) and device.type == "cuda"
        if sampled:
            self.table = torch.tensor([(each.data_ptr(), _bytes_spanned(each)) for each in sampled], device=device)
            self.marks = torch.zeros(len(sampled), dtype=torch.int32, device="cpu", pin_memory=self.beside)
            self.read_marks = self.marks.numpy().tobytes
            self.launch = _kopt_sample_weights[self.grid](self.table, self.marks)[self.grid]
        if self.beside:
            self.side, self.ready = torch.cuda.Stream(device, priority=-1), torch.cuda.Event()
            self.streams: dict[int, Any] = {}
        self.accept()

    def accept(self) -> None:
        """Take the weights as they are now."""
        self.start()
        self.versions, self.sample = [*map(_version_of, self.counted)], self.take_sample()

    def start(self) -> None:
        """Call it before the call's own work is queued. The sample is then taken beside that work, not after it."""
        if self.beside:
            handle = torch._C._cuda_getCurrentRawStream(self.device.index)
            if handle not in self.streams:
                self.streams[handle] = torch.cuda.current_stream(self.device)
            self.ready.record(self.streams[handle])

    def take_sample(self) -> bytes:
        if self.beside:
            self.side.wait_event(self.ready)
            self.launch(self.table, self.marks, stream=self.side.cuda_stream)
            self.side.synchronize()
        elif self.grid[0]:
            _kopt_sample_weights[self.grid](self.table, self.marks)
        return self.read_marks() if self.grid[0] else b""

    def happened(self) -> bool:
        return [*map(_version_of, self.counted)] != self.versions or self.take_sample() != self.sample


class _Reading(dict):
    """Weights that note which of them are read."""

    def __getitem__(self, path: str) -> torch.Tensor:
        self.read[path] = weight = super().__getitem__(path)
        return weight

    read: dict[str, torch.Tensor]


class WeightCache:
    """`values` are `prepare(weights)`. In each call: `updates.start()`, the work, and `updates.happened()`."""

    def __init__(
        self, prepare: Callable, weights: Mapping[str, Any], device: torch.device, frozen: Any = False
    ) -> None:
        self.prepare, self.weights, self.device = prepare, _Reading(weights), device
        self.weights.read = {}
        self.values = self.compute()
        self.updates = _Updates(self.weights.read.values(), device, frozen)
        self.finish()

    def compute(self) -> Any:
        with torch.inference_mode(False), torch.no_grad():
            return self.prepare(self.weights)

    def refresh(self) -> bool:
        """Returns whether the new values took the old ones' memory, so that recorded graphs still hold."""
        self.updates.accept()
        values = self.compute()
        (old, before), (new, after) = flatten(self.values), flatten(values)
        in_place = before == after and all(map(_can_overwrite, old, new))
        if in_place:
            for target, source in zip(old, new, strict=True):
                if torch.is_tensor(target) and target.data_ptr() != source.data_ptr():
                    target.untyped_storage().copy_(source.untyped_storage())
        else:
            self.values = values
        self.finish()
        return in_place

    def finish(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()  # a call on any stream may use the values


def _can_overwrite(old: Any, new: Any) -> bool:
    def layout(tensor: torch.Tensor) -> tuple:
        return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.untyped_storage().nbytes()

    return layout(old) == layout(new) if torch.is_tensor(old) and torch.is_tensor(new) else old is new
