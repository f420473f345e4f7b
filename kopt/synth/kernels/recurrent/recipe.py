"""RNN, GRU and LSTM stacks as persistent kernels.

The library launches several kernels for every step of every layer. Here the weights stay on chip, split among
programs that exchange each step's states through L2, and stacked layers run at the same time. The floor is that
exchange's latency times the number of steps, not bytes or FLOPs.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from kopt.synth.codegen.grids import ceil_div, power_of_two
from kopt.synth.codegen.templates import Knobs, knob_tables, launcher, widening
from kopt.synth.codegen.waiting import PATIENCE
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, arguments, value
from kopt.synth.graph.launcher import Layout
from kopt.synth.graph.shapes import RECURRENT

FROM_MATMULS = "from_matmuls"  # in a node's meta: its reference has the precision of matmuls, not of the RNN library

# Where each of a unit's gates goes, from the input and from the state. A GRU keeps the two parts of one gate apart.
_PLACES = {
    "gru": ((0, 1, 2), (0, 1, 3)),
    "lstm": ((0, 1, 2, 3), (0, 1, 2, 3)),
    "rnn_tanh": ((0,), (0,)),
    "rnn_relu": ((0,), (0,)),
}
_UNIT_MULTIPLE = 32


@dataclass(frozen=True)
class Stack:
    cell: str
    steps: int
    batch: int
    features: int
    hidden: int
    layers: int
    directions: int
    dtype: torch.dtype
    is_from_matmuls: bool = False

    @property
    def gates(self) -> int:
        return 1 + max(_PLACES[self.cell][1])

    @property
    def width(self) -> int:
        """The number of units, with padding."""
        return ceil_div(self.hidden, _UNIT_MULTIPLE) * _UNIT_MULTIPLE

    @property
    def rows(self) -> int:
        return self.width * self.gates

    def precision(self, context: Context) -> str:
        """What to ask of `tl.dot` on a GPU."""
        if not context.target.is_gpu or self.dtype != torch.float32:
            return ""
        may_round = context.matmul_tf32 if self.is_from_matmuls else context.rnn_tf32
        return context.dot(self.dtype, self.dtype, may_round=may_round).precision


def rewrite(graph: Graph, context: Context) -> None:
    for node in graph.find(*RECURRENT):
        stack = _stack_of(node)
        if stack is None:
            continue
        terms = context
        # Where TF32 is allowed the library may still not use it, as for one sequence, and then neither may we.
        options = ("rounded", "split")[:: -1 if stack.batch == 1 or stack.hidden < 16 else 1]
        if stack.precision(context) == "tf32" and context.choose("recurrent", options) == "split":
            terms = replace(context, rnn_tf32=False, matmul_tf32=False)
        if settings := settings_for(stack, terms):
            _substitute(graph, node, stack, settings, terms)


def settings_for(stack: Stack, context: Context) -> list[Knobs]:
    """Empty if there is no kernel for this stack."""
    if stack.dtype not in (torch.float32, torch.float16, torch.bfloat16) or not stack.steps * stack.batch:
        return []
    return _wavefront_settings(stack, context) if context.target.is_gpu else _cpu_settings(stack, context)


def _stack_of(node: fx.Node) -> Stack | None:
    named = arguments(node)
    x, weights = value(named["input"]), value(named["params"])
    layers, directions = named["num_layers"], 2 if named["bidirectional"] else 1
    if len(weights) != layers * directions * (4 if named["has_biases"] else 2):
        return None  # an LSTM with projections
    if any(each.dtype != x.dtype for each in weights):
        return None
    steps, batch = x.shape[1::-1] if named["batch_first"] else x.shape[:2]
    cell, hidden = node.target.overloadpacket.__name__, weights[1].shape[1]
    return Stack(cell, steps, batch, x.shape[2], hidden, layers, directions, x.dtype, FROM_MATMULS in node.meta)


def _wavefront_settings(stack: Stack, context: Context) -> list[Knobs]:
    """The ways in which the weights fit on chip, the likeliest to be fastest first."""
    depth = power_of_two(stack.width)
    can_stack = stack.directions == 1 and stack.layers > 1
    ranked = []
    for units, sequences, warps, stacked in itertools.product(
        (4, 8, 16, 32), (8, 16, 32), (2, 4, 8), range(1 + can_stack)
    ):
        rows, parts = units * stack.gates, stack.width // units
        lanes = min(stack.layers, context.units // parts) if stacked else stack.directions
        weight_bytes = rows * depth * stack.dtype.itemsize * (2 if stack.precision(context) == "tf32x3" else 1)
        registers = (weight_bytes // 4 + sequences * depth) // (32 * warps) + rows * sequences // 32
        shared = weight_bytes * (1 + stacked) + 4 * sequences * max(depth, rows * warps)
        fits = (
            registers <= 200
            and shared <= context.target.shared_bytes
            and 1 + stacked <= lanes <= context.units // parts
        )
        if not fits or rows < 16 or depth // warps < 16:
            continue
        launches = ceil_div(ceil_div(stack.batch, sequences), context.units // (parts * lanes))
        launches *= ceil_div(stack.layers, lanes) if stacked else stack.layers
        # A step's cost, in trips to L2: the exchange, the barriers, then a thread's loads, matmuls and sums.
        step = 2 + warps / 10 + sequences * (depth / warps * (1 + rows / 32) + rows * warps / 4) / 1024
        knobs = {"UNITS": units, "BLOCK_B": sequences, "STACKED": stacked, "num_warps": warps, "num_stages": 1}
        ranked.append((launches * step * (1.4 if stacked else 1), knobs))
    return [knobs for _, knobs in sorted(ranked, key=lambda pair: pair[0])[:4]]


def _cpu_settings(stack: Stack, context: Context) -> list[Knobs]:
    sequences = power_of_two(ceil_div(stack.batch * stack.directions, context.units), most=16)
    sequences = min(sequences, power_of_two(stack.batch))
    depth = 64 if stack.width % 64 == 0 else 32
    return [{"BLOCK_B": sequences, "UNITS": min(32, 64 // stack.gates), "BLOCK_K": depth}]


def _substitute(graph: Graph, node: fx.Node, stack: Stack, settings: list[Knobs], context: Context) -> None:
    named = arguments(node)
    x, weights = named["input"], list(named["params"])
    initial = list(named["hx"]) if stack.cell == "lstm" else [named["hx"]]
    wanted = tuple(sorted({reader.args[1] for reader in node.users}))
    fields = _fields(stack, named, wanted, context)
    returns = [Layout.of(value(node)[position]) for position in wanted]
    with graph.before(node):
        layouts = _packed_layouts(stack, fields, value(x).dtype)
        packed = graph.once(
            graph.launch(
                launcher("pack_recurrent", **fields),
                weights,
                returns=layouts,
            )
        )
        pieces = [graph.once(graph.item(packed, position)) for position in range(len(layouts))]
        if fields["is_gpu"]:
            largest = stack.layers * (stack.steps + 1) * stack.batch * stack.directions * stack.rows
            fields |= {
                "initial": [(name, value(each).stride()) for name, each in zip("hc", initial, strict=False)],
                "wide": widening([x], largest),
                **_wavefront_knobs(stack, settings),
            }
            kernel = launcher("wavefront", **fields)
            launch = graph.launch(kernel, x, initial, weights, *pieces, returns=returns)
        else:
            choices = {"BLOCK_B": (1, 2, 4, 8, 16, 32), "UNITS": (8, 16, 32), "BLOCK_K": (16, 32)}
            kernel = launcher(
                "recurrent_on_cpu", knobs=knob_tables("recurrent_on_cpu_kernel", settings, choices), **fields
            )
            launch = graph.launch(kernel, x, initial, *pieces, returns=returns)
        results = {position: graph.item(launch, index) for index, position in enumerate(wanted)}
    for reader in list(node.users):
        graph.replace(reader, results[reader.args[1]])


def _fields(stack: Stack, named: dict[str, Any], wanted: tuple[int, ...], context: Context) -> dict[str, Any]:
    is_gpu = context.target.is_gpu
    depth = power_of_two(stack.width) if is_gpu else stack.width
    return {
        **vars(stack),
        "gates": stack.gates,
        "width": stack.width,
        "rows": stack.rows,
        "depth": depth,
        "above_depth": depth if stack.directions == 1 else 2 * stack.width,
        "input_places": _PLACES[stack.cell][0],
        "state_places": _PLACES[stack.cell][1],
        "has_biases": named["has_biases"],
        "batch_first": named["batch_first"],
        "wanted": wanted,
        "results": ", ".join(("out", "last_h", "last_c")[position] for position in wanted),
        "precision": stack.precision(context),
        "is_gpu": is_gpu,
        "patience": PATIENCE,
    }


def _packed_layouts(stack: Stack, fields: dict[str, Any], dtype: torch.dtype) -> list[Layout]:
    rows = stack.directions * stack.rows
    sizes = [(1, stack.features), (stack.layers, fields["above_depth"]), (stack.layers, fields["depth"])]
    shapes = [(count, rows, depth) if fields["is_gpu"] else (count, depth, rows) for count, depth in sizes]
    return [*(Layout.dense(shape, dtype) for shape in shapes), Layout.dense((stack.layers, rows), torch.float32)]


def _wavefront_knobs(stack: Stack, settings: list[Knobs]) -> dict[str, str]:
    tiling = {"BLOCK_M": 128, "BLOCK_N": 128, "BLOCK_K": 32, "num_warps": 8, "num_stages": 3}
    tilings = {
        "BLOCK_M": (64, 128),
        "BLOCK_N": (64, 128),
        "BLOCK_K": (32, 64),
        "num_warps": (4, 8),
        "num_stages": (2, 4),
    }
    choices = {
        "UNITS": [units for units in (4, 8, 16, 32) if units * stack.gates >= 16],
        "BLOCK_B": (8, 16, 32),
        "num_warps": [warps for warps in (2, 4, 8, 16) if power_of_two(stack.width) // warps >= 16],
    }
    return {
        "projection_knobs": knob_tables("projection_kernel", [tiling], tilings),
        "knobs": knob_tables("wavefront_kernel", settings, choices),
    }
