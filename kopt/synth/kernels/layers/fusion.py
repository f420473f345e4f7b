"""Follows a tile that a kernel holds through the calls that read it: views, pointwise calls, norms and rotations."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import fx

from kopt.synth.codegen.formulas import CASTS, FLOATS
from kopt.synth.codegen.opcodes import Type
from kopt.synth.codegen.pointwise import operation_of
from kopt.synth.elements import indices, values
from kopt.synth.elements.indices import Digit, Index
from kopt.synth.elements.reader import RESHAPES, Position, Reader, Unreadable, is_widening, pointwise
from kopt.synth.elements.values import Kind, Substitution, Value
from kopt.synth.graph.ir import is_call, is_view, storages, value
from kopt.synth.kernels.layers.stages import Part
from kopt.synth.patterns.norms import Norm
from kopt.synth.patterns.rope import Rope

Pattern = Norm | Rope

_MOST_STEPS = 64
_WIDEST_HEAD = 256


@dataclass(frozen=True)
class Held:
    """The element of a tensor that belongs to the tile's row and column."""

    position: Position
    value: Value
    origin: fx.Node  # the last call that computed something. What has happened since only moved it


@dataclass(frozen=True)
class Step:
    result: fx.Node
    calls: tuple[fx.Node, ...]
    operation: str  # empty if it computes nothing
    run: int = 1  # the columns that it needs in one tile


