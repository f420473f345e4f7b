"""Times each kernel of a call where it runs: on its real arguments, after its real predecessor, in its CUDA graph."""

from __future__ import annotations

import functools
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kopt.judge.candidate.anatomy import anatomy_of
from kopt.judge.candidate.launches import LAUNCH_COVER_CYCLES, RUNTIME_KERNEL, Watch
from kopt.judge.candidate.redzones import UNSET, is_capturing
from kopt.records.sweep import Anatomy


class Step(NamedTuple):
    kernel: str  # empty for a torch call
    launcher: str
    operation: str = ""


_Span = tuple[Step, Callable[[], float]]  # the latter gives milliseconds, once the device is idle


class KernelClock(Watch):
    """It hooks CUDA graphs for the rest of the process, and leaves a pair of events around each kernel in them."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(set())
        self.launcher = ""  # it stays set if that launcher raises
        self.notes_anatomies = False
        self.anatomies: dict[Step, Anatomy] = {}
        self._on_gpu = device.type == "cuda"
        self._spans: list[_Span] = []
        self._captured: list[_Span] = []
        capture_end, replay = torch.cuda.CUDAGraph.capture_end, torch.cuda.CUDAGraph.replay

        def keep_spans(graph: Any) -> None:
            graph.kopt_spans, self._captured = self._captured, []
            capture_end(graph)

        def note_spans(graph: Any) -> None:
            self._spans += getattr(graph, "kopt_spans", ())
            replay(graph)

        torch.cuda.CUDAGraph.capture_end, torch.cuda.CUDAGraph.replay = keep_spans, note_spans

    def launch(self, kernel: Any, launcher: Callable[..., Any], args: Sequence[Any]) -> Any:
        if kernel.name == RUNTIME_KERNEL:
            return launcher(*args)
        step = Step(kernel.name, self.launcher)
        if self.notes_anatomies and step not in self.anatomies:
            self.anatomies[step] = anatomy_of(kernel, args)
        return self.timed(step, lambda: launcher(*args))

    def following(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A launcher whose kernels are noted as its own, and whose torch calls are timed too."""

        @functools.wraps(function)
        def followed(*args: Any, **kwargs: Any) -> Any:
            if self.launcher:
                return function(*args, **kwargs)
            self.launcher = function.__name__
            with _TorchCalls(self):
                result = function(*args, **kwargs)
            self.launcher = ""
            return result

        return followed

    def timed(self, step: Step, work: Callable[[], Any]) -> Any:
        if not self._on_gpu:
            began = time.perf_counter()
            result = work()
            elapsed_ms = (time.perf_counter() - began) * 1e3
            self._spans.append((step, lambda: elapsed_ms))
            return result
        in_graph = is_capturing()
        start, end = (torch.cuda.Event(enable_timing=True, external=in_graph) for _ in range(2))
        if not in_graph:
            torch.cuda._sleep(LAUNCH_COVER_CYCLES * (1 if step.kernel else 2))
        start.record()
        result = work()
        end.record()
        (self._captured if in_graph else self._spans).append((step, lambda: start.elapsed_time(end)))
        return result

    def read(self) -> dict[Step, list[float]]:
        """Each launch's milliseconds since the last reading. Call it once the device is idle."""
        spans, self._spans = self._spans, []
        times = defaultdict[Step, list[float]](list)
        for step, elapsed_ms in spans:
            times[step].append(elapsed_ms())
        return times

    def reset(self) -> None:
        self.launcher, self._spans, self._captured = "", [], []
        self.notes_anatomies = False


class _TorchCalls(TorchDispatchMode):
    def __init__(self, clock: KernelClock) -> None:
        super().__init__()
        self._clock = clock

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        work = functools.partial(func, *args, **(kwargs or {}))
        if func.is_view or func.overloadpacket in UNSET:
            return work()
        return self._clock.timed(Step("", self._clock.launcher, func.overloadpacket.__name__), work)
