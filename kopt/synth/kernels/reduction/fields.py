"""A tensor as an expression, with the axes that make up each of its dimensions."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kopt.synth.codegen.opcodes import Formula, X
from kopt.synth.kernels.reduction import expressions
from kopt.synth.kernels.reduction.expressions import Affine, Axis, Buffer, Expr, Unsupported

Dims = tuple[tuple[Axis, ...], ...]


@dataclass(frozen=True)
class Field:
    expr: Expr
    dims: Dims  # outermost axis first; a dimension of size one has none

    @classmethod
    def stored(cls, buffer: Buffer, shape: Sequence[int], strides: Sequence[int]) -> Field:
        # Tensors that broadcast together get the same axes, so most calls need no renaming.
        dims = tuple((Axis(f"dim{at - len(shape)}", size),) if size > 1 else () for at, size in enumerate(shape))
        return cls(expressions.load(buffer, address_of(dims, strides)), dims)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(expressions.count(dim) for dim in self.dims)

    @property
    def axes(self) -> list[Axis]:
        return [axis for dim in self.dims for axis in dim]

    def axes_of(self, positions: Iterable[int]) -> list[Axis]:
        return [axis for position in positions for axis in self.dims[position]]

    def index(self, position: int) -> Field:
        """Each element's position along one dimension."""
        return Field(expressions.make("index", address=address_of([self.dims[position]], [1])), self.dims)

    def reshape(self, shape: Sequence[int]) -> Field:
        field, waiting, dims = self, self.axes, []
        for size in shape:
            dim: list[Axis] = []
            while (missing := size // expressions.count(dim)) > 1:
                if missing % waiting[0].size:
                    field, waiting[:1] = field.split(waiting[0], missing)
                dim.append(waiting.pop(0))
            dims.append(tuple(dim))
        return Field(field.expr, tuple(dims))

    def split(self, axis: Axis, outer: int) -> tuple[Field, list[Axis]]:
        if axis.size % outer:
            raise Unsupported("a reshape cuts across an axis")
        pair = [Axis(f"{axis.name}/outer", outer), Axis(f"{axis.name}/inner", axis.size // outer)]
        if set(pair) & (self.expr.mentioned | set(self.axes)):
            pair = [Axis.fresh(each.size) for each in pair]
        expr = expressions.relabelled(self.expr, {axis: address_of([pair], [1])})
        dims = tuple(tuple(new for each in dim for new in (pair if each == axis else [each])) for dim in self.dims)
        return Field(expr, dims), pair

    def permute(self, order: Sequence[int]) -> Field:
        return Field(self.expr, tuple(self.dims[position] for position in order))

    def expand(self, shape: Sequence[int]) -> Field:
        padded = ((),) * (len(shape) - len(self.dims)) + self.dims
        pairs = zip(padded, shape, strict=True)
        return Field(self.expr, tuple(dim or ((Axis.fresh(size),) if size > 1 else ()) for dim, size in pairs))

    def flip(self, positions: Iterable[int]) -> Field:
        mirrors = {axis: Affine.of({axis: -1}, axis.size - 1) for axis in self.axes_of(positions)}
        return Field(expressions.relabelled(self.expr, mirrors), self.dims)

    def reduce(self, kind: str, positions: Iterable[int]) -> list[Field]:
        """The states of a reduction, with the reduced dimensions kept at size one."""
        gone = {position % len(self.dims) for position in positions} if self.dims else set()
        dims = tuple(() if position in gone else dim for position, dim in enumerate(self.dims))
        return [Field(state, dims) for state in expressions.reduce(kind, self.axes_of(gone), self.expr)]

    def mean(self, positions: Sequence[int]) -> Field:
        [total] = self.reduce("sum", positions)
        return Field(averaged(total.expr, expressions.count(self.axes) // expressions.count(total.axes)), total.dims)

    def windows(self, position: int, size: int, stride: int, dilation: int, results: int) -> Field:
        """Leaves each window's number in that dimension, and adds a last dimension that runs through the window."""
        field, dim = self, self.dims[position]
        if dilation == 1 and (stride == size or results == 1) and size * results == expressions.count(dim):
            field = self.reshape([*self.shape[:position], results, size, *self.shape[position + 1 :]])
            return field.permute([*(at for at in range(len(field.dims)) if at != position + 1), position + 1])
        if len(dim) != 1:
            raise Unsupported("windows along a dimension of several axes")
        number, within = Axis.fresh(results), Axis.fresh(size)
        expr = expressions.sampled(field.expr, dim[0], Affine.of({number: stride, within: dilation}))
        dims = [*self.dims[:position], (number,), *self.dims[position + 1 :], (within,)]
        return Field(expr, tuple(tuple(axis for axis in each if axis.size > 1) for each in dims))


def averaged(total: Expr, count: float) -> Expr:
    return total if count == 1 else expressions.apply(X * (1 / count), total)


def address_of(dims: Sequence[Sequence[Axis]], strides: Sequence[int]) -> Affine:
    steps = {}
    for dim, stride in zip(dims, strides, strict=True):
        for position, axis in enumerate(dim):
            steps[axis] = stride * expressions.count(dim[position + 1 :])
    return Affine.of(steps)


def combine(formula: Formula, *fields: Field) -> Field:
    """A pointwise formula of fields that broadcast together."""
    aligned = align(fields)
    return Field(expressions.apply(formula, *(each.expr for each in aligned)), aligned[0].dims)


def align(fields: Sequence[Field]) -> list[Field]:
    """The same fields over the same axes. The largest keeps its names."""
    rank = max(len(each.dims) for each in fields)
    padded = [Field(each.expr, ((),) * (rank - len(each.dims)) + each.dims) for each in fields]
    for position in range(rank):
        dims = [each.dims[position] for each in padded]
        cuts = sorted({expressions.count(dim[: end + 1]) for dim in dims for end in range(len(dim))})
        padded = [_cut(each, position, cuts) if each.dims[position] else each for each in padded]
    common: list[tuple[Axis, ...]] = [()] * rank
    for each in sorted(padded, key=lambda each: -expressions.count(each.axes)):
        for position, dim in enumerate(each.dims):
            taken = {axis for other in common for axis in other}
            own = tuple(Axis.fresh(axis.size) if axis in taken else axis for axis in dim)
            common[position] = common[position] or own
    return [_renamed(each, tuple(common)) for each in padded]


def _cut(field: Field, position: int, cuts: Sequence[int]) -> Field:
    """Splits a dimension's axes until the products of their leading sizes are `cuts`."""
    for index, (before, after) in enumerate(zip([1, *cuts], cuts, strict=False)):
        axis = field.dims[position][index]
        if after % before:
            raise Unsupported("two reshapes disagree")
        if axis.size != after // before:
            field, _ = field.split(axis, after // before)
    return field


def _renamed(field: Field, dims: Dims) -> Field:
    pairs = zip(field.dims, dims, strict=True)
    names = {old: new for olds, news in pairs if olds for old, new in zip(olds, news, strict=True) if old != new}
    for clash in sorted((set(names.values()) & field.expr.mentioned) - set(names)):
        names[clash] = Axis.fresh(clash.size)
    return Field(expressions.relabelled(field.expr, {old: Affine.of({new: 1}) for old, new in names.items()}), dims)
