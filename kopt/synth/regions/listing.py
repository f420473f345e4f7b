"""Writes a region as plain PyTorch for an LLM to read, with each tensor's type and shape beside it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import fx

from kopt.synth.codegen.emit import Emitter, calls_of, is_hoisted, path_of
from kopt.synth.codegen.host import function_text
from kopt.synth.codegen.program import Program
from kopt.synth.codegen.sizes import emit_size, emit_tuple
from kopt.synth.graph.domain import symbol_of
from kopt.synth.graph.ir import Graph, nodes_in, value
from kopt.synth.graph.running import steps_to
from kopt.synth.graph.sizes import typical


def free_sizes(graph: Graph) -> list[str]:
    return [str(symbol_of(each.name)) for each in graph.domain.ranges]


def region_functions(
    name: str, preparing: Sequence[str], parameters: Iterable[str], lines: Sequence[str], results: Sequence[str]
) -> str:
    """The two functions of a region."""
    returned = f"return {emit_tuple(results)}"
    prepare = function_text(f"prepare_{name}", ["device", "weights"], ["prepared = {}", *preparing, "return prepared"])
    compute = function_text(name, ["device", "weights", "prepared", *parameters], [*lines, returned])
    return f"{prepare}\n\n\n{compute}"


def plain_region(name: str, graph: Graph) -> str:
    emitter = Emitter(graph, Program(""), may_pause=False)
    names, calls = emitter.names, calls_of(graph)[:-1]
    weights = [node for node in graph.nodes if node.meta.get("kind") == "state"]
    names |= {node: f"weights[{path_of(node)!r}]" for node in weights}

    def line(node: fx.Node) -> str:
        statement = emitter.statement(node, names).replace(".default(", "(")
        return f"{statement}  # {layout(value(node))}" if torch.is_tensor(value(node)) else statement

    kept = [node for node in graph.nodes if is_hoisted(node) and not set(calls).isdisjoint(node.users)]
    preparing = [line(node) for node in sorted(set().union(*map(steps_to, kept))) if node.op != "placeholder"]
    preparing += [f"prepared[{names[node]!r}] = {names[node]}" for node in kept]
    names |= {node: f"prepared[{names[node]!r}]" for node in kept}
    inputs = list(graph.arguments.values())
    legend = [f"# {names[node]}: {layout(value(node))}" for node in inputs]
    for text, alike in itertools.groupby(
        sorted(weights, key=lambda node: layout(value(node))), lambda node: layout(value(node))
    ):
        legend.append(f"# weights of {text}: {', '.join(map(path_of, alike))}")
    parameters = [*(names[node] for node in inputs), *free_sizes(graph)]
    results = [names[node] for node in nodes_in(graph.output.args)]
    return region_functions(name, preparing, parameters, [*legend, *map(line, calls)], results)


def layout(tensor: Any) -> str:
    sizes = list(zip(map(typical, tensor.shape), map(typical, tensor.stride()), strict=True))
    is_dense = torch.empty_strided(*zip(*sizes, strict=True), device="meta").is_contiguous() if sizes else True
    strides = "" if is_dense else f" strides {emit_size(tuple(tensor.stride()))}"
    return f"{str(tensor.dtype).removeprefix('torch.')}[{', '.join(map(emit_size, tensor.shape))}]{strides}"
