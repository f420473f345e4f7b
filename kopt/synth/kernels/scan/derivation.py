"""Derives a scan from a loop, with the pointwise calls that make its inputs and those that finish its results.

A call that does not fit is cut out of the kernel, and the derivation starts again. It then runs for all steps at once,
before the scan or after it. Only a call that a state depends on, and that depends on one, cannot be cut.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence, Set
from dataclasses import dataclass, field

import torch
from torch import fx

from kopt.synth.codegen.formulas import FLOATS, TYPES
from kopt.synth.graph.ir import Graph, arguments, is_call, is_view, only_user, storages, value
from kopt.synth.graph.sizes import Size, always, expression_of, is_fixed, largest
from kopt.synth.graph.specs import TensorSpec, dense_spec, spec_of
from kopt.synth.kernels.scan.axes import Axis, Mismatch, resolved
from kopt.synth.kernels.scan.expressions import Expression, Shaped, broadcast, filled, fresh_axes, interpret, reduces
from kopt.synth.kernels.scan.lifting import Lifter
from kopt.synth.kernels.scan.loops import Loop
from kopt.synth.kernels.scan.norms import NORMS, interpret_norm
from kopt.synth.kernels.scan.step import TIME, Access, Kind, Output, Scan, State, Value

aten = torch.ops.aten

_MOST_INLINED = 400  # calls, counted anew for each use
_LONGEST_OPTIONAL = 256  # of an axis that is reduced only for a result, and that programs would otherwise share out


class NoScan(Exception):
    """The step is not one that a kernel can take."""


class _Cut(Exception):
    def __init__(self, node: fx.Node) -> None:
        self.node = node


@dataclass
class Uses:
    """What reads the results of one call of the body, outside the loop."""

    stacks: list[fx.Node] = field(default_factory=list)  # `stack` or `cat` of exactly all its steps, in either order
    last: bool = False
    scattered: bool = False  # anything else


@dataclass(frozen=True)
class Result:
    role: str  # "tensor": it stands for the node. "last", "sequence": it is the node's in the last step, or in all.
    node: fx.Node
    shaped: Shaped
    layout: TensorSpec


def uses_of(loop: Loop) -> dict[fx.Node, Uses]:
    inside = {each for step in loop.steps for each in step.values()}
    found: dict[fx.Node, Uses] = {}
    for node in loop.body:
        instances = [step.get(node) for step in loop.steps]
        outside = {user: each for each in reversed(instances) if each for user in each.users if user not in inside}
        for user, earliest in outside.items():
            uses = found.setdefault(node, Uses())
            if is_call(user, aten.stack, aten.cat) and list(user.args[0]) in (instances, instances[::-1]):
                uses.stacks.append(user)
            elif earliest is instances[-1]:
                uses.last = True
            else:
                uses.scattered = True
    return found


class Derivation:
    @classmethod
    def of(cls, graph: Graph, loop: Loop) -> Derivation:
        cut: set[fx.Node] = set()
        while True:
            try:
                return cls(graph, loop, cut)
            except _Cut as error:
                if error.node in cut:
                    raise NoScan from error
                cut.add(error.node)

    def __init__(self, graph: Graph, loop: Loop, cut: set[fx.Node]) -> None:
        self.graph, self.loop, self.cut = graph, loop, cut
        self.uses, self.written = uses_of(loop), graph.written_storages()
        self.absorbed: list[fx.Node] = []  # the calls whose work the kernel takes over, apart from the loop's own
        self.distinct: list[Sequence[Axis]] = []
        self.budget = _MOST_INLINED
        self.after_reading: set[fx.Node] = set()  # what follows from a sum that no state needs
        self.dependent = _descendants(loop.carried, loop.body)
        self.deferred = _descendants(cut & self.dependent, loop.body)  # these run after the kernel
        if not self.deferred.isdisjoint(loop.initial):
            raise NoScan
        self.states = {node: self._leaf(Kind.STATE, node, fresh_axes(node)) for node in loop.initial}
        self.known = {earlier: self.states[node] for earlier, node in loop.carried.items()}
        for node in loop.body:
            if node in self.dependent and node not in self.deferred:
                self.known[node] = self._dependent(node)
        try:
            self.renewed = {node: self._matching(self._read(node), node) for node in self.states}
            self.initial = {node: self._matching(self._initial(node), node) for node in self.states}
        except Mismatch as error:
            raise NoScan from error
        self.results = self._results()
        if not self.results or not all(len(set(axes)) == len(axes) for axes in map(resolved, self.distinct)):
            raise NoScan

    def _leaf(self, kind: Kind, node: fx.Node, dims: tuple[Axis, ...]) -> Shaped:
        if not torch.is_tensor(value(node)) or value(node).dtype not in (TYPES if kind is Kind.LOAD else FLOATS):
            raise NoScan
        if value(node).device != self.graph.device:
            raise NoScan
        return Shaped(Expression(kind, node=node, dims=dims), dims)

    def _dependent(self, node: fx.Node) -> Shaped:
        is_optional = _descendants([node], self.loop.body).isdisjoint(self.loop.initial)
        try:
            if is_call(node, *NORMS):
                shaped = None if is_optional else interpret_norm(node, self._read)
            else:
                shaped = interpret(node, self._read, self.distinct)
        except Mismatch:
            shaped = None
        if shaped is None:
            raise _Cut(node)
        if reduces(node) and is_optional:
            before = max(largest(each.numel()) for each in value(node.all_input_nodes))
            # A second sum, as in a norm of what is read, would leave each whole state to a single program.
            if before > _LONGEST_OPTIONAL * largest(value(node).numel()) or node in self.after_reading:
                raise _Cut(node)
            self.after_reading |= _descendants([node], self.loop.body)
        self.distinct.append(shaped.dims)
        return shaped

    def _read(self, node: fx.Node) -> Shaped:
        """What does not depend on a state is read anew for each use, as each may lay it along other axes."""
        if node in self.known:
            return self.known[node]
        if node in self.loop.slices:
            return self._slice(node)
        self.budget -= 1
        is_changed = any(storages(each) & self.written for each in (node, *node.all_input_nodes))
        if node not in self.cut and self.budget > 0 and not reduces(node) and not is_changed:
            try:
                shaped = interpret(node, self._read if node in self.loop.body else self._outside, self.distinct)
            except Mismatch as error:
                raise _Cut(node) from error
            if shaped:
                self.absorbed.append(node)
                return shaped
        return self._leaf(Kind.LOAD, node, fresh_axes(node))

    def _outside(self, node: fx.Node) -> Shaped:
        """A tensor that is the same in every step, even if it is the very slice that the body's own step reads."""
        if node in self.loop.slices or node in self.loop.body or node in self.loop.carried:
            raise NoScan
        return self._read(node)

    def _slice(self, node: fx.Node) -> Shaped:
        taken = self.loop.slices[node]
        source = self._outside(taken.source)
        axes = resolved([source.dims[taken.dim]])
        if len(axes) != 1:
            raise _Cut(taken.source)
        axes[0].parts = (Axis(axes[0].size, time=(taken.index, self.loop.direction)),)
        kept = [Axis(1)] * (value(node).dim() == len(source.dims))
        return Shaped(source.expression, (*source.dims[: taken.dim], *kept, *source.dims[taken.dim + 1 :]))

    def _initial(self, state: fx.Node) -> Shaped:
        given = self.loop.initial[state]
        return self._outside(given) if isinstance(given, fx.Node) else filled(given, ())

    def _matching(self, shaped: Shaped, state: fx.Node) -> Expression:
        if len(shaped.dims) > len(self.states[state].dims):
            raise NoScan
        broadcast(shaped, self.states[state].dims)
        self.distinct.append(self.states[state].dims)
        return shaped.expression

    def _results(self) -> list[Result]:
        loop = self.loop
        results: list[Result] = []
        handed_on = {each for node in self.deferred for each in node.all_input_nodes if each in self.known}
        later = _descendants(self._instances(), self.graph.nodes)
        for node, shaped in self.known.items():
            uses, tensor = self.uses.get(node, Uses()), value(node)
            stacks = [self._finished(each, shaped, later) for each in uses.stacks]
            results += filter(None, stacks)
            if uses.scattered or None in stacks or node in handed_on:
                steps = len(loop.steps)
                time = Axis(steps, time=(0, 1) if loop.direction > 0 else (steps - 1, -1))
                layout = dense_spec((steps, *tensor.shape), tensor.dtype)
                results.append(Result("sequence", node, Shaped(shaped.expression, (time, *shaped.dims)), layout))
            elif uses.last:
                results.append(Result("last", node, shaped, dense_spec(tensor.shape, tensor.dtype)))
        return results

    def _instances(self) -> list[fx.Node]:
        return [each for step in self.loop.steps for node, each in step.items() if node in self.dependent]

    def _finished(self, stack: fx.Node, step: Shaped, later: set[fx.Node]) -> Result | None:
        """The stack, or the last of the calls after it that the kernel can make as well."""
        steps, dim = len(self.loop.steps), arguments(stack)["dim"] % value(stack).dim()
        time = Axis(steps, time=(0, 1) if stack.args[0][0] in self.loop.steps[0].values() else (steps - 1, -1))
        dims = list(step.dims)
        if is_call(stack, aten.cat) and dims.pop(dim).size != 1:
            return None
        shaped = Shaped(step.expression, (*dims[:dim], time, *dims[dim:]))
        node, best = stack, (stack, shaped)
        while (user := only_user(node)) and user not in self.cut and self._may_follow(user, node, later):
            shaped = self._following(user, node, shaped)
            self.absorbed.append(user)
            node, best = user, best if is_view(user) else (user, shaped)
        tensor = value(best[0])
        return Result("tensor", *best, spec_of(tensor))

    def _may_follow(self, user: fx.Node, source: fx.Node, later: set[fx.Node]) -> bool:
        others = [each for each in user.all_input_nodes if each is not source]
        if not later.isdisjoint(others) or not torch.is_tensor(value(user)) or storages(source) & self.written:
            return False
        before, after = largest(value(source).numel()), largest(value(user).numel())
        return after <= before <= _LONGEST_OPTIONAL * after and value(user).dtype in FLOATS

    def _following(self, user: fx.Node, source: fx.Node, shaped: Shaped) -> Shaped:
        if is_call(user, aten.flip) and len(user.args[1]) == 1:
            dims = list(shaped.dims)
            axes = resolved([dims[user.args[1][0]]])
            if len(axes) != 1 or axes[0].time is None:
                raise _Cut(user)
            dims[user.args[1][0]] = Axis(axes[0].size, time=(axes[0].size - 1 - axes[0].time[0], -axes[0].time[1]))
            return Shaped(shaped.expression, tuple(dims))
        try:
            result = interpret(user, lambda each: shaped if each is source else self._outside(each), self.distinct)
        except Mismatch:
            result = None
        lost = set(resolved(shaped.dims)) - set(resolved(result.dims if result else ()))
        reduced = {axis for each in self.known.values() for axis in _reduced_in(each.expression)}
        if result is None or any(each.time or not is_fixed(each.size) for each in lost) or (reduced and lost - reduced):
            raise _Cut(user)
        self.distinct.append(result.dims)
        return result

    def scan(self, lifter: Lifter) -> Scan:
        """Adds to the graph the calls that must run for all steps before it."""
        while True:
            builder = _Builder(self.loop, lifter)
            scan = self._built(builder)
            if not self._join_axes(scan, builder.numbers):
                return scan

    def _join_axes(self, scan: Scan, numbers: dict[Axis, int]) -> bool:
        """A state and its normaliser never meet along their keys. As two axes, those would multiply the work."""
        together: list[Set[int | None]] = [each.axes for each in scan.values] + [
            set(each.access.order) for each in scan.outputs
        ]
        together += [{numbers.get(axis) for axis in resolved(each)} for each in self.distinct]
        for (first, one), (second, other) in itertools.combinations(numbers.items(), 2):
            is_alike = always(first.size == second.size) and (one in scan.reduced) == (other in scan.reduced)
            if is_alike and not any(one in each and other in each for each in together):
                second.parts = (first,)
                return True
        return False

    def _built(self, builder: _Builder) -> Scan:
        states = []
        for node, state in self.states.items():
            before, initial, after = map(builder.value, (state.expression, self.initial[node], self.renewed[node]))
            states.append(State(before, initial, after))
        outputs = [
            Output(builder.value(each.shaped.expression), each.layout, builder.access(each.shaped.dims, each.layout))
            for each in self.results
        ]
        sizes = (len(self.loop.steps), *(axis.size for axis in builder.numbers))
        return Scan(sizes, tuple(states), tuple(outputs))


