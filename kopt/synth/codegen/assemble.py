"""Wraps emitted statements in `ModelNew`, which falls back on the original for calls that they do not cover."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from kopt.export import runtime
from kopt.source.outline import defined_names
from kopt.synth.codegen.emit import Emitter
from kopt.synth.codegen.program import Program
from kopt.synth.graph.capture import NotCapturable
from kopt.synth.graph.ir import Graph, nodes_in, value


@dataclass
class Draft:
    """A candidate but for its class."""

    emitter: Emitter
    lines: list[str]
    results: list[str]  # an expression for each tensor of the graph's output

    @classmethod
    def plain(cls, graph: Graph, task_source: str) -> Draft:
        emitter = Emitter(graph, Program(task_source))
        return cls(emitter, *emitter.plain_body())

    def source(self, *, replayed: bool = False) -> str:
        start = ["def __init__(self, *args, **kwargs):", "    super().__init__(*args, **kwargs)"]
        set_up = _indent(self._set_up(replayed))
        body = _class_body(start + set_up if set_up else [], self._forward(replayed), self._compute())
        # Below the kernels, which then keep their line numbers and so their entries in Triton's cache.
        replay = f"{runtime.inline('replay', 'GraphReplay')}\n\n" if replayed else ""
        return self.emitter.program.render(f"{replay}class ModelNew(Model):\n{body}")

    def as_mixin(self, name: str) -> str:
        """The same methods in a class with no base, for a submodule that has been built already."""
        set_up = ["def _set_up(self):", *_indent(self._set_up(replayed=False) or ["pass"])]
        return f"class {name}:\n{_class_body(set_up, self._forward(replayed=False), self._compute())}"

    @property
    def _inputs(self) -> list[fx.Node]:
        return [node for node in self.emitter.graph.nodes if node.meta.get("kind") == "input"]

    def _set_up(self, replayed: bool) -> list[str]:
        program, lines = self.emitter.program, []
        if self.emitter.uses_prepared:
            lines.append(f"self._prepared = {program.support('_Prepared')}()")
        if replayed:
            lines.append("self._replay = GraphReplay()")
        if self.emitter.graph.norm_modes:
            lines.append(
                'self._norms = [part for part in self.modules() if getattr(part, "running_mean", None) is not None]'
            )
        return lines

    def _forward(self, replayed: bool) -> list[str]:
        graph, program = self.emitter.graph, self.emitter.program
        conditions = [*graph.conditions, "not torch.is_grad_enabled()"]
        if graph.norm_modes:
            uniform = len(set(graph.norm_modes)) == 1
            modes = f"[{graph.norm_modes[0]}] * {len(graph.norm_modes)}" if uniform else repr(graph.norm_modes)
            conditions.append(f"[norm.training for norm in self._norms] == {modes}")
        for node in graph.nodes:
            if node.meta.get("source") in graph.unsettled:
                conditions.append(f"{program.support('_exists')}(lambda: {node.meta['source']})")
            if node.meta.get("kind") == "input" or node.meta.get("source") in graph.rebinds + graph.unsettled:
                tensor = value(node)
                layout = f'{tuple(tensor.shape)}, {tensor.stride()}, {tensor.dtype}, "{tensor.device.type}"'
                conditions.append(f"{program.support('_fits')}({node.meta['source']}, {layout})")
        lines = ["if not (", f"    {conditions[0]}", *(f"    and {each}" for each in conditions[1:]), "):"]
        lines.append(f"    return super().forward({graph.forwarded})")

        device = self._device()
        if graph.device.type == "cuda":
            lines.append(f"if {device}.index != torch.cuda.current_device():")
            lines += [f"    with torch.cuda.device({device}):", f"        return self.forward({graph.forwarded})"]
        passed = ", ".join([device, *(node.meta["source"] for node in self._inputs)])
        call = f"self._replay(self, self._compute, {passed})" if replayed else f"self._compute({passed})"
        return [f"def forward({graph.signature}):", *_indent([*lines, f"return {call}"])]

    def _device(self) -> str:
        graph = self.emitter.graph
        for node in graph.nodes:
            if node.op == "placeholder" and value(node).device.type == graph.device.type:
                return f"{node.meta['source']}.device"
        return 'torch.device("cuda", torch.cuda.current_device())' if graph.device.type == "cuda" else '"cpu"'

    def _compute(self) -> list[str]:
        graph, emitter = self.emitter.graph, self.emitter
        remaining = iter(self.results)
        leaves = [next(remaining) if nodes_in(leaf) else emitter.literal(leaf, {}) for leaf in graph.output.args[0]]
        returned = len(leaves) - len(graph.rebinds)
        lines = list(self.lines)
        if graph.counters:
            lines.append(f"torch._foreach_add_([{', '.join(graph.counters)}], 1)")
        lines += [f"{source} = {leaf}" for source, leaf in zip(graph.rebinds, leaves[returned:], strict=True)]
        tree = pytree.tree_unflatten([ast.parse(leaf, mode="eval") for leaf in leaves[:returned]], graph.result)
        parameters = ", ".join(["self", "device", *(emitter.names[node] for node in self._inputs)])
        return [f"def _compute({parameters}):", *_indent([*lines, f"return {self._spell(tree)}"])]

    def _spell(self, item: Any) -> str:
        if isinstance(item, ast.AST):
            return ast.unparse(item)
        if isinstance(item, dict):
            text = f"{{{', '.join(f'{key!r}: {self._spell(part)}' for key, part in item.items())}}}"
            return text if type(item) is dict else f"{self._type_name(type(item))}({text})"
        if not isinstance(item, list | tuple):
            raise NotCapturable(f"forward returns a {type(item).__name__}")
        parts = ", ".join(map(self._spell, item))
        if type(item) is tuple:
            return f"({parts}{',' * (len(item) == 1)})"
        if type(item) is list:
            return f"[{parts}]"
        return f"{self._type_name(type(item))}({parts if hasattr(item, '_fields') else f'[{parts}]'})"

    def _type_name(self, kind: type) -> str:
        if kind.__module__ == torch.return_types.__name__:
            return f"torch.return_types.{kind.__name__}"
        outermost = kind.__qualname__.partition(".")[0]
        if outermost not in defined_names(self.emitter.program.task_source):
            self.emitter.program.share(f"from {kind.__module__} import {outermost}")
        return kind.__qualname__


def _class_body(*methods: list[str]) -> str:
    return "\n\n".join("\n".join(_indent(method)) for method in methods if method)


def _indent(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]
