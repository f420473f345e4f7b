"""The calls that an operator's tests made, as files."""

from __future__ import annotations

import functools
from pathlib import Path

import msgspec
import torch

from kopt.errors import InputError
from kopt.judge.task.values import Inputs, span
from kopt.records.calls import CHOICE_FILE, ChosenCalls


def path_of(folder: str | Path, number: int) -> Path:
    return Path(folder, f"{number}.pt")


def on_device(inputs: Inputs, device: torch.device | str) -> Inputs:
    """A copy with the same strides, gaps included."""
    return inputs.holding([span(t).to(device, copy=True).as_strided(t.shape, t.stride()) for t in inputs.tensors])


def save(folder: str | Path, number: int, inputs: Inputs) -> None:
    torch.save((inputs.frame, inputs.tensors), path_of(folder, number))


def load(folder: str | Path, number: int, device: torch.device) -> Inputs:
    try:
        return Inputs(*torch.load(path_of(folder, number), map_location=device, weights_only=True))
    except (OSError, EOFError) as error:
        raise InputError(f"a recorded call cannot be read ({error}). Delete {folder} to record them again") from None


@functools.cache
def chosen(folder: str) -> ChosenCalls:
    return msgspec.json.decode(Path(folder, CHOICE_FILE).read_bytes(), type=ChosenCalls)


@functools.cache
def examples(folder: str, device: torch.device) -> list[Inputs]:
    return [load(folder, number, device) for number in chosen(folder).examples]
