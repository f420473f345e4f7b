"""The axes of a step, found by unification: dimensions that meet in a call are the same axis.

A dimension may be several axes in a row, as after a reshape. So an axis splits when it meets smaller ones.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from kopt.synth.graph.sizes import Size


class Mismatch(Exception):
    """Two lists of axes do not divide the same elements alike."""


@dataclass(eq=False)
class Axis:
    size: Size
    parts: tuple[Axis, ...] | None = None  # once it is known to stand for these, the outermost first
    time: tuple[int, int] | None = None  # if it is time: its index in the first step, and what each step adds


def resolved(axes: Iterable[Axis]) -> list[Axis]:
    """The axes that these stand for, less those of one element."""
    found: list[Axis] = []
    for axis in axes:
        if axis.parts is not None:
            found += resolved(axis.parts)
        elif axis.time or axis.size != 1:
            found.append(axis)
    return found


def unify(left: Iterable[Axis], right: Iterable[Axis]) -> None:
    """Makes both count through the same elements in the same order."""
    left, right = resolved(left), resolved(right)
    while left and right:
        first, second = left.pop(0), right.pop(0)
        if first is not second and (first.time is None or first.time != second.time):
            _bind(first, second, left, right)
        left, right = resolved(left), resolved(right)
    if left or right:
        raise Mismatch


def _bind(first: Axis, second: Axis, after_first: list[Axis], after_second: list[Axis]) -> None:
    for axis, other, following in ((first, second, after_first), (second, first, after_second)):
        if axis.time:
            continue
        if axis.size == other.size:
            axis.parts = (other,)
            return
        if axis.size % other.size == 0:
            following.insert(0, Axis(axis.size // other.size))
            axis.parts = (other, following[0])
            return
    raise Mismatch
