"""Notices quickly that something among a module's settings and tensors has been replaced."""

import itertools
import operator
from collections.abc import Callable, Container, Iterable
from typing import Any

import torch

from kopt.export.runtime.calls import _recogniser

_dict_version = torch._C._dynamo.guards.dict_version


class _Watch:
    """Fill it, then `start` it. It may see a change that does not matter, but misses none."""

    def __init__(self) -> None:
        self.tables: list[tuple[Any, Container | None, str]] = []  # containers, the keys that count, and their paths
        self.attributes: list[tuple[Any, str]] = []
        self.objects: list = []  # whose classes count
        self.readers: list[Callable[[], Any]] = []
        self.tensors: list[torch.Tensor] = []

    def start(self, ignored: Iterable[str] = ()) -> None:
        self.ignored = {*ignored}
        self.dicts = [each for each in self.tables if isinstance(each[0], dict) and each[0]]
        self.lists = [each for each in self.tables if not isinstance(each[0], (dict, tuple)) and each[0]]
        self.empty, self.versioned = [each[0] for each in self.tables if not each[0]], [each[0] for each in self.dicts]
        self.versions, self.entries = [*map(_dict_version, self.versioned)], [*map(self.entries_of, self.dicts)]
        self.named = [*zip(*self.attributes, strict=True)] or [(), ()]
        self.members, self.values = self.read_members(), self.read_values()
        self.layouts, self.same_layouts = self.read_layouts(), _recogniser(*self.tensors)
        # Work that was launched ahead of the check may still read memory that the module has let go.
        self.kept = [tensor.detach() for tensor in self.tensors]

    def holds(self) -> bool:
        if (versions := [*map(_dict_version, self.versioned)]) != self.versions:
            changed = itertools.compress(itertools.count(), map(operator.ne, versions, self.versions))
            if not all(_are_same(self.entries_of(self.dicts[place]), self.entries[place]) for place in changed):
                return False
            self.versions = versions
        if not self.same_layouts(*self.tensors):  # it also tells the modes of calls apart, which do not matter here
            if self.read_layouts() != self.layouts:
                return False
            self.same_layouts = _recogniser(*self.tensors)
        return (
            not any(self.empty) and _are_same(self.read_members(), self.members) and self.read_values() == self.values
        )

    def entries_of(self, entry: tuple) -> list:
        table, keys, path = entry
        if not (is_dict := isinstance(table, dict)) and not self.ignored:
            return [*table, table]
        items = [item for item in (table.items() if is_dict else enumerate(table)) if keys is None or item[0] in keys]
        if self.ignored:
            items = [item for item in items if f"{path}.{item[0]}".lstrip(".") not in self.ignored]
        return [*itertools.chain(*items)] if is_dict else [*(value for _, value in items), table]

    def read_members(self) -> list:
        attributes = map(getattr, *self.named, itertools.repeat(None))
        return [*map(type, self.objects), *attributes, *itertools.chain(*map(self.entries_of, self.lists))]

    def read_values(self) -> list:
        return [*map(torch.Tensor.data_ptr, self.tensors), *map(operator.call, self.readers)]

    def read_layouts(self) -> list:
        return [(t.dtype, t.device, t.shape, t.stride(), t.requires_grad) for t in self.tensors]


def _are_same(first: list, second: list) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))
