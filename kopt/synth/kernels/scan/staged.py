"""Emits a scan for the kernel in Gluon, where that can take it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import fx

from kopt.synth.codegen.grids import ceil_div, power_of_two
from kopt.synth.codegen.knobs import Knobs
from kopt.synth.codegen.uses import Use
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph
from kopt.synth.graph.sizes import typical
from kopt.synth.kernels.scan import staged_kernels
from kopt.synth.kernels.scan.emit import INDICES, Functions, Roles, launch_body, launch_scan
from kopt.synth.kernels.scan.regrouping import regrouped
from kopt.synth.kernels.scan.step import TIME, Kind, Scan, State, Value

_MOST_INNER = 256  # the lanes of one warp share it
_SHARE = 4  # of that axis, in a thread: one access to shared memory, which meets no other in a bank
_THREADS = 128
_MOST_RESULTS = 6  # of a step, in a thread, which keeps them until the chunk is over


def launch_staged(graph: Graph, scan: Scan, roles: Roles, use: Use, context: Context) -> list[fx.Node]:
    """As `launch_scan`, to which it leaves the scans that do not suit it."""
    scan = regrouped(scan, roles.inner)
    if not (context.target.is_gpu and _suits(scan, roles) and context.chooses_gpu_only("scan", "staged", "plain")):
        return launch_scan(graph, scan, roles, use, context)
    functions = _StagedFunctions(scan, roles, use)
    return launch_body(graph, staged_kernels.scan_in_stages, functions, _tiling(functions, context))


def _suits(scan: Scan, roles: Roles) -> bool:
    """Staging pays where a step moves much less than a whole state."""
    reads_states = any({TIME, *roles.channel, *roles.inner} <= each.access.strides.keys() for each in scan.values)
    writes_inner = any({TIME, *roles.inner} <= each.access.strides.keys() for each in scan.outputs)
    inner = math.prod(scan.sizes[axis] for axis in roles.inner)
    return inner <= _MOST_INNER and not roles.is_whole and not (roles.inner and (reads_states or writes_inner))


def _tiling(functions: Functions, context: Context) -> Knobs:
    outer, channels, inner = (typical(functions.tile.count(index)) for index in INDICES)
    steps, results = typical(functions.scan.sizes[TIME]), len(functions.results)
    lanes = power_of_two(ceil_div(inner, _SHARE), 1, 32)
    chunk, block = 16, _THREADS // lanes

    def time_with(held: int) -> float:
        """A thread that holds several channels reads what they share only once. That grows with the lanes."""
        return ceil_div(outer * ceil_div(channels, held * block), context.units) * (lanes / 8 + held)

    if block <= 32:
        block *= min((each for each in (1, 2, 4) if each == 1 or each * results <= _MOST_RESULTS), key=time_with)
    else:
        # While channels are few, warps repeat each other's steps, and share the work before and after them.
        block = power_of_two(outer * channels // (2 * context.units), 32, block)
        wastes_little = 32 * ceil_div(steps, 32) <= 1.1 * 16 * ceil_div(steps, 16)
        chunk = 32 if block == 32 and wastes_little else 16
    chunk, block = min(chunk, power_of_two(steps)), min(block, power_of_two(channels))
    first = {"CHUNK": chunk, "LANES": lanes, "num_warps": _THREADS // 32, "BLOCK": block}
    others = [{"BLOCK": max(block // 2, 1)}, {"BLOCK": 2 * block, "num_warps": 8}, {"CHUNK": 16 if chunk == 32 else 32}]
    choices = {"CHUNK": (8,), "LANES": (min(2 * lanes, power_of_two(inner), 32),), "num_warps": (2,)}
    return Knobs([first, *(first | each for each in others)], choices)


class _StagedFunctions(Functions):
    """For the kernel in Gluon, where each tile has only the axes that it varies along."""

    def _first_tile(self, state: State) -> str:
        text, axes = self.names[state.initial], state.before.axes | state.after.axes
        for index in ("channel", "inner"):
            text = text if axes.isdisjoint(getattr(self.roles, index)) else f"tl.broadcast({text}, {index})[0]"
        return text

    def _as_tile(self, value: Value) -> str:
        return self.names[value]

    _as_state = _as_tile

    def _gathered(self, value: Value, chunk: str) -> str:
        return chunk

    def _reduced(self, value: Value, text: str, reduced: Sequence[str]) -> str:
        if value.kind is Kind.MAX:
            return f"tl.reduce({text}, 2, max_keeping_nan, True)"
        return text if value in self.unfinished else f"tl.sum({text}, 2, keep_dims=True)"
