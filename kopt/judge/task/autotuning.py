"""Keeps `triton.autotune` from taking most of a worker's time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import triton.testing
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources, PTXASError

_run = Autotuner.run
_BRIEF_MS = {"warmup": 2, "rep": 10}


@contextmanager
def untuned() -> Iterator[None]:
    """For calls that only give answers. Each autotuned kernel runs once, with the first configuration that fits."""
    with mock.patch.object(Autotuner, "run", _run_first):
        yield


def _run_first(tuner: Any, *args: Any, **kwargs: Any) -> Any:
    listed, tuner.nargs = tuner.configs, dict(zip(tuner.arg_names, args, strict=False))
    configs = list(tuner.prune_configs(kwargs) if len(listed) > 1 else listed)
    try:
        while True:
            tuner.configs = [configs.pop(0)]
            try:
                return _run(tuner, *args, **kwargs)
            except (OutOfResources, CompileTimeAssertionFailure, PTXASError):
                if not configs:
                    raise
    finally:
        tuner.configs = listed


def shorten_benchmarks() -> None:
    """A candidate's autotuner starts again in every process, and at every shape that it is checked on."""
    triton.testing.do_bench = functools.partial(triton.testing.do_bench, **_BRIEF_MS)


def before_each_benchmark(pause: Callable[[], None]) -> None:
    """Dozens of them in a row would keep other tasks from the device for seconds."""
    do_bench = triton.testing.do_bench

    def after_a_pause(*args: Any, **kwargs: Any) -> Any:
        pause()
        return do_bench(*args, **kwargs)

    triton.testing.do_bench = after_a_pause
