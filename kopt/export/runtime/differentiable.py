"""A training seed: a computation with a backward pass, which joins autograd as one function."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from kopt.export.runtime.calls import _Call, _checked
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
        self.goes_ahead = self.ahead and not computation.dropout  # or work that is called off has drawn random numbers
        self.ahead = self.pauses = False
        with torch.inference_mode(False), torch.no_grad():
            self.constants: list[dict] = [
                each(device, {}) if each else {} for each in (computation.prepare, computation.prepare_backward)
            ]
        self.values = self.weights, self.constants[0]
        self.backward = _Backward(computation, device, self.constants[1])
        self.graphs = computation.graphs and not self.odd and computation.graphs()
        places = {path: place for place, path in enumerate(computation.tensor_paths)}
        self.reread = [*map(self.weights.__getitem__, computation.rereads)]
        self.constant_outputs = [at for at in range(computation.outputs) if at not in computation.differentiable]
        self.sources = [places.get(path, path) for path in computation.gradients]
        self.weight_at: Callable = weights.__getitem__  # what receives a weight's gradient

    def __call__(self, inputs: Sequence, sizes: tuple = (), check: Callable[[], None] = lambda: None) -> Sequence:
        def work() -> Sequence:
            sources = [inputs[each] if type(each) is int else self.weight_at(each) for each in self.sources]
            return _Step.apply(self, [*inputs], sizes, *sources)

        # A checkpoint would count what work that is called off has saved.
        ahead = self.goes_ahead and not torch._C._autograd._top_saved_tensors_default_hooks(False)
        return _checked(work, check, ahead)


class _Backward:
    """The backward pass, from a tape where the seed allows one."""

    pauses = False

    def __init__(self, computation: Any, device: torch.device, constants: dict) -> None:
        self.computation, self.device, self.constants = computation, device, constants
        self.tapes = computation.launch and computation.launch(computation.backward.__globals__)

    def __call__(self, given: list, sizes: tuple, strides: tuple, precision: str) -> Sequence:
        """`given` holds the weights that it reads, the saved tensors and the cotangents, which have these strides."""
        if self.tapes and (tape := self.tapes.find((sizes, strides), self.constants, given, self)):
            return tape(*given)
        with torch._C._DisableAutocast():
            return (with_tf32(self.run) if precision == "tf32" else self.run)(given, sizes)

    def run(self, given: list, sizes: tuple) -> Sequence:
        weights = dict(zip(self.computation.rereads, given, strict=False))
        del given[: len(weights)]
        return self.computation.backward(self.device, weights, self.constants, given, *sizes)

    def compute(self, constants: dict, key: tuple, *given: torch.Tensor) -> Sequence:
        return self.run([*given], key[0])


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bound: Any, inputs: list, sizes: tuple, *sources: torch.Tensor) -> tuple:
        computation, reread = bound.computation, bound.reread
        ctx.bound, ctx.sizes, ctx.precision = bound, sizes, torch._C._get_fp32_precision_getter("cuda", "matmul")
        ctx.recording, *saved = (bound.graphs and bound.graphs.take(bound, inputs, sizes)) or [None]
        if ctx.recording:
            outputs = ctx.recording.forward(inputs)
        else:
            values = bound.values
            if bound.odd:
                weights = {path: _strided(values[0][path].clone(), each) for path, each in bound.odd.items()}
                values = values[0] | weights, values[1]
                reread = [*map(values[0].__getitem__, computation.rereads)]
            results = bound.launch(inputs, sizes, values, lambda: None)
            # Autograd forbids changing a view that a function returns. Saved tensors share their versions all the same.
            outputs = [each.detach() if torch.is_tensor(each) else each for each in results[: computation.outputs]]
            saved = results[computation.outputs :]
        if bound.constant_outputs:
            ctx.mark_non_differentiable(*filter(torch.is_tensor, map(outputs.__getitem__, bound.constant_outputs)))
        ctx.save_for_backward(*reread, *saved)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple:
        _refuse_second_derivative()
        bound, given = ctx.bound, [*ctx.saved_tensors]
        wanted = [*map(cotangents.__getitem__, bound.computation.differentiable)]
        if ctx.recording:
            return None, None, None, *ctx.recording.backward(wanted)
        ctx.maybe_clear_saved_tensors()  # unless the graph is kept, each can then go after its last use
        wanted = [each.clone() if each.data_ptr() % 16 else each for each in wanted]
        given += wanted
        gradients = bound.backward(given, ctx.sizes, (*map(torch.Tensor.stride, wanted),), ctx.precision)
        if bound.graphs:
            bound.graphs.warm.add(ctx.sizes)
        return None, None, None, *gradients
