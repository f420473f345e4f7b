"""Adds the launches that reduce a head's logits, and that pick some of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import fx

from kopt.synth.codegen.addresses import Tile, strides_over
from kopt.synth.codegen.formulas import pointwise_of
from kopt.synth.codegen.grids import ceil_div, power_of_two
from kopt.synth.codegen.knobs import Footprint, Knobs, Setting, dot_footprint
from kopt.synth.codegen.uses import Name, Use
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, arguments, is_call, value
from kopt.synth.graph.sizes import largest, typical
from kopt.synth.graph.specs import dense_spec
from kopt.synth.kernels.head import kernels
from kopt.synth.kernels.head.matching import SELECTIONS, Head

aten = torch.ops.aten

STATISTICS = ("logsumexp", "total", "expected", "peak")
_TILE_KNOBS = ("BLOCK_M", "BLOCK_N", "BLOCK_K", "num_warps", "num_stages")


@dataclass(frozen=True)
class Factors:
    """A head's tensors as matrices, with only the rows and classes that are read."""

    head: Head
    x: fx.Node
    weight: fx.Node
    operands: dict[tuple[int, fx.Node], fx.Node]  # by the number of the step that reads each. The bias has -1.
    has_quick_tanh: bool = False

    @classmethod
    def of(cls, graph: Graph, head: Head) -> Factors:
        weight = graph.call(aten.t.default, head.weight) if head.is_transposed else head.weight
        if value(weight).shape[0] != head.classes:
            weight = graph.call(aten.slice.Tensor, weight, 0, 0, head.classes)
        calls = {at: call for at, step in enumerate(head.steps) if (call := pointwise_of(step))}
        read = [
            (at, each) for at, call in calls.items() for each in call.inputs if each not in (head.matmul, *head.steps)
        ]
        read += [(-1, head.bias)] if head.bias else []
        operands = {(at, each): _operand(graph, head, each, at + 1) for at, each in read}
        x = _selected(graph, head, head.x, 0)
        return cls(head, _along_rows(graph, x), graph.once(_along_rows(graph, weight)), operands)

    @property
    def depth(self) -> int:
        return value(self.x).shape[1]

    @property
    def strides(self) -> tuple[int, int]:
        return value(self.x).stride(0), value(self.weight).stride(0)

    def new_use(self, last: str) -> Use:
        calls = [self.head.matmul, *(each for each in self.head.steps if pointwise_of(each))]
        return Use.fusing(calls, also=[last])

    def finish(self, use: Use) -> Name:
        head = self.head
        tile = Tile((head.rows, head.classes), {"row": [0], "column": [1]})
        loads = {key: f"without_layout({tile.load(use.operand(each), each)})" for key, each in self.operands.items()}
        lines = tile.mask_lines() * bool(loads) + ([f"z += {loads[-1, head.bias]}"] if head.bias else [])
        for at, step in enumerate(head.steps):
            if self.has_quick_tanh and is_call(step, aten.tanh):
                lines.append("z = quick_tanh(z)")
            elif call := pointwise_of(step):
                lines.append(f"z = {call.formula.emit([loads.get((at, each), 'z') for each in call.inputs])}")
        return use.function(
            "logits", ["z", "row", "column"], [*(each for each in lines if each != "z = z"), "return z"]
        )

    def weigh(self, use: Use, class_weights: fx.Node | None) -> Name:
        if class_weights is None:
            return use.function("weigh", ["z", "column"], ["return z"])
        tile = Tile((self.head.classes,), {"column": [0]})
        weights = tile.load(use.operand(class_weights, "class_weights"), class_weights)
        return use.function("weigh", ["z", "column"], [*tile.mask_lines(), f"return z * without_layout({weights})"])


