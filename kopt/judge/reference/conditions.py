"""Notes what the reference's result depends on, and what a call changes, for the guard to check again."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from kopt.export.runtime.deep_settings import _DeepSettings
from kopt.export.runtime.flatten import arguments_by_path
from kopt.export.runtime.marks import _source_mark
from kopt.export.runtime.module_guard import _opposite_modes
from kopt.export.runtime.settings import _Settings
from kopt.export.runtime.survey import _Survey
from kopt.judge.reference.outcomes import Case
from kopt.judge.task.loading import TASK_MODULE
from kopt.judge.task.step import forward_only
from kopt.judge.task.values import Arguments
from kopt.records import TaskInfo, digest
from kopt.records.conditions import Conditions

HostWork = Callable[[], AbstractContextManager[Any]]

_CALLS = 2  # the first may build a cache, and the second shows what every call does
_ABSENT = object()
# Digests go by these names too, so the guard follows them like any other.
_GROUPS = {"weights", "submodules", "hooks", "defaults", "default_dtype", "training"}


def with_conditions(info: TaskInfo, model: nn.Module, case: Case, on_host: HostWork = nullcontext) -> TaskInfo:
    """`model` is a new instance of the reference, and is used up."""
    inputs = case.inputs()
    written = [inputs.labels()[key] if kind == "input" else str(key) for kind, key in case.expected if kind != "output"]
    conditions = conditions_of(model, lambda: forward_only(inputs).copy().arguments(), written, on_host)
    computation = digest(repr([item for item in conditions.settings.items() if item[1] and item[0] != "@code"]))
    return replace(info, conditions=conditions, computation=computation)


def conditions_of(
    model: nn.Module, arguments: Callable[[], Arguments], written: Iterable[str] = (), on_host: HostWork = nullcontext
) -> Conditions:
    """`written` are changes in place that no version counter shows. Reading a library's code runs `on_host`."""

    def look() -> _Survey:
        with on_host():
            return _Survey(model, type(model))

    views = [look()]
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
        views.append(look())

    varying = {path: _layouts(view.found.get(path) for view in views) for path in _varying(views)}
    with on_host():
        names = _Survey(model, type(model), set().union(*(view.names for view in views)), varying).names | _GROUPS
        settings = _DeepSettings(model, type(model), names, varying)
        digests = dict.fromkeys(names, "") | settings.digests() | {"@source": settings.digests(_source_mark)["@code"]}
        is_deep = bool(varying) or _Settings(model, type(model), names).digests() != settings.digests()
    files = {code.co_filename for code in settings.code}
    return Conditions(
        {name: digests[name] for name in sorted(digests)},
        is_deep,
        any("-packages" not in name and not Path(name).name.startswith(TASK_MODULE) for name in files),
        varying,
        tuple(sorted({same.get(path, path) for path in changed} - varying.keys())),
        same,
        len({path.partition("]")[0] for path in given}) < len(args) + len(kwargs),
        _opposite_modes(model),
    )


def _varying(views: list[_Survey]) -> list[str]:
    """The outermost paths at which the views differ."""
    texts = [
        {path: text for name, group in view.groups.items() if name != "default_dtype" for path, text in group}
        for view in views
    ]

    def state(number: int, path: str) -> Any:
        value = views[number].found.get(path)
        return texts[number].get(path), id(value) if isinstance(value, torch.Tensor) else None

    paths = {path for view in views for path in view.found}
    differing = {path for path in paths if len({state(number, path) for number in range(len(views))}) > 1}
    return sorted(path for path in differing if not any(path.startswith(f"{other}.") for other in differing))


def _layouts(values: Iterable[Any]) -> tuple[str, ...]:
    return tuple(sorted({f"{each.dtype}{list(each.shape)}" for each in values if isinstance(each, torch.Tensor)}))
