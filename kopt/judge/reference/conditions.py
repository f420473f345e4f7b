"""Notes what the reference's result depends on, and what a call changes, for the guard to check again."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from kopt.export.runtime.flatten import arguments_by_path
from kopt.export.runtime.module_guard import _opposite_modes
from kopt.export.runtime.settings import _Settings
from kopt.judge.reference.oracle import Case
from kopt.judge.task.loading import TASK_MODULE
from kopt.judge.task.values import Arguments
from kopt.records import TaskInfo, digest
from kopt.records.conditions import Conditions

_CALLS = 2  # the first may build a cache, and the second shows what every call does
_ABSENT = object()


def with_conditions(info: TaskInfo, model: nn.Module, case: Case) -> TaskInfo:
    """`model` is a new instance of the reference, and is used up."""
    inputs = case.inputs()
    written = [inputs.labels()[key] if kind == "input" else str(key) for kind, key in case.expected if kind != "output"]
    conditions = conditions_of(model, lambda: inputs.copy().arguments(), written)
    computation = digest(repr([item for item in conditions.settings.items() if item[0] != "code"]))
    return replace(info, conditions=conditions, computation=computation)


def conditions_of(model: nn.Module, arguments: Callable[[], Arguments], written: Iterable[str] = ()) -> Conditions:
    """`written` are changes in place that no version counter shows."""
    views = [_Settings(model, type(model))]
    changed, same = set(written), {}
    for _ in range(_CALLS):
        args, kwargs = arguments()
        given = arguments_by_path(args, kwargs)
        tensors = {path: leaf for path, leaf in given.items() if isinstance(leaf, torch.Tensor)}
        first = {id(tensor): path for path, tensor in reversed(tensors.items())}
        same = {path: first[id(tensor)] for path, tensor in tensors.items() if first[id(tensor)] != path}
        watched = {path: each for path, each in (tensors | views[-1].tensors).items() if not each.is_inference()}
        versions = {path: tensor._version for path, tensor in watched.items()}
        with torch.no_grad():
            model(*args, **kwargs)
        changed |= {path for path, tensor in watched.items() if tensor._version != versions[path]}
        after = arguments_by_path(args, kwargs)
        changed |= {path for path in given | after if given.get(path, _ABSENT) is not after.get(path, _ABSENT)}
        views.append(_Settings(model, type(model)))

    varying = {path: _layouts(view.found.get(path) for view in views) for path in _varying(views)}
    settings = _Settings(model, type(model), varying=varying)
    files = {code.co_filename for code in settings.code}
    return Conditions(
        settings.digests() | {"source": settings.digests(source=True)["code"]},
        tuple(sorted(settings.libraries)),
        any("-packages" not in name and not Path(name).name.startswith(TASK_MODULE) for name in files),
        varying,
        tuple(sorted({same.get(path, path) for path in changed} - varying.keys())),
        same,
        _opposite_modes(model),
    )


def _varying(views: list[_Settings]) -> list[str]:
    """The outermost paths at which the views differ."""
    texts = [{path: text for _, path, text in view.entries} for view in views]

    def state(number: int, path: str) -> Any:
        value = views[number].found.get(path)
        return texts[number].get(path), id(value) if isinstance(value, torch.Tensor) else None

    paths = {path for view in views for path in view.found}
    differing = {path for path in paths if len({state(number, path) for number in range(len(views))}) > 1}
    return sorted(path for path in differing if not any(path.startswith(f"{other}.") for other in differing))


def _layouts(values: Iterable[Any]) -> tuple[str, ...]:
    return tuple(sorted({f"{each.dtype}{list(each.shape)}" for each in values if isinstance(each, torch.Tensor)}))
