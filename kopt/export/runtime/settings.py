"""Finds all that a module's `forward` can reach, since kernels may have any of it built in."""

import collections
import enum
import gc
import inspect
import sys
import types
from collections.abc import Container, Iterable
from typing import Any

import torch

from kopt.export.runtime.calls import _is_plain
from kopt.export.runtime.marks import _digest, _first_name, _read_code, _source_mark
from kopt.export.runtime.watch import _Watch

_TRUSTED = {"torch", "triton", "numpy", "kopt", *sys.stdlib_module_names}
_VALUES = (int, float, complex, str, bytes, type(None), torch.dtype, torch.memory_format, slice, range, enum.Enum)
_CONTAINERS = (tuple, list, dict, set, frozenset, collections.deque)
_TABLES = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
_CALLED_UNNAMED = {"forward", "__call__", "__getattr__", "__getattribute__", "__getitem__", "__iter__", "__len__"}
_READ_ANY_NAME = {"getattr", "vars", "__dict__", "asdict", "astuple", "attrgetter"}
_WRAPPED = ("__wrapped__", "__func__", "__self__", "fget", "func", "args", "keywords", "fn", "value")


def _dropout_field(module: Any) -> str | None:
    if isinstance(module, torch.nn.modules.dropout._DropoutNd):
        return "p"
    return "dropout" if isinstance(module, (torch.nn.RNNBase, torch.nn.MultiheadAttention)) else None


def _content_of(tensor: torch.Tensor) -> str:
    return _digest(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes())


