"""Turns what Inductor generates for a graph into a plain candidate."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from kopt.export import runtime
from kopt.records import Sizes
from kopt.synth.codegen.assemble import Draft
from kopt.synth.codegen.emit import Emitter
from kopt.synth.codegen.host import function_text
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
from kopt.synth.inductor.repeats import LAYER, Run, find_repeats
from kopt.synth.inductor.wrapper import WrapperLifter

__all__ = ["Lifted", "NotLiftable", "lift"]


_MOST_PARTS = 3  # of one graph's sizes, each with code of its own


@dataclass
class Lifted:
    drafts: list[Draft] = field(default_factory=list)  # in one program. The first that covers a call serves it.
    kernels: list[Kernel] = field(default_factory=list)  # the drafts' source follows changes to their knobs
    launches: int = 0  # of those kernels, in all the drafts together
    changed_layout: bool = False  # whether Inductor chose channels-last by itself
    shares_layers: bool = False

    @property
    def draft(self) -> Draft:
        return self.drafts[0]


def lift(
    graphs: Graph | Sequence[Graph],
    task_source: str | Program,
    settings: Mapping[str, Any] | None = None,
    *,
    share_layers: bool = False,
) -> Lifted:
    """`settings` are entries of `torch._inductor.config`. Graphs that go into one file are given its `Program`.

    With `share_layers`, calls that repeat become one function, and a deep model takes no longer than a shallow one.
    """
    lifter = _Lifter(Program(task_source) if isinstance(task_source, str) else task_source, settings or {})
    for graph in [graphs] if isinstance(graphs, Graph) else graphs:
        covered: list[Domain] = []
        example: Sizes | None = graph.sizes.example
        # Inductor's code may hold for only some sizes, as with 32-bit addresses. The rest then get their own.
        while example is not None and len(covered) < _MOST_PARTS:
            part = graph.copy()
            _keep_recurrent_calls_whole(part)
            refuse_negative_indices(part)
            while share_layers and (runs := find_repeats(part)):
                lifter.share(part, runs, example)
            lifter.lifted.drafts.append(lifter.draft_of(Emitter(part, lifter.program), example))
            covered.append(part.domain)
            example = graph.domain.outside(covered, [graph.sizes.example])
    return lifter.lifted


class _Lifter:
    def __init__(self, program: Program, settings: Mapping[str, Any]) -> None:
        self.program, self.settings = program, settings
        self.lifted = Lifted()

    def draft_of(self, emitter: Emitter, example: Sizes, times: int = 1) -> Draft:
        """The graph gains the code's guards."""
        generated = generate(emitter.graph, self.settings, example)
        emitter.graph.guards += generated.guards
        wrapper = WrapperLifter(generated, emitter)
        draft = Draft(emitter, *wrapper.lift())
        known = {kernel.name for kernel in self.lifted.kernels}
        self.lifted.kernels += [kernel for name, kernel in wrapper.kernels.items() if name not in known]
        self.lifted.launches += wrapper.launches * times
        self.lifted.changed_layout |= generated.changed_layout
        return draft

    def share(self, graph: Graph, runs: list[Run], example: Sizes) -> None:
        layer = runs[0].as_graph(graph)
        emitter = Emitter(layer, self.program, may_pause=False)
        draft = self.draft_of(emitter, example, len(runs))
        if emitter.preparations:
            raise NotLiftable("a repeated layer needs a constant of Inductor's")
        graph.guards += layer.guards
        symbols = symbols_in(*graph.sizes.free.values())
        parameters = ["device", *(emitter.names[node] for node in layer.nodes if node.op == "placeholder"), *symbols]
        strided, strides = self.program.support("_strided"), [value(node).stride() for node in runs[0].outputs]
        results = "".join(
            f"{strided}({text}, {emit_size(each)}), " for text, each in zip(draft.results, strides, strict=True)
        )
        lines = [f'"""Runs {len(runs)} times, on other weights each time."""', *draft.lines, f"return ({results})"]
        launcher = Launcher(LAYER, function_text(LAYER, parameters, lines), sizes=symbols)
        replaced: dict[fx.Node, fx.Node] = {}
        for run in runs:
            run.replace(graph, launcher, replaced)
        graph.refresh()
        self.lifted.shares_layers = True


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
