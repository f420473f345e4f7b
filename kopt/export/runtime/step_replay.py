"""CUDA graph replay of both passes of a training seed.

What the forward pass saves stays in the graphs' own memory, so a recording serves one step at a time. Autograd holds a
token in the place of the saved tensors, and the recording is free again once that is gone.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from kopt.export.runtime.replay import _copy_each, _distinct, _is_capturing, _Pool, _Results

_MOST_STEPS = 8  # recordings of one module. Each holds the memory of a whole step.


class _RecordedStep:
    def __init__(self, bound: Any, inputs: Sequence, sizes: tuple) -> None:
        computation, device = bound.computation, bound.device

        def work(split: Callable) -> tuple:
            given = [each.new_empty_strided(each.shape, each.stride()) for each in inputs]
            results = bound.compute((bound.weights, bound.constants[0]), sizes, *given)
            split()
            cotangents = [torch.empty_like(results[at]) for at in computation.differentiable]
            kept = [*results[computation.outputs :], *cotangents]
            gradients = computation.backward(device, bound.weights, bound.constants[1], kept, *sizes)
            return given, results, cotangents, gradients

        self.graphs, (given, self.results, self.cotangents, self.gradients) = _Pool(device).record(work)
        if any(torch.is_tensor(each) and each.device != device for each in self.results[: computation.outputs]):
            raise RuntimeError("a result is not on the GPU")
        self.inputs = [*map(_distinct, given)]
        self.copies = [_Results(each, (), device) for each in (self.results[: computation.outputs], self.gradients)]
        self.expanded = any(0 in each.stride() for each in given)
        self.written = [bound.weights[path] for path in computation.writes]
        self.token: Any = None

    def forward(self, inputs: list) -> list:
        if inputs:
            _copy_each(self.inputs, [*map(_distinct, inputs)] if self.expanded else inputs)
        self.graphs[0].replay()
        torch._C._increment_version(self.written)
        return self.copies[0].take(())

    def backward(self, cotangents: list) -> list:
        _copy_each(self.cotangents, cotangents)
        self.graphs[1].replay()
        return self.copies[1].take(())


class StepReplay:
    """A step runs as usual until one of its sizes has been through both passes, or if its recordings are all in use."""

    def __init__(self) -> None:
        self.recordings: dict[tuple, list[_RecordedStep]] = {}  # by sizes and stream
        self.lock, self.warm = threading.Lock(), set[tuple]()
        self.failure = ""  # why everything now runs unreplayed

    def take(self, bound: Any, inputs: Sequence, sizes: tuple) -> tuple[_RecordedStep, torch.Tensor] | None:
        """A recording, and the token that reserves it."""
        if self.failure or sizes not in self.warm or _is_capturing(bound.device) or torch.is_inference_mode_enabled():
            return None
        if torch._C._autograd._top_saved_tensors_default_hooks(False):  # checkpoints and offloading drop the token
            return None
        with self.lock:
            own = self.recordings.setdefault((sizes, torch._C._cuda_getCurrentRawStream(bound.device.index)), [])
            step = next((each for each in own if each.token.expired()), None)
            if step is None and len(own) < 2 and sum(map(len, self.recordings.values())) < _MOST_STEPS:
                try:
                    own.append(step := _RecordedStep(bound, inputs, sizes))
                except Exception as error:  # it waits for the device, or its memory does not fit twice
                    self.failure = f"{type(error).__name__}: {error}".splitlines()[0]
            if step is None:
                return None
            token = torch.empty(0, device="cpu")
            step.token = StorageWeakRef(token.untyped_storage())
            return step, token