class _Settings:
    """Follows the names that the code mentions through attributes, classes, globals, closures and hooks.

    The code of torch and of Python is trusted to stay the same. In other installed `libraries` the globals may be
    caches, so there only code and numbers count. `varying` paths are not described, and `carried` ones not watched.
    """

    def __init__(
        self,
        root: Any,
        kind: type,
        libraries: Any = None,
        varying: Container = (),
        carried: Iterable = (),
        reads_any_name: bool = False,
    ) -> None:
        self.root, self.kind, self.varying, self.carried = root, kind, varying, {*carried}
        self.libraries, self.finds_libraries = {*(libraries or ())}, libraries is None
        self.names, self.reads_any_name = {*_CALLED_UNNAMED, *_TABLES, "training"}, reads_any_name
        known = None
        while known != (known := (len(self.names), self.reads_any_name)):  # new names open more attributes
            self.walk()

    def digests(self, source: bool = False) -> dict[str, str]:
        groups = collections.defaultdict(list)
        for name, path, text in self.entries:
            groups[name].append((path, text))
        marks = [_source_mark(code) if source else _read_code(code).mark for code in self.code]
        return {name: _digest(group) for name, group in sorted(groups.items())} | {"code": _digest(marks)}

    def differences(self, verified: dict[str, str]) -> list[str]:
        found = self.digests()
        if found["code"] != verified["code"] and self.digests(source=True)["code"] == verified["source"]:
            found["code"] = verified["code"]
        return [name for name in found | verified if name != "source" and found.get(name) != verified.get(name)]

    def walk(self) -> None:
        self.entries: list[tuple[str, str, str]] = []  # the nearest name, the path, and what is there
        self.code: list[types.CodeType] = []
        self.found: dict[str, Any] = {}
        self.tensors: dict[str, torch.Tensor] = {}  # those whose values are read at each call
        self.watch, self.later = _Watch(), collections.deque[tuple]()
        self.watch.found = self.found  # held, so that nothing else takes their ids
        self.scope = getattr(self.kind.forward, "__globals__", None)  # type: ignore[attr-defined]
        modules = self.modules = dict(self.root.named_modules())
        self.seen = {id(module._modules): (path, module) for path, module in modules.items()}
        self.in_tree = True
        for path, module in modules.items():
            self.open_object(module, path, "submodules")
        self.in_tree = False
        for name in ("_global_forward_hooks", "_global_forward_pre_hooks") if len(modules) > 1 else ():
            self.visit(getattr(torch.nn.modules.module, name), name, "global hooks")
        self.entries.append(("default type", "", str(torch.get_default_dtype())))
        self.watch.readers.append(torch.get_default_dtype)
        while self.later:
            step, *arguments = self.later.popleft()
            step(*arguments)

    def origin_of(self, module_name: Any) -> str:
        package = str(module_name).partition(".")[0]
        if package in _TRUSTED:
            return "trusted"
        if self.finds_libraries and "-packages" in str(getattr(sys.modules.get(package), "__file__", "")):
            self.libraries.add(package)
        return "library" if package in self.libraries else "user"

    def origin(self, value: Any) -> str:
        if inspect.isfunction(value):
            return self.origin_of(value.__globals__.get("__name__"))
        if isinstance(value, types.ModuleType):
            return self.origin_of(value.__name__)
        return self.origin_of((value if isinstance(value, type) else type(value)).__module__)

    def visit(self, value: Any, path: str, name: str) -> None:
        self.found[path] = value
        if path in self.carried:
            return
        if path not in self.varying:
            self.entries.append((name, path, self.describe(value, path, name)))
            return
        kept = self.entries, self.later, self.seen, self.names
        self.entries, self.later, self.seen, self.names = [], collections.deque(), {}, set()
        self.describe(value, path, name)  # only to watch it
        self.entries, self.later, self.seen, self.names = kept

    def describe(self, value: Any, path: str, name: str) -> str:
        if isinstance(value, _VALUES):
            if isinstance(value, str):
                self.names.add(value)  # it may be passed to getattr
            return repr(value)
        identity = id(value._modules if isinstance(value, torch.nn.Module) else value)
        if identity in self.seen and not isinstance(value, tuple):
            first, known = self.seen[identity]
            if known is not value and vars(known) is not vars(value):  # the module that this one was made from
                self.watch.tables.append((vars(value), self.names, ()))
                first += "".join(k for k, v in vars(value).items() if k in self.names and v is not vars(known).get(k))
            return f"as {first}"
        if self.origin(value) != "trusted" or not callable(value):
            self.seen[identity] = path, value
        if isinstance(value, torch.Tensor):
            return self.describe_tensor(value, path)
        if isinstance(value, _CONTAINERS):
            if hasattr(value, "__dict__") and self.origin(value) != "trusted":
                self.later.append((self.open_object, value, path, name))
            return self.describe_container(value, path, name)
        if inspect.isfunction(value) and self.origin(value) != "trusted":
            self.later.append((self.open_function, value, path))
        elif isinstance(value, types.ModuleType):
            self.later.append((self.open_namespace, value, path, self.names))
        elif isinstance(value, type) and self.origin(value) != "trusted":
            self.later.append((self.open_class, value, path))
        elif self.origin(value) != "trusted" or isinstance(value, torch.nn.Module) or "Namespace" in str(type(value)):
            if self.in_tree:  # its tensors are weights too
                self.open_object(value, path, name)
            else:
                self.later.append((self.open_object, value, path, name))
        elif hasattr(value, "tobytes"):  # numpy's
            self.watch.readers.append(value.tobytes)
            return _digest(value.tobytes())
        else:
            for part in _WRAPPED:
                inner = getattr(value, part, None) if hasattr(type(value), part) or callable(value) else None
                if inner is not None and not isinstance(inner, types.ModuleType):
                    self.visit(inner, f"{path}.{part}", name)
            return str(getattr(value, "__name__", None) or getattr(value, "type", type(value).__name__))
        return ""

    def describe_tensor(self, tensor: torch.Tensor, path: str) -> str:
        if not _is_plain(tensor):
            return type(tensor).__name__
        self.watch.tensors.append(tensor)
        if self.in_tree or tensor.is_meta:
            self.tensors[path] = tensor
            return f"{tensor.dtype}{list(tensor.shape)}"
        self.watch.readers.append(lambda: tensor.is_inference() or tensor._version)
        return f"{tensor.dtype}{list(tensor.shape)} {_content_of(tensor)}"

    def describe_container(self, items: Any, path: str, name: str) -> str:
        keys: Any = list(items) if isinstance(items, dict) else range(len(items))
        paths = [f"{path}.{key!s}".lstrip(".") if isinstance(key, _VALUES) else path for key in keys]
        carried = {key for key, each in zip(keys, paths, strict=True) if each in self.carried}
        if not items and not isinstance(items, tuple):
            self.watch.empty.append(items)
        elif isinstance(items, dict):
            self.watch.tables.append((items, None, carried))
        elif carried:
            self.watch.readers.append(lambda: [id(item) for key, item in enumerate(items) if key not in carried])
        elif not isinstance(items, tuple):
            self.watch.lists.append(items)
        if isinstance(items, (set, frozenset)):
            return repr(sorted(repr(item) for item in items if isinstance(item, _VALUES))) + str(len(items))
        values = dict.values(items) if isinstance(items, dict) else items
        for index, (key, each, item) in enumerate(zip(keys, paths, values, strict=True)):
            # A hook's key counts all the hooks of the process.
            self.visit(item, f"{path}.{index}" if name.endswith("hooks") else each, name or key)
        return str(len(items))

    def open_object(self, value: Any, path: str, name: str) -> None:
        is_root, origin = value is self.root, self.origin(value)
        self.entries.append((name, path, self.open_class(self.kind if is_root else type(value), path)))
        for subclass in type(value).__mro__[: type(value).__mro__.index(self.kind)] if is_root else ():
            self.open_members(subclass, path, skipped={"forward", "_apply"})
        self.watch.objects.append(value)
        table, skipped = getattr(value, "__dict__", {}), {_dropout_field(value)}
        if isinstance(value, torch.nn.Module):
            skipped |= {*_TABLES, *(("training",) if path in self.modules else ()), *(("forward",) if is_root else ())}
            skipped |= {key for key in table if key.startswith("_") and (origin == "trusted" or "_hooks" in key)}
            for part, group in zip(_TABLES[: 3 if is_root else 5], ("", "", name, "hooks", "hooks"), strict=False):
                self.describe_container(table[part], f"{path}.{part}" if group == "hooks" else path, group)
        self.names.update(key for key, item in table.items() if isinstance(item, torch.Tensor))
        if self.reads_any_name and (origin == "user" or is_root or "Namespace" in str(type(value))):
            self.names.update(key for key in table if key not in vars(_BARE_MODULE) and not key.startswith("_kopt"))
        paths = {key: f"{path}.{key}".lstrip(".") for key in sorted(self.names.intersection(table) - skipped)}
        prefix = f"{path}." if path else ""
        carried = {each.removeprefix(prefix) for each in self.carried if each.startswith(prefix)}
        self.watch.tables.append((table, None if self.reads_any_name else self.names, carried))
        for key, each in paths.items():
            self.visit(table[key], each, key)
        for key in sorted(self.names.intersection(getattr(type(value), "__slots__", ()))):
            self.watch.attributes.append((value, key))
            self.visit(getattr(value, key, None), f"{path}.{key}", key)

    def open_class(self, kind: type, path: str) -> str:
        """Returns what stands for it: the names of trusted classes, and where any other was first met."""
        marks = []
        for base in kind.__mro__:
            if base not in (object, torch.nn.Module):
                if -id(base) not in self.seen:
                    self.seen[-id(base)] = path, base
                    self.later.append((self.open_members, base, path))
                marks.append(base.__name__ if self.origin(base) == "trusted" else self.seen[-id(base)][0])
        return " ".join(marks[:1] if self.origin(kind) == "trusted" else marks)

    def open_members(self, kind: type, path: str, skipped: Container = ()) -> None:
        table, origin = gc.get_referents(vars(kind))[0], self.origin(kind)  # the dict behind the read-only view
        is_layer = issubclass(kind, torch.nn.Module)
        if origin == "trusted" and not is_layer:
            return
        self.watch.tables.append((table, self.names if is_layer or origin != "user" else None, ()))
        for key, member in sorted(table.items()):
            is_written = inspect.isfunction(member) and not member.__code__.co_filename.startswith("<string")
            if key.startswith("__") and key not in _CALLED_UNNAMED:
                counts = is_written and origin == "user" and not is_layer
            else:
                counts = key in self.names or (self.reads_any_name and origin == "user" and not key.startswith("_"))
            if not counts or key in skipped or isinstance(member, types.MemberDescriptorType):
                continue
            if origin == "trusted" and self.origin(member) == "trusted":
                if inspect.isfunction(member):  # one of torch's layers
                    self.open_function(inspect.unwrap(member), f"{path}.{key}")
            else:
                self.visit(member, f"{path}.{key}".lstrip("."), "methods" if hasattr(member, "__get__") else key)

    def open_function(self, function: Any, path: str) -> None:
        origin, code, scope = self.origin(function), _read_code(function.__code__), function.__globals__
        self.names |= code.names
        used = {name: scope[name] for name in code.globals if name in scope and "__" not in _first_name(name)[:2]}
        for name, value in used.items():
            if isinstance(value, types.ModuleType):
                self.open_namespace(value, f"{path}.{_first_name(name)}", code.names)
        if origin == "trusted":
            return
        self.code.append(function.__code__)
        self.watch.tables.append((scope, code.globals, ()))
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        cells = {name: cell for name, cell in cells.items() if cell != types.CellType()}  # one may still be empty
        used = {_first_name(name): value for name, value in used.items() if not isinstance(value, types.ModuleType)}
        for name, value in used.items():
            self.in_tree = scope is self.scope and isinstance(value, torch.Tensor)  # kernels read these as weights
            self.visit_shared(value, f"{path}.{name}", name, origin)
        self.in_tree = False
        for name, cell in cells.items():
            self.visit_shared(cell.cell_contents, f"{path}.{name}", name, origin)
        if origin == "user":
            self.reads_any_name |= not _READ_ANY_NAME.isdisjoint(code.names)
            self.watch.attributes += [(cell, "cell_contents") for cell in cells.values()]
            self.watch.attributes += [(function, name) for name in ("__code__", "__defaults__", "__kwdefaults__")]
            for name in ("__defaults__", "__kwdefaults__"):
                if getattr(function, name):
                    self.visit(getattr(function, name), f"{path}.{name}", "defaults")
            self.watch.tables.append((vars(function), self.names, ()))
            for name in sorted(self.names.intersection(vars(function))):
                self.visit(vars(function)[name], f"{path}.{name}", name)

    def open_namespace(self, module: types.ModuleType, path: str, names: Any) -> None:
        """A Python module, of which the code mentions these names."""
        table, origin = vars(module), self.origin(module)
        # Judges turn dropout off by replacing its functions.
        keys = sorted(key for key in names if key in table and "__" not in key and "dropout" not in key)
        if (identity := (id(module), *keys)) in self.seen:
            return
        self.seen[identity] = path, module  # type: ignore[index]
        self.watch.tables.append((table, keys, ()))
        for key in keys:
            value = table[key]
            if isinstance(value, types.ModuleType):
                if origin == "user" or value.__name__.startswith(f"{module.__name__}."):
                    self.open_namespace(value, f"{path}.{key}", names)
            elif origin != "trusted":
                self.visit_shared(value, f"{path}.{key}", key, origin)
            elif inspect.isroutine(value) and (self.origin(value) != "trusted" or value.__name__ != key):
                self.visit(value, f"{path}.{key}", "functions")

    def visit_shared(self, value: Any, path: str, name: str, origin: str) -> None:
        is_code = isinstance(value, type) or inspect.isroutine(value)
        if is_code or origin == "user" or type(value) in (int, float):
            self.visit(value, path, "functions" if is_code else name)


_BARE_MODULE = torch.nn.Module()
