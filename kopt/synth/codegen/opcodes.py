"""Pointwise arithmetic as typed opcodes. Every kernel family emits its pointwise code from these, and text comes last.

A formula is the small tree that one call computes from its inputs, such as `where(X > 0, X, X * 0.1)`. Floats of any
width are computed in fp32.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache


class Type(Enum):
    """From the narrowest to the widest."""

    BOOL = "tl.int1"
    INT = "tl.int32"  # or int64, if it was loaded as that
    FLOAT = "tl.float32"


class Op(Enum):
    """Calling one makes a formula. Its value is its text, whose plain names are those of `activations`."""

    INPUT = "an input, by its position"
    CONSTANT = "a number"
    CONVERT = "its argument, as another type"

    ADD = "{} + {}"
    SUB = "{} - {}"
    MUL = "{} * {}"
    DIV = "{} / {}"
    NEG = "-{}"
    ABS = "tl.abs({})"
    MAX = "maximum({}, {})"
    MIN = "minimum({}, {})"
    SQRT = "tl.sqrt_rn({})"
    EXP = "tl.exp({})"
    EXP2 = "tl.exp2({})"
    EXPM1 = "expm1({})"
    LOG = "tl.log({})"
    LOG1P = "log1p({})"
    SIN = "tl.sin({})"
    COS = "tl.cos({})"
    ERF = "tl.erf({})"
    TANH = "tanh({})"
    SIGMOID = "sigmoid({})"
    HARDSIGMOID = "hardsigmoid({})"
    SOFTPLUS = "softplus({}, {})"
    MISH = "mish({})"
    GELU = "gelu({})"
    GELU_TANH = "gelu_tanh({})"
    CHECKED = "checked({}, {})"  # the second, if the first says that an index is in range
    ROUND_FP16 = "{}.to(tl.float16).to(tl.float32)"
    ROUND_BF16 = "{}.to(tl.bfloat16).to(tl.float32)"
    WRAP_INT32 = "tl.cast({}, tl.int32).to(tl.int64)"

    EQ = "{} == {}"
    NE = "{} != {}"
    LT = "{} < {}"
    LE = "{} <= {}"
    GT = "{} > {}"
    GE = "{} >= {}"
    AND = "{} & {}"
    OR = "{} | {}"
    WHERE = "tl.where({}, {}, {})"

    def __call__(self, *given: Formula | float) -> Formula:
        """Each argument is converted to the type that this takes."""
        args = [each if isinstance(each, Formula) else constant(each) for each in given]
        if self in _COMPARISONS:
            common = Type.FLOAT if any(each.type is Type.FLOAT for each in args) else Type.INT
            return Formula(self, Type.BOOL, tuple(each.to(common) for each in args))
        if self in (Op.WHERE, Op.CHECKED):
            return Formula(self, Type.FLOAT, (args[0].to(Type.BOOL), *(each.to(Type.FLOAT) for each in args[1:])))
        own = Type.BOOL if self in (Op.AND, Op.OR) else Type.FLOAT
        return Formula(self, own, tuple(each.to(own) for each in args))


_COMPARISONS = (Op.EQ, Op.NE, Op.LT, Op.LE, Op.GT, Op.GE)
_PYTHON_TYPES = {Type.BOOL: bool, Type.INT: int, Type.FLOAT: float}


@dataclass(frozen=True)
class Formula:
    """`==` compares two formulas as trees, so the opcode for it is written `Op.EQ(a, b)`."""

    op: Op
    type: Type
    args: tuple[Formula, ...] = ()
    number: float = 0  # a constant's value, or an input's position

    def to(self, wanted: Type) -> Formula:
        if wanted is self.type:
            return self
        if self.op is Op.CONSTANT:
            return constant(_PYTHON_TYPES[wanted](self.number))
        return Op.NE(self, 0) if wanted is Type.BOOL else Formula(Op.CONVERT, wanted, (self,))

    def has(self, op: Op) -> bool:
        return self.op is op or any(each.has(op) for each in self.args)

    def emit(self, inputs: Sequence[str]) -> str:
        """A Triton expression, given the names of the inputs."""
        return _emitted(self).format(*inputs)

    def __add__(self, other: Formula | float) -> Formula:
        return Op.ADD(self, other)

    def __radd__(self, other: float) -> Formula:
        return Op.ADD(other, self)

    def __sub__(self, other: Formula | float) -> Formula:
        return Op.SUB(self, other)

    def __rsub__(self, other: float) -> Formula:
        return Op.SUB(other, self)

    def __mul__(self, other: Formula | float) -> Formula:
        return Op.MUL(self, other)

    def __rmul__(self, other: float) -> Formula:
        return Op.MUL(other, self)

    def __truediv__(self, other: Formula | float) -> Formula:
        return Op.DIV(self, other)

    def __rtruediv__(self, other: float) -> Formula:
        return Op.DIV(other, self)

    def __neg__(self) -> Formula:
        return constant(-self.number) if self.op is Op.CONSTANT else Op.NEG(self)

    def __abs__(self) -> Formula:
        return Op.ABS(self)

    def __lt__(self, other: Formula | float) -> Formula:
        return Op.LT(self, other)

    def __le__(self, other: Formula | float) -> Formula:
        return Op.LE(self, other)

    def __gt__(self, other: Formula | float) -> Formula:
        return Op.GT(self, other)

    def __ge__(self, other: Formula | float) -> Formula:
        return Op.GE(self, other)


def constant(number: float) -> Formula:
    own = Type.BOOL if isinstance(number, bool) else Type.INT if isinstance(number, int) else Type.FLOAT
    return Formula(Op.CONSTANT, own, number=number)


def input_at(position: int, own: Type = Type.FLOAT) -> Formula:
    return Formula(Op.INPUT, own, number=position)


X, Y, Z = map(input_at, range(3))
where = Op.WHERE


def literal(number: float) -> str:
    return repr(number) if math.isfinite(number) else f'float("{number}")'


@lru_cache(maxsize=4096)
def _emitted(formula: Formula) -> str:
    """With `{0}` for the first input, which Python reads as a set, and with no more brackets than are needed."""
    return ast.unparse(ast.parse(_bracketed(formula))).replace("'", '"')


def _bracketed(formula: Formula) -> str:
    if formula.op is Op.INPUT:
        return f"{{{formula.number}}}"
    if formula.op is Op.CONSTANT:
        return f"({literal(formula.number)})"
    text = f"{{}}.to({formula.type.value})" if formula.op is Op.CONVERT else formula.op.value
    return f"({text.format(*map(_bracketed, formula.args))})"
