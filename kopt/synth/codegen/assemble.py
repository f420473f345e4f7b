"""Makes a seed of emitted statements: its weights, `prepare`, `compute`, and the `Computation` that describes them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import fx

from kopt.synth.codegen.emit import Emitter, path_of
from kopt.synth.codegen.program import Program
from kopt.synth.codegen.results import emit_result
from kopt.synth.codegen.sizes import emit_size, emit_tuple
from kopt.synth.graph.domain import symbol_of
from kopt.synth.graph.ir import Graph, nodes_in, storages, value
from kopt.synth.graph.sizes import SYMBOLIC, is_fixed


@dataclass
class Draft:
    """The statements of a graph's `compute`."""

    emitter: Emitter
    lines: list[str]
    results: list[str]  # an expression for each node of the graph's output

    @classmethod
    def plain(cls, graph: Graph, task_source: str | Program) -> Draft:
        """Graphs that go into one file are given its `Program`."""
        emitter = Emitter(graph, Program(task_source) if isinstance(task_source, str) else task_source)
        return cls(emitter, *emitter.plain_body())

    def source(self, *, replayed: bool = False) -> str:
        return seed_source([self], replayed=replayed)

    @cached_property
    def names(self) -> dict[str, str]:
        """Of its definitions in the file."""
        return {
            each: self.emitter.program.name(each) for each in ("WEIGHTS", "prepare", "compute", "result", "FORWARD")
        }

    def definitions(
        self, runtime: RuntimeNames, *, replayed: bool = False, kind: str = "Computation", more: Mapping = {}
    ) -> str:
        """`more` are further arguments of that `kind` of computation, or None for those that it does without."""
        graph, emitter, names = self.emitter.graph, self.emitter, self.names
        on_gpu = graph.device.type == "cuda"
        compute, weights, result = self._compute(), emitter.weights, emit_result(graph, emitter.program)
        blocks, functions = [compute], [names["compute"]]
        if emitter.preparations:
            body = ["prepared = {}", *emitter.preparations, "return prepared"]
            blocks.insert(0, _function(names["prepare"], ["device", "weights"], body))
            functions.append(names["prepare"])
        if weights:
            blocks.insert(0, f"{names['WEIGHTS']} = {_layouts(weights, '')}")
        if has_result := result != ["return outputs[0]"]:
            blocks.append(_function(names["result"], ["outputs", "args", "kwargs"], result))
        ranges = ", ".join(f"{symbol_of(each.name)}=({each.low}, {each.high})" for each in graph.domain.ranges)
        guards = " and ".join(map(emit_size, graph.domain.guards))
        written, reads = self._written(), _layouts(emitter.carried, "    ") if emitter.carried else "{}"
        is_taped = kind == "Computation" and not replayed
        options = {
            "device": f'"{graph.device.type}"',
            "inputs": _table({path: _wanted(item) for path, item in graph.arguments.items()}, "    "),
            "ranges": ranges and f"{runtime['Ranges']}({ranges})",
            "requires": guards and f"lambda {', '.join(self._sizes)}: {guards}",
            "same": {path: path_of(node) for path, node in self._tensors.items() if path_of(node) != path},
            "writes": tuple(written),
            "modes": graph.modes,
            "weights": weights and names["WEIGHTS"],
            "on_host": tuple(path for path, node in weights.items() if on_gpu and value(node).device.type == "cpu"),
            "carried": graph.rebinds and f"{runtime['Carried']}({[*map(path_of, graph.rebinds)]}, {reads})",
            "result": has_result and names["result"],
            # On a GPU, a weight off its alignment is copied too.
            "cache": ("cache" not in more and (emitter.preparations or (on_gpu and weights)))
            and runtime[f"{'Gpu' * (on_gpu or replayed)}WeightCache"],
            "replay": replayed and runtime["Replay"],
            # With ranges, each new size is launched from Python before it has a graph.
            "launch": on_gpu and (ranges or not replayed) and runtime["Tapes" if is_taped else "launch_directly"],
        }
        given = [*functions, *(f"{key}={text}" for key, text in {**options, **more}.items() if text)]
        blocks.append(f"{names['FORWARD']} = {runtime[kind]}(\n{''.join(f'    {each},{chr(10)}' for each in given)})")
        return "\n\n\n".join(blocks)

    @property
    def _tensors(self) -> dict[str, fx.Node]:
        return {path: item for path, item in self.emitter.graph.arguments.items() if isinstance(item, fx.Node)}

    @property
    def _sizes(self) -> list[str]:
        return [str(symbol_of(each.name)) for each in self.emitter.graph.domain.ranges]

    def _written(self) -> list[str]:
        graph = self.emitter.graph
        written = graph.written_storages()
        nodes = [node for node in graph.nodes if node.op == "placeholder" and storages(node) & written]
        return [*map(path_of, nodes), *map(path_of, graph.counters)]

    def _compute(self) -> str:
        graph, emitter = self.emitter.graph, self.emitter
        remaining = iter(self.results)
        outputs = [next(remaining) if nodes_in(each) else emitter.literal(each, {}) for each in graph.output.args[0]]
        lines = list(self.lines)
        if graph.counters:
            counters = [node for node in graph.nodes if node.meta.get("source") in graph.counters]
            for node in counters:
                emitter.load(node)
                lines += emitter.before_writing(node)
            lines.append(f"torch._foreach_add_([{', '.join(emitter.names[node] for node in counters)}], 1)")
        tensors = dict.fromkeys([*self._tensors.values(), *emitter.carried.values()])
        parameters = ["device", "weights", "prepared", *(emitter.names[node] for node in tensors), *self._sizes]
        parameters += ["before_writing=lambda: None"] * emitter.pauses
        returned = f"return {emit_tuple(outputs)}"
        return _function(self.names["compute"], parameters, [*lines, returned])


