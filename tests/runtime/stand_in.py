"""CUDA's graphs and streams, played on the CPU: a capture notes torch's calls, and a replay repeats them in place."""

import contextlib
import itertools
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from kopt.export.runtime import replay


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


class Stream:
    def __init__(self, device):
        self.cuda_stream, self.waited_for = next(device.numbers), []

    def wait_stream(self, other):
        self.waited_for.append(other)


class Listener(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        graph = self.device.capturing
        with _disable_current_modes():
            return graph.note(function, args, kwargs or {}) if graph else function(*args, **(kwargs or {}))


class Graph:
    def __init__(self, device):
        self.device, self.calls, self.before, self.kept = device, [], [], []
        self.is_spoilt = False

    def capture_begin(self, pool, capture_error_mode="global"):
        assert not self.device.capturing
        self.device.capturing, self.pool = self, pool

    def note(self, function, args, kwargs):
        if function is torch.ops.aten._local_scalar_dense.default:
            self.is_spoilt = True
            raise RuntimeError("operation not permitted when stream is capturing")
        given = tensors_in((args, kwargs))
        self.before += [(each, each.untyped_storage().clone()) for each in given]
        result = function(*args, **kwargs)
        known = {each.untyped_storage().data_ptr() for each in given}
        made = [each for each in tensors_in(result) if each.untyped_storage().data_ptr() not in known]
        self.device.reserved += sum(each.nbytes for each in made)
        self.kept.append(result)
        if "empty" not in function.__name__:
            self.calls.append((function, args, kwargs, result, made))
        return result

    def capture_end(self):
        self.device.capturing = False
        with _disable_current_modes():
            for tensor, memory in reversed(self.before):  # a capture runs nothing
                tensor.untyped_storage().copy_(memory)
        if self.is_spoilt:
            raise RuntimeError("operation failed due to a previous error during capture")
        self.device.captures += 1

    def replay(self):
        self.device.log.append("replay")
        with _disable_current_modes(), torch.inference_mode():
            for function, args, kwargs, result, made in self.calls:
                for old, new in zip(tensors_in(result), tensors_in(function(*args, **kwargs)), strict=True):
                    if any(old is each for each in made):
                        old.copy_(new)


def install(monkeypatch):
    """Returns what counts the captures, and logs the replays."""
    device = SimpleNamespace(numbers=itertools.count(1), capturing=False, reserved=0, captures=0, log=[])
    device.stream = Stream(device)

    @contextlib.contextmanager
    def on_stream(stream):
        before, device.stream = device.stream, stream
        try:
            with Listener(device):
                yield
        finally:
            device.stream = before

    for name, function in {
        "CUDAGraph": lambda: Graph(device),
        "Stream": lambda *_: Stream(device),
        "stream": on_stream,
        "current_stream": lambda *_: device.stream,
        "is_current_stream_capturing": lambda: bool(device.capturing),
        "graph_pool_handle": lambda: next(device.numbers),
        "memory_reserved": lambda *_: device.reserved,
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)
    for name, function in {
        "_cuda_getCurrentRawStream": lambda _: device.stream.cuda_stream,
        "_cuda_endAllocateToPool": lambda *_: None,
        "_cuda_releasePool": lambda *_: None,
    }.items():
        monkeypatch.setattr(torch._C, name, function, raising=False)
    pool = replay._Pool(torch.device("cpu"))
    monkeypatch.setattr(replay, "_pool_of", lambda _: pool)
    return device
