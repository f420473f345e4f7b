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

from kopt.synth.codegen.opcodes import Formula, Type, X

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
class Expr:
    """An fp32 value for each point of its free axes. Equal expressions are the same object.

    | op     | detail            | value |
    | load   | a Buffer          | its element at `address` |
    | index  |                   | `address` itself |
    | map    | a Formula         | that formula of `args` |
    | reduce | a key of STATES   | states over `axes`, from one argument of elements or one for each state |
    | state  | a position        | that state of the reduction in `args` |
    | scan   | (kind, backwards) | the running "sum" or "prod" along the one axis in `axes` |
    | update |                   | `args[0]`; besides, `args[2]` is written where the load `args[1]` reads |
    """

    op: str
    detail: Any = None
    args: tuple[Expr, ...] = ()
    axes: frozenset[Axis] = frozenset()
    address: Affine = field(default_factory=Affine)

    @cached_property
    def free(self) -> frozenset[Axis]:
        inside = self.address.axes.union(*(each.free for each in self.args))
        return inside - self.axes if self.op == "reduce" else inside

    @cached_property
    def mentioned(self) -> frozenset[Axis]:
        return self.address.axes.union(self.axes, *(each.mentioned for each in self.args))


_known: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()


def make(
    op: str, detail: Any = None, args: Iterable[Expr] = (), axes: Iterable[Axis] = (), address: Affine | None = None
) -> Expr:
    key = (op, detail, tuple(args), frozenset(axes), address or Affine())
    return _known.setdefault(key, Expr(*key))


def load(buffer: Buffer, address: Affine) -> Expr:
    return make("load", buffer, address=address)


def apply(formula: Formula, *args: Expr) -> Expr:
    return args[0] if formula == X else make("map", formula.to(Type.FLOAT), args)


def reduce(kind: str, axes: Iterable[Axis], *args: Expr) -> list[Expr]:
    """The states of a reduction."""
    over, first = frozenset(axes), args[0]
    if not over <= first.free:
        raise Unsupported("a reduction along an axis that its argument does not have")
    if not over:
        zero, one = apply(X - X, first), apply(X - X + 1.0, first)
        return {"moments": [one, first, zero], "exponents": [first, one]}.get(kind, [first])
    inner = first.args[0] if first.op == "state" else None
    if inner and inner.detail == kind and STATES[kind] == 1 and not inner.axes & over:
        over, args = over | inner.axes, inner.args
    whole = make("reduce", kind, args, over)
    return [make("state", position, [whole]) for position in range(STATES[kind])]


def count(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def walk(roots: Iterable[Expr]) -> list[Expr]:
    """Every expression once, each after its arguments."""
    seen: dict[Expr, None] = {}

    def visit(expr: Expr) -> None:
        if expr not in seen:
            for each in expr.args:
                visit(each)
            seen[expr] = None

    for root in roots:
        visit(root)
    return list(seen)


def rewritten(root: Expr, rule: Callable[[Expr], Expr | None]) -> Expr:
    """`root` with `rule` tried on every expression, arguments first."""
    done: dict[Expr, Expr] = {}
    for expr in walk([root]):
        rebuilt = make(expr.op, expr.detail, (done[each] for each in expr.args), expr.axes, expr.address)
        done[expr] = rule(rebuilt) or rebuilt
    return done[root]


def relabelled(root: Expr, mapping: Mapping[Axis, Affine]) -> Expr:
    """Renames, splits or mirrors axes. That loses no point, so it holds inside reductions over them too."""

    def rule(expr: Expr) -> Expr:
        axes = Affine.of(dict.fromkeys(expr.axes, 1)).substituted(mapping)
        detail = expr.detail
        if expr.op == "scan":
            if len(axes.steps) != 1:
                raise Unsupported("a scan's axis is split")
            detail = (detail[0], detail[1] != (axes.steps[0][1] < 0))
        return make(expr.op, detail, expr.args, axes.axes, expr.address.substituted(mapping))

    return rewritten(root, rule)


def sampled(root: Expr, axis: Axis, position: Affine) -> Expr:
    """`root` at some positions of a free axis. Reductions over that axis still see all of it."""
    done: dict[Expr, Expr] = {}
    for expr in walk([root]):
        if axis not in expr.free:
            done[expr] = expr
        elif expr.op == "update" or axis in expr.axes:
            raise Unsupported("part of a scan or of an update is taken")
        else:
            address = expr.address.substituted({axis: position})
            done[expr] = make(expr.op, expr.detail, (done[each] for each in expr.args), expr.axes, address)
    return done[root]
