"""What a call of the reference did, and the case that is made of it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from kopt.judge.reference import compare
from kopt.judge.reference.compare import Expected
from kopt.judge.reference.weights import Weights
from kopt.judge.task import step
from kopt.judge.task.values import (
    Inputs,
)
from kopt.records import Mode, Sizes, TensorSpec


@dataclass
class Outcome:
    """All that one call of the reference returned and changed."""

    container: str
    leaves: list[tuple[str, Any]]
    effects: list[tuple[str, Any]]  # the parts of its arguments that are new, replaced or gone
    inputs: dict[int, Tensor]  # those that it changed
    state: dict[str, Tensor]  # likewise
    start_state: dict[str, Tensor]  # what those held before the call
    views: tuple[str, ...] = ()  # results that share memory with an input or with the module

    def tensors(self) -> dict[Any, Tensor]:
        results = {("output", path): leaf for path, leaf in (*self.leaves, *self.effects) if isinstance(leaf, Tensor)}
        inputs = {("input", index): tensor for index, tensor in self.inputs.items()}
        return {**results, **inputs, **{("state", name): tensor for name, tensor in self.state.items()}}


@dataclass
class Case:
    description: str  # finishes the sentence "It fails ..."
    inputs: Callable[[], Inputs]
    weights: Weights
    mode: Mode | None
    container: str
    structure: tuple[TensorSpec, ...]
    views: tuple[str, ...]
    start_state: dict[str, Tensor]
    effects: tuple[TensorSpec, ...] = ()
    expected: dict[Any, Expected] = field(default_factory=dict)  # by `commands.Key`
    sizes: Sizes | None = None  # where in the ranges it lies, for one that may be timed
    is_other_shape: bool = False
    is_update: bool = False  # its weights come as an optimiser's update of the task's own

    def park(self) -> None:
        self.expected = {key: compare.parked(each) for key, each in self.expected.items()}

    def results(self) -> list[Expected]:
        """What a caller sees: the returned tensors and the changed inputs."""
        return [expected for (kind, _), expected in self.expected.items() if kind != "state"]

    def telling(self) -> list[Expected]:
        """The results, less the gradients that are truly zero, such as that of a bias before a norm."""
        results = self.results()
        return [each for each in results if each.own_error <= 1 or not step.is_gradient(each.spec.path)]
