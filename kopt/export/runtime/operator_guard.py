"""An operator's variants are plain functions."""

from collections.abc import Callable
from typing import Any, NamedTuple

from kopt.export.runtime.calls import _Call


class _Operator(NamedTuple):
    function: Callable
    launch: Any = None  # what shortens the launches of the file's kernels, and so makes up for the guard's time

    def plan(self, guard: Any, call: _Call, args: tuple, kwargs: dict[str, Any]) -> Callable:
        function = self.function
        if self.launch:
            self.launch()
        if not (kwargs or call.by_name) and call.by_position == [*range(len(args))]:
            return lambda tensors, args, kwargs: function(*args)

        def run(tensors: list, args: tuple, kwargs: dict[str, Any]) -> Any:
            args, kwargs = call.as_verified(args, kwargs)
            return function(*args, **kwargs)

        return run
