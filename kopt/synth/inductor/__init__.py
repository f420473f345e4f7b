"""Turns what Inductor generates for a graph into a plain candidate."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kopt.export import runtime
from kopt.synth.codegen.assemble import Draft
from kopt.synth.codegen.emit import Emitter
from kopt.synth.codegen.program import Program
from kopt.synth.graph.ir import Graph, value
from kopt.synth.graph.launcher import Launcher, Layout
from kopt.synth.graph.shapes import RECURRENT
from kopt.synth.inductor.inductor import NotLiftable, generate
from kopt.synth.inductor.kernel import Kernel
from kopt.synth.inductor.wrapper import WrapperLifter

__all__ = ["Lifted", "NotLiftable", "lift"]


@dataclass(frozen=True)
class Lifted:
    draft: Draft
    kernels: list[Kernel]  # the draft's source follows changes to their knobs
    changed_layout: bool  # whether Inductor chose channels-last by itself


def lift(graph: Graph, task_source: str | Program, settings: Mapping[str, Any] | None = None) -> Lifted:
    """`settings` are entries of `torch._inductor.config`. Graphs that go into one file are given its `Program`."""
    graph = graph.copy()
    _keep_recurrent_calls_whole(graph)
    emitter = Emitter(graph, Program(task_source) if isinstance(task_source, str) else task_source)
    lifter = WrapperLifter(generate(graph, settings or {}), emitter)
    return Lifted(Draft(emitter, *lifter.lift()), list(lifter.kernels.values()), lifter.generated.changed_layout)


def _keep_recurrent_calls_whole(graph: Graph) -> None:
    """Inductor would unroll them step by step, so they stay with the library."""
    for node in graph.find(*RECURRENT):
        name = node.target.overloadpacket.__name__
        layouts = [Layout.of(each) for each in value(node)]
        source = (
            f"def library_{name}(*args):\n"
            f"    return tuple(map(_strided, torch.{name}(*args), {[layout.stride for layout in layouts]}))\n"
        )
        launcher = Launcher(f"library_{name}", source, (runtime.inline("support", "_strided"),))
        with graph.before(node):
            graph.replace(node, graph.launch(launcher, *node.args, returns=layouts))
