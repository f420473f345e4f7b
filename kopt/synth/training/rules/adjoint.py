"""The backward pass of a scan, which is a scan too: it runs from the last step to the first, and its states are the
gradients of the other's. Each step's values are computed again from the state that was stored before it.

A gradient is summed over the axes that its value lacks. A program does that for the axes that it holds, and over time.
The sums over the other axes are left to the caller, who gets their parts.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import torch
from torch import fx

from kopt.synth.codegen.derivatives import pullback
from kopt.synth.codegen.opcodes import Formula, Op, Type, X, Y, Z, constant, input_at, where
from kopt.synth.graph.ir import value
from kopt.synth.graph.sizes import Size, is_fixed
from kopt.synth.graph.specs import dense_spec
from kopt.synth.kernels.scan.derivation import NoScan
from kopt.synth.kernels.scan.emit import Roles
from kopt.synth.kernels.scan.step import TIME, Access, Kind, Output, Scan, State, Value

Axes = frozenset[int]


@dataclass(frozen=True)
class Gradient:
    """Describes a result of the backward scan. Its dimensions are those to sum over, and then the load's axes."""

    load: Value
    parts: int  # how many dimensions to sum over


def dense_output(
    source: Value, order: Sequence[int], sizes: Sequence[Size], dtype: torch.dtype | None = None
) -> Output:
    layout = dense_spec([sizes[axis] for axis in order], dtype or torch.float32)
    return Output(source, layout, Access(dict(zip(order, layout.stride, strict=True))))


