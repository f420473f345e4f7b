"""Writes one scheduled kernel in Triton."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from kopt.synth.codegen.lanes import runs_along_last
from kopt.synth.codegen.waiting import PATIENCE
from kopt.synth.kernels.reduction import expressions
from kopt.synth.kernels.reduction.expressions import Affine, Axis, Expr
from kopt.synth.kernels.reduction.schedule import levels
from kopt.synth.kernels.reduction.tiling import Dim, Kernel, Store

_LOWEST, _HIGHEST = '-float("inf")', 'float("inf")'
_EMPTY = {
    "sum": ("0.0",),
    "max": (_LOWEST,),
    "min": (_HIGHEST,),
    "moments": ("0.0", "0.0", "0.0"),
    "exponents": (_LOWEST, "0.0"),
}
_STATE_NAMES = {
    "sum": ("total",),
    "max": ("highest",),
    "min": ("lowest",),
    "moments": ("count", "mean", "squares"),
    "exponents": ("top", "total"),
}
_COMBINERS = {"max": "maximum", "min": "minimum", "prod": "multiply"}
_LETTERS = "ijklmnopqrstuvw"
_NARROW = 2**31 - 2**24


class Body:
    """The statements of a kernel. Dimension `i` has the index `i`, the mask `in_i` and the knob `BLOCK_I`."""

    def __init__(self, kernel: Kernel, is_gpu: bool) -> None:
        self.kernel = kernel
        self.tiled = [dim for dim in kernel.dims if dim.block > 1][:: 1 if runs_along_last(is_gpu) else -1]
        self.lines: list[str] = []
        self.depth = 1
        self.names: dict[Expr, list[str]] = {}
        self.used: Counter[str] = Counter()
        self.carries: dict[Expr, str] = {}
        self.levels = levels(kernel)
        self.exchanges = [expr for expr in kernel.exprs if expr.op == "reduce" and kernel.is_long(expr)]
        if kernel.team:
            self._write_team()
        else:
            self._write_alone()

    def letter(self, dim: Dim) -> str:
        return _LETTERS[self.kernel.dims.index(dim) % len(_LETTERS)] * (
            1 + self.kernel.dims.index(dim) // len(_LETTERS)
        )

    def knob(self, dim: Dim) -> str | None:
        return f"BLOCK_{self.letter(dim).upper()}" if dim.block > 1 and dim.role != "whole" else None

    def blocks(self, dims: Sequence[Dim], knob: str = "{}") -> str:
        """How many tiles cover these dimensions."""
        counts = []
        for dim in dims:
            block = knob.format(self.knob(dim))
            counts.append(f"(({dim.size - 1} + {block}) // {block})" if self.knob(dim) else str(dim.size))
        return " * ".join(counts) or "1"

    def _write_alone(self) -> None:
        kernel = self.kernel
        self._say("tile = tl.program_id(0)")
        if kernel.parts:
            self._say(f"tile, part = tile // {kernel.parts.size}, tile % {kernel.parts.size}")
        self._locate(kernel.having("parallel", "whole"), "tile")
        if kernel.long:
            self._say(f"steps: tl.constexpr = {self.blocks(kernel.having('long'))}")
        for level in range(max(self.levels.values()) + 1):
            ready = [store for store in kernel.stores if self.levels[store.expr] == level]
            along = [store for store in ready if store.address.axes & kernel.long]
            for store in ready:
                if store not in along:
                    self._store(store)
            reductions = [expr for expr in self.exchanges if self.levels[expr] == level + 1]
            if along or reductions:
                self._write_pass(reductions, along)

    def _write_pass(self, reductions: Sequence[Expr], stores: Sequence[Store]) -> None:
        kernel = self.kernel
        roots = [*(each for expr in reductions for each in expr.args), *(store.expr for store in stores)]
        inside = self._hoist(roots)
        scans = [expr for expr in inside if expr.op == "scan" and kernel.is_long(expr)]
        self.carries = {expr: self._start_carry(expr) for expr in scans}
        lanes = {expr: self._start_states(expr) for expr in reductions}
        span = "steps"
        if kernel.parts:
            self._say(f"share: tl.constexpr = (steps + {kernel.parts.size - 1}) // {kernel.parts.size}")
            span = "part * share, tl.minimum(part * share + share, steps)"
        with self._block(f"for step in range({span}):"):
            self._locate(kernel.having("long"), "(steps - 1 - step)" if scans and scans[0].detail[1] else "step")
            for expr, states in lanes.items():
                self._accumulate(expr, states)
            for store in stores:
                self._store(store)
        for expr, states in lanes.items():
            self.names[expr] = self._merge(expr.detail, states, self._positions(expr.axes))

    def _write_team(self) -> None:
        kernel = self.kernel
        self._say(f"members: tl.constexpr = {self.blocks(kernel.having('long'))}")
        self._say("member = tl.program_id(0) % members")
        self._say(f"patience = {PATIENCE}")
        self._locate(kernel.having("long", "whole"), "member")
        rows = kernel.blocks("parallel")
        with self._block(f"for row in range(tl.program_id(0) // members, {rows}, tl.num_programs(0) // members):"):
            self._locate(kernel.having("parallel"), "row")
            for store in kernel.stores:
                self._store(store)
        self._say(f"tl.store(mailboxes + {rows * len(self.exchanges) * 4} * members, 0, mask=patience == 0)")

    def _say(self, line: str) -> None:
        self.lines.append("    " * self.depth + line)

    def _fresh(self, stem: str) -> str:
        self.used[stem] += 1
        return f"{stem}_{self.used[stem]}"

    def _let(self, stem: str, expression: str) -> str:
        name = self._fresh(stem)
        self._say(f"{name} = {expression}")
        return name

    @contextmanager
    def _block(self, header: str) -> Iterator[None]:
        self._say(header)
        outer, self.depth = dict(self.names), self.depth + 1
        yield
        self.names, self.depth = outer, self.depth - 1

    def _locate(self, dims: Sequence[Dim], number: str) -> None:
        """Defines the indices of the tile with this number."""
        counted = [dim for dim in dims if dim.role != "whole"]
        for dim in dims:
            letter, pieces = self.letter(dim), []
            if dim in counted:
                inner = counted[counted.index(dim) + 1 :]
                place = f"{number} // ({self.blocks(inner)})" if inner else number
                place += f" % {self.blocks([dim])}" if dim is not counted[0] else ""
                pieces.append(f"tl.cast({place}, tl.int64)" if self._is_wide(dim) else place)
                pieces[0] += f" * {self.knob(dim)}" if self.knob(dim) else ""
            if dim.block > 1:
                spread = ", ".join(":" if each is dim else "None" for each in self.tiled)
                lanes = f"tl.arange(0, {self.knob(dim) or dim.block})" + (f"[{spread}]" if len(self.tiled) > 1 else "")
                pieces.append(lanes + (".to(tl.int64)" if not pieces and self._is_wide(dim) else ""))
            self._say(f"{letter} = {' + '.join(pieces)}")
            if self._is_ragged(dim) and self.knob(dim) and dim.size % min(choices(dim)) == 0:
                # The compiler drops the mask for blocks that divide the size.
                self._say(f"in_{letter} = ({letter} < {dim.size}) | ({dim.size} % {self.knob(dim)} == 0)")
            elif self._is_ragged(dim):
                self._say(f"in_{letter} = {letter} < {dim.size}")

    def _is_wide(self, dim: Dim) -> bool:
        return any(dim.size * abs(dim.stride(address)) > _NARROW for address in self.kernel.addresses)

    def _is_ragged(self, dim: Dim) -> bool:
        return dim.block > 1 and dim.size % max(choices(dim)) != 0

    def _mask(self, axes: frozenset[Axis]) -> str:
        return " & ".join(
            f"in_{self.letter(dim)}" for dim in self.tiled if dim.axes[0] in axes and self._is_ragged(dim)
        )

    def _positions(self, axes: frozenset[Axis]) -> list[int]:
        return [position for position, dim in enumerate(self.tiled) if dim.axes[0] in axes]

    def _shape(self, axes: frozenset[Axis]) -> str:
        return f"[{', '.join(str(self.knob(dim) or dim.block) if dim.axes[0] in axes else '1' for dim in self.tiled)}]"

    def _offsets(self, address: Affine) -> list[str]:
        # Added to a pointer one by one, so that only a single product must fit in 32 bits.
        pairs = [(self.letter(dim), dim.stride(address)) for dim in sorted(self.kernel.dims, key=lambda d: d.block > 1)]
        pairs += [("part", address.step(self.kernel.parts))] if self.kernel.parts else []
        offsets = [index if stride == 1 else f"{index} * {stride}" for index, stride in pairs if stride]
        return [str(address.start), *offsets] if address.start else offsets

    def _store(self, store: Store) -> None:
        name = self._value(store.expr)
        offsets = self._offsets(store.address)
        if self.tiled and not self._positions(store.address.axes):
            name = f"tl.sum({name} + tl.zeros({self._shape(frozenset())}, tl.float32))"  # a tile of one, as a scalar
        masks = [self._mask(store.address.axes)]
        if self.kernel.team and not store.address.axes & self.kernel.long:
            masks.append("(member == 0)")
        mask = " & ".join(filter(None, masks))
        self._say(f"tl.store({' + '.join([store.buffer.name, *offsets])}, {name}{mask and f', mask={mask}'})")

    def _hoist(self, roots: Sequence[Expr]) -> list[Expr]:
        """Computes, ahead of a loop, whatever does not change in it. Returns the rest."""
        inside: list[Expr] = []
        pending = list(roots)
        while pending:
            expr = pending.pop()
            if not expr.free & self.kernel.long:
                self._states(expr)
            elif expr not in inside:
                inside.append(expr)
                pending.extend(expr.args)
        return inside

    def _value(self, expr: Expr) -> str:
        return self._states(expr)[0]

    def _states(self, expr: Expr) -> list[str]:
        if expr not in self.names:
            self.names[expr] = self._reduce(expr) if expr.op == "reduce" else [self._emit(expr)]
        return self.names[expr]

    def _emit(self, expr: Expr) -> str:
        if expr.op == "state":
            return self._states(expr.args[0])[expr.detail]
        if expr.op == "map":
            return self._let(expr.detail.op.name.lower(), expr.detail.emit([*map(self._value, expr.args)]))
        if expr.op == "index":
            return self._let("index", f"tl.cast({' + '.join(self._offsets(expr.address))}, tl.float32)")
        if expr.op == "scan":
            return self._scan(expr)
        mask = self._mask(expr.free)
        pointer = " + ".join([expr.detail.name, *self._offsets(expr.address)])
        widen = "" if expr.detail.dtype == torch.float32 else ".to(tl.float32)"
        return self._let(expr.detail.name, f"tl.load({pointer}{mask and f', mask={mask}, other=0'}){widen}")

    def _masked(self, name: str, axes: frozenset[Axis], empty: str) -> str:
        mask = self._mask(axes)
        return f"tl.where({mask}, {name}, {empty})" if mask else name

    def _arguments(self, expr: Expr) -> list[str]:
        pairs = zip(expr.args, _EMPTY[expr.detail], strict=False)
        return [self._masked(self._value(each), expr.axes, empty) for each, empty in pairs]

    def _collapsed(self, kind: str, expression: str, positions: Sequence[int]) -> str:
        for position in positions:
            combiner = "" if kind == "sum" else f", {_COMBINERS[kind]}"
            expression = f"tl.{'reduce' if combiner else 'sum'}({expression}, {position}{combiner}, keep_dims=True)"
        return expression

    def _merge(self, kind: str, states: Sequence[str], positions: Sequence[int]) -> list[str]:
        if expressions.STATES[kind] == 1:
            return [self._let(_STATE_NAMES[kind][0], self._collapsed(kind, states[0], positions))]
        if kind == "exponents":
            top = self._let("top", self._collapsed("max", states[0], positions))
            rescaled = f"{states[1]} * tl.exp({states[0]} - finite_shift({top}))"
            return [top, self._let("total", self._collapsed("sum", rescaled, positions))]
        counts, means, squares = states
        count = self._let("count", self._collapsed("sum", counts, positions))
        total = self._let("total", self._collapsed("sum", f"{counts} * {means}", positions))
        mean = self._let("mean", f"{total} / tl.maximum({count}, 1.0)")
        gap = self._let("gap", f"{means} - {mean}")
        spread = self._collapsed("sum", f"{squares} + {counts} * {gap} * {gap}", positions)
        # Far from zero, the first mean is a few roundings off; the gaps say by how much.
        excess = self._collapsed("sum", f"{counts} * {gap}", positions)
        return [count, self._let("mean", f"{mean} + {excess} / tl.maximum({count}, 1.0)"), self._let("squares", spread)]

    def _reduce(self, expr: Expr) -> list[str]:
        """Within the tile; then, for a long row, across the team."""
        kind, positions, given = expr.detail, self._positions(expr.axes), self._arguments(expr)
        is_shared = self.kernel.is_long(expr)
        if len(given) == expressions.STATES[kind]:
            states = self._merge(kind, given, positions)
        elif kind == "exponents":
            top = self._let("top", self._collapsed("max", given[0], positions))
            shift = f"finite_shift({top})" if is_shared else top
            powers = self._masked(f"tl.exp({self._value(expr.args[0])} - {shift})", expr.axes, "0.0")
            states = [top, self._let("total", self._collapsed("sum", powers, positions))]
        else:
            count = self._let("count", self._count(expr) if is_shared else f"{expressions.count(expr.axes)}.0")
            mean = self._let("mean", f"{self._collapsed('sum', given[0], positions)} / {count}")
            gap = self._let("gap", self._masked(f"{self._value(expr.args[0])} - {mean}", expr.axes, "0.0"))
            states = [count, mean, self._let("squares", self._collapsed("sum", f"{gap} * {gap}", positions))]
        return self._exchange(expr, states) if is_shared else states

    def _count(self, expr: Expr) -> str:
        factors = []
        for dim in (self.tiled[position] for position in self._positions(expr.axes)):
            is_cut = self._is_ragged(dim) and dim.role == "long"
            full = str(self.knob(dim) or dim.size)
            factors.append(f"tl.sum(in_{self.letter(dim)}.to(tl.float32))" if is_cut else full)
        return f"tl.cast({' * '.join(factors) or '1'}, tl.float32)"

    def _exchange(self, expr: Expr, states: Sequence[str]) -> list[str]:
        kind = expr.detail
        slot = f"mailboxes + (row * {len(self.exchanges)} + {self.exchanges.index(expr)}) * (4 * members)"
        scalars = [name if name.startswith("count") and len(expr.args) == 1 else f"tl.sum({name})" for name in states]
        sent = ", ".join([*scalars, "0.0", "0.0"][:3])
        gathered = [self._fresh(stem) for stem in _STATE_NAMES[kind]]
        received = ", ".join([*gathered, "_", "_"][:3])
        given = f"{slot}, member, members, THREADS, patience, {sent}, {_EMPTY[kind][0]}"
        self._say(f"{received}, patience = exchange_states({given})")
        merged = self._merge(kind, gathered, [0])
        return [self._let(stem, f"tl.sum({name})") for stem, name in zip(_STATE_NAMES[kind], merged, strict=True)]

    def _start_states(self, expr: Expr) -> list[str]:
        shape = self._shape(expr.free | expr.axes)
        pairs = zip(_STATE_NAMES[expr.detail], _EMPTY[expr.detail], strict=True)
        return [self._let(stem, f"tl.full({shape}, {empty}, tl.float32)") for stem, empty in pairs]

    def _accumulate(self, expr: Expr, states: Sequence[str]) -> None:
        """Each lane keeps states of its own; they are merged once, after the loop."""
        kind, given, running = expr.detail, self._arguments(expr), ", ".join(states)
        if kind == "sum":
            self._say(f"{running} += {given[0]}")
        elif kind in ("max", "min"):
            self._say(f"{running} = {_COMBINERS[kind]}({running}, {given[0]})")
        else:
            if len(given) == 1:
                weight = self._masked("1.0", expr.axes, "0.0")
                given = [weight, given[0], "0.0"] if kind == "moments" else [given[0], "1.0"]
            self._say(f"{running} = add_{kind}({running}, {', '.join(given)})")

    def _start_carry(self, expr: Expr) -> str:
        empty = "0.0" if expr.detail[0] == "sum" else "1.0"
        return self._let("carry", f"tl.full({self._shape(expr.free - expr.axes)}, {empty}, tl.float32)")

    def _scan(self, expr: Expr) -> str:
        kind, backwards = expr.detail
        positions = self._positions(expr.axes)
        x = self._let("v", self._masked(self._value(expr.args[0]), expr.axes, "0.0" if kind == "sum" else "1.0"))
        scanned = f"tl.cum{kind}({x}, {positions[0]}{', reverse=True' if backwards else ''})" if positions else x
        if not self.kernel.is_long(expr):
            return self._let("scanned", scanned)
        carry, sign = self.carries[expr], "+" if kind == "sum" else "*"
        result = self._let("scanned", f"{carry} {sign} {scanned}")
        self._say(f"{carry} {sign}= {self._collapsed(kind, x, positions)}")
        return result


def choices(dim: Dim) -> list[int]:
    """The blocks that a search may try."""
    if dim.role == "whole":
        return [dim.block]
    around = (dim.block * 2**shift // 8 for shift in range(7))
    return [block for block in around if block == dim.block or 1 <= block < 2 * dim.size]
