"""Values that are computed from weights alone, and kept until a weight changes in any way."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from kopt.export.runtime.writes import _bytes_spanned

_version_of = operator.attrgetter("_version")


def _sampler(weight: torch.Tensor) -> Callable[[], bytes]:
    """What reads all of a weight up to 4 KiB, or else 64 runs of 64 bytes that are spread over it."""
    size = _bytes_spanned(weight)
    memory = torch._C._construct_storage_from_data_pointer(weight.data_ptr(), weight.device, size)
    layout = ((size,), (1,)) if size <= 4096 else ((64, 64), ((size - 64) // 63, 1))
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(memory, 0, *layout).numpy().tobytes


class _Updates:
    """Notices updates in place. Fused optimisers, batch norm and `.data` count none, so it also samples the values."""

    def __init__(self, weights: Iterable[torch.Tensor], device: torch.device, frozen: Any) -> None:
        self.weights = list(weights)
        self.counted = [weight for weight in self.weights if not weight.is_inference()]
        self.samplers = [_sampler(weight) for weight in self.weights if weight.is_cpu and weight.numel() and not frozen]
        self.accept()

    def accept(self) -> None:
        """Take the weights as they are now."""
        self.start()
        self.versions, self.sample = [*map(_version_of, self.counted)], self.take_sample()

    def start(self) -> None:
        """A call is about to queue its work."""

    def can_check(self) -> bool:
        return True

    def take_sample(self, meanwhile: Callable[[], None] = lambda: None) -> list[bytes]:
        meanwhile()
        return [*map(operator.call, self.samplers)]

    def happened(self, meanwhile: Callable[[], None] = lambda: None) -> bool:
        return self.take_sample(meanwhile) != self.sample or [*map(_version_of, self.counted)] != self.versions


class _Reading(dict):
    """Weights that note which of them are read."""

    read: dict[str, torch.Tensor]

    def __getitem__(self, path: str) -> torch.Tensor:
        self.read[path] = weight = super().__getitem__(path)
        return weight


class _Stale(Exception):
    """A weight has changed since values were prepared from it."""


class WeightCache:
    """Keeps `prepare(weights)`. `replay` holds the graphs that read the values."""

    updates_type = _Updates

    def __init__(
        self, prepare: Callable, weights: Mapping, device: torch.device, frozen: Any = False, replay: Any = None
    ) -> None:
        self.prepare, self.device, self.frozen, self.replay = prepare, device, frozen, replay
        self.weights, self.was_stale = _Reading(weights), False
        self.weights.read = {}
        self.updates: Any = None

    def run(self, work: Callable, check: Callable[[], None], ahead: bool = False) -> Any:
        """`work(values, check)`, with fresh values. With `ahead`, the work calls its `check` as late as is safe."""
        if self.updates is None:
            self.values = self.compute()
            self.updates = self.updates_type(self.weights.read.values(), self.device, self.frozen)
        self.updates.start()
        if ahead and not self.was_stale:
            try:
                return work(self.values, functools.partial(self.check, check))
            except _Stale:
                self.was_stale = True
        else:
            check()
            self.was_stale = self.updates.happened()
        if self.was_stale:
            self.refresh()
        return work(self.values, lambda: None)

    def check(self, also: Callable[[], None]) -> None:
        if self.updates.happened(meanwhile=also):
            raise _Stale

    def compute(self) -> Any:
        with torch.inference_mode(False), torch.no_grad():
            return self.prepare(self.weights)

    def refresh(self) -> None:
        self.values = self.compute()
        self.updates.accept()
