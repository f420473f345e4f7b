"""Makes a seed of two emitted halves."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import fx

from kopt.synth.codegen.assemble import Draft, RuntimeNames
from kopt.synth.codegen.emit import path_of
from kopt.synth.codegen.host import function_text
from kopt.synth.codegen.sizes import emit_size
from kopt.synth.graph.domain import symbol_of
from kopt.synth.graph.ir import nodes_in, storages, value
from kopt.synth.training.halves import Halves


@dataclass
class Step:
    halves: Halves
    forward: Draft
    backward: Draft
    dropout: Mapping[str, float]  # that it has, as the guard describes it
    frozen: tuple[str, ...]
    costs: tuple[float, float] = (0.0, 0.0)  # roughly, in seconds: of its launches on the host, and on the device
    is_taped: bool = False

    def __post_init__(self) -> None:
        forward, backward, program = self.forward.emitter, self.backward.emitter, self.forward.emitter.program
        forward.graph.guards += backward.graph.guards
        forward.weights |= backward.weights
        forward.weights |= {path: node for path, node in self._weights().items() if path in self.halves.gradients}
        # The backward half has the strides of what is saved built in.
        strided = program.support("_strided")
        self.forward.results = [
            text if node.op == "placeholder" or not value(node).dim() else f"{strided}({text}, {emit_size(stride)})"
            for text, node, stride in zip(self.forward.results, *self._returned(), strict=True)
        ]
        self._names = {each: program.name(each) for each in ("backward", "prepare_backward")}

    @property
    def can_replay(self) -> bool:
        """A recording works on copies of the inputs, and on the device alone."""
        graph = self.forward.emitter.graph
        given = [node for node in graph.nodes if node.op == "placeholder"]
        written = graph.written_storages()
        is_changed = any(node.meta["kind"] == "input" and storages(node) & written for node in given)
        return not is_changed and all(value(node).is_cuda for node in given)

    def definitions(self, runtime: RuntimeNames, *, replayed: bool) -> str:
        backward, name, blocks = self.backward.emitter, self._names["backward"], []
        options: dict[str, object] = {"backward": name, "cache": None, "graphs": replayed and runtime["StepReplay"]}
        if self.is_taped and not replayed:
            options["launch"] = runtime["Tapes"]
        if backward.preparations:
            options["prepare_backward"] = prepare = self._names["prepare_backward"]
            lines = ["prepared = {}", *backward.preparations, "return prepared"]
            blocks.append(function_text(prepare, ["device", "weights"], lines))
        sizes = [str(symbol_of(each.name)) for each in self.forward.emitter.graph.domain.ranges]
        blocks.append(function_text(name, ["device", "weights", "prepared", "given", *sizes], self._backward_lines()))
        options |= {
            "outputs": self.halves.outputs,
            "differentiable": self.halves.differentiable,
            "gradients": self.halves.gradients,
            "frozen": self.frozen,
            "rereads": tuple(backward.weights),
            "dropout": dict(self.dropout),
            "works_ahead": self.halves.works_ahead,
        }
        return "\n\n\n".join([*blocks, self.forward.definitions(runtime, kind="Differentiable", more=options)])

    def _weights(self) -> dict[str, fx.Node]:
        return {path_of(node): node for node in self.halves.forward.nodes if node.meta.get("kind") == "state"}

    def _returned(self) -> tuple[list[fx.Node], list[tuple]]:
        planned = nodes_in(self.halves.forward.output.args)
        return planned, [value(node).stride() for node in planned]

    def _backward_lines(self) -> list[str]:
        """Each saved tensor is let go after its last use, as autograd would."""
        emitter, program = self.backward.emitter, self.backward.emitter.program
        given = {emitter.names[node]: node for node in emitter.graph.nodes if node.meta.get("kind") == "input"}
        lines = [f"{', '.join(given)}{',' * (len(given) == 1)} = given", "given.clear()"] if given else []
        lines += [
            f"{name} = {program.support('_strided')}({name}, {emit_size(value(node).stride())})"
            for name, node in given.items()
            if node.meta["source"] == "cotangent" and value(node).dim()
        ]
        body = [*self.backward.lines, f"return ({', '.join(self.backward.results)},)"]
        last_use = {word: at for at, line in enumerate(body) for word in re.findall(r"\w+", line) if word in given}
        for at, line in enumerate(body):
            spent = [name for name in given if last_use.get(name) == at and at < len(body) - 2]
            lines += [line, *[f"del {', '.join(spent)}"] * bool(spent)]
        return lines


def step_source(steps: Sequence[Step], *, replayed: bool = False) -> str:
    """The steps share a program, and the first that covers a call serves it."""
    runtime = RuntimeNames(steps[0].forward.emitter.program)
    definitions = [step.definitions(runtime, replayed=replayed) for step in steps]
    return runtime.render(definitions, [step.forward.names["FORWARD"] for step in steps])