class Fusion:
    """`patterns` has each call of a norm or a rotation. `can_read` says whether a value's loads are possible."""

    def __init__(
        self,
        part: Part,
        held: Mapping[fx.Node, Held],
        reader: Reader,
        patterns: Mapping[fx.Node, Pattern],
        can_read: Callable[[Value], bool],
    ) -> None:
        self.part, self.held, self.reader, self.patterns, self.can_read = part, dict(held), reader, patterns, can_read
        self.sources = list(held)
        self.in_memory: fx.Node | None = None  # a source that needs no storing
        self.steps: list[Step] = []
        self._written = reader.graph.written_storages()

    def grow(self, start: fx.Node) -> None:
        """The kernel will run at `start`."""
        pending = {user for node in self.held for user in node.users}
        tried = {each for each in pending if each < start}
        while (pending := pending - tried) and len(self.steps) < _MOST_STEPS:
            node = min(pending)
            tried.add(node)
            try:
                step = self._step(node) if node.op == "call_function" else None
            except Unreadable:
                continue
            if step is not None:
                self.steps.append(step)
                tried.update(step.calls)
                pending.update(step.result.users)
        while any(value(each).dtype not in FLOATS for each in self.results()):
            self.steps.pop()

    def results(self) -> list[fx.Node]:
        """What has to be stored, for the calls that are left."""
        taken = {call for step in self.steps for call in step.calls}
        nodes = [*self.sources, *(step.result for step in self.steps)]
        origins = (self.held[node].origin for node in nodes if not taken.issuperset(node.users))
        return [each for each in dict.fromkeys(origins) if each is not self.in_memory]

    def keep_one_result(self) -> None:
        """Gives back the last steps until it is so, if it ever was."""
        while self.steps and len(self.results()) > 1:
            self.steps.pop()

    @property
    def operations(self) -> list[str]:
        return [step.operation for step in self.steps if step.operation]

    def _step(self, node: fx.Node) -> Step | None:
        if pattern := self.patterns.get(node):
            found = self.held.get(pattern.source)
            outcome = found and (
                self._norm(pattern, found) if isinstance(pattern, Norm) else self._rope(pattern, found)
            )
            if not found or not outcome or not self.can_read(outcome[0]):
                return None
            self.held[pattern.result] = Held(found.position, outcome[0], pattern.result)
            return Step(pattern.result, pattern.calls, name_of(pattern), outcome[1])
        if not torch.is_tensor(value(node)) or storages(node) & self._written:
            return None
        held = [each for each in node.all_input_nodes if each in self.held]
        first = self.held[held[0]]
        if value(node).numel() != value(held[0]).numel() or value(node).dtype not in (*FLOATS, torch.bool):
            return None
        if is_call(node, *RESHAPES) or is_view(node) or is_widening(node):
            position = self._moved(node, first.position) if node.args[0] is held[0] else None
            if position is None or digits_of(position, self.part) is None:
                return None
            self.held[node] = replace(first, position=position)
            return Step(node, (node,), "")
        shape = value(node).shape
        if any(self.held[each].position != first.position or value(each).shape != shape for each in held):
            return None
        result = pointwise(
            node, lambda each: self.held[each].value if each in held else self.reader.element(each, first.position)
        )
        if result is None or not self.can_read(result):
            return None
        self.held[node] = Held(first.position, result, node)
        return Step(node, (node,), "cast" if is_call(node, *CASTS) else operation_of(node))

    def _moved(self, node: fx.Node, position: Position) -> Position | None:
        before, after = value(node.args[0]), value(node)
        if is_call(node, *RESHAPES) or is_widening(node):
            return indices.unflatten(indices.flatten(position, before.shape), after.shape)
        if before.dtype != after.dtype or before.storage_offset() != after.storage_offset():
            return None
        # A view of as many elements with the same strides, in any order, is a permutation.
        axes = [
            {(indices.count_of(size), indices.count_of(step)): at for at, (size, step) in enumerate(pairs) if size != 1}
            for pairs in (zip(each.shape, each.stride(), strict=True) for each in (before, after))
        ]
        if axes[0].keys() != axes[1].keys() or len(axes[0]) != sum(
            indices.count_of(size) != 1 for size in before.shape
        ):
            return None
        moved = {at: position[axes[0][axis]] for axis, at in axes[1].items()}
        return [moved.get(at, Index()) for at in range(after.dim())]

    def _is_whole_row(self, feature: Index) -> bool:
        return feature == self.part.column and not self.part.weights

    def _is_run(self, feature: Index, size: int) -> bool:
        """Whether it counts through runs of a power of two of the tile's columns."""
        return size & (size - 1) == 0 and size <= _WIDEST_HEAD and feature == divmod(self.part.column, size)[1]

    def _norm(self, norm: Norm, found: Held) -> tuple[Value, int] | None:
        size, feature = value(norm.source).shape[-1], found.position[-1]
        if self._is_whole_row(feature):
            kind, text = Kind.ROW, f"row_mean({{}}, has_column, {size})"
        elif self._is_run(feature, size) and (size < self.part.width or len(found.position) > 3):
            kind, text = Kind.TILE, f"head_mean({{}}, {size}, lanes)"
        else:
            return None
        if not found.value.variables >= {"row", "column"} and kind is Kind.TILE:
            return None

        def mean(item: Value) -> Value:
            return values.make(kind, Type.FLOAT, [item], text)

        centred = found.value - mean(found.value) if norm.is_centred else found.value
        result = centred * values.evaluated(norm.scale, [mean(centred * centred)])
        if norm.gain is not None:
            result *= self.reader.element(norm.gain, found.position)
        return result + self.reader.element(norm.bias, found.position) if norm.bias is not None else result, size

    def _rope(self, rope: Rope, found: Held) -> tuple[Value, int] | None:
        size, feature, column = value(rope.source).shape[-1], found.position[-1], self.part.column
        if feature != divmod(column, size)[1]:
            return None
        run = 2 * rope.distance
        is_in_tile = run & (run - 1) == 0 and size % run == 0 and run <= _WIDEST_HEAD
        is_loaded = not any(each.op in (Kind.GIVEN, Kind.TILE) for each in values.walk([found.value]))
        if is_in_tile and found.value.variables >= {"row", "column"} and (rope.is_interleaved or not is_loaded):
            partner = values.make(Kind.TILE, Type.FLOAT, [found.value], f"swap_columns({{}}, {rope.distance})")
        elif is_loaded and not rope.is_interleaved:
            # Spelled so that Triton sees runs of adjacent columns, and loads them as vectors.
            side, pair = divmod(divmod(feature, rope.width)[1], rope.distance)
            there = divmod(column, size)[0] * size + pair + (side * -1 + 1) * rope.distance
            partner, run = Substitution({"column": there})(found.value), 1
        else:
            return None
        return rope.rotated(found.position, found.value, partner), run


def name_of(pattern: Pattern) -> str:
    return "rope" if isinstance(pattern, Rope) else "layer_norm" if pattern.is_centred else "rms_norm"


def digits_of(position: Position, part: Part) -> list[Digit] | None:
    """The digits of the row and the column, in the order in which they make up a position. None unless they do."""
    found = []
    for index in position:
        inner, own = 1, sorted(index.steps, key=lambda each: indices.magnitude(each[1]))
        for digit, step in own:
            if step != inner or not isinstance(digit.counter.source, str):
                return None
            inner = indices.product([inner, digit.size])
        found += [digit for digit, _ in reversed(own)]
    is_whole = indices.product(digit.size for digit in found) == indices.product([part.rows, part.width])
    return found if is_whole and all(index.start == 0 for index in position) else None
