"""Finds the tensors that a module holds, and swaps them for fake ones."""

from __future__ import annotations

import keyword
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree as pytree

PLAIN = (bool, int, float, str, type(None))


def fake(tensor: torch.Tensor, fake_mode: FakeTensorMode) -> torch.Tensor:
    with fake_mode:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def faker(fake_mode: FakeTensorMode) -> Callable[[torch.Tensor], torch.Tensor]:
    """A tensor that is held in two places gets one fake."""
    fakes: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def swap(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in fakes:
            fakes[id(tensor)] = (tensor, fake(tensor, fake_mode))
        return fakes[id(tensor)][1]

    return swap


def make_state_fake(module: nn.Module, fake_mode: FakeTensorMode) -> None:
    swap = faker(fake_mode)
    for part in module.modules():
        for name, item in list(vars(part).items()):
            if any(map(torch.is_tensor, pytree.tree_leaves(item))):
                vars(part)[name] = pytree.tree_map_only(torch.Tensor, swap, item)
        if isinstance(part, nn.RNNBase):
            part.flatten_parameters = lambda: None  # it reads addresses


def attributes(module: nn.Module, source: str = "self") -> Iterator[tuple[str, Any]]:
    """Every tensor and plain value that the module holds, with the expression that reads it."""
    held = {**module._parameters, **module._buffers, **vars(module)}
    for name, item in held.items():
        if name in ("_parameters", "_buffers", "_modules", "_flat_weights", "_flat_weight_refs"):
            continue
        for path, leaf in pytree.tree_flatten_with_path(item)[0]:
            if isinstance(leaf, (torch.Tensor, *PLAIN)):
                yield _member(module, source, name) + pytree.keystr(path), leaf
    for name, child in module._modules.items():
        if child is not None:
            yield from attributes(child, _member(module, source, name))


def _member(owner: nn.Module, source: str, name: str) -> str:
    if name.isidentifier() and not keyword.iskeyword(name):
        return f"{source}.{name}"
    for table in ("_modules", "_parameters", "_buffers"):
        if name in getattr(owner, table):
            return f'{source}.{table}["{name}"]' if name.isalnum() else f"{source}.{table}[{name!r}]"
    return f"vars({source})[{name!r}]"
