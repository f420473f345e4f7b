"""Finds the tensors that a module holds, and swaps them for fake ones."""

from __future__ import annotations

import keyword
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from kopt.export.runtime.flatten import open_container, paths_of, unflatten
from kopt.synth.graph.effects import PLAIN
from kopt.synth.graph.sizes import SYMBOLIC

_MACHINERY = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"} - {"training"}


def fake(tensor: torch.Tensor, fake_mode: FakeTensorMode, device: torch.device) -> torch.Tensor:
    """A meta tensor stands for one on `device`."""
    with fake_mode, fake_mode.shape_env.suppress_guards():
        where = device if tensor.device.type == "meta" else tensor.device
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=where)


def faker(fake_mode: FakeTensorMode, device: torch.device) -> Callable[[torch.Tensor], torch.Tensor]:
    """A tensor that is held in two places gets one fake."""
    fakes: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def swap(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in fakes:
            fakes[id(tensor)] = (tensor, fake(tensor, fake_mode, device))
        return fakes[id(tensor)][1]

    return swap


def make_state_fake(module: nn.Module, fake_mode: FakeTensorMode, device: torch.device) -> None:
    swap = faker(fake_mode, device)
    met: dict[int, tuple[Any, Any]] = {id(part): (part, part) for part in module.modules()}

    def swapped(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return swap(item)
        if isinstance(item, torch.device) and item.type == "meta":
            return device
        if id(item) not in met:
            met[id(item)] = item, item
            structure, parts = open_container(item)
            if any(map(operator.is_not, new := list(map(swapped, parts)), parts)):
                met[id(item)] = item, unflatten(new, structure)
        return met[id(item)][1]

    for part in module.modules():
        vars(part).update({name: swapped(item) for name, item in vars(part).items() if not name.endswith("_hooks")})
        if isinstance(part, nn.RNNBase):
            part.flatten_parameters = lambda: None  # it reads addresses


def attributes(module: nn.Module) -> dict[str, Any]:
    """Every tensor and plain value that the module holds, by the expression that reads it."""
    found: dict[str, Any] = {}
    met: dict[int, Any] = {id(part): part for part in module.modules()}

    def visit(item: Any, source: str) -> None:
        if isinstance(item, (torch.Tensor, *PLAIN, *SYMBOLIC)):
            found[source] = item
        elif id(item) not in met:
            met[id(item)] = item
            structure, parts = open_container(item)
            for path, part in zip(paths_of(structure, source), parts, strict=False):
                visit(part, path)

    def visit_module(part: nn.Module, source: str) -> None:
        for name, item in {**part._parameters, **part._buffers, **vars(part)}.items():
            if name not in _MACHINERY:
                visit(item, _member(part, source, name))
        for name, child in part._modules.items():
            if child is not None:
                visit_module(child, _member(part, source, name))

    visit_module(module, "self")
    return found


def _member(owner: nn.Module, source: str, name: str) -> str:
    if name.isidentifier() and not keyword.iskeyword(name):
        return f"{source}.{name}"
    for table in ("_modules", "_parameters", "_buffers"):
        if name in getattr(owner, table):
            return f'{source}.{table}["{name}"]' if name.isalnum() else f"{source}.{table}[{name!r}]"
    return f"vars({source})[{name!r}]"