class RuntimeNames(dict[str, str]):
    """What a file calls the names of `kopt.runtime`, which the task may have taken. It notes those that are used."""

    def __init__(self, program: Program) -> None:
        self.program = program

    def __missing__(self, name: str) -> str:
        self[name] = name if self.program.is_free(name) else f"kopt_{name}"
        return self[name]

    def render(self, definitions: Iterable[str], variants: Iterable[str]) -> str:
        """The whole file. All this goes below the kernels, which keep their line numbers and so Triton's cache."""
        entry = f"@{self['guarded']}({', '.join(variants)})\nclass ModelNew(Model):\n    pass"
        names = ", ".join(name if name == alias else f"{name} as {alias}" for name, alias in sorted(self.items()))
        return self.program.render("\n\n\n".join([f"from kopt.runtime import {names}", *definitions, entry]))


def seed_source(drafts: Sequence[Draft], *, replayed: bool = False) -> str:
    """The drafts share a program, and the first that covers a call serves it."""
    runtime = RuntimeNames(drafts[0].emitter.program)
    definitions = [draft.definitions(runtime, replayed=replayed) for draft in drafts]
    return runtime.render(definitions, [draft.names["FORWARD"] for draft in drafts])


def _function(name: str, parameters: Sequence[str], body: Sequence[str]) -> str:
    return "\n    ".join([f"def {name}({', '.join(parameters)}):", *body])


def _table(items: Mapping[str, str], indent: str) -> str:
    return "{\n" + "".join(f"{indent}    {_quoted(key)}: {text},\n" for key, text in items.items()) + indent + "}"


def _quoted(text: str) -> str:
    return repr(text) if '"' in text or "\\" in repr(text) else f'"{text}"'


def _layouts(nodes: Mapping[str, fx.Node], indent: str) -> str:
    return _table({path: _wanted(node) for path, node in nodes.items()}, indent)


def _wanted(item: Any) -> str:
    """An entry of the runtime's tables."""
    if isinstance(item, SYMBOLIC):
        return f"(int, {_size(item)!r})"
    if not isinstance(item, fx.Node):
        return repr(repr(item))
    tensor = value(item)
    shape, stride = (tuple(map(_size, sizes)) for sizes in (tensor.shape, tensor.stride()))
    is_plain = all(isinstance(size, int) for size in shape) and tensor.is_contiguous() and 1 not in shape
    return f"({tensor.dtype}, {shape})" if is_plain else f"({tensor.dtype}, {shape}, {stride})"


def _size(size: Any) -> int | str:
    return int(size) if is_fixed(size) else emit_size(size)
