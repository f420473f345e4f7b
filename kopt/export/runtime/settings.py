"""Describes and watches all that a module's `forward` can reach, since kernels may have any of it built in."""

import collections
import gc
import inspect
import sys
import types
from collections.abc import Collection, Container
from typing import Any

import torch

from kopt.export.runtime.calls import _is_plain
from kopt.export.runtime.marks import _code_mark, _digest, _first_name, _globals_of, _source_mark
from kopt.export.runtime.watch import _Watch

_TRUSTED = {"torch", "triton", "numpy", "kopt", *sys.stdlib_module_names}  # their code is taken not to be edited
_VALUES = (int, float, complex, str, bytes, types.NoneType, torch.dtype, torch.memory_format, slice, range)
_TABLES = {"_parameters": "weights", "_buffers": "weights", "_modules": "submodules"}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")


def _package_of(value: Any) -> str:
    if inspect.isfunction(value) or inspect.ismodule(value):
        name = getattr(value, "__globals__" if inspect.isfunction(value) else "__dict__").get("__name__")
    else:
        name = (value if inspect.isclass(value) else type(value)).__module__
    return str(name).partition(".")[0]


def _dropout_field(module: Any) -> str | None:
    if isinstance(module, torch.nn.modules.dropout._DropoutNd):
        return "p"
    return "dropout" if isinstance(module, (torch.nn.RNNBase, torch.nn.MultiheadAttention)) else None


