"""A training seed: a computation with a backward pass, which joins autograd as one function."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from kopt.export.runtime.calls import _Call
from kopt.export.runtime.computation import Computation, _Bound
from kopt.export.runtime.precision import with_tf32
from kopt.export.runtime.support import _strided
from kopt.export.runtime.training_guard import _FUNCTIONAL, _refuse_second_derivative, _TrainingGuard


@dataclasses.dataclass(eq=False, kw_only=True)
class Differentiable(Computation):
    """`compute` returns its `outputs`, and then what it saves. What `prepare` makes depends on no weight.

    `backward(device, weights, prepared, given, *sizes)` takes a list of the saved tensors and the cotangents, and
    empties it. It returns the `gradients`.
    """

    backward: Callable
    prepare_backward: Callable | None = None
    outputs: int
    differentiable: tuple[int, ...] = ()  # the outputs whose cotangents it takes
    gradients: tuple[str, ...]  # the paths of inputs and weights
    frozen: tuple[str, ...] = ()  # the parameters that were traced without one
    rereads: tuple[str, ...] = ()  # the weights that `backward` reads
    dropout: Any = dataclasses.field(default_factory=dict)  # the rates that it has built in
    works_ahead: bool = False  # whether `compute` does much of the backward pass's work
    graphs: Any = None  # `StepReplay`, if both passes are replayed

    @staticmethod
    def guard_for(variants: Sequence["Differentiable"]) -> Callable:
        modes = [mode for each in variants if _FUNCTIONAL in each.dropout for mode in each.modes]
        return functools.partial(_TrainingGuard, dropout_modes=modes[:1], frozen=variants[0].frozen)

    def bind(self, weights: Iterable[torch.Tensor], device: torch.device, frozen: Any = False) -> "_BoundStep":
        return _BoundStep(self, dict(zip(self.weights, weights, strict=True)), device, frozen)

    def plan(self, guard: Any, call: _Call, args: tuple, kwargs: dict[str, Any]) -> Callable | None:
        if self.works_ahead and not torch.is_grad_enabled():
            return guard.original  # which is the faster without gradients
        return super().plan(guard, call, args, kwargs) if self.dropout == guard.dropout else None


class _BoundStep(_Bound):
    def __init__(self, computation: Any, weights: dict[str, Any], device: torch.device, frozen: Any) -> None:
        super().__init__(computation, weights, device, frozen)
        self.ahead = self.pauses = False  # work that is called off would have drawn random numbers
        with torch.inference_mode(False), torch.no_grad():
            self.constants: list[dict] = [
                each(device, {}) if each else {} for each in (computation.prepare, computation.prepare_backward)
            ]
        self.graphs = computation.graphs and not self.odd and computation.graphs()
        places = {path: place for place, path in enumerate(computation.tensor_paths)}
        self.sources = [places.get(path, path) for path in computation.gradients]
        self.weight_at: Callable = weights.__getitem__  # what receives a weight's gradient

    def __call__(self, inputs: Sequence, sizes: tuple = (), check: Callable[[], None] = lambda: None) -> Sequence:
        check()
        sources = [inputs[each] if type(each) is int else self.weight_at(each) for each in self.sources]
        return _Step.apply(self, [*inputs], sizes, *sources)


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bound: Any, inputs: list, sizes: tuple, *sources: torch.Tensor) -> tuple:
        computation, weights = bound.computation, bound.weights
        ctx.bound, ctx.sizes, ctx.precision = bound, sizes, torch.backends.cuda.matmul.fp32_precision
        ctx.recording, *saved = (bound.graphs and bound.graphs.take(bound, inputs, sizes)) or [None]
        if ctx.recording:
            outputs = ctx.recording.forward(inputs)
        else:
            if bound.odd:
                weights = weights | {path: _strided(weights[path].clone(), each) for path, each in bound.odd.items()}
            results = bound.launch(inputs, sizes, (weights, bound.constants[0]), lambda: None)
            # Autograd forbids changing a view that a function returns. Saved tensors share their versions all the same.
            outputs = [each.detach() if torch.is_tensor(each) else each for each in results[: computation.outputs]]
            saved = results[computation.outputs :]
        others = [each for at, each in enumerate(outputs) if at not in computation.differentiable]
        ctx.mark_non_differentiable(*filter(torch.is_tensor, others))
        ctx.save_for_backward(*map(weights.__getitem__, computation.rereads), *saved)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple:
        _refuse_second_derivative()
        bound, computation, given = ctx.bound, ctx.bound.computation, [*ctx.saved_tensors]
        wanted = [*map(cotangents.__getitem__, computation.differentiable)]
        if ctx.recording:
            return None, None, None, *ctx.recording.backward(wanted)
        ctx.maybe_clear_saved_tensors()  # unless the graph is kept, each can then go after its last use
        weights = dict(zip(computation.rereads, given, strict=False))
        del given[: len(weights)]
        given += [each.clone() if each.data_ptr() % 16 else each for each in wanted]
        backward = with_tf32(computation.backward) if ctx.precision == "tf32" else computation.backward
        with torch._C._DisableAutocast():
            gradients = backward(bound.device, weights, bound.constants[1], given, *ctx.sizes)
        if bound.graphs:
            bound.graphs.warm.add(ctx.sizes)
        return None, None, None, *gradients
