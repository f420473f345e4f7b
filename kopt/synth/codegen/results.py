"""Writes the statements that turn a graph's outputs into the call's result, and that update its arguments."""

from __future__ import annotations

import dataclasses
import enum
import math
from typing import Any

import torch

from kopt.source.outline import defined_names
from kopt.synth.codegen.program import Program
from kopt.synth.graph.effects import PLAIN, Given, Made, NotCapturable, Output
from kopt.synth.graph.ir import Graph


def emit_result(graph: Graph, program: Program) -> list[str]:
    """The body of a function of `outputs`, `args` and `kwargs`."""
    writer = _Writer(program, graph.device)
    lines = []
    for change in graph.changes:
        owner = writer.text(Given(change.path))
        for key, part in change.items.items():
            lines.append(f"{owner}[{':' if key is ... else repr(key)}] = {writer.text(part)}")
        lines += [f"{owner}.{name} = {writer.text(part)}" for name, part in change.attributes.items()]
        lines += [f"del {owner}{step}" for step in change.removed]
    result = writer.text(graph.result)
    return [*writer.lines, *lines, f"return {result}"]


class _Writer:
    def __init__(self, program: Program, device: torch.device) -> None:
        self.program, self.device = program, device
        self.lines: list[str] = []  # they name the arguments' parts before any is replaced, and make new objects
        self.names: dict[str | int, str] = {}

    def text(self, item: Any) -> str:
        match item:
            case Output(index):
                return f"outputs[{index}]"
            case Given(path):
                return self.names.get(path) or self._named(path, "given", path)
            case Made() if issubclass(item.kind, tuple):
                return self._container(item)
            case Made():
                return self.names.get(item.number) or self._object(item)
        return self._constant(item)

    def _named(self, key: str | int, stem: str, expression: str) -> str:
        name = self.names[key] = f"{stem}_{len(self.names)}"
        self.lines.append(f"{name} = {expression}")
        return name

    def _object(self, made: Made) -> str:
        if made.form != "object" or made.kind in (list, dict):
            return self._named(made.number, "made", self._container(made))
        kind = self._global(made.kind)
        items = {repr(key): self.text(part) for key, part in made.items.items()}
        attributes = {key: self.text(part) for key, part in made.attributes.items()}
        name = self._named(made.number, "made", f"{kind}.__new__({kind})")
        for key, part in items.items():
            self.lines.append(f"{name}.append({part})" if issubclass(made.kind, list) else f"{name}[{key}] = {part}")
        self.lines += [f'object.__setattr__({name}, "{key}", {part})' for key, part in attributes.items()]
        return name

    def _container(self, made: Made) -> str:
        kind, parts = made.kind, [self.text(part) for part in made.items.values()]
        listed = ", ".join(parts)
        if kind is tuple:
            return f"({listed}{',' * (len(parts) == 1)})"
        if kind is list:
            return f"[{listed}]"
        if issubclass(kind, tuple):
            return f"{self._global(kind)}({listed if hasattr(kind, '_fields') else f'[{listed}]'})"
        if not hasattr(kind, "keys") or hasattr(kind, "default_factory"):
            raise NotCapturable(f"forward returns a {kind.__name__}")
        if dataclasses.is_dataclass(kind):
            return f"{self._global(kind)}({', '.join(map('{}={}'.format, made.items, parts))})"
        pairs = f"{{{', '.join(map('{}: {}'.format, map(self._constant, made.items), parts))}}}"
        return pairs if kind is dict else f"{self._global(kind)}({pairs})"

    def _constant(self, item: Any) -> str:
        if isinstance(item, enum.Enum):
            return f"{self._global(type(item))}.{item.name}"
        if isinstance(item, float) and not math.isfinite(item):
            return f'float("{item}")'
        if type(item) in (*PLAIN, torch.dtype):
            return repr(item)
        if isinstance(item, torch.device):
            if item.type == self.device.type == "cuda":
                return 'torch.device("cuda", torch.cuda.current_device())'
            return f'torch.device("{item}")'
        if isinstance(item, type):
            return self._global(item)
        raise NotCapturable(f"forward returns a {type(item).__name__}")

    def _global(self, kind: type) -> str:
        if kind.__module__ == torch.return_types.__name__:
            return f"torch.return_types.{kind.__name__}"
        if "<locals>" in kind.__qualname__:
            raise NotCapturable(f"forward returns a {kind.__name__}, a class that no file can name")
        outermost = kind.__qualname__.partition(".")[0]
        if outermost not in defined_names(self.program.task_source):
            self.program.share(f"from {kind.__module__} import {outermost}")
        return kind.__qualname__
