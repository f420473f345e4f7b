"""Makes a task's `Briefing`. It runs in a process of its own, which its profiler may leave slower."""

from __future__ import annotations

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from kopt.hw.worker.channel import Lease
from kopt.hw.worker.messages import Describe
from kopt.judge.reference import description
from kopt.judge.reference.baselines import family_of, with_options
from kopt.judge.reference.compilers import compiled, compiling
from kopt.judge.reference.oracle import Oracle
from kopt.judge.task.loading import CANDIDATE_MODULE, is_device_fault
from kopt.judge.task.tasks import LoadedTask
from kopt.judge.task.values import synchronize
from kopt.records import Briefing, HotRegion
from kopt.synth.context import Context
from kopt.synth.regions.frame import Frame
from kopt.synth.tracing import trace_task

_QUEUE_CYCLES = 4_000_000  # the GPU spins for about 2 ms, while the host queues a region's calls behind it
_TIMED_CALLS, _TIMING_S = 5, 1.0  # a region that one stall made the hottest would leave the others unasked for


def brief(loaded: LoadedTask, job: Describe, lease: Lease) -> Briefing:
    briefing, notes = Briefing(), []

    @contextmanager
    def finding(what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the task's own code runs here, and prompts can do without any one part
            if is_device_fault(error):
                raise
            notes.append(f"Prompts lack {what}: {type(error).__name__}: {str(error).strip()}".splitlines()[0][:300])
        torch.cuda.empty_cache()

    with finding("the inputs' values"), lease.holding("shared"):
        briefing = replace(briefing, values=description.values_of(*loaded.inputs(0)))
    if loaded.task.kind == "module":
        with finding("the layers' source"), lease.holding("shared"):
            if description.hides_layers(model := loaded.reference()):
                briefing = replace(briefing, hides_layers=True, layers=description.layers_of(model))
            del model
        with finding("the traced graph"):
            graphs = trace_task(loaded, lambda: lease.holding("shared"))
            frame = Frame(graphs, loaded.task.source, Context.of(loaded.device, loaded.task.precision))
            briefing = replace(briefing, graph=frame.listing())
            if frame.is_large and not loaded.task.backward:
                plain = "" if frame.other_cases else frame.plain_source()
                briefing = replace(briefing, regions=_regions(loaded, frame, lease), frame=plain)
    if loaded.device.type == "cuda":
        with finding("the times of the baseline's kernels"):
            briefing = replace(briefing, kernels=_kernels(loaded, job, lease), baseline=job.baseline)
    return replace(briefing, notes=tuple(notes))


def _regions(loaded: LoadedTask, frame: Frame, lease: Lease) -> tuple[HotRegion, ...]:
    spans: dict[str, list[Callable[[], float]]] = defaultdict(list)
    with lease.holding("shared"):
        model = loaded.with_weights(loaded.candidate(frame.plain_source(replayed=False))())
        for _ in range(2):  # the first may build a cache, and run the original
            args, kwargs = loaded.inputs(0)
            model(*args, **kwargs)
        synchronize(loaded.device)
    functions = vars(sys.modules[CANDIDATE_MODULE])
    for kind in frame.kinds:
        functions[kind.name] = _timed(functions[kind.name], spans[kind.name], loaded.device)
    with lease.holding("exclusive"):
        deadline = time.monotonic() + _TIMING_S
        for _ in range(_TIMED_CALLS):
            args, kwargs = loaded.inputs(0)
            model(*args, **kwargs)
            synchronize(loaded.device)
            if time.monotonic() > deadline:
                break
    times = {
        kind.name: len(kind.pieces) * min((span() for span in spans[kind.name]), default=1.0) for kind in frame.kinds
    }
    regions = [HotRegion(k.name, k.code, len(k.pieces), times[k.name] / sum(times.values())) for k in frame.kinds]
    return tuple(sorted(regions, key=lambda region: region.share, reverse=True))


def _timed(function: Callable, spans: list[Callable[[], float]], device: torch.device) -> Callable:
    """Each call adds what reads its time, once the device is idle."""

    def on_cpu(*args: Any) -> Any:
        start, result = time.perf_counter(), function(*args)
        elapsed = time.perf_counter() - start
        spans.append(lambda: elapsed)
        return result

    def on_gpu(*args: Any) -> Any:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(_QUEUE_CYCLES)
        start.record()
        result = function(*args)
        end.record()
        spans.append(lambda: start.elapsed_time(end))
        return result

    return on_gpu if device.type == "cuda" else on_cpu


def _kernels(loaded: LoadedTask, job: Describe, lease: Lease) -> tuple[tuple[str, int, float], ...]:
    lease.change("shared")
    oracle, family = Oracle(loaded), family_of(job.baseline)
    inputs = oracle.draw(0)
    call = oracle.as_allowed(oracle.model, inputs)
    if family not in ("eager", "original"):
        call = compiled(call, family, has_ranges=bool(loaded.workload.ranges))
    run = with_options(
        oracle.as_judged(oracle.model, call), cudnn_benchmark=job.cudnn_benchmark, attention=job.attention
    )
    first, *later = (inputs.copy().arguments() for _ in range(1 + description.PROFILED_CALLS))
    with compiling(lease, "shared"):
        run(*first[0], **first[1])
        synchronize(loaded.device)

    def next_call() -> None:
        args, kwargs = later.pop()
        run(*args, **kwargs)

    with lease.holding("exclusive"):
        return description.kernel_times(next_call)
