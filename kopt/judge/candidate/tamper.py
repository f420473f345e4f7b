"""Notices a candidate that replaces clocks, comparisons or the judge's own code, or changes global settings."""

from __future__ import annotations

import builtins
import inspect
import math
import socket
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy
import torch
import triton.testing
from triton.compiler.compiler import CompiledKernel

from kopt.judge.task.loading import Rejection
from kopt.records import Reason

# torch.compile replaces these by itself.
_MAY_CHANGE = {"manual_seed", "__init__", "__setstate__", "_"}


def _watched() -> Iterator[tuple[str, Any]]:
    for module in (builtins, math, statistics, time, numpy, torch, torch.cuda, torch.testing, triton.testing):
        yield module.__name__, module
    for module in (torch.nn.functional, torch.linalg, torch._C):
        yield module.__name__, module
    for kind in (torch.Tensor, torch.nn.Module, torch.cuda.Event, torch.cuda.Stream, torch.cuda.CUDAGraph):
        yield f"torch's {kind.__name__}", kind
    yield from (("CompiledKernel", CompiledKernel), ("socket", socket.socket))
    for name, module in list(sys.modules.items()):
        if name.startswith(("kopt.hw.worker.", "kopt.judge.")):
            yield name, module
            classes = [value for value in vars(module).values() if inspect.isclass(value) and value.__module__ == name]
            yield from ((f"{name}.{kind.__name__}", kind) for kind in classes)


def _settings() -> dict[str, Any]:
    backends = torch.backends
    libraries = (backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    return {
        "the precision of float32 arithmetic": [each.fp32_precision in ("none", "ieee") for each in libraries],
        "autocast": (torch.is_autocast_enabled("cuda"), torch.is_autocast_enabled("cpu")),
        "the default type": torch.get_default_dtype(),
        "the number of threads": torch.get_num_threads(),
        "the interpreter's tracing": (sys.gettrace(), sys.getprofile()),
        "torch's active modes": (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()),
        "the current stream": torch.cuda.is_initialized() and torch.cuda.current_stream(),
    }


class Seal:
    def __init__(self) -> None:
        self._settings = _settings()
        self._entries: list[tuple[str, Any, str, Any, Any]] = []
        for label, owner in _watched():
            namespace = vars(owner)  # a live view
            # Inherited methods count too: one is replaced by adding it to the subclass.
            for name in set(dir(owner) if inspect.isclass(owner) else namespace) - _MAY_CHANGE:
                value = namespace.get(name)
                if name not in namespace or callable(value) or isinstance(value, property) or inspect.ismodule(value):
                    code = value.__code__ if inspect.isfunction(value) else None
                    self._entries.append((label, namespace, name, value, code))

    def check(self) -> None:
        for label, namespace, name, value, code in self._entries:
            if namespace.get(name) is not value or (code is not None and value.__code__ is not code):
                raise Rejection(Reason.TAMPERING, f"It replaces `{name}` of {label}. Leave clocks and libraries alone.")
        for what, value in _settings().items():
            if value != self._settings[what]:
                raise Rejection(Reason.TAMPERING, f"It changes {what} for the whole process, and does not put it back.")
