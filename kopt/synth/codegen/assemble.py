"""Wraps emitted statements in `ModelNew`, which falls back on the original for calls that they do not cover."""

from __future__ import annotations

from dataclasses import dataclass

from torch import fx

from kopt.export import runtime
from kopt.synth.codegen.emit import Emitter
from kopt.synth.codegen.program import Program
from kopt.synth.codegen.results import emit_result
from kopt.synth.codegen.sizes import emit_size
from kopt.synth.graph.effects import PLAIN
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

    @property
    def _sizes(self) -> list[str]:
        return list(map(emit_size, self.emitter.graph.sizes.free.values()))

    def _set_up(self, replayed: bool) -> list[str]:
        program, lines = self.emitter.program, []
        if self.emitter.uses_prepared:
            lines.append(f"self._prepared = {program.support('_Prepared')}()")
        if replayed:
            lines.append("self._replay = GraphReplay()")
        return lines

    def _forward(self, replayed: bool) -> list[str]:
        graph, program = self.emitter.graph, self.emitter.program
        modes = " or ".join(
            f"[path for path, part in self.named_modules() if part.training != {mode == 'train'}] == {list(others)}"
            for mode, others in graph.modes.items()
        )
        conditions = [f"({modes})", "not torch.is_grad_enabled()"]
        for path, item in graph.arguments.items():
            conditions.append(f"{program.support('_exists')}(lambda: {path})")
            if isinstance(item, fx.Node) and item.meta["source"] != path:
                conditions.append(f"{path} is {item.meta['source']}")
            elif type(item) in PLAIN:
                conditions.append(f"{path} {'is' if isinstance(item, bool | None) else '=='} {item!r}")
        conditions.append(f"len(args) + len(kwargs) == {len({path.partition(']')[0] for path in graph.arguments})}")
        for node in graph.nodes:
            if node.meta.get("source") in graph.unsettled:
                conditions.append(f"{program.support('_exists')}(lambda: {node.meta['source']})")
            if node.meta.get("kind") == "input" or node.meta.get("source") in graph.rebinds + graph.unsettled:
                tensor = value(node)
                sizes = f"{emit_size(tensor.shape)}, {emit_size(tensor.stride())}"
                layout = f'{sizes}, {tensor.dtype}, "{tensor.device.type}"'
                conditions.append(f"{program.support('_fits')}({node.meta['source']}, {layout})")
        conditions += [
            f"{each.low} <= size_{each.name} <= {each.high}"
            for each in graph.sizes.domain.ranges
            if each.name in graph.sizes.free
        ]
        conditions += map(emit_size, graph.sizes.domain.guards)
        dimensions = {
            emit_size(size): f"{node.meta['source']}.shape[{dim}]"
            for node in self._inputs
            for dim, size in enumerate(value(node).shape)
        }
        lines = [f"{name} = {dimensions[name]}" for name in self._sizes]
        lines += ["if not (", f"    {conditions[0]}", *(f"    and {each}" for each in conditions[1:]), "):"]
        lines.append("    return super().forward(*args, **kwargs)")

        device = self._device()
        if graph.device.type == "cuda":
            lines.append(f"if {device}.index != torch.cuda.current_device():")
            lines += [f"    with torch.cuda.device({device}):", "        return self.forward(*args, **kwargs)"]
        passed = ", ".join([device, *(node.meta["source"] for node in self._inputs), *self._sizes])
        call = f"self._replay(self, self._compute, {passed})" if replayed else f"self._compute({passed})"
        lines += [f"outputs = {call}", *emit_result(graph, program)]
        return ["def forward(self, *args, **kwargs):", *_indent(lines)]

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
        parameters = ", ".join(["self", "device", *(emitter.names[node] for node in self._inputs), *self._sizes])
        return [f"def _compute({parameters}):", *_indent([*lines, f"return [{', '.join(leaves[:returned])}]"])]


def _class_body(*methods: list[str]) -> str:
    return "\n\n".join("\n".join(_indent(method)) for method in methods if method)


def _indent(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]