class _Builder:
    """Numbers the axes, which are settled now, and makes one value of expressions that turned out to be equal."""

    def __init__(self, loop: Loop, lifter: Lifter) -> None:
        self.loop, self.lifter = loop, lifter
        self.numbers: dict[Axis, int] = {}
        self._made: dict[Expression, Value] = {}
        self._equal: dict[Hashable, Value] = {}

    def value(self, expression: Expression) -> Value:
        if expression not in self._made:
            made = self._new(expression)
            strides = tuple((axis, expression_of(stride)) for axis, stride in sorted(made.access.strides.items()))
            access = strides, expression_of(made.access.offset)
            key = made.kind, made.axes, made.args, made.formula, made.tensor or expression.node, access
            self._made[expression] = self._equal.setdefault(key, made)
        return self._made[expression]

    def access(self, dims: Sequence[Axis], layout: TensorSpec) -> Access:
        strides: dict[int, Size] = {}
        offset: Size = 0
        for dim, stride in zip(dims, layout.stride, strict=True):
            axes = resolved([dim])
            for at, axis in enumerate(axes):
                own = stride * math.prod(each.size for each in axes[at + 1 :])
                first, change = axis.time or (0, 1)
                offset += first * own
                strides[self._number(axis)] = strides.get(self._number(axis), 0) + change * own
        axes = resolved(dims)
        time = next(((*axis.time, axis.size) for axis in axes if axis.time), (0, 1, 0))
        varying = {axis: stride for axis, stride in strides.items() if stride != 0}
        return Access(varying, offset, tuple(map(self._number, axes)), time)

    def _number(self, axis: Axis) -> int:
        return TIME if axis.time else self.numbers.setdefault(axis, len(self.numbers) + 1)

    def _new(self, expression: Expression) -> Value:
        kind, node, dims = expression.kind, expression.node, expression.dims
        if kind is Kind.STATE:
            return Value(kind, frozenset([TIME, *map(self._number, resolved(dims))]), name="state")
        if node is not None:
            name = node.name if node.meta.get("kind") == "input" else node.meta.get("source", "x").rpartition(".")[2]
            if node in self.loop.body:
                steps, node = len(self.loop.steps), self.lifter.lift(node)
                dims = (Axis(steps, time=(0, 1) if self.loop.direction > 0 else (steps - 1, -1)), *dims)
            access = self.access(dims, spec_of(value(node)))
            return Value(kind, frozenset(access.strides), tensor=node, access=access, name=name)
        args = tuple(map(self.value, expression.args))
        axes, reduced = frozenset().union(*(each.axes for each in args)), set(map(self._number, resolved(dims)))
        if TIME in reduced or not reduced <= axes:
            raise NoScan
        return Value(kind, axes - reduced, args, expression.formula, name=expression.name)


def _descendants(sources: Iterable[fx.Node], among: Iterable[fx.Node]) -> set[fx.Node]:
    """With the sources themselves."""
    found = set(sources)
    for node in among if found else ():
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _reduced_in(expression: Expression) -> list[Axis]:
    """By this call, of which a mean's sum is a part."""
    parts = (expression, *expression.args)
    return [axis for each in parts if each.kind in (Kind.SUM, Kind.MAX) for axis in resolved(each.dims)]
