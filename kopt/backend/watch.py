"""Notices that something has changed which some of Dynamo's guards read. It decides nothing: the guards do."""

from __future__ import annotations

import collections
import functools
import operator
import re
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kopt.backend.guard_tree import OF_IDENTITY, GuardTree, Unwatchable, kind_of
from kopt.backend.memory import Words, field_of, own_dict
from kopt.backend.tensor_memory import TensorWords

_Getter = Callable[[Any], Any]

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device)
_OF_ENTRIES = {"LENGTH_CHECK", "DICT_LENGTH", "DICT_CONTAINS", "DICT_VERSION"}
_ATTRIBUTES = {
    "TypeMRO": "__mro__",
    "Code": "__code__",
    "Closure": "__closure__",
    "FuncDefaults": "__defaults__",
    "FuncKwDefaults": "__kwdefaults__",
}
_PLAIN_LOOKUPS = (object.__getattribute__, types.ModuleType.__getattribute__)
_IMMUTABLE_CLASS = 1 << 8
_MISSING = object()


class _Links:
    """Ways from objects to what they hold."""

    def __init__(self) -> None:
        self.getters: list[_Getter] = []
        self.holders: list[Any] = []
        self.values: list[Any] = []

    def add(self, getter: _Getter, holder: Any, value: Any = None) -> None:
        self.getters.append(getter), self.holders.append(holder), self.values.append(value)  # type: ignore[func-returns-value]

    def read(self) -> Iterator[Any]:
        return map(operator.call, self.getters, self.holders)

    def hold(self) -> bool:
        try:
            return all(map(operator.is_, self.read(), self.values)) or all(map(_is_same, self.read(), self.values))
        except Exception:  # a property may do anything
            return False


class Watch:
    """Make it while the guards hold. It refers to no tensor and no root, and a root must be alive when it is asked.

    What lies in dicts is watched by their versions, and tensors, functions and cells by their own words. All else is
    read again, and guards of other kinds run again.
    """

    _layouts: TensorWords
    stamp: frozenset[int]  # its tensors' ids. It stays this very object while they keep their memory and layouts

    def __init__(self, roots: Iterable[tuple[GuardTree, Any]]) -> None:
        """Each root is a value with its guards."""
        self._objects: dict[int, Any] = {}
        self._dicts: dict[int, dict] = {}
        self._in_dicts, self._elsewhere, self._tensors, self._guards = _Links(), _Links(), _Links(), _Links()
        self._fields: dict[int, Any] = {}  # by address, with their values, whose ids must not be used again
        self._ids: list[int] = []
        self._read_already: set[tuple] = set()
        for tree, value in (roots := list(roots)):
            self._visit(tree, value)
        self._identities, self._versions = (
            Words.of_objects(self._objects.values(), self._fields),
            Words.of_dicts(self._dicts.values()),
        )
        for _, value in roots:
            self._objects.pop(id(value), None)
        if not self._accept_tensors():
            raise Unwatchable

    def holds(self) -> bool:
        return self.words_hold() and self.readings_hold()

    def words_hold(self) -> bool:
        """The quick half. After it, the tensors are known to be alive and in the same memory."""
        return self._versions.hold() and self._identities.hold() and self._layouts.hold(self._tensors.read)

    def readings_hold(self) -> bool:
        return self._elsewhere.hold() and self._guards.hold()

    def tensors(self) -> list[Tensor]:
        """All that the guards read, in a fixed order."""
        return [*self._tensors.read()]

    def renew(self) -> bool:
        """The guards have just held. Returns whether they still read the same objects, so that this can go on."""
        if not (self._identities.hold() and self._in_dicts.hold()):
            return False
        self._versions.accept()
        return self._accept_tensors()

    def _accept_tensors(self) -> bool:
        tensors = self.tensors()
        ids, before = [*map(id, tensors)], self._ids
        if not (before and ids == before and self._layouts.hold(self._tensors.read)):
            self._ids, self._layouts, self.stamp = ids, TensorWords(tensors), frozenset(ids)
        return len(self.stamp) == len(tensors) and self.holds()

    def _visit(self, tree: GuardTree, value: Any) -> None:
        self._note(value)
        for guard in tree.guards:
            if not _is_settled(guard, value):
                self._guards.add(guard, value, True)
        for kind, key, child in tree.children:
            getter, holder, is_watched = _way(value, kind, key)
            if isinstance(item := getter(holder), Tensor):
                if not (is_watched and type(item) in (Tensor, nn.Parameter) and child.only_layout_counts):
                    raise Unwatchable
                if (id(item),) not in self._read_already:  # a guard holds tied weights together
                    self._read_already.add((id(item),))
                    self._tensors.add(getter, holder)
                continue
            if (id(holder), kind, key) not in self._read_already:
                self._read_already.add((id(holder), kind, key))
                if not is_watched and (field := field_of(holder, _ATTRIBUTES.get(kind, key))):
                    self._fields[field] = holder, item
                elif not is_watched:
                    self._elsewhere.add(getter, holder, item)
                elif kind != "Type" and kind != "GetGenericDict" and not _is_constant(item):
                    self._in_dicts.add(getter, holder, item)
            self._visit(child, item)

    def _note(self, value: Any) -> None:
        """It, and the dicts in which its attributes are looked up."""
        if id(value) in self._objects or type(value) in _CONSTANTS:
            return
        if isinstance(value, dict):
            self._dicts[id(value)] = value
        if type(value) in (dict, collections.OrderedDict) or (isinstance(value, type) and _is_immutable(value)):
            return
        self._objects[id(value)] = value
        own = own_dict(value)
        tables = [own.get(name) for name in ("_parameters", "_buffers", "_modules")] if own else []
        for each in (own, *tables * isinstance(value, nn.Module), type(value)):
            self._note(each)
        for each in value.__mro__ if isinstance(value, type) else ():
            self._note(each)


