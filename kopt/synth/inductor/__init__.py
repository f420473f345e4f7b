"""Turns what Inductor generates for a graph into a plain candidate."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kopt.export import runtime
from kopt.records import Sizes
from kopt.synth.codegen.assemble import Draft
from kopt.synth.codegen.emit import Emitter
from kopt.synth.codegen.program import Program
from kopt.synth.codegen.sizes import emit_size, symbols_in
from kopt.synth.graph.domain import Domain
from kopt.synth.graph.ir import Graph, value
from kopt.synth.graph.launcher import Launcher
from kopt.synth.graph.shapes import RECURRENT
from kopt.synth.graph.specs import spec_of
from kopt.synth.inductor.indices import refuse_negative_indices
from kopt.synth.inductor.inductor import NotLiftable, generate
from kopt.synth.inductor.kernel import Kernel
from kopt.synth.inductor.wrapper import WrapperLifter

__all__ = ["Lifted", "NotLiftable", "lift"]


_MOST_PARTS = 3  # of one graph's sizes, each with code of its own


@dataclass(frozen=True)
class Lifted:
    drafts: list[Draft]  # in one program. The first that covers a call serves it.
    kernels: list[Kernel]  # the drafts' source follows changes to their knobs
    changed_layout: bool  # whether Inductor chose channels-last by itself

    @property
    def draft(self) -> Draft:
        return self.drafts[0]


def lift(
    graphs: Graph | Sequence[Graph], task_source: str | Program, settings: Mapping[str, Any] | None = None
) -> Lifted:
    """`settings` are entries of `torch._inductor.config`. Graphs that go into one file are given its `Program`."""
    program = Program(task_source) if isinstance(task_source, str) else task_source
    lifters: list[WrapperLifter] = []
    drafts: list[Draft] = []
    for graph in [graphs] if isinstance(graphs, Graph) else graphs:
        covered: list[Domain] = []
        example: Sizes | None = graph.sizes.example
        # Inductor's code may hold for only some sizes, as with 32-bit addresses. The rest then get their own.
        while example is not None and len(covered) < _MOST_PARTS:
            part = graph.copy()
            _keep_recurrent_calls_whole(part)
            refuse_negative_indices(part)
            emitter = Emitter(part, program)
            generated = generate(part, settings or {}, example)
            part.guards = generated.guards
            lifters.append(WrapperLifter(generated, emitter))
            drafts.append(Draft(emitter, *lifters[-1].lift()))
            covered.append(part.domain)
            example = graph.domain.outside(covered, [graph.sizes.example])
    kernels = {name: kernel for lifter in lifters for name, kernel in lifter.kernels.items()}
    return Lifted(drafts, list(kernels.values()), lifters[0].generated.changed_layout)


def _keep_recurrent_calls_whole(graph: Graph) -> None:
    """Inductor would unroll them step by step, so they stay with the library."""
    for node in graph.find(*RECURRENT):
        name = node.target.overloadpacket.__name__
        layouts = [spec_of(each) for each in value(node)]
        strides, symbols = emit_size([layout.stride for layout in layouts]), symbols_in(node)
        source = (
            f"def library_{name}({', '.join(['*args', *symbols])}):\n"
            f"    return tuple(map(_strided, torch.{name}(*args), {strides}))\n"
        )
        launcher = Launcher(f"library_{name}", source, (runtime.inline("support", "_strided"),), sizes=symbols)
        with graph.before(node):
            graph.replace(node, graph.launch(launcher, *node.args, returns=layouts))
