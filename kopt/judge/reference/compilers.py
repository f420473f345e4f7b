"""Runs torch.compile for the baselines, without holding the device while it only compiles."""

from __future__ import annotations

import gc
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch._dynamo.callback import callback_handler

from kopt.hw.worker.channel import Lease
from kopt.hw.worker.messages import Hold

Call = Callable[..., Any]

_COMPILE_LIMIT_S = 900
_MOST_COMPILERS = 8
_RECOMPILES = 128  # one for each point and each mode, and those that sizes of 0 and 1 bring


def compile_side_by_side() -> None:
    """From now on, in Inductor's own pool of processes, which ends with this one."""
    from torch._inductor import async_compile, config

    if config.compile_threads > 1:
        return
    config.compile_threads = min(_MOST_COMPILERS, len(os.sched_getaffinity(0)))
    config.worker_start_method = "fork"  # or it would import torch again, for seconds
    gc.collect()
    gc.freeze()  # a child must not free what belongs to this process's CUDA context
    async_compile.AsyncCompile.use_process_pool()


def compiled(model: Call, family: str, *, has_ranges: bool) -> Call:
    torch._dynamo.config.recompile_limit = _RECOMPILES
    torch._dynamo.config.accumulated_recompile_limit = 8 * _RECOMPILES
    mode = "max-autotune-no-cudagraphs" if family == "max_autotune" else None
    call: Call = torch.compile(model, dynamic=has_ranges and family != "compile", mode=mode)
    return call


@contextmanager
def compiling(lease: Lease, then: Hold) -> Iterator[None]:
    """Inductor's autotuner has the device alone, as noise would weaken its choice. `then` is for the first run."""
    from torch._inductor.runtime.benchmarking import benchmarker
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    def alone(owner: Any, name: str) -> Any:
        function = getattr(owner, name)

        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if lease.held != "none":
                lease.change("exclusive")  # and it stays so: the next kernel's turn follows at once
            with lease.holding("exclusive"):
                return function(*args, **kwargs)

        return mock.patch.object(owner, name, wrapped)

    def started(_: Any) -> None:
        torch.cuda.empty_cache()  # other tasks may use the memory meanwhile
        lease.change("none")

    def ended(_: Any) -> None:
        lease.change(then)

    def expire(*_: Any) -> None:
        raise TimeoutError(f"it took more than {_COMPILE_LIMIT_S} s to compile")

    callback_handler.register_start_callback(started)
    callback_handler.register_end_callback(ended)
    signal.signal(signal.SIGALRM, expire)
    signal.alarm(_COMPILE_LIMIT_S)
    try:
        with alone(CachingAutotuner, "benchmark_all_configs"), alone(type(benchmarker), "benchmark_gpu"):
            yield
    finally:
        signal.alarm(0)
        callback_handler.remove_start_callback(started)
        callback_handler.remove_end_callback(ended)
        lease.change("shared")
