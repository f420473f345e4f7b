"""An operator's variants are plain functions."""

from collections.abc import Callable
from typing import Any, NamedTuple

from kopt.export.runtime.calls import _Call


class _Operator(NamedTuple):
    function: Callable

    def plan(self, guard: Any, call: _Call, args: tuple, kwargs: dict[str, Any]) -> Callable:
        def run(tensors: list, args: tuple, kwargs: dict[str, Any]) -> Any:
            args, kwargs = call.as_verified(args, kwargs)
            return self.function(*args, **kwargs)

        return run
