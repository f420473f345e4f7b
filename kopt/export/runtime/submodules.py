"""A variant for modules that cannot be traced whole: their own code runs, and some submodules are computations."""

from collections.abc import Callable
from typing import Any

import torch

from kopt.export.runtime.calls import _Call
from kopt.export.runtime.module_guard import _ModuleGuard
from kopt.export.runtime.unverified import _covered_by


class Submodules:
    def __init__(
        self, computations: dict[str, Any], *, device: str, inputs: dict[str, Any], ranges: Any = None
    ) -> None:
        self.computations = computations  # by path
        self.device, self.inputs, self.ranges = device, inputs, ranges

    def plan(self, guard: Any, call: _Call, args: tuple, kwargs: dict[str, Any]) -> Callable:
        if self not in guard.recordings:
            fused = {guard.module.get_submodule(path): each for path, each in self.computations.items()}
            guard.recordings[self] = _view_of(guard.module, guard.kind, fused, guard.frozen)
        view = guard.recordings[self]

        def run(tensors: list, args: tuple, kwargs: dict[str, Any]) -> Any:
            if guard.verified.settings:  # without them, nothing says which changes are the module's own state
                guard.check()
            return guard.kind.forward(view, *args, **kwargs)

        return run


def _view_of(module: torch.nn.Module, kind: Any, fused: dict, frozen: Any) -> torch.nn.Module:
    """An object with the module's very attributes, through which calls reach the computations. The module is intact."""
    own: dict[str, Any] = {}
    if module in fused:
        guard = _ModuleGuard("", module, kind, (fused[module],), _covered_by(fused[module]))
        guard.always_frozen = frozen
        own["forward"] = lambda *args, **kwargs: guard.run(args, kwargs)
    else:
        children = {name: child for name, child in module._modules.items() if child is not None}
        wanted = {name: child for name, child in children.items() if not fused.keys().isdisjoint(child.modules())}
        own = {name: _view_of(child, type(child), fused, frozen) for name, child in wanted.items()}
        own["_modules"] = module._modules | own

    def __getattribute__(self: Any, name: str) -> Any:
        # Slices of a container are of its class too.
        return own[name] if name in own and self is view else kind.__getattribute__(self, name)

    view: Any = object.__new__(type(kind.__name__, (kind,), {"__getattribute__": __getattribute__}))
    object.__setattr__(view, "__dict__", vars(module))
    return view
