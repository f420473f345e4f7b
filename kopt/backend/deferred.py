"""Logits that a training graph returns beside its loss, and that are computed only if something reads them.

A language model returns both, and a training loop seldom looks at the logits. With them out of the graph's results, its
head never has to hold them all. What the caller gets in their place is a tensor with the same values and gradients.
"""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_map_only

from kopt.backend.calls import name_of, updated_by, value_of
from kopt.backend.subgraphs import calls_in

_LOSSES = ("cross_entropy", "nll_loss", "logsumexp", "log_softmax")
_ELEMENTWISE = ("float", "to", "mul", "truediv", "div", "tanh", "contiguous")  # temperatures, soft caps and casts
_NEED_MEMORY = ("data_ptr", "untyped_storage", "numpy", "tolist", "__array__", "__dlpack__", "__repr__")
_COPIES = ("__reduce_ex__", "__deepcopy__")
_SAMPLES = 1024


class StaleLogits(RuntimeError):
    """What they are computed from has changed."""


class Pending:
    """How to compute one call's logits from the hidden states and the weights, as those were in the call."""

    def __init__(self, compute: Callable[..., Tensor], tensors: Sequence[Tensor]) -> None:
        self.compute = compute
        self.on_read: Callable[[], Any] = lambda: None
        self._tensors = [each.detach() for each in tensors]
        self._marks = [(each._version, _sample(each).clone()) for each in self._tensors]
        self._trained = [at for at, each in enumerate(tensors) if at and each.requires_grad]
        self._logits: Tensor | None = None
        _unread().add(self)

    def keep_weights(self) -> None:
        """An optimiser is about to change them."""
        _unread().discard(self)
        for at in self._trained:
            if self._tensors[at]._version == self._marks[at][0]:
                self._tensors[at] = copy = self._tensors[at].clone()
                self._marks[at] = copy._version, self._marks[at][1]

    def read(self) -> Tensor:
        if self._logits is None:
            self.on_read()
            for tensor, (version, sample) in zip(self._tensors, self._marks, strict=True):
                if tensor._version != version or not torch.allclose(_sample(tensor), sample, 0, 0, equal_nan=True):
                    raise StaleLogits(
                        "kopt computes these logits only when they are read, and the head's weights or its input have "
                        "changed since the call. Read them before that, or optimise a `run` that reads them."
                    )
            with torch.inference_mode(False), torch.no_grad():
                self._logits = self.compute(*self._tensors)
            self._tensors, self._marks = [], []
            _unread().discard(self)
        return self._logits


def _sample(tensor: Tensor) -> Tensor:
    """Updates through `.data` move no version counter."""
    return tensor[..., :: max(1, tensor.shape[-1] // 4)][:: max(1, len(tensor) // _SAMPLES)]


@functools.cache
def _unread() -> weakref.WeakSet[Pending]:
    unread: weakref.WeakSet[Pending] = weakref.WeakSet()

    @torch.compiler.disable
    def before_step(*_: Any) -> None:
        for pending in list(unread):
            pending.keep_weights()

    register_optimizer_step_pre_hook(before_step)
    return unread


class Readings:
    """Whether any deferred logits have been read, or are still kept by someone who may read them."""

    def __init__(self) -> None:
        self._were_read, self._alive = False, weakref.WeakSet[Pending]()

    def watch(self, pending: Pending) -> None:
        self._alive.add(pending)
        pending.on_read = functools.partial(setattr, self, "_were_read", True)

    def are_any(self) -> bool:
        if self._alive:
            gc.collect()
        return self._were_read or bool(self._alive)


class DeferredLogits(Tensor):
    """Autograd sees an ordinary result. Every call on it gives plain tensors."""

    pending: Pending

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if (name := getattr(func, "__name__", "")) in _NEED_MEMORY + _COPIES and isinstance(args[0], cls):
                own = args[0].pending.read().detach().requires_grad_(args[0].requires_grad)
                return getattr(own, name)(*args[1:], **(kwargs or {}))
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda each: each.pending.read(), (args, kwargs or {}))
        return func(*args, **kwargs)


class _Defer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pending: Pending, dtype: torch.dtype, *tensors: Tensor) -> Tensor:
        ctx.compute = pending.compute
        ctx.save_for_backward(*tensors)
        hidden, weight = tensors[:2]
        shape = (*hidden.shape[:-1], len(weight))
        logits = Tensor._make_wrapper_subclass(DeferredLogits, shape, dtype=dtype, device=hidden.device)
        logits.pending = pending
        return logits

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, cotangent: Tensor) -> tuple:
        needed = ctx.needs_input_grad[2:]
        tensors = [each.detach().requires_grad_(flag) for each, flag in zip(ctx.saved_tensors, needed, strict=True)]
        with torch.enable_grad():
            logits = ctx.compute(*tensors)
        found = iter(torch.autograd.grad(logits, [each for each in tensors if each.requires_grad], cotangent))
        return None, None, *(next(found) if flag else None for flag in needed)