class Adjoint:
    def __init__(
        self,
        forward: Scan,
        roles: Roles,
        block: int | None,
        saved: Mapping[Value, tuple[fx.Node, Access]],
        cotangents: Sequence[fx.Node],
        trained: Collection[fx.Node],
    ) -> None:
        """A program sums over `block` channels, if that is given. `saved` says where each state was stored."""
        self._sizes, self._split, self.roles = list(forward.sizes), dict[int, int](), roles
        if block is not None:
            [channel] = roles.channel
            if block != self._sizes[channel]:  # a new axis counts the blocks
                self._split[channel] = len(self._sizes)
                self._sizes.append(self._sizes[channel] // block)
                self._sizes[channel] = block
            self.roles = replace(roles, outer=(*roles.outer, *self._split.values()), is_whole=True)
        self._held = frozenset([*roles.inner, *roles.channel * self.roles.is_whole])
        self._again: dict[Value, Value] = {}
        self._spans: dict[Value, Axes] = {}  # the axes of its gradient: those along which it was expanded too
        self._active: set[Value] = set()
        values, dependent = forward.values, {each.before for each in forward.states}
        for each in values:
            if each.kind is Kind.STATE or each.tensor in trained or not self._active.isdisjoint(each.args):
                self._active.add(each)
            if not dependent.isdisjoint(each.args):
                dependent.add(each)
            self._again[each] = self._computed_again(each, saved)
            own = self._axes([*each.axes, *each.access.order])
            self._spans[each] = own.union(*map(self._spans.__getitem__, each.args)) - each.reduced

        # A state's gradient stays in parts too, which shows only once a step has been gone through.
        parts = dict.fromkeys(forward.states, Axes())
        while True:
            self._states: list[State] = []
            # The terms of each value's gradient, by the axes that they are yet to be summed over.
            self._terms: dict[Value, dict[Axes, Value]] = defaultdict(dict)
            carried = {x: Value(Kind.STATE, self._spans[x.before] | parts[x], name="carried") for x in parts}
            for state, gradient in carried.items():
                self._add(state.after, gradient, gradient.axes)
            self._start_from(forward.outputs, cotangents)
            for each in reversed([each for each in values if each in dependent]):
                self._pass_on(each)
            before, parts = parts, {each: axes.union(*self._terms[each.before]) for each, axes in parts.items()}
            if parts == before:
                break
        for state, gradient in carried.items():
            terms = self._terms[state.before].items()
            shares = [self._scaled(term, parts[state] - pending, -1) for pending, term in terms]
            renewed = reduce(partial(_apply, X + Y), shares) if shares else _ZERO
            self._states.append(State(gradient, _ZERO, renewed))
            self._add(state.initial, renewed, gradient.axes - {TIME})
        for each in reversed([each for each in values if each not in dependent]):
            self._pass_on(each)

        found = [self._result(x, *term) for x in values if x.kind is Kind.LOAD for term in self._terms[x].items()]
        self.gradients = [gradient for gradient, _ in found]
        self.scan = Scan(tuple(self._sizes), tuple(self._states), tuple(output for _, output in found))

    def _scaled(self, term: Value, axes: Axes, power: int) -> Value:
        """By a power of the number of elements."""
        if not is_fixed(count := math.prod(self._sizes[axis] for axis in axes)):
            raise NoScan
        return _apply(X * float(count) ** power, term) if axes else term

    def _axes(self, axes: Collection[int]) -> Axes:
        return frozenset([*axes, *(self._split[axis] for axis in axes if axis in self._split)])

    def _backwards(self, access: Access) -> Access:
        strides, step = dict(access.strides), access.strides.get(TIME, 0)
        strides |= {outer: strides[axis] * self._sizes[axis] for axis, outer in self._split.items() if axis in strides}
        strides |= {TIME: -step} if TIME in strides else {}
        return Access(strides, access.offset + (self._sizes[TIME] - 1) * step)

    def _load(self, tensor: fx.Node, access: Access, name: str) -> Value:
        return Value(Kind.LOAD, self._axes(access.strides), tensor=tensor, access=self._backwards(access), name=name)

    def _computed_again(self, each: Value, saved: Mapping[Value, tuple[fx.Node, Access]]) -> Value:
        if each.kind is Kind.STATE:
            return self._load(*saved[each], "state")
        if each.tensor is not None:
            return self._load(each.tensor, each.access, each.name)
        return replace(each, axes=self._axes(each.axes), args=tuple(self._again[x] for x in each.args))

    def _start_from(self, outputs: Sequence[Output], cotangents: Sequence[fx.Node]) -> None:
        is_last = Value(Kind.STATE, frozenset([TIME]), name="is_last")
        if any(TIME not in each.access.strides for each in outputs):
            self._states.append(State(is_last, _apply(constant(1.0)), _ZERO))
        for output, cotangent in zip(outputs, cotangents, strict=True):
            if value(cotangent).is_floating_point():
                given = self._load(cotangent, output.access, "cotangent")
                given = given if TIME in given.axes else _apply(where(X, Y, 0.0), is_last, given)
                self._add(output.value, given, given.axes)

    def _add(self, target: Value, term: Value, domain: Axes) -> None:
        """`term` is a part of the target's gradient at each point of `domain`."""
        if target not in self._active:
            return
        axes = self._spans[target]
        pending = domain - axes
        if TIME in axes and (now := pending & self._held):
            term = self._scaled(term, now - term.axes, 1)
            if now & term.axes:
                term = Value(Kind.SUM, term.axes - now, (term,), name="total")
            pending -= now
        terms = self._terms[target]
        terms[pending] = _apply(X + Y, terms[pending], term) if pending in terms else term

    def _pass_on(self, each: Value) -> None:
        again = self._again[each]
        for pending, gradient in self._terms[each].items():
            for position, (argument, given) in enumerate(zip(each.args, again.args, strict=True)):
                term = gradient
                if each.formula is not None:
                    own = pullback(each.formula, position, input_at(len(each.args)), each.name)
                    if own is None:
                        continue
                    term = _apply(own, *again.args, gradient)
                elif each.kind is Kind.MAX:  # equal peaks share the gradient
                    is_peak = _apply(Op.EQ(X, Y).to(Type.FLOAT), given, again)
                    term = _apply(X * Y / Z, gradient, is_peak, Value(Kind.SUM, again.axes, (is_peak,), name="peaks"))
                self._add(argument, term, pending | self._spans[each] | self._spans[argument])

    def _result(self, load: Value, pending: Axes, term: Value) -> tuple[Gradient, Output]:
        order = load.access.order
        if len(order) != len(set(order)):
            raise NoScan  # it reads a diagonal
        parts = sorted(pending - {TIME})
        if TIME in pending:
            total = Value(Kind.STATE, frozenset([TIME, *term.axes]), name="sum")
            self._states.append(State(total, _ZERO, term := _apply(X + Y, total, term)))
        own = [each for axis in order for each in (self._split.get(axis), axis) if each is not None]
        is_final = not parts and len(self._terms[load]) == 1
        output = dense_output(term, [*parts, *own], self._sizes, value(load.tensor).dtype if is_final else None)
        if TIME in own:
            step = output.access.strides[TIME]
            access = Access({**output.access.strides, TIME: -step}, (self._sizes[TIME] - 1) * step)
            output = replace(output, access=access)
        return Gradient(load, len(parts)), output


def _apply(formula: Formula, *args: Value) -> Value:
    """It depends only on the arguments that the formula reads."""
    read = sorted(_inputs_of(formula))
    if formula.op is Op.INPUT:
        return args[read[0]]
    args = tuple(args[at] for at in read)
    axes = frozenset[int]().union(*(each.axes for each in args))
    return Value(Kind.APPLY, axes, args, _renumbered(formula, read), name="gradient")


def _inputs_of(formula: Formula) -> set[int]:
    return {int(formula.number)} if formula.op is Op.INPUT else set().union(*map(_inputs_of, formula.args))


def _renumbered(formula: Formula, read: list[int]) -> Formula:
    if formula.op is Op.INPUT:
        return replace(formula, number=read.index(int(formula.number)))
    return replace(formula, args=tuple(_renumbered(each, read) for each in formula.args))


_ZERO = _apply(constant(0.0))
