"""Runs the reference, at its own precision and in float64, to make the cases that candidates are checked on."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from kopt.judge.reference import compare
from kopt.judge.reference.compare import Expected, Floors, Tally
from kopt.judge.task import precision
from kopt.judge.task.copies import copy_module
from kopt.judge.task.loading import is_device_fault, is_out_of_memory
from kopt.judge.task.state import carried_state, load_weights, saved_state
from kopt.judge.task.tasks import LoadedTask
from kopt.judge.task.values import Inputs, address, container_of, flat, result_leaves, same_bits, size_of, spec_of
from kopt.judge.task.variation import is_continuous
from kopt.records import Mode, TensorSpec

Weights = dict[str, Tensor]

LARGE_BYTES = 2**30
_FEW_ELEMENTS = 32
_BATCH_PARTS = 8


@dataclass
class Outcome:
    """All that one call of the reference returned and changed."""

    container: str
    leaves: list[tuple[str, Any]]
    inputs: dict[int, Tensor]  # those that it changed
    state: dict[str, Tensor]  # likewise
    start_state: dict[str, Tensor]  # what those held before the call
    views: tuple[str, ...] = ()  # results that share memory with an input or with the module

    def tensors(self) -> dict[Any, Tensor]:
        results = {("output", path): leaf for path, leaf in self.leaves if isinstance(leaf, Tensor)}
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
    expected: dict[Any, Expected] = field(
        default_factory=dict
    )  # by ("output", path), ("input", index), ("state", name)

    def results(self) -> list[Expected]:
        """What a caller sees: the returned tensors and the changed inputs."""
        return [expected for (kind, _), expected in self.expected.items() if kind != "state"]


class Oracle:
    def __init__(self, loaded: LoadedTask) -> None:
        self.loaded = loaded
        self.model = loaded.reference()  # never called: each run takes a copy
        self.weights: Weights = saved_state(self.model)
        self.warnings: list[str] = []
        self.has_float64 = is_module = loaded.task.kind == "module"
        least = compare.LOOSENED_FLOORS[loaded.task.precision]
        self.floors = Floors(compare.MODULE_FLOORS if is_module else compare.OPERATOR_FLOORS, least)
        self._result_types: list[torch.dtype | None] | None = None

    def as_allowed(self, model: nn.Module, inputs: Inputs) -> nn.Module:
        """The model, under autocast if `--precision` asks for that."""
        dtype = precision.AUTOCAST_TYPES.get(self.loaded.task.precision)
        if dtype is None or self.loaded.task.kind == "operator":
            return model
        if self._result_types is None:
            args, kwargs = inputs.copy().arguments()
            self._result_types = precision.result_types(copy_module(self.model)(*args, **kwargs))
        return precision.Autocast(model, self.loaded.device, dtype, self._result_types)

    def run(self, inputs: Inputs, weights: Weights, mode: Mode | None = None, *, wide: bool = False) -> Outcome:
        model = copy_module(self.model)
        if weights is not self.weights:
            load_weights(model, weights)
        if mode is not None:
            model.train(mode == "train")
        before = carried_state(self.model) | weights
        if wide:
            precision.map_plain_tensors(model._apply(precision.widen), precision.widen)
            work = inputs.holding([tensor.to(precision.widen(tensor.dtype), copy=True) for tensor in inputs.tensors])
        else:
            work = inputs.copy()
            for module in model.modules():
                if isinstance(module, nn.RNNBase):
                    module.flatten_parameters()
        args, kwargs = work.arguments()
        with precision.in_float64() if wide else nullcontext():
            result = (model if wide else self.as_allowed(model, inputs))(*args, **kwargs)
        after = carried_state(model)
        state = {name: now for name, now in after.items() if name in before and _changed(before[name], now)}
        changed = {index: now for index, now in enumerate(work.tensors) if _changed(inputs.tensors[index], now)}
        leaves = result_leaves(result)
        shared = {address(tensor) for tensor in (*work.tensors, *after.values())}
        views = tuple(path for path, leaf in leaves if isinstance(leaf, Tensor) and address(leaf) in shared)
        return Outcome(container_of(result), leaves, changed, state, {name: before[name] for name in state}, views)

    def case(self, description: str, make: Callable[[], Inputs], weights: Weights, mode: Mode | None = None) -> Case:
        inputs = make()
        own = self.run(inputs, weights, mode)
        structure = tuple(spec_of(path, leaf) for path, leaf in own.leaves)
        case = Case(description, make, weights, mode, own.container, structure, own.views, own.start_state)
        case.expected = self._expectations(inputs, own, case)
        if any(len(expected.answer) < _FEW_ELEMENTS and not expected.exact for expected in case.results()):
            self._steady_own_error(inputs, case)
        return case

    def _expectations(self, inputs: Inputs, own: Outcome, case: Case) -> dict[Any, Expected]:
        precise = self._precise(inputs, own, case)
        names = {("input", index): f"{label}, after the call," for index, label in enumerate(inputs.labels())}
        expectations = {}
        for key, tensor in own.tensors().items():
            expected = compare.expect(names.get(key, key[1]), tensor, precise.pop(key, tensor), self.floors)
            expectations[key] = compare.allowing_other_noise(expected) if key[0] == "state" else expected
        return expectations

    def _steady_own_error(self, inputs: Inputs, case: Case) -> None:
        """The error of a few numbers is luck: it may be zero. Nearby inputs show how large it usually is."""
        for step in (1, 2, 3):
            nudged = inputs.holding([t * (1 + step / 997) if is_continuous(t) else t for t in inputs.tensors])
            for key, other in self._expectations(nudged, self.run(nudged, case.weights, case.mode), case).items():
                if (known := case.expected.get(key)) is not None and len(known.answer) < _FEW_ELEMENTS:
                    error = other.own_error * other.typical / known.typical
                    case.expected[key] = replace(known, own_error=max(known.own_error, error))

    def _precise(self, inputs: Inputs, own: Outcome, case: Case) -> dict[Any, Tensor]:
        if self.has_float64:
            try:
                large = size_of([*inputs.tensors, *own.tensors().values()]) > LARGE_BYTES
                in_parts = self._precise_in_parts(inputs, own, case) if large else None
                return in_parts or self.run(inputs, case.weights, case.mode, wide=True).tensors()
            except Exception as error:
                if is_device_fault(error):
                    raise
                if is_out_of_memory(error):
                    if in_parts := self._precise_in_parts(inputs, own, case):
                        return in_parts
                    raise
                self.has_float64 = False
                cause = str(error).partition("\n")[0][:200]
                self.warnings.append(f"The reference does not run in float64 ({cause}); it is compared as it is.")
        # A second run still shows how much the result moves by itself, as it does with atomic adds.
        with precision.without_tf32() if self.loaded.task.kind == "module" else nullcontext():
            return self.run(inputs, case.weights, case.mode).tensors()

    def _precise_in_parts(self, inputs: Inputs, own: Outcome, case: Case) -> dict[Any, Tensor] | None:
        """Where the items of a batch are independent, float64 needs room for only a part of it at a time."""
        results = own.tensors()
        batch = next((len(tensor) for tensor in inputs.tensors if tensor.dim()), 0)
        if own.inputs or own.state or batch < 2 or any(t.shape[:1] != (batch,) for t in results.values()):
            return None
        step = -(-batch // _BATCH_PARTS)
        answers = {
            key: tensor.new_empty(tensor.shape, dtype=_at_least_float32(tensor)) for key, tensor in results.items()
        }
        for start in range(0, batch, step):
            rows = slice(start, start + step)
            part = inputs.holding([t[rows] if t.shape[:1] == (batch,) else t for t in inputs.tensors])
            try:
                # The first part of a scan over the batch agrees by itself, and so does the last of a reversed one.
                at_an_end = start == 0 or start + step >= batch
                if at_an_end and not self._agrees(self.run(part, case.weights, case.mode), results, rows):
                    return None
                for key, tensor in self.run(part, case.weights, case.mode, wide=True).tensors().items():
                    answers[key][rows] = tensor
            except (RuntimeError, ValueError, IndexError, AssertionError) as error:
                if is_out_of_memory(error) or is_device_fault(error):
                    raise
                return None
        return answers

    def _agrees(self, part: Outcome, whole: dict[Any, Tensor], rows: slice) -> bool:
        for key, tensor in part.tensors().items():
            if key not in whole or tensor.shape != whole[key][rows].shape:
                return False
            tally = Tally.of(compare.expect("", tensor, tensor, self.floors), flat(whole[key][rows]))
            if tally.mismatches or tally.error > 1e-6:
                return False
        return True


def _changed(before: Tensor, after: Tensor) -> bool:
    return not same_bits(before, after.to(before.dtype))


def _at_least_float32(tensor: Tensor) -> torch.dtype:
    return torch.float32 if tensor.is_floating_point() and tensor.element_size() < 4 else tensor.dtype
