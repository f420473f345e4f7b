"""Where stored values live: C variables for scalars, and a program's scratch memory for blocks."""

from __future__ import annotations

import math
from dataclasses import dataclass

from kopt.hw.cpu.ir import ELEMENT_BYTES, NARROW_FLOATS, Shape
from kopt.hw.cpu.lowering.code import Index

_CACHE_LINE = 64


def c_type(element: str) -> str:
    """The C type in which an element is computed. Truth values are as wide as floats, to share their vectors."""
    return "f32" if element in NARROW_FLOATS else {"i1": "i32", "ptr": "i64"}.get(element, element)


def c_bytes(element: str) -> int:
    return ELEMENT_BYTES[c_type(element)]


def dense_strides(shape: Shape) -> tuple[str, ...]:
    return tuple(str(math.prod(shape[axis + 1 :])) if extent > 1 else "0" for axis, extent in enumerate(shape))


@dataclass(frozen=True)
class Buffer:
    name: str  # a pointer, or a scalar's variable
    strides: tuple[str, ...] = ()  # in elements
    borrowed: bool = False  # whether it may point into one of the caller's tensors
    rows: str = ""  # of a dot's left factor: only so many may be read, and the others count as zeros

    def at(self, index: Index) -> str:
        if not self.strides:
            return self.name
        terms = [
            position if stride == "1" else f"(i64)({position}) * {stride}"
            for position, stride in zip(index, self.strides, strict=True)
            if "0" not in (position, stride)
        ]
        return f"{self.name}[{' + '.join(terms) or 0}]"


@dataclass
class _Slot:
    offset: int
    size: int
    busy_until: int


class Scratch:
    """Hands out offsets, and reuses those whose values are dead, so that the working set stays in cache."""

    def __init__(self) -> None:
        self.size = 0
        self._slots: list[_Slot] = []

    def reserve(self, size: int, now: int, until: int) -> int:
        free = [slot for slot in self._slots if slot.busy_until < now and slot.size >= size]
        if free:
            slot = min(free, key=lambda slot: slot.size)
        else:
            slot = _Slot(self.size, size, until)
            self._slots.append(slot)
            # A spare line keeps blocks, whose sizes are powers of two, out of each other's cache sets.
            self.size += (math.ceil(size / _CACHE_LINE) + 1) * _CACHE_LINE
        slot.busy_until = max(now, until)
        return slot.offset