class _Settings:
    """Follows `names` through attributes, classes, globals and closures, and takes in all weights and hooks."""

    def __init__(self, root: Any, kind: Any, names: Collection[str], *changing: Container) -> None:
        self.root, self.kind, self.names, self.modules = root, kind, names, dict(root.named_modules())
        self.watched = {*names, *_TABLES, *_HOOKS, "training", "p", "dropout", "frozen_weights"}
        self.groups: dict[str, list] = collections.defaultdict(list)  # paths and what is there, by the nearest name
        self.code: list[types.CodeType] = []
        self.tensors: dict[str, torch.Tensor] = {}  # those whose values are read at each call
        self.seen = {id(module): path for path, module in self.modules.items()}
        self.watch, self.later, self.holds_weights = _Watch(), collections.deque[tuple](), True
        for path, module in self.modules.items():
            self.open_object(module, path, "submodules")
        self.holds_weights = False
        for name in _HOOKS if len(self.modules) > 1 else ():
            self.open_items(getattr(torch.nn.modules.module, f"_global{name}"), f"_global{name}", "hooks")
        self.groups["default_dtype"].append(str(torch.get_default_dtype()))
        self.watch.readers.append(torch.get_default_dtype)
        self.later += [(self.open_namespace, each, each.__name__) for each in (torch, torch.nn.functional)]
        while self.later:
            step, *arguments = self.later.popleft()
            step(*arguments)

    def digests(self, mark: Any = _code_mark) -> dict[str, str]:
        return {name: _digest(group) for name, group in self.groups.items()} | {
            "@code": _digest([*map(mark, self.code)])
        }

    def differences(self, verified: dict[str, str]) -> list[str]:
        found = self.digests() | {"@source": verified["@source"]}
        if found["@code"] != verified["@code"] and self.digests(_source_mark)["@code"] == verified["@source"]:
            found["@code"] = verified["@code"]
        return [name for name in found | verified if found.get(name, "") != verified.get(name, "")]

    def visit(self, value: Any, path: str, name: str) -> None:
        self.groups[name].append((path, self.describe(value, path, name)))

    def describe(self, value: Any, path: str, name: str) -> str:
        is_code = isinstance(value, (types.FunctionType, types.BuiltinFunctionType, type))
        if isinstance(value, _VALUES):
            return repr(value)
        if is_code and _package_of(value) in _TRUSTED and not hasattr(value, "__wrapped__"):
            return value.__name__
        if inspect.ismodule(value) or inspect.isclass(value):
            return self.name_namespace(value, path)
        if not isinstance(value, tuple) and self.seen.setdefault(id(value), path) != path:
            return f"the same as {self.seen[id(value)]}"
        if isinstance(value, torch.Tensor) and _is_plain(value) and self.holds_weights:
            self.watch.tensors.append(value)
            self.tensors[path] = value
            return f"{value.dtype}{list(value.shape)}"
        if type(value) in (tuple, list, dict):
            return self.open_items(value, path, name)
        if inspect.isfunction(value) and _package_of(value) not in _TRUSTED:
            self.later.append((self.open_function, value, path))
            return "a function"
        return self.describe_other(value, path, name)

    def describe_other(self, value: Any, path: str, name: str) -> str:
        return "a submodule" if self.modules.get(path) is value else "nothing that was verified"

    def open_items(self, items: Any, path: str, name: str) -> str:
        self.watch.tables.append((items, None, path))
        pairs = items.items() if hasattr(items, "items") else enumerate(items)
        for place, (key, item) in enumerate(
            sorted(pairs, key=lambda pair: str(pair[0])) if name == "weights" else pairs
        ):
            is_label = isinstance(key, (*_VALUES, tuple)) and name != "hooks"  # a hook's key counts all that were made
            self.visit(item, f"{path}.{key if is_label else place!s}".lstrip("."), name)
        return f"{len(items)} items"

    def open_names(self, table: dict, path: str, skipped: Container = ()) -> None:
        self.watch.tables.append((table, self.watched, path))
        for name in sorted(table.keys() & self.names):
            if name not in skipped:
                self.visit(table[name], f"{path}.{name}".lstrip("."), name)

    def open_object(self, value: Any, path: str, name: str) -> None:
        self.watch.objects.append(value)
        self.groups[name].append((path, self.name_namespace(self.kind if value is self.root else type(value), path)))
        # The root's own hooks and wrappers run around the guard.
        around = {"forward", "__init__", "_apply"} if value is self.root else set()
        for subclass in type(value).__mro__[: type(value).__mro__.index(self.kind)] if around else ():
            self.open_names(gc.get_referents(vars(subclass))[0], path, around)
        if isinstance(value, torch.nn.Module):
            for table, group in _TABLES.items():
                self.open_items(vars(value)[table], path, group)
            for table in () if around else _HOOKS:
                self.open_items(vars(value)[table], f"{path}.{table}", "hooks")
            around |= {"training", _dropout_field(value) or ""}  # the guard has rules of its own for these
        self.open_names(getattr(value, "__dict__", {}), path, around)

    def name_namespace(self, owner: Any, path: str) -> str:
        """Of a class or a Python module. One of the user's goes by where it was first met, as its name may change."""
        for each in getattr(owner, "__mro__", [owner]):
            if id(each) not in self.seen and each not in (object, torch.nn.Module):
                self.seen[id(each)] = path
                self.later.append((self.open_namespace, each, path))
        return owner.__name__ if _package_of(owner) in _TRUSTED else f"first at {self.seen[id(owner)]}"

    def open_namespace(self, owner: Any, path: str) -> None:
        table = gc.get_referents(vars(owner))[0] if inspect.isclass(owner) else vars(owner)  # not a read-only view
        # In torch's own, only what has been patched counts. Dropout is patched to turn it off.
        own = table.keys() & self.names if _package_of(owner) in _TRUSTED else ()
        self.open_names(table, path, {name for name in own if "dropout" in name or not _is_patch(table[name], name)})

    def open_function(self, function: Any, path: str) -> None:
        self.code.append(function.__code__)
        used = [name for name in _globals_of(function.__code__) if _first_name(name) in self.names]
        self.watch.tables.append((function.__globals__, used, path))
        for name in sorted(function.__globals__.keys() & used, key=_first_name):
            self.visit_global(function.__globals__, name, f"{path}.{_first_name(name)}")
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        parts = [
            (cell, "cell_contents", name) for name, cell in cells if name in self.names and cell != types.CellType()
        ]
        parts += [
            (function, name, "defaults") for name in ("__defaults__", "__kwdefaults__") if getattr(function, name)
        ]
        self.watch.attributes += [(function, "__code__"), *(part[:2] for part in parts)]
        for owner, attribute, name in parts:
            self.visit(getattr(owner, attribute), f"{path}.{name}", name)
        self.open_names(vars(function), path)

    def visit_global(self, scope: dict, name: str, path: str) -> None:
        self.visit(scope[name], path, _first_name(name))


def _is_patch(value: Any, name: str) -> bool:
    is_function = isinstance(value, (types.FunctionType, types.BuiltinFunctionType))
    return is_function and (_package_of(value) not in _TRUSTED or value.__name__ != name)
