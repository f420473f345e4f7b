"""Settings of the kinds that few modules have: other objects, wrapped functions, loose tensors, and state."""

import collections
import enum
import functools
from collections.abc import Collection, Container
from typing import Any

import torch

from kopt.export.runtime.calls import _is_plain
from kopt.export.runtime.marks import _digest
from kopt.export.runtime.settings import _TRUSTED, _VALUES, _package_of, _Settings

_WRAPPED = ("__wrapped__", "__func__", "__self__", "fget", "func", "args", "keywords", "fn", "value")


def _content_of(tensor: torch.Tensor) -> str:
    return _digest(tensor.detach().cpu().flatten().clone().view(torch.uint8).numpy().tobytes())


def _is_open(value: Any) -> bool:
    """Whether its attributes are settings. Those of Python's and torch's own objects mostly are not."""
    is_holder = isinstance(value, (torch.nn.Module, torch.distributions.Distribution))
    return is_holder or _package_of(value) not in _TRUSTED or type(value).__name__.endswith("Namespace")


class _DeepSettings(_Settings):
    """The paths in `varying` are not described, since calls set them. Those in `carried` are not even watched."""

    def __init__(
        self, root: Any, kind: Any, names: Collection[str], varying: Container = (), carried: Collection[str] = ()
    ) -> None:
        self.varying, self.carried = varying, carried
        self.found: dict[str, Any] = {}
        super().__init__(root, kind, names)

    def visit(self, value: Any, path: str, name: str) -> None:
        self.found[path] = value
        if path not in self.varying and path not in self.carried:
            super().visit(value, path, name)
        elif path not in self.carried:
            kept = self.groups, self.later, self.seen
            self.groups, self.later, self.seen = collections.defaultdict(list), collections.deque(), dict(self.seen)
            self.describe(value, path, name)  # only to watch it
            self.groups, self.later, self.seen = kept

    def visit_global(self, scope: dict, name: str, path: str) -> None:
        # Kernels read the tensors beside `forward` as they read weights.
        self.holds_weights = scope is getattr(self.kind.forward, "__globals__", None) and torch.is_tensor(scope[name])
        super().visit_global(scope, name, path)
        self.holds_weights = False

    def open_items(self, items: Any, path: str, name: str) -> str:
        if isinstance(items, (tuple, list, dict, collections.deque)):
            return super().open_items(items, path, name)
        # A scripted module keeps its tables in C++.
        self.watch.readers.append(lambda: [id(item) for _, item in items.items()])
        self.groups[name].append((path, "scripted"))
        return super().open_items(dict(items.items()), path, name)

    def open_object(self, value: Any, path: str, name: str) -> None:
        super().open_object(value, path, name)
        slots = {slot for kind in type(value).__mro__ for slot in getattr(kind, "__slots__", ()) if slot in self.names}
        if isinstance(value, torch.nn.Module) and path not in self.modules:
            slots.add("training")
        if isinstance(value, torch.jit.ScriptModule):
            self.watch.attributes.append((value, "training"))
        for slot in sorted(slots):
            self.watch.attributes.append((value, slot))
            self.visit(getattr(value, slot, None), f"{path}.{slot}", slot)

    def describe_other(self, value: Any, path: str, name: str) -> str:
        if self.modules.get(path) is value:
            return super().describe_other(value, path, name)
        if isinstance(value, torch.nn.Module) and value._modules is self.root._modules:
            # The module that the root was made from, which its lambdas still refer to.
            self.watch.tables.append((vars(value), self.watched, path))
            ours = vars(self.root)
            return repr([key for key, item in vars(value).items() if key in self.names and item is not ours.get(key)])
        if isinstance(value, torch.Tensor):
            return self.describe_constant(value)
        if isinstance(value, (enum.Enum, torch.device)):
            return getattr(value, "type", None) or getattr(value, "name", "")
        text = ""
        if isinstance(value, (set, frozenset)):
            self.watch.tables.append((value, None, path))
            text = repr(sorted(repr(item) if isinstance(item, _VALUES) else "" for item in value))
        elif isinstance(value, (tuple, list, dict, collections.deque)):
            text = self.open_items(value, path, name)
        if _is_open(value):
            step = functools.partial(self.open_object, value, path, name)
            step() if self.holds_weights else self.later.append((step,))
            return text
        if hasattr(value, "tobytes"):  # an array
            self.watch.readers.append(value.tobytes)
            return _digest(value.tobytes())
        for part in _WRAPPED:
            if hasattr(type(value), part) or part in getattr(value, "__dict__", ()):
                self.visit(getattr(value, part, None), f"{path}.{part}", name)
        return text or type(value).__name__

    def describe_constant(self, tensor: torch.Tensor) -> str:
        """Kernels may hold its very values."""
        if not _is_plain(tensor) or tensor.is_meta:
            return type(tensor).__name__
        self.watch.tensors.append(tensor)
        self.watch.readers.append(lambda: tensor.is_inference() or tensor._version)
        return f"{tensor.dtype}{list(tensor.shape)} {_content_of(tensor)}"
