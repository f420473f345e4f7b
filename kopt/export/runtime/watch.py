"""Notices quickly that something among a module's settings and tensors has been replaced."""

import itertools
import operator
from collections.abc import Callable, Container
from typing import Any

import torch

from kopt.export.runtime.calls import _recogniser

_dict_version = torch._C._dynamo.guards.dict_version


class _Watch:
    """Fill its lists, then `start` it. It may see a change that does not matter, but misses none."""

    def __init__(self) -> None:
        self.tables: list[tuple[dict, Container | None, Container]] = []  # the keys that count, and those that don't
        self.empty: list[Any] = []
        self.lists: list[Any] = []
        self.objects: list[Any] = []
        self.attributes: list[tuple[Any, str]] = []
        self.readers: list[Callable[[], Any]] = []
        self.tensors: list[torch.Tensor] = []
        self.found: Any = None

    def start(self) -> None:
        self.dicts = [table[0] for table in self.tables]
        self.versions = [*map(_dict_version, self.dicts)]
        self.entries = [*itertools.starmap(self.entries_of, self.tables)]
        self.members, self.values = self.read_members(), self.read_values()
        self.layouts, self.same_layouts = self.read_layouts(), _recogniser(*self.tensors)
        # Work that was launched ahead of the check may still read memory that the module has let go.
        self.kept = [tensor.detach() for tensor in self.tensors]

    def holds(self) -> bool:
        if (versions := [*map(_dict_version, self.dicts)]) != self.versions:
            for place in itertools.compress(itertools.count(), map(operator.ne, versions, self.versions)):
                now, then = self.entries_of(*self.tables[place]), self.entries[place]
                if len(now) != len(then) or not all(map(operator.is_, now, then)):
                    return False
            self.versions = versions
        if any(self.empty) or not all(map(operator.is_, self.read_members(), self.members)):
            return False
        if not self.same_layouts(*self.tensors):  # it also tells the modes of calls apart, which do not matter here
            if self.read_layouts() != self.layouts:
                return False
            self.same_layouts = _recogniser(*self.tensors)
        return self.read_values() == self.values

    def entries_of(self, table: dict, keys: Container | None, ignored: Container) -> list:
        counted = [key for key in table if (keys is None or key in keys) and key not in ignored]
        return [*counted, *map(table.__getitem__, counted)]

    def read_members(self) -> list:
        members = [*map(type, self.objects), *itertools.chain.from_iterable(self.lists)]
        return members + [getattr(owner, name, None) for owner, name in self.attributes]

    def read_values(self) -> list:
        return [*map(torch.Tensor.data_ptr, self.tensors), *map(len, self.lists), *map(operator.call, self.readers)]

    def read_layouts(self) -> list:
        return [(t.dtype, t.device, t.shape, t.stride(), t.requires_grad) for t in self.tensors]
