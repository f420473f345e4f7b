"""Calls a seed's computations on empty tensors that their tables describe. No module is built."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from kopt.export.runtime.calls import _strides_of
from kopt.export.runtime.flatten import arguments_by_path
from kopt.judge.task.values import Arguments


def computations_in(scope: Mapping[str, Any]) -> list[Any]:
    """An exported file has a class of its own for them."""
    kinds = ("Computation", "Differentiable")
    return [value for value in scope.values() if type(value).__name__ in kinds and hasattr(value, "compute")]


def rehearse(computation: Any, device: torch.device, call: Arguments) -> None:
    """At the sizes of this call, if it covers them."""
    sizes: dict[str, int] | None = None if computation.ranges else {}
    if computation.ranges:
        with suppress(Exception):  # the sizes are out of its ranges
            sizes = computation.ranges.fit(computation.inputs, arguments_by_path(*call))[0]
    if sizes is None or (computation.requires and not computation.requires(*sizes.values())):
        return

    def empty(layout: tuple, on_host: bool = False) -> torch.Tensor:
        layout = computation.ranges.at(layout, sizes) if computation.ranges else layout
        return torch.empty_strided(layout[1], _strides_of(layout), dtype=layout[0], device="cpu" if on_host else device)

    weights = {path: empty(layout, path in computation.on_host) for path, layout in computation.weights.items()}
    layouts = [
        *map(computation.inputs.get, computation.tensor_paths),
        *getattr(computation.carried, "reads", {}).values(),
    ]
    prepared = computation.prepare(device, weights) if computation.prepare else {}
    results = computation.compute(device, weights, prepared, *map(empty, layouts), *sizes.values())
    if hasattr(computation, "backward"):
        given = [*results[computation.outputs :], *(torch.empty_like(results[at]) for at in computation.differentiable)]
        prepared = computation.prepare_backward(device, weights) if computation.prepare_backward else {}
        computation.backward(device, weights, prepared, given, *sizes.values())
