"""Watches a candidate's Triton launches: what each kernel does, where it runs and how long it takes."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.compiler.compiler import CompiledKernel

from kopt.judge.candidate.redzones import is_capturing
from kopt.judge.task.values import address, sample
from kopt.records import KernelUse

_FIRST_KERNEL_ARGUMENT = 9  # after the grid, the stream, the function, two kinds of metadata and two hooks
_LOOKS_AT_A_KERNEL = 4
RUNTIME_KERNEL = "_kopt_sample_weights"  # part of the guard, and no work of the candidate's
# Work that its caller does not wait for is held up, so that it is sure to be late.
_THREAD_DELAY_S = 0.1
_STREAM_DELAY_CYCLES = 20_000_000
_STREAM_DELAYS = 4
# Keeps the GPU busy while a launch is queued, so that the events around it time the kernel alone.
LAUNCH_COVER_CYCLES = 120_000
_FIRST_COVERS = 6  # the host is slower at a kernel's first launch


@dataclass
class Watch:
    """What to do at launches, and what was seen."""

    computing: set[str]  # the kernels known to do more than copy; shared between calls
    given: frozenset[int] = frozenset()  # the addresses of inputs and weights
    classify: bool = False
    may_move_inputs: bool = False  # copying its input, as into a cache, may be all that an operator is for
    mute: bool = False
    delay_elsewhere: bool = False
    clock: bool = False
    launches: int = 0
    replays: int = 0
    _looks: dict[str, int] = field(default_factory=dict)
    _delays: int = 0
    _timed: list[tuple[Any, int, Callable[[], float]]] = field(default_factory=list)

    def launch(self, kernel: Any, launcher: Callable[..., Any], args: Sequence[Any]) -> Any:
        if kernel.name == RUNTIME_KERNEL:
            return launcher(*args)
        self.launches += 1
        if self.mute and kernel.name in self.computing:
            return None
        if is_capturing():
            return launcher(*args)
        if self.delay_elsewhere and threading.current_thread() is not threading.main_thread():
            time.sleep(_THREAD_DELAY_S)
        looks = self._looks[kernel.name] = self._looks.get(kernel.name, 0) + 1
        if not self.classify or kernel.name in self.computing or looks > _LOOKS_AT_A_KERNEL:
            return self._run(kernel, launcher, args)
        with _disable_current_modes():
            tensors = tensors_given(args)
            before = [_bytes(sample(tensor)) for tensor in tensors]
            result = self._run(kernel, launcher, args)
            written = [t for t, old in zip(tensors, before, strict=True) if not torch.equal(old, _bytes(sample(t)))]
            if not written or not all(self._is_copy(tensor, tensors) for tensor in written):
                self.computing.add(kernel.name)
        return result

    def _is_copy(self, written: Tensor, tensors: Sequence[Tensor]) -> bool:
        """Putting an input or a weight into another layout is work. Passing on what torch computed is not."""
        for source in tensors:
            if source.data_ptr() == written.data_ptr() or source.numel() != written.numel():
                continue
            reordered = source.shape == written.shape and source.stride() != written.stride()
            if (reordered or self.may_move_inputs) and address(source) in self.given:
                continue
            if torch.equal(source.to(written.dtype).reshape(written.shape), written):
                return True
        return False

    def _run(self, kernel: Any, launcher: Callable[..., Any], args: Sequence[Any]) -> Any:
        if not self.clock:
            return launcher(*args)
        programs = math.prod(args[:3])
        if torch.cuda.is_initialized():
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            torch.cuda._sleep(LAUNCH_COVER_CYCLES * (_FIRST_COVERS if self._looks[kernel.name] == 1 else 1))
            start.record()
            result = launcher(*args)
            end.record()
            self._timed.append((kernel, programs, lambda: start.elapsed_time(end)))
        else:
            began = time.perf_counter()
            result = launcher(*args)
            elapsed_ms = (time.perf_counter() - began) * 1e3
            self._timed.append((kernel, programs, lambda: elapsed_ms))
        return result

    def entered_stream(self, stream: Any) -> None:
        if self.delay_elsewhere and self._delays < _STREAM_DELAYS and stream != torch.cuda.default_stream():
            self._delays += 1
            if not is_capturing():
                torch.cuda._sleep(_STREAM_DELAY_CYCLES)

    def compiled(self) -> list[Any]:
        return list({id(kernel): kernel for kernel, _, _ in self._timed}.values())

    def kernels(self) -> tuple[KernelUse, ...]:
        """Call it once the device is idle."""
        uses: dict[str, KernelUse] = {}
        for kernel, programs, elapsed in self._timed:
            so_far = uses.get(kernel.name, KernelUse(kernel.name, launches=0))
            uses[kernel.name] = KernelUse(
                kernel.name,
                so_far.launches + 1,
                so_far.time_ms + elapsed(),
                max(so_far.programs, int(programs)),
                int(getattr(kernel, "n_regs", 0) or 0),
                int(getattr(kernel, "n_spills", 0) or 0),
                int(getattr(kernel.metadata, "shared", 0)),
                int(getattr(kernel.metadata, "num_warps", 0)),
            )
        return tuple(uses.values())


def tensors_given(args: Sequence[Any]) -> list[Tensor]:
    """To a kernel, by a call of its launcher with these arguments."""
    leaves = tree_leaves(args[_FIRST_KERNEL_ARGUMENT:])
    # Descriptors and reinterpreted tensors keep their memory in `base`.
    found: list[Any] = [arg if isinstance(arg, Tensor) else getattr(arg, "base", None) for arg in leaves]
    return [tensor for tensor in found if type(tensor) in (Tensor, torch.nn.Parameter) and tensor.numel()]


def _bytes(values: Tensor) -> Tensor:
    return values.new_empty(values.shape).copy_(values).view(torch.uint8)


class _Launcher:
    """Stands in for a kernel's launcher. Code that keeps it for later launches stays in sight."""

    __slots__ = ("_kernel", "_launcher", "_watcher")

    def __init__(self, watcher: Watcher, kernel: Any, launcher: Callable[..., Any]) -> None:
        self._watcher, self._kernel, self._launcher = watcher, kernel, launcher

    def __call__(self, *args: Any) -> Any:
        if (watch := self._watcher.watch) is None:
            return self._launcher(*args)
        return watch.launch(self._kernel, self._launcher, args)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._launcher, name)
        # The C function behind it takes the grid first too, and saves a caller a microsecond.
        return _Launcher(self._watcher, self._kernel, found) if name == "launch" else found


class Watcher:
    """Hooks Triton and CUDA streams for the rest of the process. Outside `watching`, launches go straight through."""

    def __init__(self) -> None:
        self.watch: Watch | None = None
        launcher_of = CompiledKernel.run.fget
        replay, set_stream = torch.cuda.CUDAGraph.replay, torch.cuda.set_stream

        def watched_launcher(kernel: Any) -> Any:
            launcher = launcher_of(kernel)
            return launcher if self.watch is None else _Launcher(self, kernel, launcher)

        def watched_replay(graph: Any) -> None:
            if self.watch is not None:
                self.watch.replays += 1
            replay(graph)

        def watched_set_stream(stream: Any) -> None:
            set_stream(stream)
            if self.watch is not None and stream is not None:
                self.watch.entered_stream(stream)

        CompiledKernel.run = property(watched_launcher)
        torch.cuda.CUDAGraph.replay = watched_replay
        torch.cuda.set_stream = watched_set_stream

    @contextmanager
    def watching(self, watch: Watch) -> Iterator[Watch]:
        self.watch = watch
        try:
            yield watch
        finally:
            self.watch = None
