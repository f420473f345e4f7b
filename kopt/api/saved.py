"""Saved kernels: `save`, `kopt.apply`, `kopt.remove` and `kopt.load`."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from kopt.errors import InputError
from kopt.records import Bundle
from kopt.store.bundles import load_bundles, save_bundle

Folder = str | os.PathLike[str]
Applied = TypeVar("Applied", bound=Callable)

_LOADED: dict[str, Any] = {}  # what `load` keeps alive


def save(bundles: Iterable[Bundle], folder: Folder) -> Path:
    path = Path(folder).expanduser()
    for bundle in bundles:
        save_bundle(bundle, path)
    return path


def _read(folder: Folder) -> list[Bundle]:
    if not isinstance(folder, (str, os.PathLike)):
        raise InputError(f"saved kernels are given as the folder of `result.save`, not as a {type(folder).__name__}")
    bundles = [each for each in load_bundles(Path(folder).expanduser()).values() if each.kind == "module"]
    if not bundles:
        raise InputError(f"{folder} holds the winner of a Triton operator; use its best_operator.py or change.patch")
    return bundles


def apply(model: Applied, kernels: Folder, *, strict: bool = False, frozen_weights: bool = False) -> Applied:
    """Make the model run the saved kernels wherever they compute what it does. It is changed in place, and returned.

    Any other call runs the original code and warns once, or with `strict` raises `FellBack`. `frozen_weights` promises
    that no weight is changed behind autograd's back, as through `.data`. For a function, it returns a new function.
    Raises `InputError` if the folder is missing, damaged, or from a newer kopt.
    """
    return apply_bundles(model, _read(kernels), strict=strict, frozen=frozen_weights)


def apply_bundles(model: Any, bundles: Sequence[Bundle], *, strict: bool = False, frozen: bool = False) -> Any:
    import torch

    from kopt.backend.application import Application
    from kopt.backend.modules import as_module

    if isinstance(model, torch.nn.Module):
        model = plain(model, "kopt.apply")
        remove(model)
        Application(bundles, type(model).__name__, strict, frozen).attach(model)
        return model
    if not callable(model):
        raise InputError(f"kopt.apply takes an nn.Module or a function, not a {type(model).__name__}")
    function = remove(model)
    module = as_module(function)
    Application(bundles, getattr(function, "__name__", "The function"), strict, frozen).attach(module)

    @functools.wraps(function, updated=())
    def fast(*args: Any, **kwargs: Any) -> Any:
        return module.forward(*args, **kwargs)

    vars(fast)["_kopt_module"] = module
    return fast


def plain(model: Any, caller: str) -> Any:
    import torch

    if isinstance(model, torch.jit.ScriptModule) or hasattr(model, "_orig_mod"):
        raise InputError(f"{caller} takes the plain module, not a scripted or compiled one")
    return model


def remove(model: Applied) -> Applied:
    """Undo `apply`, on the model and all its submodules. For a function, it returns the original."""
    from kopt.backend.hooks import hooks_in

    module: Any = getattr(model, "_kopt_module", model)
    for hook in hooks_in(module) if hasattr(module, "named_modules") else ():
        hook.remove()
        hook.handler.close()
    return model if module is model else module.function  # type: ignore[no-any-return]


def load(kernels: Folder) -> None:
    """Provide the operators that an exported program calls, in a process that has no model to apply them to."""
    from kopt.backend.compiler import Compiler
    from kopt.backend.tally import Tally

    _LOADED[os.fspath(kernels)] = Compiler(_read(kernels), Tally("An exported program"))


def bundle_of(task_folder: Path, **changes: Any) -> Bundle:
    """The winner that a campaign left in a task's folder."""
    (bundle,) = load_bundles(task_folder / "bundle").values()
    return replace(bundle, **changes)
