"""Times each kernel of a call where it runs: on its real arguments, after its real predecessor, in its CUDA graph."""

from __future__ import annotations

import functools
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kopt.judge.candidate.launches import LAUNCH_COVER_CYCLES, RUNTIME_KERNEL, Watch
from kopt.judge.candidate.redzones import UNSET, is_capturing

Step = tuple[str, str]  # a kernel's name, or none for a torch call, and its launcher's
_Span = tuple[Step, Callable[[], float]]  # the latter gives milliseconds, once the device is idle


class KernelClock(Watch):
    """It hooks CUDA graphs for the rest of the process, and leaves a pair of events around each kernel in them."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(set())
        self.launcher = ""  # it stays set if that launcher raises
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
        return launcher(*args) if kernel.name == RUNTIME_KERNEL else self.timed(kernel.name, lambda: launcher(*args))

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

    def timed(self, kernel: str, work: Callable[[], Any]) -> Any:
        if not self._on_gpu:
            began = time.perf_counter()
            result = work()
            elapsed_ms = (time.perf_counter() - began) * 1e3
            self._spans.append(((kernel, self.launcher), lambda: elapsed_ms))
            return result
        in_graph = is_capturing()
        start, end = (torch.cuda.Event(enable_timing=True, external=in_graph) for _ in range(2))
        if not in_graph:
            torch.cuda._sleep(LAUNCH_COVER_CYCLES * (1 if kernel else 2))
        start.record()
        result = work()
        end.record()
        (self._captured if in_graph else self._spans).append(((kernel, self.launcher), lambda: start.elapsed_time(end)))
        return result

    def read(self) -> dict[Step, float]:
        """The milliseconds since the last reading. Call it once the device is idle."""
        spans, self._spans = self._spans, []
        times = defaultdict[Step, float](float)
        for step, elapsed_ms in spans:
            times[step] += elapsed_ms()
        return times

    def reset(self) -> None:
        self.launcher, self._spans, self._captured = "", [], []


class _TorchCalls(TorchDispatchMode):
    def __init__(self, clock: KernelClock) -> None:
        super().__init__()
        self._clock = clock

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        work = functools.partial(func, *args, **(kwargs or {}))
        return work() if func.is_view or func.overloadpacket in UNSET else self._clock.timed("", work)