def reduce_logits(
    graph: Graph, factors: Factors, wanted: set[str], class_weights: fx.Node | None, context: Context
) -> dict[str, fx.Node]:
    """Vectors with an element a row: the `wanted` of `STATISTICS`, and "best", the class of the peak."""
    head, use = factors.head, factors.new_use("logsumexp")
    statistics = use.output(dense_spec((len(STATISTICS), head.rows), torch.float32), "statistics")
    best = use.output(dense_spec((head.rows,), torch.int64), "best")
    itemsize = value(factors.x).itemsize
    has_tma = context.target.has_tma and all(each * itemsize % 16 == 0 for each in factors.strides)
    finish, weigh = factors.finish(use), factors.weigh(use, class_weights) if "total" in wanted else None
    planes = 5 if "peak" in wanted else 1 + max(map(STATISTICS.index, {"logsumexp", *wanted}))
    index = use.index_type(factors.x, factors.weight, planes * head.rows * (head.classes // 16 + 1))
    common = {"rows": head.rows, "PEAK": "peak" in wanted, "EXPECTED": "expected" in wanted, "INDEX": index}
    band = max(256, (context.target.l2_bytes or 2**22) // 3 // (typical(factors.depth) * itemsize))
    kernel = use.kernel(
        kernels.reduce_logits,
        _tiling(factors, is_heavy=bool(wanted & {"peak", "expected"}), context=context),
        **common,
        classes=head.classes,
        depth=factors.depth,
        strides=factors.strides,
        BAND=band if band < largest(head.rows) else 0,
        finish=finish,
        weigh=weigh,
        TMA=has_tma,
    )
    summary = "Merges the statistics of each row's tiles."
    merge_kernel = use.kernel(kernels.merge_logits, None, "merge", summary, **common, TOTAL="total" in wanted)
    use.call(
        kernels.launch_reduce_logits,
        kernel=kernel,
        knobs=kernel.knobs,
        merge_kernel=merge_kernel,
        x=factors.x,
        weight=factors.weight,
        statistics=statistics,
        best=best,
        planes=planes,
        units=context.units,
        tma=has_tma,
    )
    both = use.launch(graph)
    table = graph.item(both, 0)
    found = {name: graph.call(aten.select.int, table, 0, at) for at, name in enumerate(STATISTICS)}
    return found | {"best": graph.item(both, 1)}


def pick_logits(
    graph: Graph,
    factors: Factors,
    index: fx.Node,
    *,
    wraps: bool = False,
    ignored: int | None = None,
    class_weights: fx.Node | None = None,
) -> tuple[fx.Node, fx.Node]:
    """The logits at `index`, which has a row for each of theirs, and the weight of each in a loss."""
    rows, picks = value(index).shape
    index = graph.call(aten.reshape.default, index, [rows * picks])
    use, layout = factors.new_use("gather"), dense_spec((rows, picks), torch.float32)
    results = {name: use.output(layout, name) for name in ("picked", "shares")}
    block_k = power_of_two(typical(factors.depth), 16, 1024)
    kernel = use.kernel(
        kernels.pick_logits,
        Knobs([{"BLOCK_ROWS": 4, "num_warps": 4}], {"BLOCK_ROWS": (2, 8)}),
        count=rows * picks,
        picks=picks,
        classes=factors.head.classes,
        depth=factors.depth,
        strides=(*factors.strides, value(index).stride(0)),
        ignored=ignored,
        finish=factors.finish(use),
        weigh=factors.weigh(use, class_weights),
        WRAPS=wraps,
        BLOCK_K=block_k,
    )
    tensors = {"x": factors.x, "weight": factors.weight, "index": index, **results}
    use.call(kernels.launch_pick_logits, kernel=kernel, knobs=kernel.knobs, tensors=tensors, count=rows * picks)
    both = use.launch(graph)
    return graph.item(both, 0), graph.item(both, 1)


def _selected(graph: Graph, head: Head, tensor: fx.Node, start: int) -> fx.Node:
    """As a matrix, of the rows that the steps from `start` on keep."""
    for step in head.steps[start:]:
        shape = value(step.args[0]).shape if is_call(step, *SELECTIONS) else ()
        if shape and arguments(step)["dim"] % len(shape) < len(shape) - 1:
            tensor = graph.call(aten.reshape.default, tensor, [*shape[:-1], value(tensor).shape[-1]])
            tensor = graph.call(step.target, tensor, *step.args[1:], **step.kwargs)
    return graph.call(aten.reshape.default, tensor, [head.rows, value(tensor).shape[-1]])


def _operand(graph: Graph, head: Head, tensor: fx.Node, start: int) -> fx.Node:
    *rows, classes = value((head.matmul, *head.steps)[start]).shape
    *row_strides, _ = strides_over(tensor, [*rows, classes])
    width = value(tensor).shape[-1] if value(tensor).dim() else 1
    if value(tensor).dim() <= 1:
        return tensor
    if all(each == 0 for each in row_strides):
        return graph.call(aten.as_strided.default, tensor, [width], [value(tensor).stride(-1)])
    return _selected(graph, head, graph.call(aten.expand.default, tensor, [*rows, width]), start)


def _along_rows(graph: Graph, matrix: fx.Node) -> fx.Node:
    return matrix if value(matrix).stride(1) == 1 else graph.call(aten.contiguous.default, matrix)


def _tiling(factors: Factors, is_heavy: bool, context: Context) -> Knobs:
    """A heavy epilogue needs the registers that the largest tiles would take."""
    rows, classes = typical(factors.head.rows), typical(factors.head.classes)
    tall = power_of_two(rows, 16, 128)
    is_heavy |= any(sum(size != 1 for size in value(each).shape) > 1 for each in factors.operands.values())
    tiles: Sequence[tuple[int, ...]]
    if not context.target.is_gpu:
        tiles = [(tall, 128, 128, 1, 1), (power_of_two(rows, 16, 256), 256, 64, 1, 1)]
    else:
        tiles = [(tall, 256, 64, 8, 4), (tall, 128, 64, 8 if is_heavy else 4, 3), (min(tall, 64), 128, 64, 4, 4)]
        is_starved = ceil_div(rows, tall) * ceil_div(classes, 256) < 4 * context.units
        if is_starved or is_heavy or context.target.matrix_instruction == "mma":
            tiles = tiles[1:] + tiles[:1]
    choices = {"BLOCK_M": (min(tall, 64), 2 * tall), "BLOCK_N": (64, 128, 256), "BLOCK_K": (32, 64, 128)}
    choices |= {"num_stages": (3, 4, 5, 6)} if context.target.is_gpu else {}
    dot = context.dot(*[value(factors.x).dtype] * 2)

    def footprint(setting: Setting) -> Footprint:
        m, n, k = (setting[f"BLOCK_{axis}"] for axis in "MNK")
        return dot_footprint(context.target, dot, (m, n, k), setting["num_stages"])

    return Knobs([dict(zip(_TILE_KNOBS, each, strict=True)) for each in tiles], choices).within(
        context.target, footprint
    )