def defer_logits(
    graph: fx.Graph, least_bytes: int = 0, on_call: Callable[[Pending], Any] = id
) -> Callable[[], None] | None:
    """Takes the logits out of the graph's results, if it has any. Gives what undoes that."""
    output = graph.output_node()
    steps = next(filter(None, map(_steps_to, output.all_input_nodes)), None)
    if steps is None or _bytes(example := value_of(logits := steps[-1])) < least_bytes:
        return None
    autocast = next(each for node, each, _ in calls_in(graph, example.device) if node is steps[0])
    compute, dtype = functools.partial(_compute, _as_function(steps), example.device.type, autocast), example.dtype

    def deferred_logits(*tensors: Tensor) -> Tensor:
        on_call(pending := Pending(compute, tensors))
        return _Defer.apply(pending, dtype, *tensors)

    def undo() -> None:
        output.replace_input_with(deferred, logits)
        graph.erase_node(deferred)

    with graph.inserting_before(output):
        deferred = graph.call_function(deferred_logits, tuple(steps[0].all_input_nodes))
    deferred.meta.update(logits.meta)
    output.replace_input_with(logits, deferred)
    return undo


def _bytes(tensor: Tensor) -> int:
    """In the call that was traced. Asking a free size for its value would fix it."""
    count = tensor.numel()
    return (count.node.hint or 0 if isinstance(count, torch.SymInt) else count) * tensor.itemsize


def _steps_to(logits: fx.Node) -> list[fx.Node]:
    """From the head's linear layer on. Empty unless a loss reads these logits, and nothing is then changed in place."""
    tensor = value_of(logits)
    if not torch.is_tensor(tensor) or not tensor.requires_grad or not _feeds_a_loss(logits):
        return []
    steps = [logits]
    while name_of(steps[0]) in _ELEMENTWISE and len(steps[0].all_input_nodes) == 1:
        steps.insert(0, steps[0].all_input_nodes[0])
    linear, given = steps[0], [value_of(each) for each in steps[0].all_input_nodes]
    if linear.target is not torch.nn.functional.linear or linear.kwargs or len(given) < 2 or given[1].dim() != 2:
        return []
    is_alike = all(torch.is_tensor(each := value_of(step)) and each.device == tensor.device for step in steps)
    is_changed = any(updated_by(node) for node in logits.graph.nodes if node > linear and node.op != "output")
    return steps if is_alike and not is_changed and all(type(each) is FakeTensor for each in given) else []


def _feeds_a_loss(logits: fx.Node) -> bool:
    readers = {logits}
    for node in logits.graph.nodes:
        if not readers.isdisjoint(node.all_input_nodes):
            if name_of(node) in _LOSSES:
                return True
            readers.add(node)
    return False


def _as_function(steps: Sequence[fx.Node]) -> Callable[..., Tensor]:
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in steps[0].all_input_nodes}
    for step in steps:
        copies[step] = graph.node_copy(step, copies.__getitem__)
    graph.output(copies[steps[-1]])
    return fx.GraphModule(torch.nn.Module(), graph).forward


def _compute(function: Callable[..., Tensor], kind: str, autocast: torch.dtype | None, *tensors: Tensor) -> Tensor:
    with torch.autocast(kind, autocast, enabled=autocast is not None, cache_enabled=False):
        return function(*tensors).contiguous()
