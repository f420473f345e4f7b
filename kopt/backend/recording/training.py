"""Undoes what a `run` that trains does to a model, so that every run starts alike."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook


@contextlib.contextmanager
def gradients_set_aside(model: nn.Module) -> Iterator[None]:
    before = [(weight, weight.grad) for weight in model.parameters()]
    for weight, _ in before:
        weight.grad = None
    try:
        yield
    finally:
        for weight, gradient in before:
            weight.grad = gradient


@contextlib.contextmanager
def updates_undone(model: nn.Module) -> Iterator[None]:
    """Puts back the trained weights, and the state of every optimiser that takes a step."""
    weights = [(each, each.detach().to("cpu", copy=True)) for each in model.parameters() if each.requires_grad]
    states: dict[torch.optim.Optimizer, Any] = {}

    def note(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if optimizer not in states:
            states[optimizer] = copy.deepcopy(optimizer.state_dict())

    try:
        with register_optimizer_step_pre_hook(note):
            yield
    finally:
        for optimizer, state in states.items():
            optimizer.load_state_dict(state)
        for weight, values in weights:
            weight.detach().copy_(values)
