"""Sizes that may take any value in a range."""

import bisect
import functools
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch

from kopt.export.runtime.calls import _Unverified


@functools.cache
def _size_code(expression: int | str) -> CodeType:
    return compile(str(expression), "<size>", "eval")


def _size_at(expression: int | str, sizes: dict[str, int]) -> int:
    return eval(_size_code(expression), {}, sizes)  # the expressions are this file's own, such as "2*n"


class Ranges:
    """Each name's least and greatest value. Layouts may then hold expressions, and `(int, "n+1")` is a whole number."""

    def __init__(self, **bounds: tuple[int, int]) -> None:
        self.bounds = bounds

    def fit(self, inputs: dict[str, Any], leaves: dict[str, Any]) -> tuple[dict[str, int], dict[str, Any]]:
        """The sizes of a call, and `inputs` at those sizes."""
        equations = []
        for path, wanted in inputs.items():
            leaf: Any = leaves.get(path)
            if isinstance(wanted, tuple) and wanted[0] is int and type(leaf) is int:
                equations.append((wanted[1], leaf, path))
            elif isinstance(wanted, tuple) and wanted[0] is not int and torch.is_tensor(leaf):
                equations += [(size, found, path) for size, found in zip(wanted[1], leaf.shape, strict=False)]
        equations.sort(key=lambda equation: len(str(equation[0])))
        sizes: dict[str, int] = {}
        for expression, found, path in equations * len(self.bounds):
            if len(unknown := (self.bounds.keys() - sizes.keys()).intersection(_size_code(expression).co_names)) == 1:
                name = unknown.pop()
                sizes[name] = self.solve(name, expression, found, sizes, path)
        sizes = {name: sizes.get(name, low) for name, (low, _) in self.bounds.items()}
        return sizes, {path: self.at(wanted, sizes) for path, wanted in inputs.items()}

    def solve(self, name: str, expression: str, found: int, sizes: dict[str, int], path: str) -> int:
        low, high = self.bounds[name]
        least, most = (_size_at(expression, sizes | {name: end}) for end in (low, high))
        if not least <= found <= most:
            raise _Unverified("shape", f"{path} has a size of {found}, and only {least} to {most} were verified")
        return low + bisect.bisect_left(range(low, high), found, key=lambda n: _size_at(expression, sizes | {name: n}))

    def at(self, wanted: Any, sizes: dict[str, int]) -> Any:
        if not isinstance(wanted, tuple):
            return wanted
        if wanted[0] is int:
            return repr(_size_at(wanted[1], sizes))
        return wanted[0], *(tuple(_size_at(size, sizes) for size in part) for part in wanted[1:])


class Within:
    """A variant that serves only a part of the ranges. With None, the original serves that part."""

    def __init__(self, variant: Any, **bounds: tuple[int, int]) -> None:
        self.variant, self.bounds = variant, bounds

    def __getattr__(self, name: str) -> Any:
        return getattr(self.variant, name)

    def plan(self, guard: Any, call: Any, args: tuple, kwargs: dict[str, Any]) -> Callable | None:
        if not all(low <= call.sizes[name] <= high for name, (low, high) in self.bounds.items()):
            return None
        if self.variant is None:
            return guard.original
        return self.variant.plan(guard, call, args, kwargs)
