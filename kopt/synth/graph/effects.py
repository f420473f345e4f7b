"""What a call gives back, and what it does to the containers among its arguments, such as a cache that grows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from kopt.export.runtime.flatten import open_container
from kopt.synth.graph.sizes import SYMBOLIC

PLAIN = (bool, int, float, str, type(None))


class NotCapturable(Exception):
    """The forward pass does something that a fixed graph cannot repeat."""


@dataclass(frozen=True)
class Output:
    index: int  # among the graph's


@dataclass(frozen=True)
class Given:
    """Something that the caller passed."""

    path: str


@dataclass(frozen=True)
class Made:
    """A container that the call makes. Its parts are like any result: these three kinds, or constants."""

    kind: type
    form: str  # as in `Structure`
    items: dict[Any, Any]
    attributes: dict[str, Any]
    number: int  # the same wherever it occurs


@dataclass(frozen=True)
class Change:
    """To a container among the arguments. A list gets all its items at once, under the key `...`."""

    path: str
    items: dict[Any, Any]
    attributes: dict[str, Any]
    removed: tuple[str, ...] = ()  # the steps to them: ".keys", "['mask']"


class Effects:
    """Made before the call, and asked after it."""

    def __init__(self, args: Any, kwargs: Any) -> None:
        self.outputs: list[Any] = []  # tensors and sizes
        self._paths: dict[int, str] = {}
        self._before: list[tuple[str, Any, dict[Any, Any], dict[str, Any]]] = []
        self._made: dict[int, tuple[Any, Made | None]] = {}
        self._remember(args, "args")
        self._remember(kwargs, "kwargs")

    def changes(self) -> list[Change]:
        found = []
        for path, container, old_items, old_attributes in self._before:
            _, items, attributes = _opened(container)
            removed = [f".{name}" for name in old_attributes if name not in attributes]
            changed = _differing(items, old_items)
            if isinstance(container, dict):
                removed += [f"[{key!r}]" for key in old_items if key not in items]
            elif changed or len(items) != len(old_items):
                if not isinstance(container, list):
                    raise NotCapturable(f"forward changes {path}, which is a {type(container).__name__}")
                changed = {...: list(container)}
            change = Change(path, self._each(changed), self._each(_differing(attributes, old_attributes)), (*removed,))
            found += [change] if change.items or change.attributes or removed else []
        return found

    def describe(self, item: Any) -> Any:
        if isinstance(item, (torch.Tensor, *SYMBOLIC)):
            self.outputs += [] if any(each is item for each in self.outputs) else [item]
            return Output(next(index for index, each in enumerate(self.outputs) if each is item))
        if id(item) in self._paths:
            return Given(self._paths[id(item)])
        if id(item) not in self._made:
            form, items, attributes = _opened(item)
            if not form:
                return item
            number = len(self._made)
            self._made[id(item)] = item, None
            self._made[id(item)] = item, Made(type(item), form, self._each(items), self._each(attributes), number)
        if (made := self._made[id(item)][1]) is None:
            raise NotCapturable(f"forward returns a {type(item).__name__} that holds itself")
        return made

    def _each(self, parts: dict[Any, Any]) -> dict[Any, Any]:
        return {key: self.describe(part) for key, part in parts.items()}

    def _remember(self, item: Any, path: str) -> None:
        if isinstance(item, (torch.Tensor, *SYMBOLIC, *PLAIN)) or id(item) in self._paths:
            return
        form, items, attributes = _opened(item)
        if not isinstance(item, tuple | type | torch.dtype):
            self._paths[id(item)] = path
        if form:
            self._before.append((path, item, items, attributes))
        for key, part in items.items():
            self._remember(part, f"{path}[{key!r}]")
        for name, part in attributes.items():
            self._remember(part, f"{path}.{name}")


def _opened(item: Any) -> tuple[str, dict[Any, Any], dict[str, Any]]:
    structure, parts = open_container(item)
    if structure is None:
        return "", {}, {}
    items = dict(zip(structure.keys, parts, strict=False))
    return structure.form, items, dict(zip(structure.attributes, parts[len(items) :], strict=True))


def _differing(new: dict[Any, Any], old: dict[Any, Any]) -> dict[Any, Any]:
    def is_same(one: Any, other: Any) -> bool:
        return one is other or (type(one) is type(other) and type(one) in PLAIN and one == other)

    return {key: part for key, part in new.items() if key not in old or not is_same(part, old[key])}
