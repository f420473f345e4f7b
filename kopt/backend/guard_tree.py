"""Reads Dynamo's tree of guards: what is checked of each value, and the ways to what that value holds."""

from __future__ import annotations

import ast
import functools
import re
from typing import Any

from torch._C._dynamo.guards import DictGuardManager

OF_IDENTITY = {"TYPE_MATCH", "ID_MATCH", "NONE_MATCH", "NOT_NONE", "TRUE_MATCH", "FALSE_MATCH"}
OF_IDENTITY |= {"NO_TENSOR_ALIASING", "OBJECT_ALIASING"}


class Unwatchable(Exception):
    """A guard reads something by a way that is not known here."""


def is_about_arguments(source: str) -> bool:
    return "L['args']" in source or "L['kwargs']" in source


def kind_of(guard: Any) -> str:
    return type(guard).__name__


class GuardTree:
    """The guards of one value. Asking Dynamo is slow, and each new cache is watched anew, so answers are kept."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager

    @functools.cached_property
    def guards(self) -> list[Any]:
        """Raises if one compares an argument with something else: those two are checked apart."""
        guards: list[Any] = self._manager.get_leaf_guards()
        for guard in (each for each in guards if kind_of(each) == "OBJECT_ALIASING"):
            first, _, second = guard.verbose_code_parts()[0].partition("  #")[0].partition(" is ")
            if is_about_arguments(first) != is_about_arguments(second):
                raise Unwatchable
        return guards

    @functools.cached_property
    def only_layout_counts(self) -> bool:
        """Of a tensor's guards. Marks such as `mark_dynamic` leaves change no result."""
        return not any(map(_has_guards, self._manager.get_child_managers())) and all(
            kind_of(guard) in {"TENSOR_MATCH", *OF_IDENTITY} or "_dynamo_" in str(guard.verbose_code_parts())
            for guard in self.guards
        )

    @functools.cached_property
    def children(self) -> list[tuple[str, Any, GuardTree]]:
        """With the kind and the key of the way to each. One with no guards only has to exist, which dicts show."""
        manager = self._manager
        pairs = zip(manager.get_accessors(), manager.get_child_managers(), strict=True)
        found = [(*_parsed(accessor.repr()), child) for accessor, child in pairs if _has_guards(child)]
        for index, pair in manager.get_key_value_managers().items() if isinstance(manager, DictGuardManager) else ():
            found += [(kind, index, child) for kind, child in zip(("Key", "Value"), pair, strict=True) if child]
        return [(kind, key, GuardTree(child)) for kind, key, child in found]

    def of_items(self, values: Any) -> list[tuple[GuardTree, Any]]:
        """Of a call's arguments, by position or by name: the guards of each, and its value."""
        return [
            (child, values[[*values][key] if kind == "Value" else key])
            for kind, key, child in self.children
            if kind != "Key"
        ]


def _has_guards(manager: Any) -> bool:
    is_leaf = isinstance(manager, DictGuardManager) or manager.get_leaf_guards()
    return bool(is_leaf) or any(map(_has_guards, manager.get_child_managers()))


@functools.lru_cache(4096)
def _parsed(accessor: str) -> tuple[str, Any]:
    """Its kind and its key, from how Dynamo prints it."""
    found = re.fullmatch(r"(\w+)GuardAccessor(?:\((.*)\))?", accessor)
    if not found:
        raise Unwatchable
    kind, key = found.groups()
    try:
        return kind, ast.literal_eval(key) if kind.endswith("GetItem") else key
    except (ValueError, SyntaxError):
        raise Unwatchable from None
