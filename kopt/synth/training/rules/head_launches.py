"""Adds the launches that take a head through its chunks."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from kopt.synth.codegen.addresses import Tile
from kopt.synth.codegen.derivatives import pullback
from kopt.synth.codegen.formulas import pointwise_of
from kopt.synth.codegen.grids import power_of_two
from kopt.synth.codegen.knobs import Footprint, Knobs, Setting, dot_footprint
from kopt.synth.codegen.opcodes import Y
from kopt.synth.codegen.pointwise import operation_of
from kopt.synth.codegen.uses import Name, Use
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, value
from kopt.synth.graph.specs import dense_spec
from kopt.synth.kernels.head.launches import Factors
from kopt.synth.training.rules import head_hopper_kernels
from kopt.synth.training.rules import head_kernels as kernels

_TILE_KNOBS = ("BLOCK_M", "BLOCK_N", "BLOCK_K", "num_warps", "num_stages")


@dataclass(frozen=True)
class ChunkedHead:
    """Its tensors are contiguous, and are nodes of `graph`. Its launches give their results by name."""

    graph: Graph
    factors: Factors
    tensors: dict[str, fx.Node]  # "x", "weight", "index", and perhaps "bias" and "class_weights"
    has_total: bool  # whether anything reads the rows' sums
    chunks: int  # at the least
    context: Context

    def through_library(self, cotangents: fx.Node | None = None, wanted: Collection[str] = ()) -> dict[str, fx.Node]:
        """The "statistics", and the gradients of the `wanted` tensors."""
        use = self.factors.new_use("logsumexp" if cotangents is None else "gradient")
        names, given = self._results(use, wanted)
        block = power_of_two(self.factors.head.classes, 16, 8192 if self.context.target.is_gpu else 1024)
        setting = {"BLOCK": block, "num_warps": power_of_two(block // 512, 1, 16)}
        kernel = use.kernel(
            kernels.differentiate_logits,
            Knobs([setting], {"BLOCK": (max(16, block // 2), 2 * block), "num_warps": (8, 16, 32)}),
            **self._common(use),
            weigh=self.factors.weigh(use, self.tensors.get("class_weights")) if self.has_total else None,
        )
        use.call(kernels.launch_head_in_chunks, kernel=kernel, knobs=kernel.knobs, cotangents=cotangents, **given)
        return self._launch(use, names)

    def as_powers(self, cotangents: fx.Node, wanted: Collection[str]) -> dict[str, fx.Node]:
        """The same for a plain cross entropy, and the "scales" that the rows of the gradient of "x" lack."""
        use = self.factors.new_use("exp")
        names, given = self._results(use, wanted)
        scales = use.output(dense_spec((self.factors.head.rows,), torch.float32), "scales")
        common = {**self._common(use), "depth": self.factors.depth}
        if self._has_specialised_warps():
            launch = head_hopper_kernels.launch_exponentiate_on_hopper
            knobs = Knobs([{"BLOCK_N": 256}, {"BLOCK_N": 128}])
            kernel = use.kernel(head_hopper_kernels.exponentiate_on_hopper, knobs, **common)
        else:
            launch = kernels.launch_exponentiate
            kernel = use.kernel(kernels.exponentiate_logits, self._tiling(), **common)
        summary = "Merges each row's tiles, and takes its target out of its probabilities."
        settle = use.kernel(kernels.settle_powers, None, "settle", summary, **common, BLOCK=2048)
        use.call(
            kernels.launch_head_as_powers,
            launch=Name(launch.__name__),
            kernel=kernel,
            knobs=kernel.knobs,
            settle_kernel=settle,
            cotangents=cotangents,
            scales=scales,
            units=self.context.units,
            **given,
        )
        return self._launch(use, [*names, "scales"])

    def _has_specialised_warps(self) -> bool:
        has_wgmma = self.context.target.matrix_instruction == "wgmma"
        return has_wgmma and self.context.chooses_gpu_only("head warps", "specialised", "alike")

    def _results(self, use: Use, wanted: Collection[str]) -> tuple[list[str], dict[str, Any]]:
        """Their names in order, and the arguments that both launchers take."""
        x, weight, index = (self.tensors[name] for name in ("x", "weight", "index"))
        shapes = {"x": value(x).shape, "weight": value(weight).shape, "bias": value(weight).shape[:1]}
        statistics = use.output(dense_spec((self.factors.head.rows, 3), torch.float32), "statistics")
        gradients = {
            name: use.output(dense_spec(shape, value(x).dtype), f"{name}_gradient") if name in wanted else None
            for name, shape in shapes.items()
        }
        given = {"x": x, "weight": weight, "index": index, "statistics": statistics, "gradients": gradients}
        return ["statistics", *filter(gradients.get, gradients)], given | {"chunks": self.chunks}

    def _launch(self, use: Use, names: list[str]) -> dict[str, fx.Node]:
        node = use.launch(self.graph)
        return {name: self.graph.item(node, at) if len(names) > 1 else node for at, name in enumerate(names)}

    def _common(self, use: Use) -> dict[str, Any]:
        padded = value(self.tensors["weight"]).shape[0]
        return {"classes": self.factors.head.classes, "padded": padded, "finish": self._finish(use)}

    def _finish(self, use: Use) -> Name:
        head, lines = self.factors.head, ["slope = 1.0"]
        if bias := self.tensors.get("bias"):
            tile = Tile((head.classes,), {"column": [0]})
            lines += [*tile.mask_lines(), f"z += {tile.load(use.operand(bias, 'bias'), bias)}"]
        for step in head.steps:
            if call := pointwise_of(step):
                slope = pullback(call.formula, 0, Y, operation_of(step))
                lines += [f"slope = {slope.emit(['z', 'slope']) if slope else 0.0}", f"z = {call.formula.emit(['z'])}"]
        lines = [each for each in lines if each not in ("z = z", "slope = slope")]
        return use.function("logits", ["z", "column"], [*lines, "return z, slope"])

    def _tiling(self) -> Knobs:
        target, dot = self.context.target, self.context.dot(torch.bfloat16, torch.bfloat16)

        def footprint(setting: Setting) -> Footprint:
            m, n, k = (setting[f"BLOCK_{axis}"] for axis in "MNK")
            loads = dot_footprint(target, dot, (m, n, k), setting["num_stages"])
            return Footprint(loads.shared_bytes + 2 * m * n + 8 * m, 2 * loads.tensor_memory_columns)

        tiles = [(256, 128, 64, 8, 3), (128, 256, 64, 8, 3), (128, 256, 32, 8, 6), (128, 128, 64, 8, 5)]
        return Knobs([dict(zip(_TILE_KNOBS, each, strict=True)) for each in tiles]).within(target, footprint)
