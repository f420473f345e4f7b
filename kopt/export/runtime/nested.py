"""Calls whose arguments hold containers or objects."""

from collections.abc import Iterator
from typing import Any

import torch

from kopt.export.runtime.calls import _LEAF_TYPES, _Call
from kopt.export.runtime.flatten import flatten, paths_of


class _NestedCall(_Call):
    @staticmethod
    def outline(args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, list[torch.Tensor]]:
        values = (*args, *kwargs.values())
        if _LEAF_TYPES.issuperset(map(type, values)):
            return _Call.outline(args, kwargs)
        leaves, structure = flatten(values)
        key, tensors = _Call.outline(tuple(leaves), {})
        return (key, *kwargs, *map(type, values), *paths_of(structure, "")), tensors

    @staticmethod
    def leaves_of(values: tuple) -> Iterator[tuple[int, str, Any]]:
        leaves, structure = flatten(values)
        for path, leaf in zip(paths_of(structure, ""), leaves, strict=True):
            place, _, rest = path[1:].partition("]")
            yield int(place), rest, leaf
