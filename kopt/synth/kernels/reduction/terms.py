"""Expressions over named axes. Every address is affine in the axes, so kernels need no division to find data."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

# How many numbers a reduction carries. Moments are (count, mean, squared deviations); exponents are (max, sum).
STATES = {"sum": 1, "max": 1, "min": 1, "moments": 3, "exponents": 2}

_serial = itertools.count()


class Unsupported(Exception):
    """These calls have no form here; they stay as they are."""


@dataclass(frozen=True, order=True)
class Axis:
    name: str
    size: int

    @classmethod
    def fresh(cls, size: int) -> Axis:
        return cls(f"fresh{next(_serial):09}", size)


@dataclass(frozen=True)
class Affine:
    """A constant plus a multiple of each axis."""

    steps: tuple[tuple[Axis, int], ...] = ()
    start: int = 0

    @classmethod
    def of(cls, steps: Mapping[Axis, int], start: int = 0) -> Affine:
        return cls(tuple(sorted((axis, step) for axis, step in steps.items() if step and axis.size > 1)), start)

    @property
    def axes(self) -> frozenset[Axis]:
        return frozenset(axis for axis, _ in self.steps)

    def step(self, axis: Axis) -> int:
        return dict(self.steps).get(axis, 0)

    def substituted(self, mapping: Mapping[Axis, Affine]) -> Affine:
        steps: dict[Axis, int] = {}
        start = self.start
        for axis, step in self.steps:
            image = mapping.get(axis, Affine(((axis, 1),)))
            start += step * image.start
            for new, factor in image.steps:
                steps[new] = steps.get(new, 0) + step * factor
        return Affine.of(steps, start)


@dataclass(frozen=True, eq=False)
class Buffer:
    name: str
    dtype: torch.dtype = torch.float32
    scratch: int = 0  # its length, if the launcher allocates it for its own use


@dataclass(frozen=True, eq=False)
class Term:
    """An fp32 value for each point of its free axes. Equal terms are the same object.

    | op     | detail            | value |
    | load   | a Buffer          | its element at `address` |
    | index  |                   | `address` itself |
    | map    | a format string   | that formula of `args` |
    | reduce | a key of STATES   | states over `axes`, from one argument of elements or one for each state |
    | state  | a position        | that state of the reduction in `args` |
    | scan   | (kind, backwards) | the running "sum" or "prod" along the one axis in `axes` |
    | update |                   | `args[0]`; besides, `args[2]` is written where the load `args[1]` reads |
    """

    op: str
    detail: Any = None
    args: tuple[Term, ...] = ()
    axes: frozenset[Axis] = frozenset()
    address: Affine = field(default_factory=Affine)

    @cached_property
    def free(self) -> frozenset[Axis]:
        inside = self.address.axes.union(*(each.free for each in self.args))
        return inside - self.axes if self.op == "reduce" else inside

    @cached_property
    def mentioned(self) -> frozenset[Axis]:
        return self.address.axes.union(self.axes, *(each.mentioned for each in self.args))


_known: weakref.WeakValueDictionary[tuple[Any, ...], Term] = weakref.WeakValueDictionary()


def make(
    op: str, detail: Any = None, args: Iterable[Term] = (), axes: Iterable[Axis] = (), address: Affine | None = None
) -> Term:
    key = (op, detail, tuple(args), frozenset(axes), address or Affine())
    return _known.setdefault(key, Term(*key))


def load(buffer: Buffer, address: Affine) -> Term:
    return make("load", buffer, address=address)


def apply(formula: str, *args: Term) -> Term:
    return args[0] if formula == "{0}" else make("map", formula, args)


def reduce(kind: str, axes: Iterable[Axis], *args: Term) -> list[Term]:
    """The states of a reduction."""
    over, first = frozenset(axes), args[0]
    if not over <= first.free:
        raise Unsupported("a reduction along an axis that its argument does not have")
    if not over:
        zero, one = apply("{0} - {0}", first), apply("{0} - {0} + 1.0", first)
        return {"moments": [one, first, zero], "exponents": [first, one]}.get(kind, [first])
    inner = first.args[0] if first.op == "state" else None
    if inner and inner.detail == kind and STATES[kind] == 1 and not inner.axes & over:
        over, args = over | inner.axes, inner.args
    whole = make("reduce", kind, args, over)
    return [make("state", position, [whole]) for position in range(STATES[kind])]


def count(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def walk(roots: Iterable[Term]) -> list[Term]:
    """Every term once, each after its arguments."""
    seen: dict[Term, None] = {}

    def visit(term: Term) -> None:
        if term not in seen:
            for each in term.args:
                visit(each)
            seen[term] = None

    for root in roots:
        visit(root)
    return list(seen)


def rewritten(root: Term, rule: Callable[[Term], Term | None]) -> Term:
    """`root` with `rule` tried on every term, arguments first."""
    done: dict[Term, Term] = {}
    for term in walk([root]):
        rebuilt = make(term.op, term.detail, (done[each] for each in term.args), term.axes, term.address)
        done[term] = rule(rebuilt) or rebuilt
    return done[root]


def relabelled(root: Term, mapping: Mapping[Axis, Affine]) -> Term:
    """Renames, splits or mirrors axes. That loses no point, so it holds inside reductions over them too."""

    def rule(term: Term) -> Term:
        axes = Affine.of(dict.fromkeys(term.axes, 1)).substituted(mapping)
        detail = term.detail
        if term.op == "scan":
            if len(axes.steps) != 1:
                raise Unsupported("a scan's axis is split")
            detail = (detail[0], detail[1] != (axes.steps[0][1] < 0))
        return make(term.op, detail, term.args, axes.axes, term.address.substituted(mapping))

    return rewritten(root, rule)


def sampled(root: Term, axis: Axis, position: Affine) -> Term:
    """`root` at some positions of a free axis. Reductions over that axis still see all of it."""
    done: dict[Term, Term] = {}
    for term in walk([root]):
        if axis not in term.free:
            done[term] = term
        elif term.op == "update" or axis in term.axes:
            raise Unsupported("part of a scan or of an update is taken")
        else:
            address = term.address.substituted({axis: position})
            done[term] = make(term.op, term.detail, (done[each] for each in term.args), term.axes, address)
    return done[root]
