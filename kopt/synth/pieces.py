"""Seeds for a module whose forward pass cannot be traced whole: its traceable submodules are replaced one by one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from kopt.export.entry import emit_bounds, emit_inputs
from kopt.export.runtime.flatten import map_tensors
from kopt.records.workload import Workload
from kopt.synth.codegen.assemble import Draft, RuntimeNames
from kopt.synth.codegen.program import Program
from kopt.synth.graph.ir import Graph, value
from kopt.synth.graph.specs import spec_of
from kopt.synth.graph.state import faker

Call = tuple[Any, Any]  # positional and keyword arguments


@dataclass
class Piece:
    graph: Graph
    paths: list[str] = field(default_factory=list)  # of the submodules that compute the same


def observe_calls(module: nn.Module, args: Any, kwargs: Any, fake_mode: Any) -> dict[nn.Module, Call]:
    """Runs the module for real, and keeps each submodule's first arguments as fake tensors."""
    calls: dict[nn.Module, Call] = {}

    def note(part: nn.Module, *call: Any) -> None:
        if part not in calls:
            calls[part] = map_tensors(faker(fake_mode, torch.device("meta")), call)

    hooks = [part.register_forward_pre_hook(note, with_kwargs=True) for part in module.modules()]
    with torch.no_grad():
        module(*args, **kwargs)
    for hook in hooks:
        hook.remove()
    return calls


def find_pieces(module: nn.Module, calls: dict[nn.Module, Call], trace: Callable[..., Graph]) -> list[Piece]:
    """The outermost submodules that can be traced. Repeated layers become one piece."""
    unvisited = dict(calls)

    def below(parent: nn.Module, prefix: str) -> Iterator[tuple[str, Graph]]:
        for name, child in parent.named_children():
            try:
                graph = trace(child, *unvisited.pop(child))
            except Exception:  # it is never called, as a ModuleList, or cannot be traced either
                yield from below(child, f"{prefix}{name}.")
            else:
                yield prefix + name, graph

    pieces: dict[str, Piece] = {}
    for path, graph in below(module, ""):
        layouts = [spec_of(value(node)) for node in graph.nodes if node.op == "placeholder"]
        key = repr((graph.fingerprint(), layouts, graph.arguments, graph.modes))
        pieces.setdefault(key, Piece(graph)).paths.append(path)
    return list(pieces.values())


def assemble_pieces(program: Program, drafts: list[tuple[Draft, list[str]]], workload: Workload) -> str:
    """A seed in which each draft serves the submodules at its paths."""
    runtime = RuntimeNames(program)
    definitions = [draft.definitions(runtime) for draft, _ in drafts]
    served = "".join(f"        {path!r}: {draft.names['FORWARD']},\n" for draft, paths in drafts for path in paths)
    options = [f'device="{drafts[0][0].emitter.graph.device.type}"', f"inputs={emit_inputs(workload.inputs)}"]
    if workload.ranges:
        options.append(f"ranges={runtime['Ranges']}({emit_bounds(workload.ranges)})")
    given = "".join(f"    {each},\n" for each in [f"{{\n{served}    }}", *options])
    name = program.name("SUBMODULES")
    return runtime.render([*definitions, f"{name} = {runtime['Submodules']}(\n{given})"], [name])
