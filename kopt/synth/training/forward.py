"""Captures a forward pass that is to be differentiated. What inference leaves out of a graph must stay in this one."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import fx, nn
from torch.autograd.function import _SingleLevelFunction
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from kopt.synth.codegen.emit import path_of
from kopt.synth.graph.effects import NotCapturable
from kopt.synth.graph.ir import Graph, is_call, reads_data, storages, value
from kopt.synth.graph.recorder import Recorder
from kopt.synth.graph.shapes import leaves_of, storage_of

aten = torch.ops.aten

STOP = aten.detach_copy.default  # marks where gradients end. No simplification takes it for the view that it is.
_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")


@dataclass(frozen=True)
class Applied:
    """A node's target: a `torch.autograd.Function` of the module's, whose own backward pass is the one to use."""

    function: Any

    @property
    def __name__(self) -> str:
        return self.function.__name__

    def __call__(self, *args: Any) -> Any:
        # As a copy, the result of a function that changes only the gradient is not simplified away.
        result = super(_SingleLevelFunction, self.function).apply(*args)  # type: ignore[misc]
        return fx.node.map_aggregate(result, lambda each: each.clone() if torch.is_tensor(each) else each)


def _reads_only_sizes(target: Any) -> bool:
    name = target.overloadpacket.__name__ if getattr(target, "namespace", "") == "aten" else ""
    return name.startswith("new_") or name.endswith("_like")


class _WithGradients(TorchDispatchMode):
    """Lies above the recorder, and follows which memory holds values that have a gradient."""

    def __init__(self, recorder: Recorder, trained: Collection[torch.Tensor]) -> None:
        super().__init__()
        self._recorder = recorder
        self._followed = {storage_of(each): each for each in trained}

    def _has_gradient(self, item: Any) -> bool:
        return torch.is_tensor(item) and item.is_floating_point() and storage_of(item) in self._followed

    def _follow(self, given: Any, result: Any) -> Any:
        if any(map(self._has_gradient, leaves_of(given))):
            self._followed |= {storage_of(each): each for each in leaves_of(result) if torch.is_tensor(each)}
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.overloadpacket.__name__.removesuffix("_") in _DROPOUTS:
            with self:  # as the very calls by which eager draws its mask
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if func is aten.detach_.default and self._has_gradient(args[0]):
            raise NotCapturable("forward detaches a tensor in place")
        if func is aten.detach.default and self._has_gradient(args[0]):
            with torch.inference_mode(args[0].is_inference()), torch.no_grad():  # it is given its argument's version
                return STOP(args[0])
        if func.namespace != "prim" and not torch.is_grad_enabled():
            args, kwargs = fx.node.map_aggregate((args, kwargs), lambda x: STOP(x) if self._has_gradient(x) else x)
        return self._follow(() if _reads_only_sizes(func) else (args, kwargs), func(*args, **kwargs))

    def apply(self, function: Any, *args: Any) -> Any:
        if function is checkpoint.CheckpointFunction:  # the partition decides what is recomputed
            return args[0](*args[2:])
        if not torch.is_grad_enabled():
            args = fx.node.map_aggregate(args, lambda each: STOP(each) if self._has_gradient(each) else each)
        with _disable_current_modes(), self._recorder.graph.fake_mode:
            result = Applied(function)(*args)
            self._recorder._record(Applied(function), args, {}, result, [])
        return self._follow(args, result)


@contextmanager
def with_gradients(module: nn.Module, recorder: Recorder, frozen: Collection[str]) -> Iterator[None]:
    """For `capture`. It marks the placeholders that are "trained": floating-point inputs, and parameters."""
    weights = {id(each) for name, each in module.named_parameters() if name not in frozen}
    trained = []
    for node in recorder.graph.nodes:
        tensor = value(node)
        if (
            tensor.is_floating_point()
            and tensor.itemsize > 1
            and (node.meta["kind"] == "input" or id(tensor) in weights)
        ):
            node.meta["trained"] = True
            trained.append(tensor)
    mode = _WithGradients(recorder, trained)
    with (
        mock.patch.object(_SingleLevelFunction, "apply", classmethod(lambda *given: mode.apply(*given)), create=True),
        mock.patch.object(checkpoint, "_checkpoint_without_reentrant_generator", lambda *_, **__: iter([None])),
        torch.enable_grad(),
        mode,
    ):
        yield


def check_differentiable(graph: Graph) -> None:
    """Raises `NotCapturable`."""
    if graph.rebinds:
        raise NotCapturable(f"forward replaces {path_of(graph.rebinds[0])}, which training seeds cannot carry")
    if any(map(reads_data, graph.nodes)):
        raise NotCapturable("the size of one of its tensors depends on the data")
    written = graph.written_storages()
    if any(storages(node) & written for node in graph.find(STOP)):
        raise NotCapturable("forward changes, without gradients, a tensor that has them")


def with_gradient(graph: Graph) -> set[fx.Node]:
    """The nodes that depend on something trained."""
    found: set[fx.Node] = set()
    memory: set[int] = set()  # a write in place gives every view of it a gradient
    for node in graph.nodes:
        is_float = any(torch.is_tensor(each) and each.is_floating_point() for each in leaves_of(node.meta.get("val")))
        follows = any(storages(each) & memory for each in node.all_input_nodes) and not is_call(node, STOP)
        if node.meta.get("trained") or (is_float and follows and not _reads_only_sizes(node.target)):
            found.add(node)
            memory |= storages(node)
    return found