def _way(value: Any, kind: str, key: Any) -> tuple[_Getter, Any, bool]:
    """A getter and what it is called with, and whether nothing but a watched word can change what it gives."""
    if kind in ("DictGetItem", "TupleGetItem", "ListGetItem", "GetItem"):
        if kind == "DictGetItem" and type(value) is not dict:
            return lambda table: dict.__getitem__(table, key), value, True
        return operator.itemgetter(key), value, type(value) in (dict, tuple)
    if kind in ("Key", "Value"):  # an OrderedDict's order changes with no new version
        return lambda table: [*(table.keys() if kind == "Key" else table.values())][key], value, type(value) is dict
    if kind in ("Type", "TypeDict", "GetGenericDict"):
        return type if kind == "Type" else own_dict, value, True
    if kind in _ATTRIBUTES:
        return operator.attrgetter(_ATTRIBUTES[kind]), value, False
    if kind not in ("GetAttr", "GenericGetAttr"):
        raise Unwatchable
    is_plain = kind == "GenericGetAttr" or type(value).__getattribute__ in _PLAIN_LOOKUPS
    own, inherited = own_dict(value) or {}, _inherited(key, type(value))
    if is_plain and not isinstance(value, type):
        if key in own and not hasattr(type(inherited), "__set__"):
            return operator.itemgetter(key), own, True
        if key not in own and inherited is not _MISSING and not hasattr(type(inherited), "__get__"):
            return functools.partial(_inherited, key), type(value), True
    return (
        (operator.attrgetter(key) if kind == "GetAttr" else lambda it: object.__getattribute__(it, key)),
        value,
        False,
    )


def _inherited(name: str, kind: type) -> Any:
    return next((vars(each)[name] for each in kind.__mro__ if name in vars(each)), _MISSING)


def _is_settled(guard: Any, value: Any) -> bool:
    """Whether its answer stands while the watched words do."""
    kind = kind_of(guard)
    if kind in OF_IDENTITY or (kind == "EQUALS_MATCH" and _is_constant(value)):
        return True
    if kind == "NO_HASATTR" and isinstance(value, nn.Module):  # each would raise an AttributeError, which is slow
        name, own = re.search(r", '(\w+)'\)", guard.verbose_code_parts()[0]), type(value)
        is_plain = own.__getattribute__ in _PLAIN_LOOKUPS and own.__getattr__ is nn.Module.__getattr__
        return is_plain and name is not None and _inherited(name[1], own) is _MISSING
    return kind in _OF_ENTRIES and type(value) in (dict, collections.OrderedDict, tuple)


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else type(value) in _CONSTANTS


def _is_immutable(kind: type) -> bool:
    return bool(kind.__flags__ & _IMMUTABLE_CLASS)


def _is_same(found: Any, known: Any) -> bool:
    return found is known or (type(found) is types.MethodType and found == known)
