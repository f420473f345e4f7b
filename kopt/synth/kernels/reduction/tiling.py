"""The shape of one kernel: which axes form each dimension of its tile, and how much of each a program takes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from kopt.synth.codegen.grids import ceil_div, power_of_two
from kopt.synth.kernels.reduction import expressions
from kopt.synth.kernels.reduction.expressions import Affine, Axis, Buffer, Expr

# A "whole" dimension fits in the tile. A "long" one is reduced too, but in a loop or by several programs.
Role = Literal["parallel", "whole", "long"]


@dataclass(frozen=True)
class Store:
    buffer: Buffer
    address: Affine
    expr: Expr


@dataclass(eq=False)
class Dim:
    axes: tuple[Axis, ...]  # adjacent in every tensor, outermost first
    role: Role
    block: int = 1
    most: int = 2**30  # that `fill` may make the block

    @property
    def size(self) -> int:
        return expressions.count(self.axes)

    @property
    def blocks(self) -> int:
        return ceil_div(self.size, self.block)

    def stride(self, address: Affine) -> int:
        return address.step(self.axes[-1])


@dataclass
class Kernel:
    stores: list[Store]
    whole: frozenset[Axis]
    long: frozenset[Axis]
    dims: list[Dim] = field(default_factory=list)  # in the order of the largest input's memory
    parts: Axis | None = None  # the long dimensions are cut into this many shares, whose states are stored
    team: bool = False  # programs hold one tile of a long row each, and exchange their states

    def __post_init__(self) -> None:
        self.dims = self.dims or _merged_dims(self)

    def having(self, *roles: Role) -> list[Dim]:
        return [dim for dim in self.dims if dim.role in roles]

    def blocks(self, role: Role) -> int:
        return math.prod(dim.blocks for dim in self.having(role))

    @property
    def tile(self) -> int:
        return math.prod(dim.block for dim in self.dims)

    @property
    def exprs(self) -> list[Expr]:
        return expressions.walk(store.expr for store in self.stores)

    @property
    def addresses(self) -> list[Affine]:
        """Of every load and store, those that move the most data first."""
        found = [expr.address for expr in self.exprs if expr.op == "load"] + [each.address for each in self.stores]
        return sorted(found, key=lambda address: -expressions.count(address.axes))

    def is_long(self, expr: Expr) -> bool:
        return bool(expr.axes & self.long)


def _merged_dims(kernel: Kernel) -> list[Dim]:
    found = kernel.exprs
    addresses = kernel.addresses + [expr.address for expr in found if expr.op == "index"]
    axes = set().union(*(address.axes for address in addresses))
    scanned = {axis for expr in found if expr.op == "scan" for axis in expr.axes}

    def place(axis: Axis) -> tuple[int, Axis]:
        return next(-abs(address.step(axis)) for address in addresses if address.step(axis)), axis

    def role(axis: Axis) -> Role:
        return "whole" if axis in kernel.whole else "long" if axis in kernel.long else "parallel"

    def adjoins(outer: Axis, inner: Axis) -> bool:
        is_dense = all(address.step(outer) == address.step(inner) * inner.size for address in addresses)
        is_alike = role(outer) == role(inner) and all((outer in each.axes) == (inner in each.axes) for each in found)
        return is_dense and is_alike and not scanned & {outer, inner}

    dims: list[Dim] = []
    for axis in sorted(axes, key=place):
        if dims and adjoins(dims[-1].axes[-1], axis):
            dims[-1].axes += (axis,)
        else:
            dims.append(Dim((axis,), role(axis)))
    return dims


def start_tile(kernel: Kernel, run: int, limit: int) -> bool:
    """The smallest tile that moves `run` adjacent elements at a time. False if that would pass `limit`."""
    for dim in kernel.dims:
        dim.block = power_of_two(dim.size) if dim.role == "whole" else 1
    return lengthen_runs(kernel, run, limit) and kernel.tile <= limit


def lengthen_runs(kernel: Kernel, run: int, limit: int) -> bool:
    reached = True
    addresses = kernel.addresses
    for address in addresses:
        if expressions.count(address.axes) * 8 <= expressions.count(addresses[0].axes):
            break
        covered = 1
        for dim in _inner_first(kernel.dims, address):
            if abs(dim.stride(address)) > 2 * covered:
                break
            while dim.block < dim.size and dim.block * covered < run and kernel.tile < limit:
                dim.block *= 2
            covered *= min(dim.block, dim.size)
            if dim.block < dim.size:
                reached &= covered >= run
                break
    return reached


def fill(kernel: Kernel, roles: Sequence[Role], target: int, least_programs: int = 1) -> None:
    """Grows the tile toward `target` elements along these dimensions, innermost first."""
    for dim in reversed(kernel.having(*roles)):
        while dim.block < min(dim.size, dim.most) and kernel.tile < target and not _wastes(dim.size, dim.block):
            if dim.role == "parallel" and kernel.blocks("parallel") < 2 * least_programs:
                return
            dim.block *= 2


def _wastes(size: int, block: int) -> bool:
    """Whether twice this block would mostly add lanes that are masked off."""
    return block >= 32 and ceil_div(size, 2 * block) * 2 > 1.2 * ceil_div(size, block)


def _inner_first(dims: Iterable[Dim], address: Affine) -> list[Dim]:
    return sorted((dim for dim in dims if dim.stride(address)), key=lambda dim: abs(dim.stride(address)))
