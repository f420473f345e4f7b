"""A typed copy of Triton's IR, in plain Python objects. Ops keep their MLIR names."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from kopt.hw.cpu.errors import UnsupportedOp

Shape = tuple[int, ...]

# Bytes in memory, by element type.
ELEMENT_BYTES = {
    **dict.fromkeys(("i1", "i8", "f8E4M3FN", "f8E5M2"), 1),
    **dict.fromkeys(("i16", "f16", "bf16"), 2),
    **dict.fromkeys(("i32", "f32"), 4),
    **dict.fromkeys(("i64", "f64", "ptr"), 8),
}
# These are computed in f32, and rounded after each op.
NARROW_FLOATS = frozenset({"f8E4M3FN", "f8E5M2", "f16", "bf16"})


@dataclass(frozen=True)
class Type:
    """A scalar, or a block of scalars with a fixed shape."""

    element: str
    shape: Shape = ()
    pointee: str = ""  # what a "ptr" element points to

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.element.startswith(("f", "bf"))

    @property
    def long_axes(self) -> tuple[int, ...]:
        """The axes with more than one element. The last of them is the one that gets vectorised."""
        return tuple(axis for axis, extent in enumerate(self.shape) if extent > 1)


@dataclass(eq=False)
class Value:
    type: Type
    producer: Op | None = field(default=None, repr=False)  # None for a block's argument


@dataclass(eq=False)
class Block:
    arguments: list[Value]
    ops: list[Op] = field(default_factory=list)

    @property
    def terminator(self) -> Op:
        return self.ops[-1]


Region = list[Block]


@dataclass(eq=False)
class Op:
    name: str
    operands: list[Value]
    results: list[Value] = field(default_factory=list)
    text: str = ""  # what MLIR prints after the name, which holds the attributes
    regions: list[Region] = field(default_factory=list)

    @classmethod
    def make(cls, name: str, operands: list[Value], result: Type, text: str = "") -> Op:
        op = cls(name, operands, text=text)
        op.results.append(Value(result, op))
        return op

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def keyword(self) -> str:
        """The first word after the name: a comparison's predicate, an atomic's kind, a grid axis."""
        return self.attribute(r"^\s*(\w+)")

    @property
    def axis(self) -> int:
        return int(self.attribute(r"axis = (\d+)"))

    def attribute(self, pattern: str) -> str:
        match = re.search(pattern, self.text)
        if match is None:
            raise UnsupportedOp(f"{self.name}{self.text}")
        return match[1]


@dataclass
class Kernel:
    name: str
    body: Region

    @property
    def parameters(self) -> list[Value]:
        return self.body[0].arguments


def walk(region: Region) -> Iterator[Op]:
    """Every op in program order, each before those nested in it."""
    for block in region:
        for op in block.ops:
            yield op
            for nested in op.regions:
                yield from walk(nested)


def literal(op: Op) -> str:
    """The text of an `arith.constant`'s one value."""
    return op.attribute(r"^\s*(?:dense<)?([-+\w.]+)(?:[>\s]|$)")


def constant_integer(value: Value) -> int | None:
    op = value.producer
    if op is None or op.name != "arith.constant" or value.type.is_float:
        return None
    text = literal(op)
    return int(text == "true") if text in ("true", "false") else int(text)


def is_elementwise(op: Op) -> bool:
    """Whether each element of the result follows from the operands' elements at the same index."""
    if op.name == "arith.constant":
        return False
    return op.name.startswith(("arith.", "math.")) or op.name in _TRITON_ELEMENTWISE


def is_view(op: Op) -> bool:
    """Whether the op only repeats or reorders its operand's axes."""
    if op.name == "tt.reshape":
        before, after = op.operands[0].type, op.result.type
        return [before.shape[axis] for axis in before.long_axes] == [after.shape[axis] for axis in after.long_axes]
    return op.name in ("tt.splat", "tt.unsplat", "tt.expand_dims", "tt.broadcast", "tt.trans")


def is_formula(op: Op) -> bool:
    """Whether any one element of the result can be computed alone, at any later time."""
    return op.name in ("arith.constant", "ub.poison", "tt.make_range") or is_elementwise(op) or is_view(op)


def view_axes(op: Op) -> tuple[int | None, ...]:
    """For each axis of a view's operand, the result's axis that indexes it; None where it has one element."""
    source = op.operands[0].type
    if op.name == "tt.broadcast":
        mapping = {axis: axis for axis in source.long_axes}
    elif op.name == "tt.trans":
        order = [int(axis) for axis in op.attribute(r"array<i32: ([\d, ]+)>").split(",")]
        mapping = {axis: order.index(axis) for axis in source.long_axes}
    else:
        mapping = dict(zip(source.long_axes, op.result.type.long_axes, strict=False))
    return tuple(mapping.get(axis) for axis in range(len(source.shape)))


_TRITON_ELEMENTWISE = frozenset(
    {
        "tt.addptr",
        "tt.approx_divf",
        "tt.bitcast",
        "tt.clampf",
        "tt.extern_elementwise",
        "tt.fp_to_fp",
        "tt.int_to_ptr",
        "tt.mulhiui",
        "tt.precise_divf",
        "tt.precise_sqrt",
        "tt.ptr_to_int",
    }
)
