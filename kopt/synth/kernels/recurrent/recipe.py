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

from kopt.synth.codegen.formulas import FLOATS
from kopt.synth.codegen.grids import ceil_div, power_of_two
from kopt.synth.codegen.knobs import Footprint, Knobs, Setting, dot_footprint
from kopt.synth.codegen.uses import Name, Use
from kopt.synth.codegen.waiting import PATIENCE
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, arguments, value
from kopt.synth.graph.shapes import RECURRENT
from kopt.synth.graph.sizes import smallest, typical
from kopt.synth.graph.specs import dense_spec, spec_of
from kopt.synth.kernels.recurrent import kernels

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
        """What to ask of `tl.dot`."""
        may_round = context.matmul_tf32 if self.is_from_matmuls else context.rnn_tf32
        return context.dot(self.dtype, self.dtype, may_round=may_round).precision


def rewrite(graph: Graph, context: Context) -> None:
    for node in graph.find(*RECURRENT):
        stack = _stack_of(node)
        if stack is None:
            continue
        exact = context
        # Where TF32 is allowed the library may still not use it, as for one sequence, and then neither may we.
        options = ("rounded", "split")[:: -1 if smallest(stack.batch) == 1 or stack.hidden < 16 else 1]
        if stack.precision(context) == "tf32" and context.choose("recurrent", options) == "split":
            exact = replace(context, rnn_tf32=False, matmul_tf32=False)
        if settings := settings_for(stack, exact):
            _substitute(graph, node, stack, settings, exact)


def settings_for(stack: Stack, context: Context) -> list[Setting]:
    """Empty if there is no kernel for this stack."""
    if stack.dtype not in FLOATS or stack.steps * stack.batch == 0:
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


