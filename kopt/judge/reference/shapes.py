"""Cases at other shapes for an operator. Its original may crash there or be silently wrong, so a runner tries it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kopt.export.runtime.flatten import flatten, unflatten
from kopt.judge.candidate import commands
from kopt.judge.reference import compare
from kopt.judge.reference.oracle import Oracle
from kopt.judge.reference.outcomes import Case
from kopt.judge.reference.remote import RemoteRunner
from kopt.judge.task.values import Inputs, dtype_of, same_bits, spec_of
from kopt.records import TensorSpec

COUNT = 2
_KEPT_UP_TO = 8  # small sizes tend to be structure, such as colour channels, and not amounts
_RAGGED_AT_MOST = 400


def _other_size(size: int, number: int) -> int:
    """First halves, which keep alignment; then small odd sizes, which leave a ragged last block."""
    if size <= _KEPT_UP_TO:
        return size
    return size // 2 if number == 0 else min(size * 3 // 4, _RAGGED_AT_MOST + size % 97) | 1


def resized(inputs: Inputs, number: int) -> Inputs:
    """Equal sizes stay equal, and whole-number arguments that repeat a size or a length follow it."""
    sizes = {size: _other_size(size, number) for tensor in inputs.tensors for size in tensor.shape}
    parts = {id(t): t[tuple(slice(sizes[size]) for size in t.shape)].clone() for t in inputs.tensors}
    sizes = {tensor.numel(): parts[id(tensor)].numel() for tensor in inputs.tensors} | sizes

    def change(value: Any) -> Any:
        if isinstance(value, Tensor):
            return parts[id(value)]
        return sizes.get(value, value) if type(value) is int else value

    leaves, structure = flatten(inputs.arguments())
    return Inputs.of(unflatten(map(change, leaves), structure))


def case_at(oracle: Oracle, runner: RemoteRunner, usual: Case, inputs: Inputs) -> Case | None:
    """Runs the original twice in the runner, between guards. Raises `Rejection` where it fails."""
    shapes = [tuple(tensor.shape) for tensor in inputs.tensors]
    if inputs.specs() == usual.inputs().specs():
        return None
    runner.ask(commands.Load(None))
    runs = []
    for _ in range(2):
        runner.send_inputs(inputs)
        seen = runner.ask(commands.Call()).seen
        specs: dict[Any, TensorSpec] = {
            ("output", spec.path): spec for spec in (*seen.structure, *seen.effects) if spec.dtype
        }
        specs |= {("input", index): spec_of("", tensor) for index, tensor in enumerate(inputs.tensors)}
        tensors = [torch.empty(s.shape, dtype=dtype_of(s), device=oracle.loaded.device) for s in specs.values()]
        runner.fetch(
            {key: (tensor.numel(), tensor.dtype) for key, tensor in zip(specs, tensors, strict=True)},
            lambda part, into=tensors: into[part.tensor].view(-1)[part.start : part.stop].copy_(part.view),  # type: ignore[misc]
        )
        runs.append(dict(zip(specs, tensors, strict=True)))

    description = f"on other shapes ({', '.join(map(str, shapes))}), which the original handles"
    case = Case(description, lambda: inputs, oracle.weights, None, seen.container, seen.structure, usual.views, {})
    case.effects, case.is_other_shape = seen.effects, True
    for key, tensor in runs[0].items():
        if key not in usual.expected:
            if key[0] == "input" and same_bits(inputs.tensors[key[1]], tensor):
                continue
            return None
        expected = case.expected[key] = compare.expect(
            usual.expected[key].spec.path, tensor, runs[1][key], oracle.floors
        )
        # NaN is what unwritten buffers and reads past an input's end leave; zeros at the end, a grid rounded down.
        unfinished = len(expected.answer) and expected.answer[-1] == 0 and bool(usual.expected[key].answer.all())
        if not bool(expected.answer.isfinite().all()) or unfinished or expected.own_error > expected.floor:
            return None
    return case
