"""Where each stage's matrices end up, and how a kernel then addresses them."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import fx

from kopt.synth.codegen.grids import ceil_div, power_of_two
from kopt.synth.codegen.uses import Use
from kopt.synth.context import Context
from kopt.synth.elements import values
from kopt.synth.elements.code import Code
from kopt.synth.elements.indices import Index
from kopt.synth.elements.values import TRUE, Kind, Substitution, Value, load
from kopt.synth.graph.ir import Graph, value
from kopt.synth.graph.specs import TensorSpec, strided_spec
from kopt.synth.kernels.layers import activations, tile_kernels
from kopt.synth.kernels.layers.padding import Packing
from kopt.synth.kernels.layers.planning import Plan
from kopt.synth.kernels.layers.stages import Output, Stage
from kopt.synth.kernels.layers.sums import VARIABLES, terms_in

_ALIGNMENT = 16  # elements


@dataclass
class Placement:
    plan: Plan
    context: Context
    packing: Packing | None
    stored: dict[fx.Node, fx.Node] = field(default_factory=dict)  # what has taken each matrix's place
    surveys: dict[Hashable, fx.Node] = field(default_factory=dict)  # of masks

    @property
    def graph(self) -> Graph:
        return self.plan.graph

    @property
    def is_dependent(self) -> bool:
        return self.context.target.has_dependent_launch

    def tensor(self, node: fx.Node) -> fx.Node:
        return self.stored.get(node, node)

    def launch_options(self, results: Iterable[Value], *, is_dependent: bool = True) -> tuple[tuple[str, bool], ...]:
        """Triton's, for a kernel that computes these values. Only with `debug` does it keep assertions."""
        options = {"launch_pdl": True} if self.is_dependent and is_dependent else {}
        if any(each.op is Kind.CHECKED for each in values.walk(results)):
            options |= {"debug": True, "sanitize_overflow": False}
        return tuple(options.items())

    def layout_of(self, sums: str) -> str:
        """For `code_for`. Only a GPU has layouts."""
        return sums if self.context.target.is_gpu else ""

    def packing_of(self, stage: Stage) -> Packing | None:
        return self.packing if self.packing and stage in self.packing.stages else None

    def layout(self, output: Output) -> TensorSpec:
        """Rows of an odd width start at aligned addresses, unless a reader counts on their being dense."""
        tensor = value(output.node)
        height, width = tensor.shape

        def can_follow(user: fx.Node) -> bool:
            stage = user.target
            if not isinstance(stage, Stage) or output.node in stage.factors[bool(stage.input) :]:
                return False
            rows = stage.input
            return not rows or rows.tensor is not output.node or (rows.stride, rows.offset) == (width, 0)

        is_free = output.form == "elements" and width % 8 and all(map(can_follow, output.node.users))
        return strided_spec(
            (height, width), (ceil_div(width, _ALIGNMENT) * _ALIGNMENT if is_free else width, 1), tensor.dtype
        )

    def addressing(
        self, variables: dict[str, Index], packed_row: Index | None = None, is_kept: Value = TRUE
    ) -> Substitution:
        """Packed matrices are read at `packed_row`, or else where each token is, and all with these variables."""

        def rule(item: Value) -> Value | None:
            if self.context.target.is_gpu and (activation := activations.cheaper(item)):
                return substitution(activation)
            is_packed = item.op is Kind.LOAD and self.packing is not None and item.detail in self.packing.matrices
            if item.op is not Kind.LOAD or item.index is None or not (is_packed or item.detail in self.stored):
                return None
            tensor, condition = self.tensor(item.detail), substitution(item.args[0])
            width, pitch = value(tensor).shape[-1], value(tensor).stride(-2)
            row, column = divmod(item.index, width)
            if is_packed and packed_row is not None:
                return load(tensor, packed_row * pitch + column, condition & is_kept)
            if is_packed and self.packing:
                slot = load(self.packing.slots, substitution.index(row), condition)
                start = Index.counting(slot, value(tensor).shape[0]) * pitch
                return load(tensor, start + substitution.index(column), condition)
            return load(tensor, substitution.index(item.index if pitch == width else row * pitch + column), condition)

        substitution = Substitution(variables, rule)
        return substitution

    def by_row(self, stage: Stage) -> Substitution:
        """For a kernel whose rows are the packed ones, if there are any."""
        row, packing = stage.parts[0].row, self.packing_of(stage)
        if packing is None:
            return self.addressing({})
        return self.addressing({"row": Index.counting(load(packing.tokens, row), stage.parts[0].rows)}, row)

    def settle(self, stage: Stage, results: Sequence[fx.Node]) -> None:
        """These take the places of the stage's outputs."""
        for output, result in zip(stage.outputs, results, strict=True):
            self.stored[output.node] = result
            output.node.replace_all_uses_with(result)
        self.graph.remove(*(each.node for each in stage.outputs))

    def results_of(self, launch: fx.Node) -> list[fx.Node]:
        several = value(launch)
        return [launch] if torch.is_tensor(several) else [self.graph.item(launch, at) for at in range(len(several))]


def code_for(
    use: Use, results: Iterable[Value], masked: Sequence[str], loaded: dict[Value, str] | None = None, sums: str = ""
) -> Code:
    """`sums` names the result of a dot, with which the results will be combined.

    A norm's statistics are read along a variable of their own, which the function defines.
    """
    results = list(results)
    counters = [each for item in values.walk(results) for each in values.counters_in(item.index)]
    in_addresses = set(values.walk(each.source for each in counters if isinstance(each.source, Value)))
    in_addresses.update(values.walk(each.args[0] for each in values.loads_in(results)))

    def adapt(item: Value, text: str) -> str:
        is_tile = item.variables & set(masked) and "chunk" not in item.variables and item not in in_addresses
        return f"laid_out_as({sums}, {text})" if sums and is_tile else text

    chunks = max((each.extent for each in counters if each.source == "chunk"), default=0)
    use.include(tile_kernels)
    code = Code(use.operand, results, [*masked, "chunk", *VARIABLES], loaded, adapt)
    code.lines += [line for each in terms_in(results) for line in each.lines]
    if chunks:
        code.lines += [f"chunk = lanes({power_of_two(chunks)})", f"has_chunk = chunk < {chunks}"]
    return code
