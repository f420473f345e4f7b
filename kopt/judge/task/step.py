"""A training step in the shape of one call: the forward pass, and then the gradients for given cotangents.

The cotangents ride in one further keyword argument, so they are sent, guarded, stirred and widened like any input.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from kopt.export.runtime.flatten import arguments_by_path, leaves_by_path
from kopt.judge.task.values import Arguments, Inputs, Stepped
from kopt.records import Task

COTANGENTS = "cotangents of"  # by the path of each result that has a gradient. No parameter can have this name.
SECOND_CALL = "second call"  # the `args` and `kwargs` of another step, which overlaps with this one

Call = Callable[..., Any]
Stage = tuple[Callable[[], Any], Callable[[Any], Any]]  # the work, and what makes the call's result of what that gives


def as_judged(task: Task, model: nn.Module, call: Call | None = None, **options: Any) -> Call:
    """What the judge calls, for `model` or for a wrapper around it."""
    call = model if call is None else call
    return Step(model, call, **options) if task.backward else call


def forward_only(inputs: Inputs) -> Inputs:
    args, kwargs = inputs.arguments()
    return inputs if kwargs.pop(COTANGENTS, None) is None else Inputs.of((args, kwargs))


def is_cotangent(label: str) -> bool:
    return COTANGENTS in label


def gradient_path(name: str) -> str:
    return f"grad({name})"


def is_gradient(path: Any) -> bool:
    return isinstance(path, str) and path.startswith("grad(")


def differentiable_results(result: Any) -> dict[str, Tensor]:
    return {path: leaf for path, leaf in leaves_by_path(result).items() if torch.is_tensor(leaf) and leaf.requires_grad}


def cotangents_for(call: Call, arguments: Arguments, seed: int) -> dict[str, Tensor]:
    """It makes one forward pass, to see the results."""
    with recording(arguments):
        return drawn_like(differentiable_results(call(*arguments[0], **arguments[1])), seed)


def drawn_like(results: dict[str, Tensor], seed: int, device: torch.device | None = None) -> dict[str, Tensor]:
    """A loss's lone cotangent stays clear of 0, and of 1, behind which a backward pass that ignores it would hide."""
    cotangents = {}
    for number, (path, result) in enumerate(results.items()):
        chance = torch.Generator(where := device or result.device).manual_seed(seed + number)
        values = torch.randn(result.shape, generator=chance, dtype=result.dtype, device=where)
        cotangents[path] = values + 2.1 * values.sgn() if values.numel() == 1 else values
    return cotangents


@contextmanager
def recording(*calls: Arguments) -> Iterator[list[dict[str, Tensor]]]:
    """Every floating-point input needs a gradient meanwhile. Gives each call's, by path."""
    found = [{path: leaf for path, leaf in arguments_by_path(*call).items() if _has_gradient(leaf)} for call in calls]
    tensors = [tensor.requires_grad_() for each in found for tensor in each.values()]
    try:
        # On its own thread, a GPU's backward pass would be out of sight of the watch on launches.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            yield found
    finally:
        for tensor in tensors:
            tensor.requires_grad_(False).grad = None


def _has_gradient(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.itemsize > 1


def forget_accumulators(leaves: Iterable[Any]) -> None:
    """While an earlier step's graph lives, it ties each leaf to that step's stream, which would spoil a capture.

    Autograd lets go of a leaf's node when the leaf's type changes.
    """
    for leaf in filter(_has_gradient, leaves):
        values = leaf.data
        leaf.data = values.new_empty(0, dtype=torch.complex64)
        leaf.data = values


class Step:
    """With `in_turn`, overlapping steps give the same sums one after the other, in the memory of one.

    `only` names the weights whose gradients are wanted.
    """

    def __init__(
        self, model: nn.Module, call: Call, *, in_turn: bool = False, only: Container[str] | None = None
    ) -> None:
        self._model, self._call, self._in_turn, self._only = model, call, in_turn, only

    @cached_property
    def _weights(self) -> dict[str, Tensor]:
        trained = ((name, weight) for name, weight in self._model.named_parameters() if weight.requires_grad)
        return {name: weight for name, weight in trained if self._only is None or name in self._only}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.staged(args, kwargs) as (work, finish):
            return finish(work())

    @contextmanager
    def staged(self, args: tuple, kwargs: dict[str, Any]) -> Iterator[Stage]:
        """The judge's own bookkeeping, which no training loop has, comes before and after the work."""
        kwargs = dict(kwargs)
        cotangents, second = kwargs.pop(COTANGENTS, None), kwargs.pop(SECOND_CALL, None)
        if cotangents is None:
            yield partial(self._call, *args, **kwargs), _unchanged
        elif second:
            yield partial(self._overlapping, (args, kwargs), cotangents, *second), _unchanged
        else:
            with recording((args, kwargs)) as (inputs,):
                sources = inputs | self._weights
                paths, tensors = list(map(gradient_path, sources)), list(sources.values())

                def work() -> tuple[Any, Sequence[Any]]:
                    outputs, given = _paired(result := self._call(*args, **kwargs), cotangents)
                    if not outputs or not tensors:
                        return result, [None] * len(tensors)
                    return result, torch.autograd.grad(outputs, tensors, given, allow_unused=True)

                yield work, lambda made: Stepped(made[0], dict(zip(paths, made[1], strict=True)))

    def _overlapping(self, call: Arguments, cotangents: dict[str, Tensor], args: tuple, kwargs: dict) -> Stepped:
        """Two forward passes, and then three backward passes that add up in `.grad`: the first call's runs twice."""
        others = kwargs.pop(COTANGENTS)
        try:
            with recording(call, (args, kwargs)) as (inputs, second_inputs):
                sources = inputs | {f"{SECOND_CALL}'s {path}": each for path, each in second_inputs.items()}
                sources |= self._weights
                wanted = None if self._only is None else list(sources.values())
                backward = partial(torch.autograd.backward, inputs=wanted)
                first = _paired(result := self._call(*call[0], **call[1]), cotangents)
                if self._in_turn:
                    backward(*first)
                    for each in sources.values():
                        each.grad = None if each.grad is None else each.grad + each.grad
                    backward(*_paired(self._call(*args, **kwargs), others))
                else:
                    second = _paired(self._call(*args, **kwargs), others)
                    for (outputs, given), is_kept in ((first, True), (second, False), (first, False)):
                        backward(outputs, given, retain_graph=is_kept)
                return Stepped(result, {gradient_path(name): each.grad for name, each in sources.items()})
        finally:
            kwargs[COTANGENTS] = others
            for weight in self._weights.values():
                weight.grad = None


def staged(call: Call, args: tuple, kwargs: dict[str, Any]) -> AbstractContextManager[Stage]:
    """No subclass will do, as a candidate's could work while the clock stands."""
    if type(call) is Step:
        return call.staged(args, kwargs)
    return nullcontext((partial(call, *args, **kwargs), _unchanged))


def _unchanged(result: Any) -> Any:
    return result


def _paired(result: Any, cotangents: dict[str, Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    outputs = {path: each for path, each in differentiable_results(result).items() if path in cotangents}
    return list(outputs.values()), [_fitted(cotangents[path], each) for path, each in outputs.items()]


def _fitted(cotangent: Tensor, output: Tensor) -> Tensor:
    """A result's shape may depend on the data."""
    if cotangent.shape == output.shape:
        return cotangent
    repeats = -(-output.numel() // max(cotangent.numel(), 1))
    return cotangent.flatten().repeat(repeats)[: output.numel()].view(output.shape)
