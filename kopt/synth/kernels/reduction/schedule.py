"""Cuts a region's stores into kernels. What cannot share a pass over memory is computed first, into scratch."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from kopt.synth.codegen.grids import ceil_div, power_of_two
from kopt.synth.codegen.opcodes import X, Y
from kopt.synth.kernels.reduction import expressions, tiling
from kopt.synth.kernels.reduction.expressions import Axis, Buffer, Expr, Unsupported
from kopt.synth.kernels.reduction.fields import address_of, averaged
from kopt.synth.kernels.reduction.tiling import Kernel, Store

_LARGEST_TILE = 16384  # elements that one program can hold
_CACHED = 2**23  # elements that a GPU's L2 holds
_SMALL = 1024  # reductions up to this size stay inside the tile of a longer one


@dataclass(frozen=True)
class Limits:
    is_gpu: bool
    units: int
    teams: bool = False  # whether programs may wait for each other
    overlaps: bool = False  # whether a launch may start while the one before it ends
    largest_tile: int = _LARGEST_TILE

    @property
    def programs(self) -> int:
        """Enough to keep the device busy."""
        return self.units * 8 if self.is_gpu else self.units


def schedule(stores: Sequence[Store], limits: Limits) -> list[Kernel]:
    planner = _Planner(limits, _with_updates([replace(each, expr=_with_moments(each.expr)) for each in stores]))
    while planner.pending:
        largest = max(planner.pending, key=lambda store: expressions.count(store.address.axes))
        planner.pending.remove(largest)
        planner.plan([largest])
    return planner.kernels


def _with_moments(root: Expr) -> Expr:
    """A variance that is written out by hand, and any mean beside a variance, take one pass between them."""

    def mean_of(x: Expr, axes: frozenset[Axis]) -> Expr:
        return averaged(expressions.reduce("sum", axes, x)[0], expressions.count(axes))

    def deviations(expr: Expr) -> Expr | None:
        if expr.op != "state" or expr.args[0].detail != "sum":
            return None
        [square], axes = expr.args[0].args, expr.args[0].axes
        if square.detail != X * X or square.args[0].detail != X - Y:
            return None
        x, centre = square.args[0].args
        return expressions.reduce("moments", axes, x)[2] if axes <= x.free and centre is mean_of(x, axes) else None

    root = expressions.rewritten(root, deviations)
    spreads = [each for each in expressions.walk([root]) if each.op == "reduce" and each.detail == "moments"]
    means = {mean_of(each.args[0], each.axes): expressions.make("state", 1, [each]) for each in spreads}
    return expressions.rewritten(root, means.get)


def _with_updates(stores: Sequence[Store]) -> list[Store]:
    """Each running statistic becomes a store of its own, so that it is written exactly once."""

    def bare(root: Expr) -> Expr:
        return expressions.rewritten(root, lambda expr: expr.args[0] if expr.op == "update" else None)

    updates: dict[Buffer, Store] = {}
    for expr in expressions.walk(store.expr for store in stores):
        if expr.op == "update":
            _, old, new = expr.args
            if old.op != "load":
                raise Unsupported("a running statistic is not in memory")
            updates.setdefault(old.detail, Store(old.detail, old.address, bare(new)))
    return [*(replace(store, expr=bare(store.expr)) for store in stores), *updates.values()]


def _gatherings(stores: Iterable[Store]) -> list[Expr]:
    """The reductions and scans, outermost first."""
    return [expr for expr in reversed(expressions.walk(store.expr for store in stores)) if expr.axes]


class _Planner:
    def __init__(self, limits: Limits, pending: list[Store]) -> None:
        self.limits, self.pending = limits, pending
        self.kernels: list[Kernel] = []
        self.stored: dict[Expr, Expr] = {}  # what is in scratch by now, and how to read it
        self.buffers = 0

    def plan(self, stores: list[Store]) -> None:
        while True:
            stores = [self._current(store) for store in stores]
            kernel = self._outline(stores)
            misfits = [expr for expr in _gatherings(stores) if not _fits(expr, kernel)]
            long = [expr for expr in _gatherings(stores) if kernel.is_long(expr)]
            if misfits:
                wanted = {store.expr.args[0] if store.expr.op == "state" else store.expr for store in stores}
                inner = [expr for expr in _gatherings(stores) if expr not in wanted]
                # The largest is the likeliest to be what keeps the others from fitting.
                blamed = inner if wanted & set(misfits) else misfits
                if not blamed:
                    raise Unsupported("a reduction is the same for several of its results")
                self._compute_first(max(blamed, key=lambda expr: expressions.count(expr.axes)), blamed, kernel)
            elif not long or any(expr.op == "scan" for expr in long) or self._form_team(kernel):
                break
            elif _passes(kernel) > 1 and self._stays_in_cache(kernel):
                tiling.fill(kernel, ["long"], 8192)
                break
            elif _passes(kernel) > 1 and (self.limits.is_gpu or self._shares(kernel) > 1):
                self._compute_first(long[-1], long, kernel)
            elif self._shares(kernel) > 1:
                self._compute_in_parts(long, kernel)
            else:
                break
        self._finish(kernel)

    def _current(self, store: Store) -> Store:
        expr = None
        while expr is not store.expr:
            expr, store = store.expr, replace(store, expr=expressions.rewritten(store.expr, self.stored.get))
        return store

    def _outline(self, stores: list[Store]) -> Kernel:
        """Decides which reduced axes fit in the tile."""
        found = _gatherings(stores)
        everything = frozenset().union(*(expr.axes for expr in found))
        kernel = Kernel(stores, everything, frozenset())
        # One pass is all that a lone reduction needs, whatever its size, and a small tile serves it better.
        is_streamed = _passes(Kernel(stores, frozenset(), everything)) == 1
        limit = min(self.limits.largest_tile, 4096 if is_streamed else _LARGEST_TILE)
        if tiling.start_tile(kernel, 8 if self.limits.is_gpu else 16, limit) or not found:
            return self._shaped(kernel)
        whole: frozenset[Axis] = frozenset()
        for axes in sorted({expr.axes for expr in found}, key=lambda axes: (expressions.count(axes), sorted(axes))):
            if expressions.count(whole | axes) <= min(_SMALL, limit // 16) and whole | axes != everything:
                whole |= axes
        long = next(expr.axes - whole for expr in found if expr.axes - whole)
        kernel = Kernel(stores, whole, long)
        tiling.start_tile(kernel, 8, limit)
        return self._shaped(kernel)

    def _shaped(self, kernel: Kernel) -> Kernel:
        is_strided = kernel.dims[-1].role == "parallel" if kernel.dims else False
        if not self.limits.is_gpu:
            # Tiles live in the L1 cache there: a few vectors along the memory are enough.
            tiling.lengthen_runs(kernel, 128 if is_strided else 32, 8192)
            tiling.fill(kernel, ["long" if kernel.long else "parallel"], 64 if kernel.long or kernel.whole else 1024)
            return kernel
        tiling.lengthen_runs(kernel, 32, 8192)
        if is_strided and not kernel.whole | kernel.long and _scales_narrow_rows(kernel):
            kernel.dims[-1].most = 64
        if not kernel.long:
            tiling.fill(kernel, ["parallel"], 4096 if is_strided and kernel.whole else 2048, self.limits.programs // 4)
            return kernel
        if is_strided:
            tiling.lengthen_runs(kernel, 128, 2048)
        tiling.fill(kernel, ["long"], 2048)
        return kernel

    def _shares(self, kernel: Kernel) -> int:
        """How many programs should share each long reduction."""
        rows = kernel.blocks("parallel")
        if rows >= self.limits.programs * (4 if self.limits.is_gpu else 1):
            return 1
        wanted = ceil_div(self.limits.programs * 4, rows)
        return max(1, min(wanted, kernel.blocks("long") // (4 if self.limits.is_gpu else 1024)))

    def _stays_in_cache(self, kernel: Kernel) -> bool:
        """Whether one program a row can make every pass: that saves two launches, and L2 serves the later reads."""
        rows = kernel.blocks("parallel")
        elements = math.prod(dim.size for dim in kernel.dims)
        return self.limits.is_gpu and elements <= _CACHED and elements // rows <= 2 * _LARGEST_TILE

    def _form_team(self, kernel: Kernel) -> bool:
        """Rows that fit in the registers of several programs are read once."""
        long = [expr for expr in _gatherings(kernel.stores) if kernel.is_long(expr)]
        if not self.limits.teams or _passes(kernel) == 1 or any(expr.free & kernel.whole for expr in long):
            return False
        team = Kernel(kernel.stores, kernel.whole, kernel.long, team=True)
        tiling.start_tile(team, 32, _LARGEST_TILE)
        if any(dim.block > 1 for dim in team.having("parallel")):
            return False
        tiling.fill(team, ["long"], _LARGEST_TILE // 2)
        members = team.blocks("long")
        is_plentiful = members > 2 * self.limits.units or members * team.blocks("parallel") > self.limits.programs
        if is_plentiful and _is_light(team):
            team.dims[-1].block *= 2  # half as many exchanges
        if team.blocks("long") > 2 * self.limits.units:
            return False
        kernel.dims, kernel.team = team.dims, True
        return True

    def _scratch(self, expr: Expr, axes: Sequence[Axis], name: str) -> Store:
        self.buffers += 1
        buffer = Buffer(f"{name}{self.buffers}", scratch=expressions.count(axes))
        return Store(buffer, address_of([axes], [1]), expr)

    def _state_stores(self, gathering: Expr, kernel: Kernel, extra: Sequence[Axis] = ()) -> list[Store]:
        own = [axis for dim in kernel.dims for axis in dim.axes if axis in gathering.free]
        axes = [*extra, *own] if _reduces_narrow_columns(kernel) else [*own, *extra]  # a program's stores adjoin
        if gathering.op == "scan":
            return [self._scratch(gathering, axes, "scanned")]
        states = [
            expressions.make("state", position, [gathering]) for position in range(expressions.STATES[gathering.detail])
        ]
        return [self._scratch(state, axes, "partial" if extra else "stat") for state in states]

    def _compute_first(self, gathering: Expr, others: Sequence[Expr], kernel: Kernel) -> None:
        """Its siblings over the same axes come out of the same pass."""
        alike = [each for each in others if (each.axes, each.free) == (gathering.axes, gathering.free)]
        siblings = [each for each in alike if set(alike) & set(expressions.walk([each])) == {each}]
        stores = [store for each in siblings for store in self._state_stores(each, kernel)]
        self.plan(stores)
        for store in stores:
            # The kernel may have computed a rewritten form, which is what its readers have come to hold as well.
            self.stored[self._current(store).expr] = expressions.load(store.buffer, store.address)

    def _compute_in_parts(self, long: Sequence[Expr], kernel: Kernel) -> None:
        parts = Axis.fresh(self._shares(kernel))
        stores = {expr: self._state_stores(expr, kernel, [parts]) for expr in long}
        flat = [store for each in stores.values() for store in each]
        self.kernels.append(Kernel(flat, kernel.whole, kernel.long, _dims_used(kernel, flat), parts))
        for expr, states in stores.items():
            merged = expressions.reduce(
                expr.detail, [parts], *(expressions.load(each.buffer, each.address) for each in states)
            )
            self.stored.update(zip((each.expr for each in states), merged, strict=True))

    def _finish(self, kernel: Kernel) -> None:
        if any(expr.op == "scan" and kernel.is_long(expr) for expr in kernel.exprs):
            _check_scans(kernel, self.limits)
        for store in list(self.pending):
            joined = Kernel([*kernel.stores, self._current(store)], kernel.whole, kernel.long)
            if _can_join(joined, kernel):
                self.pending.remove(store)
                kernel.stores = joined.stores
        self.kernels.append(kernel)


def _scales_narrow_rows(kernel: Kernel) -> bool:
    """Whether 16-bit rows meet a row of factors, such as a norm's.

    If there are as many factors as threads, Triton gives each thread one, and moves the rows to them and back.
    """
    if len(kernel.dims) < 2:
        return False
    loads, (*_, outer, inner) = [each for each in kernel.exprs if each.op == "load"], kernel.dims
    has_factors = any(inner.stride(each.address) and not outer.stride(each.address) for each in loads)
    return has_factors and any(each.detail.dtype.itemsize == 2 for each in loads)


def _reduces_narrow_columns(kernel: Kernel) -> bool:
    """As a channels-last 16-bit network does over its places. Each program then has many results."""
    if not kernel.dims or kernel.dims[-1].role != "parallel" or not kernel.whole | kernel.long:
        return False
    return any(each.op == "load" and each.detail.dtype.itemsize == 2 for each in kernel.exprs)


def _is_light(team: Kernel) -> bool:
    """Whether twice the tile would be well filled and still stay in registers."""
    inner = team.dims[-1]
    arithmetic = [expr for expr in team.exprs if expr.op == "map" and team.long <= expr.free]
    return inner.role == "long" and inner.block == team.tile and inner.blocks >= 4 and len(arithmetic) <= 3


def _fits(expr: Expr, kernel: Kernel) -> bool:
    """Whether the kernel can compute this, and would do so only once for each result."""
    parallel = kernel.stores[0].address.axes - kernel.whole - kernel.long
    spanned = expr.free | expr.axes
    is_within = expr.axes <= kernel.whole | kernel.long
    if expr.op == "scan" and kernel.is_long(expr) and expr.axes != kernel.long:
        return False
    uses_long = expr.axes & kernel.long or spanned & kernel.long
    return is_within and parallel <= spanned and (not uses_long or uses_long == kernel.long)


def _can_join(joined: Kernel, kernel: Kernel) -> bool:
    """Whether the last store of `joined` needs no reduction, pass or dimension that `kernel` lacks."""
    axes = joined.stores[-1].address.axes
    parallel = {axis for dim in kernel.having("parallel") for axis in dim.axes}
    return (
        set(_gatherings(joined.stores)) == set(_gatherings(kernel.stores))
        and [dim.axes for dim in joined.dims] == [dim.axes for dim in kernel.dims]
        and parallel <= axes
        and axes & kernel.long in (frozenset(), kernel.long)
        and _passes(joined) == _passes(kernel)
    )


def _dims_used(kernel: Kernel, stores: Sequence[Store]) -> list[tiling.Dim]:
    used = frozenset().union(*(store.expr.mentioned for store in stores))
    return [dim for dim in kernel.dims if dim.axes[0] in used]


def levels(kernel: Kernel) -> dict[Expr, int]:
    """How many passes along the long dimensions must have ended before each expression is known."""
    found: dict[Expr, int] = {}
    for expr in kernel.exprs:
        ends_pass = expr.op == "reduce" and kernel.is_long(expr)
        found[expr] = max((found[each] for each in expr.args), default=0) + ends_pass
    return found


def _passes(kernel: Kernel) -> int:
    level = levels(kernel)
    return max(level[store.expr] + bool(store.address.axes & kernel.long) for store in kernel.stores)


def _check_scans(kernel: Kernel, limits: Limits) -> None:
    if len({expr.detail[1] for expr in kernel.exprs if expr.op == "scan" and kernel.is_long(expr)}) > 1:
        raise Unsupported("long scans in both directions")
    if limits.is_gpu and kernel.blocks("parallel") < limits.units // 2 and kernel.blocks("long") > 16:
        raise Unsupported("too few rows to scan each in one program")


def warps_for(kernel: Kernel) -> int:
    if kernel.team:
        return 8 if kernel.tile > 4096 else 4
    if _reduces_narrow_columns(kernel) and kernel.tile <= 8192:  # every warp has a share of each result to exchange
        return power_of_two(kernel.tile // 512, most=4)
    return power_of_two(kernel.tile // (256 if kernel.long else 512), most=16)
