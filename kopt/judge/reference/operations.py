"""What one call of the reference does: its torch functions, their times, and its arithmetic."""

from __future__ import annotations

import math
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry
from triton.runtime.jit import JITFunction

from kopt.judge.task.loading import is_device_fault
from kopt.judge.task.values import synchronize

_TIMES_KEPT = 12
_LAUNCH_COVER_CYCLES = 1_000_000  # the GPU spins for about 0.5 ms, while the host queues a call behind it
# Operations whose arithmetic grows faster than their data. One that has no formula leaves the count incomplete.
_HEAVY = re.compile(r"mm|mv|conv|attention|transformer|rnn|linalg_(?!vector_norm)|fft|dist_|linear$|solve|cholesky")
_LIGHT = re.compile(r"upsample|gamma|cummax|cummin|convert|fused_sdp_choice|flatten_weight|hamming")


def named_arguments(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """An ATen operation's arguments by their names in its schema, defaults included."""
    parameters = func._schema.arguments
    named = {each.name: each.default_value for each in parameters}
    return named | dict(zip((each.name for each in parameters), args, strict=False)) | (kwargs or {})


class _Functions(TorchFunctionMode):
    def __init__(self, wait: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self.calls: Counter[str] = Counter()
        self.ms: defaultdict[str, float] = defaultdict(float)
        self._wait = wait

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, start = getattr(func, "__name__", "").strip("_"), time.perf_counter()
        result = func(*args, **(kwargs or {}))
        if name != "get" and any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):
            self._wait()
            self.ms[name] += (time.perf_counter() - start) * 1e3
            self.calls[name] += 1
        return result


class AttentionClock(TorchFunctionMode):
    """Times attention calls on a GPU, without the host's share."""

    def __init__(self) -> None:
        super().__init__()
        self._spans: list[tuple[Any, Any]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "attention" not in getattr(func, "__name__", ""):
            return func(*args, **(kwargs or {}))
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(_LAUNCH_COVER_CYCLES)
        start.record()
        result = func(*args, **(kwargs or {}))
        end.record()
        self._spans.append((start, end))
        return result

    def total_ms(self) -> float:
        torch.cuda.synchronize()
        return sum(start.elapsed_time(end) for start, end in self._spans)


class _Flops(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.total = 0
        self.is_complete = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        try:
            self.total += _flops_of(func, args, kwargs or {}, result)
        except (NotImplementedError, AssertionError, ValueError, TypeError):
            self.is_complete = False
        return result


def _flops_of(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    name = func.overloadpacket.__name__
    if name.startswith("_scaled_dot_product"):  # torch's formula knows neither shared heads nor the CPU's kernel
        named = named_arguments(func, args, kwargs)
        *batch, rows, width = named["query"].shape
        columns = named["key"].shape[-2]
        diagonal = min(rows, columns)
        causal = diagonal * (diagonal + 1) // 2 + (rows - diagonal) * columns
        pairs = math.prod(batch) * (causal if named["is_causal"] else rows * columns)
        return int((4 if name.endswith("backward") else 2) * pairs * (width + named["value"].size(-1)))
    if name in ("_cudnn_rnn", "mkldnn_rnn_layer"):
        weights = args[1] if name == "_cudnn_rnn" else args[1:3]
        return int(2 * math.prod(args[0].shape[:-1]) * sum(each.numel() for each in weights if each.dim() == 2))
    if name in ("mv", "addmv", "dot"):
        return int(2 * args[name == "addmv"].numel())
    if func.overloadpacket in flop_registry:
        return int(flop_registry[func.overloadpacket](*args, **kwargs, out_val=result))
    if func.namespace not in ("aten", "prim", "prims", "profiler") or (_HEAVY.search(name) and not _LIGHT.search(name)):
        raise NotImplementedError(name)
    return 0


def count_operations(call: Callable[[], Any]) -> tuple[dict[str, int], int]:
    """Calls by torch function, and the floating-point operations of matmuls and their kin, or 0 if any are unknown."""
    functions, flops, subscript = _Functions(), _Flops(), JITFunction.__getitem__

    def launch_of(kernel: Any, grid: Any) -> Any:
        flops.is_complete = False
        return subscript(kernel, grid)

    try:
        with mock.patch.object(JITFunction, "__getitem__", launch_of), flops, functions:
            call()
    except Exception as error:  # a module that cannot be watched goes without
        if is_device_fault(error):
            raise
        flops.is_complete = False
    return dict(functions.calls), flops.total if flops.is_complete else 0


def time_operations(call: Callable[[], Any], device: torch.device) -> tuple[tuple[str, int, float], ...]:
    """The costliest torch functions, with their calls and milliseconds.

    Each is waited for. torch's profiler would do better, but leaves every later launch of the baselines slower.
    """
    synchronize(device)
    with _Functions(lambda: synchronize(device)) as functions, suppress(RuntimeError, TypeError):
        call()
    costliest = sorted(functions.ms, key=functions.ms.__getitem__, reverse=True)[:_TIMES_KEPT]
    return tuple((name, functions.calls[name], functions.ms[name]) for name in costliest)