def _wavefront_settings(stack: Stack, context: Context) -> list[Setting]:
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
        launches = ceil_div(ceil_div(typical(stack.batch), sequences), context.units // (parts * lanes))
        launches *= ceil_div(stack.layers, lanes) if stacked else stack.layers
        # A step's cost, in trips to L2: the exchange, the barriers, then a thread's loads, dots and sums.
        step = 2 + warps / 10 + sequences * (depth / warps * (1 + rows / 32) + rows * warps / 4) / 1024
        knobs = {"UNITS": units, "BLOCK_B": sequences, "STACKED": stacked, "num_warps": warps, "num_stages": 1}
        ranked.append((launches * step * (1.4 if stacked else 1), knobs))
    return [knobs for _, knobs in sorted(ranked, key=lambda pair: pair[0])[:4]]


def _cpu_settings(stack: Stack, context: Context) -> list[Setting]:
    sequences = power_of_two(ceil_div(typical(stack.batch) * stack.directions, context.units), most=16)
    sequences = min(sequences, power_of_two(typical(stack.batch)))
    depth = 64 if stack.width % 64 == 0 else 32
    return [{"BLOCK_B": sequences, "UNITS": min(32, 64 // stack.gates), "BLOCK_K": depth}]


def _substitute(graph: Graph, node: fx.Node, stack: Stack, settings: list[Setting], context: Context) -> None:
    named = arguments(node)
    wanted = tuple(sorted({reader.args[1] for reader in node.users}))
    use = Use(f"fused_{stack.cell}", f"Fuses every step of a {stack.cell} layer.")
    with graph.before(node):
        given = {
            "x": named["input"],
            "initial": list(named["hx"]) if stack.cell == "lstm" else [named["hx"]],
            "packed": _packed(graph, stack, list(named["params"]), context),
            "batch_first": named["batch_first"],
            "wanted": wanted,
        }
        if context.target.is_gpu:
            _call_wavefront(use, stack, settings, given | {"weights": list(named["params"])}, context)
        else:
            _call_on_cpu(use, stack, settings, given)
        launch = use.launch(graph, returns=[spec_of(value(node)[position]) for position in wanted])
        results = {position: graph.item(launch, index) for index, position in enumerate(wanted)}
    for reader in list(node.users):
        graph.replace(reader, results[reader.args[1]])


def _packed(graph: Graph, stack: Stack, weights: list[fx.Node], context: Context) -> dict[str, fx.Node]:
    is_gpu, rows = context.target.is_gpu, stack.directions * stack.rows
    depth = power_of_two(stack.width) if is_gpu else stack.width
    depths = (stack.features, depth if stack.directions == 1 else 2 * stack.width, depth)
    use = Use(f"packed_{stack.cell}", "")
    use.call(
        kernels.pack_recurrent,
        weights=weights,
        layers=stack.layers,
        directions=stack.directions,
        width=stack.width,
        depths=depths,
        places=_PLACES[stack.cell],
        is_rounded=stack.precision(context) == "tf32",
        is_depth_first=not is_gpu,
    )
    sizes = zip((1, stack.layers, stack.layers), depths, strict=True)
    layouts = [dense_spec((count, rows, each) if is_gpu else (count, each, rows), stack.dtype) for count, each in sizes]
    packed = graph.once(use.launch(graph, returns=[*layouts, dense_spec((stack.layers, rows), torch.float32)]))
    names = ("first", "above", "recurring", "biases")
    return {name: graph.once(graph.item(packed, position)) for position, name in enumerate(names)}


def _call_on_cpu(use: Use, stack: Stack, settings: list[Setting], given: dict[str, Any]) -> None:
    kernel = use.kernel(
        kernels.recurrent_on_cpu,
        Knobs(settings, {"BLOCK_B": (1, 2, 4, 8, 16, 32), "UNITS": (8, 16, 32), "BLOCK_K": (16, 32)}),
        **_constants(stack),
        directions=stack.directions,
        HAS_CELLS=stack.cell == "lstm",
    )
    use.call(kernels.launch_recurrent_on_cpu, kernel=kernel, knobs=kernel.knobs, **given)


def _call_wavefront(use: Use, stack: Stack, settings: list[Setting], given: dict[str, Any], context: Context) -> None:
    elements = stack.layers * (stack.steps + 1) * stack.batch * stack.directions * stack.rows
    common: dict[str, Any] = {"PRECISION": stack.precision(context), "INDEX": use.index_type(given["x"], elements)}
    choices = {
        "UNITS": [units for units in (4, 8, 16, 32) if units * stack.gates >= 16],
        "BLOCK_B": (8, 16, 32),
        "num_warps": [warps for warps in (2, 4, 8, 16) if power_of_two(stack.width) // warps >= 16],
    }
    kernel = use.kernel(
        kernels.wavefront,
        Knobs(settings, choices),
        **_constants(stack),
        state_strides=tuple(value(each).stride() for each in given["initial"]),
        DIRECTIONS=stack.directions,
        DEPTH=power_of_two(stack.width),
        POLLS=PATIENCE,
        **common,
    )
    projection = use.kernel(
        kernels.project_inputs,
        _projection_knobs(stack, context),
        "projection",
        "Multiplies a layer's input by its weights, for all steps at once.",
        steps=stack.steps,
        batch=stack.batch,
        columns=stack.directions * stack.rows,
        **common,
    )
    use.call(
        kernels.launch_wavefront,
        kernels=(kernel, projection),
        tables=(kernel.knobs, projection.knobs),
        library=Name(f"torch.{stack.cell}"),
        width=stack.width,
        **given,
    )


def _constants(stack: Stack) -> dict[str, Any]:
    sizes = {"steps": stack.steps, "batch": stack.batch, "hidden": stack.hidden, "width": stack.width}
    return {**sizes, "cell": getattr(kernels, f"{stack.cell}_step"), "GATES": stack.gates}


def _projection_knobs(stack: Stack, context: Context) -> Knobs:
    dot = context.dot(stack.dtype, stack.dtype, may_round=stack.precision(context) == "tf32")

    def footprint(setting: Setting) -> Footprint:
        tile = setting["BLOCK_M"], setting["BLOCK_N"], setting["BLOCK_K"]
        return dot_footprint(context.target, dot, tile, setting["num_stages"])

    first = {"BLOCK_M": 128, "BLOCK_N": 128, "BLOCK_K": 32, "num_warps": 8, "num_stages": 3}
    choices = {"BLOCK_M": (64,), "BLOCK_N": (64,), "BLOCK_K": (64,), "num_warps": (4,), "num_stages": (2, 4)}
    return Knobs([first], choices).within(context.target, footprint)
