"""A backend that can hand its graphs to another later. Tracing a deep model again would take many seconds a graph."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from torch import fx

from kopt.backend.guards import guard_hooks_and_layers

Bind = Callable[[fx.GraphModule], Callable]  # it may change the graph, and must add no guard


class Rebinding:
    def __init__(self, bind: Bind) -> None:
        self._bind = bind
        self._bound: dict[fx.GraphModule, Callable] = {}

    def use(self, bind: Bind) -> None:
        """Each graph is bound anew when it is next called, as torch's global state is then that of its start."""
        self._bind, self._bound = bind, {}

    def __call__(self, module: fx.GraphModule, example_inputs: Any = None) -> Callable:
        guard_hooks_and_layers()
        self._bound_to(module)
        return lambda *args: self._bound_to(module)(*args)

    def _bound_to(self, module: fx.GraphModule) -> Callable:
        if module not in self._bound:
            own = fx.GraphModule(module, copy.deepcopy(module.graph))
            own.meta.update(module.meta)
            self._bound[module] = self._bind(own)
        return self._bound[module]
