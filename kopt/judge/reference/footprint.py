"""Estimates the device memory that judging a task takes, from a run on tensors that have shapes but no memory."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kopt.errors import InputError
from kopt.hw.worker.messages import Footprint
from kopt.judge.reference.cases import KEEP_INPUTS_BELOW
from kopt.judge.reference.coverage import SIZES_FOR_LEADERS
from kopt.judge.reference.extras import KEEP_VARIED_BELOW
from kopt.judge.reference.pieces import in_pieces
from kopt.judge.reference.risks import Overran, processor_limit
from kopt.judge.reference.room import ANSWER_BYTES, WIDE_BYTES, StepRoom
from kopt.judge.reference.runs import LARGE_BYTES
from kopt.judge.task import tasks
from kopt.judge.task.state import carried_state
from kopt.judge.task.step import recording
from kopt.judge.task.values import Arguments, size_of
from kopt.records import Task

_SURVEY_SECONDS = 1.5
_LOOP_SECONDS = 5.0  # for a loop in which no tensor is made
_VARIED_CASES = 6


class _Tensors(TorchDispatchMode):
    """Notes the largest that a call makes, and those that it saves for a backward pass."""

    def __init__(self) -> None:
        super().__init__()
        self.largest_bytes = self.largest_elements = 0
        self.saved: dict[StorageWeakRef, tuple[int, int]] = {}  # bytes and elements
        self.guess: int | None = None  # for a value that the call reads
        self.has_guessed = False
        self._deadline = time.monotonic() + _SURVEY_SECONDS

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if time.monotonic() > self._deadline:
            raise TimeoutError  # a long loop over time steps, whose tensors have all been seen
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta and self.guess is not None:
            self.has_guessed = True
            return torch.full((), self.guess, dtype=args[0].dtype, device="cpu").item()
        result = func(*args, **(kwargs or {}))
        for tensor in () if func.is_view else _tensors_in(result):
            self.largest_bytes = max(self.largest_bytes, size_of([tensor]))
            self.largest_elements = max(self.largest_elements, tensor.numel())
        return result

    @contextmanager
    def with_gradients(self, model: nn.Module, arguments: Arguments) -> Iterator[None]:
        weights = {StorageWeakRef(each.untyped_storage()) for each in model.parameters()}

        def note(tensor: Tensor) -> Tensor:
            if (key := StorageWeakRef(storage := tensor.untyped_storage())) not in weights:
                self.saved[key] = storage.nbytes(), storage.nbytes() // tensor.itemsize
            return tensor

        with recording(arguments), in_pieces(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            yield


def _tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def footprint(task: Task, memory_bytes: int, guesses: bool = True) -> Footprint:
    """Without `guesses`, the run ends where it first reads a value."""
    try:
        loaded = tasks.load(task, torch.device("meta"))
        model, inputs = loaded.reference(), loaded.examples.without_values()
        points = len(loaded.workload.points)
    except InputError:  # if the task is really at fault, the real run will say so
        return Footprint()
    given, weights = size_of(inputs.tensors), size_of(list(carried_state(model).values()))
    returned, seen = given, _Tensors()
    # A branch on values may lead to an error, which the other one then avoids.
    values = (1, 0) if guesses else (None,)
    for seen.guess in values if task.kind == "module" else ():
        with suppress(Exception, Overran), processor_limit(_LOOP_SECONDS), seen:
            args, kwargs = inputs.arguments()
            with seen.with_gradients(model, (args, kwargs)) if task.backward else nullcontext():
                returned = size_of(_tensors_in(model(*args, **kwargs)))
            break
        if not seen.has_guessed:
            break
    if task.backward:
        return _of_step(StepRoom.of(model, memory_bytes), size_of([*model.parameters()]), given, returned, seen, points)
    working = 3 * max(seen.largest_bytes, returned)
    large = given + returned > 2 * LARGE_BYTES
    return Footprint(
        resident=_cases(given, returned, points) * (returned + _kept(given)) + weights + min(weights, 2**29),
        preparing=min(4 * given + 2 * weights + 2 * working, 3 * given + 2 * weights + working + 8 * LARGE_BYTES),
        judging=4 * given + 3 * weights + 2 * working + (1 if large else 4) * returned,
        weights=weights,
    )


def _of_step(room: StepRoom, weights: int, given: int, returned: int, seen: _Tensors, points: int) -> Footprint:
    """Cotangents are inputs too, and gradients are results."""
    given = returned = given + returned
    saved_bytes, saved_elements = (sum(each[at] for each in seen.saved.values()) for at in (0, 1))
    step = saved_bytes + 2 * max(seen.largest_bytes, returned) + weights
    answers = 2 * returned + ANSWER_BYTES * sum(room.trained.values())
    wide = room.wide_bytes(WIDE_BYTES * saved_elements) + WIDE_BYTES * seen.largest_elements + 8 * given
    cases = _cases(given, answers, points)
    at_hand = 0 if room.parks_all else 1 if room.parks_spares else cases
    # In an audit, and for any would-be leader of a small task, cases are made while the candidate holds its memory.
    making = max(wide + (not room.parks_all) * answers, 2 * step) + 3 * weights + step // 2
    # The candidate's step, a baseline's, and that of a baseline's graph.
    judging = 4 * given + 2 * weights + 3 * step
    return Footprint(
        resident=at_hand * answers + cases * _kept(given) + weights + min(weights, 2**29),
        preparing=making,
        judging=max(judging, making * (given + answers < KEEP_VARIED_BELOW)),
        weights=weights,
    )


def _cases(given: int, answers: int, points: int) -> int:
    """How many are kept. Other sizes are mostly smaller than the main point's, and their cases count as half."""
    cases = (3 if given + answers > 2 * LARGE_BYTES else 5) + (points > 1) * (points + SIZES_FOR_LEADERS) // 2
    return cases + _VARIED_CASES * (given + answers < KEEP_VARIED_BELOW)


def _kept(given: int) -> int:
    """Larger inputs are drawn again when they are needed."""
    return given if given < KEEP_INPUTS_BELOW else 0
