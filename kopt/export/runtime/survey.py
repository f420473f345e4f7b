"""Finds the names by which a module's `forward` reaches its settings. An exported file is given them instead."""

import functools
import inspect
import sys
import types
from collections.abc import Collection, Container
from typing import Any

import torch

from kopt.export.runtime.deep_settings import _DeepSettings
from kopt.export.runtime.marks import _first_name, _globals_of
from kopt.export.runtime.settings import _TRUSTED, _package_of

_CALLED_UNNAMED = {"forward", "__call__", "__getattr__", "__getattribute__", "__getitem__", "__iter__", "__len__"}
_READ_ANY_NAME = {"getattr", "vars", "__dict__", "asdict", "astuple", "attrgetter"}
_MACHINERY = {*vars(torch.nn.Module()), "_kopt_guard", "_kopt_built", "frozen_weights"} - {"training"}


@functools.cache
def _words_of(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The names that code mentions, and the strings in it."""
    names, strings = {*code.co_names}, set[str]()
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names, strings = names | _words_of(constant)[0], strings | _words_of(constant)[1]
        else:
            parts = constant if isinstance(constant, (tuple, frozenset)) else (constant,)
            strings.update(part for part in parts if isinstance(part, str))
    return frozenset(names), frozenset(strings)


def _origin_of(value: Any) -> str:
    if (package := _package_of(value)) in _TRUSTED:
        return "trusted"
    return "library" if "-packages" in str(getattr(sys.modules.get(package), "__file__", "")) else "user"


def _is_lasting(value: Any) -> bool:
    """Whether a library's global counts. Its other values are mostly caches and flags, which depend on the past."""
    return inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value) or type(value) in (int, float)


class _Survey(_DeepSettings):
    """A name counts if reachable code mentions it and something reachable has it. Each pass may reach more."""

    names: Any = frozenset()
    mentioned: Any = _CALLED_UNNAMED
    reads_any_name = False

    def __init__(
        self, root: Any, kind: Any, names: Collection[str] = (), varying: Container = (), carried: Collection[str] = ()
    ) -> None:
        self.names, self.mentioned = {*self.names, *names}, {*self.mentioned}
        known = None
        while known != (known := (len(self.names), len(self.mentioned), self.reads_any_name)):
            super().__init__(root, kind, self.names, varying, carried)

    def take(self, names: Any) -> None:
        self.names.update(name for name in names if isinstance(name, str) and name.isidentifier())
        self.names -= _MACHINERY

    def describe(self, value: Any, path: str, name: str) -> str:
        if isinstance(value, str):
            self.mentioned.add(value)  # it may be passed to getattr
        return super().describe(value, path, name)

    def open_object(self, value: Any, path: str, name: str) -> None:
        table, origin = getattr(value, "__dict__", {}), _origin_of(value)
        is_stock = origin == "trusted" and isinstance(value, torch.nn.Module)
        takes_all = self.reads_any_name and origin != "library" and not is_stock
        self.take(
            key
            for key, item in table.items()
            if torch.is_tensor(item) or ((takes_all or key in self.mentioned) and not (is_stock and key[:1] == "_"))
        )
        super().open_object(value, path, name)

    def open_namespace(self, owner: Any, path: str) -> None:
        origin, is_layer = _origin_of(owner), inspect.isclass(owner) and issubclass(owner, torch.nn.Module)
        for key, member in list(vars(owner).items()):
            if key.startswith("__") and key not in _CALLED_UNNAMED:  # operators and constructors
                counts = inspect.isfunction(member) and origin == "user" and inspect.isclass(owner) and not is_layer
                counts = counts and not member.__code__.co_filename.startswith("<string")
            elif origin == "trusted":
                counts = key in self.mentioned and inspect.isroutine(member) and (is_layer or inspect.ismodule(owner))
                if counts and is_layer and inspect.isfunction(member):
                    self.mentioned |= _words_of(inspect.unwrap(member).__code__)[0]
            elif inspect.ismodule(owner):
                counts = key in self.mentioned and (origin == "user" or _is_lasting(member))
            else:
                counts = key in self.mentioned or (self.reads_any_name and origin == "user" and key[:1] != "_")
            self.take([key] * counts)
        super().open_namespace(owner, path)

    def open_function(self, function: Any, path: str) -> None:
        code, is_users = function.__code__, _origin_of(function) == "user"
        names, strings = _words_of(code)
        self.mentioned |= names | strings
        self.reads_any_name |= is_users and not _READ_ANY_NAME.isdisjoint(names)
        shared = {_first_name(name): function.__globals__.get(name, _Survey.take) for name in _globals_of(code)}
        shared = {name: value for name, value in shared.items() if value is not _Survey.take}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if cell != types.CellType():
                shared[name] = cell.cell_contents
        self.take(name for name, value in shared.items() if name[:2] != "__" and (is_users or _is_lasting(value)))
        self.take(vars(function).keys() & self.mentioned - {"__wrapped__"} if is_users else ())
        if names & {"getattr", "hasattr"}:  # what it asks for may appear later
            self.take(each for each in strings if each[:2] != "__")
        super().open_function(function, path)
