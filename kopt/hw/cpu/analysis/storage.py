"""Which blocks are kept in memory, and for how long.

A block that is a formula of others is by default computed inside the loop of whatever consumes it, which fuses
elementwise chains. It is stored only where that would repeat real work.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict

from kopt.hw.cpu.analysis.variation import Variation
from kopt.hw.cpu.ir import Kernel, Op, Region, Value, is_formula, is_view

# Costs are in vector instructions, roughly.
_COSTLY = 12
_WORTH_STORING_IF_SHARED = 6
_WORTH_STORING_IF_REPEATED = 2
_LONGEST_CHAIN = 48
_COSTLY_OPS = ("math.", "arith.div", "arith.rem", "tt.extern_elementwise", "tt.precise_")
_WRITES = ("tt.store", "tt.atomic_", "gpu.barrier", "ttg.barrier")  # or ways to wait for another's
_LOOPS = frozenset({"scf.for", "scf.while"})


class Storage:
    def __init__(self, kernel: Kernel, variation: Variation) -> None:
        self.start: dict[Op, int] = {}  # its position in program order
        self.end: dict[Op, int] = {}  # that of the last op nested in it
        self.loops: dict[Op, tuple[Op, ...]] = {}  # those around it, outermost first
        self.users: dict[Value, list[Op]] = defaultdict(list)
        self._variation = variation
        self._depth: dict[Value, int] = {}  # how many loops are around its definition
        self._stored: set[Value] = set()
        self._consumers: dict[Value, set[Op]] = {}
        self._number(kernel.body, ())
        self._writes = [position for op, position in self.start.items() if op.name.startswith(_WRITES)]
        self._choose()

    def is_inlined(self, value: Value) -> bool:
        """Whether the value is a block that exists only as a formula."""
        op = value.producer
        return bool(value.type.shape) and op is not None and is_formula(op) and value not in self._stored

    def consumers(self, value: Value) -> set[Op]:
        """The ops whose code reads the value, directly or through inlined formulas."""
        if value not in self._consumers:
            found: set[Op] = set()
            for user in self.users[value]:
                inlined = len(user.results) == 1 and self.is_inlined(user.result)
                found |= self.consumers(user.result) if inlined else {user}
            self._consumers[value] = found
        return self._consumers[value]

    def last_use(self, value: Value) -> int:
        """The last position that reads the value. A read in a later loop lasts until that loop ends."""
        depth = self._depth[value]
        ends = [self.end[(*self.loops[op], op)[depth]] for op in self.consumers(value)]
        return max(ends, default=0)

    def can_stay_in_place(self, load: Op) -> bool:
        """Whether a load's readers may read the tensor itself: nothing is written while they still need it.

        The last reader may be a store, which checks for overlap itself.
        """
        last = self.last_use(load.result)
        writes = self._writes[bisect_right(self._writes, self.start[load]) : bisect_right(self._writes, last)]
        if not writes:
            return True
        return any(
            op.name == "tt.store" and writes == [self.start[op]] == [last] and self.loops[op] == self.loops[load]
            for op in self.consumers(load.result)
        )

    def sources(self, value: Value) -> dict[Value, bool]:
        """The stored blocks that a value reads, and whether it reads each only at its own index."""
        found: dict[Value, bool] = {}
        seen = set()
        pending = [(value, True)]
        while pending:
            current, aligned = entry = pending.pop()
            if entry in seen or not current.type.shape:
                continue
            seen.add(entry)
            if current.producer and self.is_inlined(current):
                aligned = aligned and not is_view(current.producer)
                pending += [(operand, aligned) for operand in current.producer.operands]
            else:
                found[current] = found.get(current, True) and aligned
        return found

    def formulas(self, values: list[Value]) -> list[Op]:
        """The inlined ops that these values consist of."""
        found: dict[Op, None] = {}
        pending = list(values)
        while pending:
            value = pending.pop()
            if value.producer and value.producer not in found and self.is_inlined(value):
                found[value.producer] = None
                pending += value.producer.operands
        return list(found)

    def _number(self, region: Region, loops: tuple[Op, ...]) -> None:
        for block in region:
            self._depth.update(dict.fromkeys(block.arguments, len(loops)))
            for op in block.ops:
                self.start[op] = len(self.start)
                self.loops[op] = loops
                self._depth.update(dict.fromkeys(op.results, len(loops)))
                for operand in op.operands:
                    self.users[operand].append(op)
                for nested in op.regions:
                    self._number(nested, (*loops, op) if op.name in _LOOPS else loops)
                self.end[op] = len(self.start) - 1

    def _choose(self) -> None:
        formulas = [op for op in self.start if is_formula(op) and op.result.type.shape]
        costs: dict[Value, int] = {}
        chains: dict[Value, int] = {}
        for op in formulas:
            if self._variation.is_uniform(op.result):
                continue
            own = 0 if is_view(op) else _COSTLY if op.name.startswith(_COSTLY_OPS) else 1
            cost = own + sum(costs.get(operand, 0) for operand in set(op.operands))
            chain = 1 + max((chains.get(operand, 0) for operand in op.operands), default=0)
            if chain > _LONGEST_CHAIN and self._is_storable(op):
                self._stored.add(op.result)
            else:
                costs[op.result], chains[op.result] = cost, chain
        # Backwards, because storing a value leaves its operands with fewer consumers.
        for op in reversed(formulas):
            value = op.result
            if not self.consumers(value):
                self._stored.discard(value)
            elif self._is_storable(op) and self._is_worth_storing(value, costs.get(value, 0)):
                self._stored.add(value)

    def _is_storable(self, op: Op) -> bool:
        # Addresses and masks stay formulas, so that loads and stores can follow their structure.
        return not is_view(op) and not self._variation.has_structure(op.result)

    def _is_worth_storing(self, value: Value, cost: int) -> bool:
        consumers = self.consumers(value)
        if len(consumers) > 1 and cost >= _WORTH_STORING_IF_SHARED:
            return True
        in_later_loop = any(len(self.loops[op]) > self._depth[value] for op in consumers)
        return cost >= _WORTH_STORING_IF_REPEATED and (in_later_loop or self._is_broadcast(value))

    def _is_broadcast(self, value: Value) -> bool:
        views = [user for user in self.users[value] if is_view(user)]
        return any(view.name == "tt.broadcast" or self._is_broadcast(view.result) for view in views)
