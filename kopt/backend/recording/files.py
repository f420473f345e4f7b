"""The real weights and inputs of a graph's task. They lie beside it while the campaign runs."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from kopt.export.runtime.support import _strided
from kopt.judge.task.resizing import resized
from kopt.judge.task.values import Inputs
from kopt.records import Sizes, Workload, size_at

WEIGHTS = "weights.pt"  # one file for all the tasks, which share most of them


@dataclass
class Examples:
    workload: Workload
    calls: list[tuple[Sizes, list[Tensor]]]  # tensors on the host

    def at(self, sizes: Sizes, device: torch.device) -> list[Any]:
        """The arguments of a call: recorded ones, or else made from those."""
        specs = [spec.at(sizes) for spec in self.workload.inputs if spec.dtype]
        numbers = [size_at(spec.follows, sizes) for spec in self.workload.inputs if spec.follows]
        if device.type == "meta":
            layouts = ((spec.shape, spec.stride, getattr(torch, str(spec.dtype))) for spec in specs)
            return [*(torch.empty_strided(*each[:2], dtype=each[2], device=device) for each in layouts), *numbers]
        tensors = next((tensors for at, tensors in self.calls if at == sizes), None)
        if tensors is None:
            calls = [(at, Inputs.of(((*tensors, *numbers), {}))) for at, tensors in self.calls]
            tensors = resized(self.workload, calls, sizes).tensors
        copies = (tensor.to(device, copy=True) for tensor in tensors)
        return [*(_strided(copy, spec.stride) for copy, spec in zip(copies, specs, strict=True)), *numbers]


def save_recordings(recordings: Mapping[Path, tuple[Examples, Mapping[str, Tensor]]], folder: Path) -> None:
    """For each task file, its examples and its weights by name. A device's tensors reach the disk one at a time."""
    shared = {id(tensor): tensor for _, weights in recordings.values() for tensor in weights.values()}
    places = {identity: place for place, identity in enumerate(shared)}
    torch.save([tensor.detach() for tensor in shared.values()], folder / WEIGHTS)
    for task, (examples, weights) in recordings.items():
        record = {
            "workload": msgspec.json.encode(examples.workload).decode(),
            "calls": examples.calls,
            "weights": {name: places[id(tensor)] for name, tensor in weights.items()},
        }
        torch.save(record, task.with_suffix(".pt"))


def delete_recordings(tasks: Sequence[Path], folder: Path) -> None:
    for path in (folder / WEIGHTS, *(task.with_suffix(".pt") for task in tasks)):
        path.unlink(missing_ok=True)


@functools.cache
def _mapped(path: Path) -> Any:
    return torch.load(path, map_location="cpu", mmap=True, weights_only=True)


def recorded_weights(task: str) -> dict[str, Tensor]:
    with torch._C.DisableTorchFunction():
        weights = _mapped.__wrapped__(Path(task).with_name(WEIGHTS))
        return {name: weights[place] for name, place in _mapped(Path(task).with_suffix(".pt"))["weights"].items()}


def recorded_inputs(task: str, sizes: Sizes) -> list[Any]:
    device = torch.empty(0).device
    with torch._C.DisableTorchFunction():  # the judge has every new tensor made on its device, and files need the host
        record = _mapped(Path(task).with_suffix(".pt"))
        inputs = Examples(msgspec.json.decode(record["workload"], type=Workload), record["calls"]).at(sizes, device)
        tensors = [each for each in inputs if isinstance(each, Tensor)]
        if device.type != "meta" and not any(each.is_floating_point() for each in tensors):
            _draw_tokens(tensors)
        return inputs


def _draw_tokens(tensors: Sequence[Tensor]) -> None:
    """The judge varies floats itself. Tokens are drawn from the recorded ones, and masks and positions stay real."""
    for tensor in tensors:
        if (
            tensor.dim()
            and tensor.numel()
            and tensor.is_contiguous()
            and tensor.max() > 1
            and (tensor.diff() < 0).any()
        ):
            tensor.copy_(tensor.flatten()[torch.randint(tensor.numel(), tensor.shape, device=tensor.device)])
