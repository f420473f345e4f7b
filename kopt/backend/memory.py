"""Tells in one pass whether any of many objects has another class, another `__dict__`, or other entries in a dict.

Asking each object takes 0.3 ms for a model of 16 layers, nearly all of it in cache misses that wait for each other.
CPython 3.11 and 3.12 keep each answer in one word of the object, and a gather reads those side by side.
"""

from __future__ import annotations

import ctypes
import functools
import sysconfig
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

WORD = 8
_MOST_WORDS = 32
CLASS_AT, _VERSION_AT = WORD, 3 * WORD  # in any object, and in a dict
_place_of_dict = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(("_PyObject_GetDictPtr", ctypes.pythonapi))


def own_dict(value: Any) -> Any:
    """Of an instance, a module or a class, whatever its `__getattribute__` does. None if it has none."""
    place = _place_of_dict(value)
    return ctypes.py_object.from_address(place).value if place and ctypes.c_void_p.from_address(place) else None


def word_at(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def offset_of(word: int, start: int) -> int:
    """Where it first stands in the object that begins there. Raises `LookupError`."""
    for offset in range(0, _MOST_WORDS * WORD, WORD):
        if word_at(start + offset) == word:
            return offset
    raise LookupError


def field_of(holder: Any, name: str) -> int | None:
    """The address of an attribute that a function or a cell keeps in a word of its own."""
    offset = _fields().get((type(holder), name))
    return offset and id(holder) + offset


@functools.cache
def _fields() -> dict[tuple[type, str], int]:
    def probe(first: Any = 1, *, second: Any = 2) -> Any:
        return cell

    cell = types.CellType(probe)
    wanted = [(probe, name) for name in ("__code__", "__defaults__", "__kwdefaults__", "__closure__")]
    return {
        (type(holder), name): offset_of(id(getattr(holder, name)), id(holder))
        for holder, name in (*wanted, (cell, "cell_contents"))
    }


class Words:
    """Whoever asks must have kept the objects alive."""

    def __init__(self, addresses: Iterable[int]) -> None:
        places = np.array(sorted(addresses) or [id(None) + CLASS_AT], np.int64)
        span = ctypes.c_char * int(places[-1] - places[0] + WORD)
        memory = np.frombuffer(span.from_address(int(places[0])), np.uint64)
        self._read = functools.partial(memory.take, (places - places[0]) // WORD)
        self.accept()

    @classmethod
    def of_objects(cls, values: Iterable[Any], fields: Iterable[int] = ()) -> Words:
        places = (place for each in values for place in (id(each) + CLASS_AT, _place_of_dict(each)) if place)
        return cls([*places, *fields])

    @classmethod
    def of_dicts(cls, tables: Iterable[dict]) -> Words:
        return cls(id(each) + _VERSION_AT for each in tables)

    def accept(self) -> None:
        self._before = self._read().tobytes()

    def hold(self) -> bool:
        return self._read().tobytes() == self._before


@functools.cache
def is_readable() -> bool:
    """Whether this interpreter is laid out so."""
    if ctypes.sizeof(ctypes.c_void_p) != WORD or sysconfig.get_config_var("Py_TRACE_REFS"):
        return False
    probe = type("Probe", (), {})()
    probe.value = 0
    before, entries = Words.of_objects([probe]), Words.of_dicts([table := vars(probe)])
    is_quiet = own_dict(probe) is table and before.hold() and entries.hold()
    for number in range(1, 64):  # the interpreter comes to specialise a store that it often makes
        entries.accept()
        probe.value = number
        if entries.hold():
            return False
    probe.__dict__ = {}
    return is_quiet and not before.hold()
