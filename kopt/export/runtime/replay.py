"""CUDA graph replay that can stand in for an ordinary call."""

import operator
from collections.abc import Callable
from typing import Any

import torch


class GraphReplay:
    """`replay(module, function, *args, **kwargs)` returns what `function(*args, **kwargs)` would, from a CUDA graph.

    The first call runs as usual and then records, so buffers are updated once a call. It records again when the
    arguments' layout, the mode, or a tensor of `module` has changed. Inputs are copied in and outputs are copied out.
    """

    def __init__(self) -> None:
        self.graph: torch.cuda.CUDAGraph = None
        self.stream: torch.cuda.Stream = None
        self.replayable = True
        self.call: list = []
        self.last_stream: torch.cuda.Stream = None

    def __reduce__(self) -> tuple:
        return GraphReplay, ()  # a copy of the module has other weights, so it records its own graph

    def __call__(self, module: torch.nn.Module, function: Callable, /, *args: object, **kwargs: object) -> object:
        if torch.is_grad_enabled() or not self.replayable or torch.cuda.is_current_stream_capturing():
            return function(*args, **kwargs)
        inputs: list = []
        call = [self._describe((args, kwargs), inputs), module.training, torch.is_autocast_enabled("cuda")]
        if self.graph is None or call != self.call:
            return self._record(module, function, args, kwargs, call, inputs)
        stream = torch.cuda.current_stream(self.stream.device)
        if stream != self.last_stream:
            stream.wait_stream(self.last_stream)
            self.last_stream = stream
        for slot, tensor in zip(self.slots, inputs, strict=True):
            slot.copy_(tensor)
        if not self._is_current():  # checked while the device copies
            return self._record(module, function, args, kwargs, call, inputs)
        self.graph.replay()
        for position in self.written:
            inputs[position].copy_(self.slots[position])
        return self._map(torch.clone, self.result)

    def _record(
        self, module: torch.nn.Module, function: Callable, args: tuple, kwargs: dict, call: list, inputs: list
    ) -> object:
        self.graph = self.result = None
        self._watch(module)
        result = function(*args, **kwargs)
        # A module that rebinds its attributes, or works on the host's tensors or on subclasses, cannot be replayed.
        plain = (torch.Tensor, torch.nn.Parameter)
        self.replayable = self._same_objects() and all(tensor.is_cuda and type(tensor) in plain for tensor in inputs)
        if not self.replayable:
            return result
        device = next((tensor.device for tensor in inputs + self.tensors if tensor.is_cuda), None)
        if self.stream is None or self.stream.device != device:
            self.stream = torch.cuda.Stream(device)
        with torch.inference_mode(False), torch.no_grad():
            self.slots = [tensor.clone() for tensor in inputs]
        versions = [slot._version for slot in self.slots]
        remaining = iter(self.slots)
        args, kwargs = self._map(lambda _: next(remaining), (args, kwargs))
        graph = torch.cuda.CUDAGraph()
        self.last_stream = torch.cuda.current_stream(device)
        self.stream.wait_stream(self.last_stream)
        with torch.cuda.stream(self.stream):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                self.result = function(*args, **kwargs)
            finally:
                graph.capture_end()
        self.last_stream.wait_stream(self.stream)
        self.written = [position for position, slot in enumerate(self.slots) if slot._version != versions[position]]
        self.graph, self.call, self.stamp = graph, call, self._stamp()
        return result

    def _watch(self, module: torch.nn.Module) -> None:
        """Note where each tensor and submodule is kept: walking the module on every call would cost too much."""
        parts = list(module.modules())
        tables = [table for part in parts for table in (part._modules, part._parameters, part._buffers, vars(part))]
        watched = (torch.Tensor, torch.nn.Module)
        places = [(table, key) for table in tables for key, item in table.items() if isinstance(item, watched)]
        self.tables, self.keys = [table for table, _ in places], [key for _, key in places]
        self.objects = [table[key] for table, key in places]
        self.tensors = [item for item in self.objects if isinstance(item, torch.Tensor)]
        self.versioned = [tensor for tensor in self.tensors if not tensor.is_inference()]
        self.moded = [part for part in parts if part._buffers or isinstance(part, torch.nn.Dropout)]

    def _same_objects(self) -> bool:
        return all(map(operator.is_, map(dict.get, self.tables, self.keys), self.objects))

    def _stamp(self) -> tuple:
        addresses = list(map(torch.Tensor.data_ptr, self.tensors))
        return addresses, [tensor._version for tensor in self.versioned], [part.training for part in self.moded]

    def _is_current(self) -> bool:
        return self._same_objects() and self._stamp() == self.stamp

    def _describe(self, item: object, tensors: list) -> object:
        if isinstance(item, torch.Tensor):
            tensors.append(item)
            return item.shape, item.stride(), item.dtype, item.device
        if isinstance(item, (list, tuple)):
            return [self._describe(part, tensors) for part in item]
        if isinstance(item, dict):
            return [(key, self._describe(part, tensors)) for key, part in item.items()]
        return type(item), item

    def _map(self, change: Callable, item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return change(item)
        if isinstance(item, (list, tuple)):
            parts = [self._map(change, part) for part in item]
            return type(item)(*parts) if hasattr(item, "_fields") else type(item)(parts)
        if isinstance(item, dict):
            return type(item)({key: self._map(change, part) for key, part in item.items()})
        return item
