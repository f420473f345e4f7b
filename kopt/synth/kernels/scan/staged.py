"""Emits a scan for the kernel in Gluon, where that can take it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import fx

from kopt.synth.codegen.grids import power_of_two
from kopt.synth.codegen.knobs import Footprint, Knobs, Setting
from kopt.synth.codegen.uses import Use
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph
from kopt.synth.graph.sizes import typical
from kopt.synth.kernels.scan import staged_kernels
from kopt.synth.kernels.scan.emit import INDICES, Functions, Roles, launch_body, launch_scan
from kopt.synth.kernels.scan.regrouping import regrouped
from kopt.synth.kernels.scan.step import TIME, Kind, Scan, State, Value

_MOST_INNER = 256  # the lanes of one warp share it


def launch_staged(graph: Graph, scan: Scan, roles: Roles, use: Use, context: Context) -> list[fx.Node]:
    """As `launch_scan`, to which it leaves the scans that do not suit it."""
    scan = regrouped(scan, roles.inner)
    options = ("staged", "plain")  # the CPU backend, which runs what is planned for a GPU too, has no Gluon
    options = options if context.device.type == "cuda" else options[::-1]
    if not (context.target.is_gpu and _suits(scan, roles) and context.choose("scan", options) == "staged"):
        return launch_scan(graph, scan, roles, use, context)
    functions = _StagedFunctions(scan, roles, use)
    return launch_body(graph, staged_kernels.scan_in_stages, functions, _tiling(functions, context))


def _suits(scan: Scan, roles: Roles) -> bool:
    """Staging pays where a step moves much less than a whole state."""
    accesses = [each.access.strides.keys() for each in (*scan.values, *scan.outputs)]
    moves_states = roles.inner and any({TIME, *roles.channel, *roles.inner} <= axes for axes in accesses)
    writes_inner = any({TIME, *roles.inner} <= each.access.strides.keys() for each in scan.outputs if roles.inner)
    inner = math.prod(scan.sizes[axis] for axis in roles.inner)
    return inner <= _MOST_INNER and not (roles.is_whole or moves_states or writes_inner)


def _tiling(functions: Functions, context: Context) -> Knobs:
    outer, channels, inner = (typical(functions.tile.count(index)) for index in INDICES)
    inner = power_of_two(inner)
    lanes = min(max(inner // 4, 1), 32)
    block = min(128 // lanes, 32)
    first = {"CHUNK": 16, "LANES": lanes, "num_warps": 4, "BLOCK": block}
    choices = {"CHUNK": (8, 32), "LANES": (max(lanes // 2, 1),), "num_warps": (2, 8), "BLOCK": (block // 2, 2 * block)}
    return Knobs([first], choices)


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
