"""Cuts a region's stores into kernels. What cannot share a pass over memory is computed first, into scratch."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from kopt.synth.codegen.templates import ceil_div, power_of_two
from kopt.synth.kernels.reduction import terms, tiling
from kopt.synth.kernels.reduction.fields import address_of, averaged
from kopt.synth.kernels.reduction.terms import Axis, Buffer, Term, Unsupported
from kopt.synth.kernels.reduction.tiling import Kernel, Store

_LARGEST_TILE = 16384  # elements that one program can hold
_CACHED = 2**23  # elements that a GPU's L2 holds
_SMALL = 1024  # reductions up to this size stay inside the tile of a longer one


@dataclass(frozen=True)
class Limits:
    is_gpu: bool
    units: int
    teams: bool = False  # whether programs may wait for each other
    largest_tile: int = _LARGEST_TILE

    @property
    def programs(self) -> int:
        """Enough to keep the device busy."""
        return self.units * 8 if self.is_gpu else self.units


def schedule(stores: Sequence[Store], limits: Limits) -> list[Kernel]:
    planner = _Planner(limits, _with_updates([replace(each, term=_with_moments(each.term)) for each in stores]))
    while planner.pending:
        largest = max(planner.pending, key=lambda store: terms.count(store.address.axes))
        planner.pending.remove(largest)
        planner.plan([largest])
    return planner.kernels


def _with_moments(root: Term) -> Term:
    """A variance that is written out by hand, and any mean beside a variance, take one pass between them."""

    def mean_of(x: Term, axes: frozenset[Axis]) -> Term:
        return averaged(terms.reduce("sum", axes, x)[0], terms.count(axes))

    def deviations(term: Term) -> Term | None:
        if term.op != "state" or term.args[0].detail != "sum":
            return None
        [square], axes = term.args[0].args, term.args[0].axes
        if square.detail != "{0} * {0}" or square.args[0].detail != "{0} - {1}":
            return None
        x, centre = square.args[0].args
        return terms.reduce("moments", axes, x)[2] if axes <= x.free and centre is mean_of(x, axes) else None

    root = terms.rewritten(root, deviations)
    spreads = [each for each in terms.walk([root]) if each.op == "reduce" and each.detail == "moments"]
    means = {mean_of(each.args[0], each.axes): terms.make("state", 1, [each]) for each in spreads}
    return terms.rewritten(root, means.get)


def _with_updates(stores: Sequence[Store]) -> list[Store]:
    """Each running statistic becomes a store of its own, so that it is written exactly once."""

    def bare(root: Term) -> Term:
        return terms.rewritten(root, lambda term: term.args[0] if term.op == "update" else None)

    updates: dict[Buffer, Store] = {}
    for term in terms.walk(store.term for store in stores):
        if term.op == "update":
            _, old, new = term.args
            if old.op != "load":
                raise Unsupported("a running statistic is not in memory")
            updates.setdefault(old.detail, Store(old.detail, old.address, bare(new)))
    return [*(replace(store, term=bare(store.term)) for store in stores), *updates.values()]


def _gatherings(stores: Iterable[Store]) -> list[Term]:
    """The reductions and scans, outermost first."""
    return [term for term in reversed(terms.walk(store.term for store in stores)) if term.axes]


class _Planner:
    def __init__(self, limits: Limits, pending: list[Store]) -> None:
        self.limits, self.pending = limits, pending
        self.kernels: list[Kernel] = []
        self.stored: dict[Term, Term] = {}  # what is in scratch by now, and how to read it
        self.buffers = 0

    def plan(self, stores: list[Store]) -> None:
        while True:
            stores = [self._current(store) for store in stores]
            kernel = self._outline(stores)
            misfits = [term for term in _gatherings(stores) if not _fits(term, kernel)]
            long = [term for term in _gatherings(stores) if kernel.is_long(term)]
            if misfits:
                wanted = {store.term.args[0] if store.term.op == "state" else store.term for store in stores}
                inner = [term for term in _gatherings(stores) if term not in wanted]
                # The largest is the likeliest to be what keeps the others from fitting.
                blamed = inner if wanted & set(misfits) else misfits
                self._compute_first(max(blamed, key=lambda term: terms.count(term.axes)), blamed, kernel)
            elif not long or any(term.op == "scan" for term in long) or self._form_team(kernel):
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
        term = None
        while term is not store.term:
            term, store = store.term, replace(store, term=terms.rewritten(store.term, self.stored.get))
        return store

    def _outline(self, stores: list[Store]) -> Kernel:
        """Decides which reduced axes fit in the tile."""
        found = _gatherings(stores)
        everything = frozenset().union(*(term.axes for term in found))
        kernel = Kernel(stores, everything, frozenset())
        # One pass is all that a lone reduction needs, whatever its size, and a small tile serves it better.
        is_streamed = _passes(Kernel(stores, frozenset(), everything)) == 1
        limit = min(self.limits.largest_tile, 4096 if is_streamed else _LARGEST_TILE)
        if tiling.start_tile(kernel, 8 if self.limits.is_gpu else 16, limit) or not found:
            return self._shaped(kernel)
        whole: frozenset[Axis] = frozenset()
        for axes in sorted({term.axes for term in found}, key=lambda axes: (terms.count(axes), sorted(axes))):
            if terms.count(whole | axes) <= min(_SMALL, limit // 16) and whole | axes != everything:
                whole |= axes
        long = next(term.axes - whole for term in found if term.axes - whole)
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
        long = [term for term in _gatherings(kernel.stores) if kernel.is_long(term)]
        if not self.limits.teams or _passes(kernel) == 1 or any(term.free & kernel.whole for term in long):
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

    def _scratch(self, term: Term, axes: Sequence[Axis], name: str) -> Store:
        self.buffers += 1
        buffer = Buffer(f"{name}{self.buffers}", scratch=terms.count(axes))
        return Store(buffer, address_of([axes], [1]), term)

    def _state_stores(self, gathering: Term, kernel: Kernel, extra: Sequence[Axis] = ()) -> list[Store]:
        axes = [*(axis for dim in kernel.dims for axis in dim.axes if axis in gathering.free), *extra]
        if gathering.op == "scan":
            return [self._scratch(gathering, axes, "scanned")]
        states = [terms.make("state", position, [gathering]) for position in range(terms.STATES[gathering.detail])]
        return [self._scratch(state, axes, "partial" if extra else "stat") for state in states]

    def _compute_first(self, gathering: Term, others: Sequence[Term], kernel: Kernel) -> None:
        """Its siblings over the same axes come out of the same pass."""
        alike = [each for each in others if (each.axes, each.free) == (gathering.axes, gathering.free)]
        siblings = [each for each in alike if set(alike) & set(terms.walk([each])) == {each}]
        stores = [store for each in siblings for store in self._state_stores(each, kernel)]
        self.plan(stores)
        for store in stores:
            # The kernel may have computed a rewritten form, which is what its readers have come to hold as well.
            self.stored[self._current(store).term] = terms.load(store.buffer, store.address)

    def _compute_in_parts(self, long: Sequence[Term], kernel: Kernel) -> None:
        parts = Axis.fresh(self._shares(kernel))
        stores = {term: self._state_stores(term, kernel, [parts]) for term in long}
        flat = [store for each in stores.values() for store in each]
        self.kernels.append(Kernel(flat, kernel.whole, kernel.long, _dims_used(kernel, flat), parts))
        for term, states in stores.items():
            merged = terms.reduce(term.detail, [parts], *(terms.load(each.buffer, each.address) for each in states))
            self.stored.update(zip((each.term for each in states), merged, strict=True))

    def _finish(self, kernel: Kernel) -> None:
        if any(term.op == "scan" and kernel.is_long(term) for term in kernel.terms):
            _check_scans(kernel, self.limits)
        for store in list(self.pending):
            joined = Kernel([*kernel.stores, self._current(store)], kernel.whole, kernel.long)
            if _can_join(joined, kernel):
                self.pending.remove(store)
                kernel.stores = joined.stores
        self.kernels.append(kernel)


def _is_light(team: Kernel) -> bool:
    """Whether twice the tile would be well filled and still stay in registers."""
    inner = team.dims[-1]
    arithmetic = [term for term in team.terms if term.op == "map" and team.long <= term.free]
    return inner.role == "long" and inner.block == team.tile and inner.blocks >= 4 and len(arithmetic) <= 3


def _fits(term: Term, kernel: Kernel) -> bool:
    """Whether the kernel can compute this, and would do so only once for each result."""
    parallel = kernel.stores[0].address.axes - kernel.whole - kernel.long
    spanned = term.free | term.axes
    is_within = term.axes <= kernel.whole | kernel.long
    if term.op == "scan" and kernel.is_long(term) and term.axes != kernel.long:
        return False
    uses_long = term.axes & kernel.long or spanned & kernel.long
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
    used = frozenset().union(*(store.term.mentioned for store in stores))
    return [dim for dim in kernel.dims if dim.axes[0] in used]


def levels(kernel: Kernel) -> dict[Term, int]:
    """How many passes along the long dimensions must have ended before each term is known."""
    found: dict[Term, int] = {}
    for term in kernel.terms:
        ends_pass = term.op == "reduce" and kernel.is_long(term)
        found[term] = max((found[each] for each in term.args), default=0) + ends_pass
    return found


def _passes(kernel: Kernel) -> int:
    level = levels(kernel)
    return max(level[store.term] + bool(store.address.axes & kernel.long) for store in kernel.stores)


def _check_scans(kernel: Kernel, limits: Limits) -> None:
    if len({term.detail[1] for term in kernel.terms if term.op == "scan" and kernel.is_long(term)}) > 1:
        raise Unsupported("long scans in both directions")
    if limits.is_gpu and kernel.blocks("parallel") < limits.units // 2 and kernel.blocks("long") > 16:
        raise Unsupported("too few rows to scan each in one program")


def warps_for(kernel: Kernel) -> int:
    if kernel.team:
        return 8 if kernel.tile > 4096 else 4
    return power_of_two(kernel.tile // (256 if kernel.long else 512), most=16)
