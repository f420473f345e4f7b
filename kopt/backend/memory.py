"""Tells in one pass whether any of many objects has another class, another `__dict__`, or other entries in a dict.

Asking each object takes 0.3 ms for a model of 16 layers, nearly all of it in cache misses that wait for each other.
CPython 3.11 and 3.12 keep each answer in one word of the object, and a gather reads those side by side.
"""

from __future__ import annotations

import ctypes
import functools
import sysconfig
from collections.abc import Iterable
from typing import Any

import numpy as np

_WORD = 8
_CLASS_AT, _VERSION_AT = _WORD, 3 * _WORD  # in any object, and in a dict
_place_of_dict = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(("_PyObject_GetDictPtr", ctypes.pythonapi))


def own_dict(value: Any) -> Any:
    """Of an instance, a module or a class, whatever its `__getattribute__` does. None if it has none."""
    place = _place_of_dict(value)
    return ctypes.py_object.from_address(place).value if place and ctypes.c_void_p.from_address(place) else None


class Words:
    """Whoever asks must have kept the objects alive."""

    def __init__(self, addresses: Iterable[int]) -> None:
        places = np.array(sorted(addresses) or [id(None) + _CLASS_AT], np.int64)
        span = ctypes.c_char * int(places[-1] - places[0] + _WORD)
        memory = np.frombuffer(span.from_address(int(places[0])), np.uint64)
        self._read = functools.partial(memory.take, (places - places[0]) // _WORD)
        self.accept()

    @classmethod
    def of_objects(cls, values: Iterable[Any]) -> Words:
        return cls(place for each in values for place in (id(each) + _CLASS_AT, _place_of_dict(each)) if place)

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
    if ctypes.sizeof(ctypes.c_void_p) != _WORD or sysconfig.get_config_var("Py_TRACE_REFS"):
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
