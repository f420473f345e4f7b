"""Writes a subgraph as a plain `Model`: the task that the search sees, and what runs where no kernel does."""

from __future__ import annotations

import collections
import functools
import itertools
import linecache
import re
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from kopt.backend.calls import Number, name_of, value_of
from kopt.backend.sizes import text_of
from kopt.backend.subgraphs import Step, Subgraph
from kopt.records import digest
from kopt.records.pattern import Pattern

_LEAST_ROLLED = 3  # repeats; fewer read better as they are
_MOST_PERIODS = 24  # tried from each line

_MODEL = '''\
import math
import operator

import torch


class Model(torch.nn.Module):
    """A graph that torch.compile took from a model. It returns a tuple."""

    def __init__(self):
        super().__init__()
{table}

    def add_weight(self, dtype, shape, stride=None):
        weight = torch.nn.Parameter(allocate(dtype, shape, stride), requires_grad=False)
        self.register_parameter(f"weight_{{len(self._parameters)}}", weight)

    def add_buffer(self, dtype, shape, stride=None):
        self.register_buffer(f"buffer_{{len(self._buffers)}}", allocate(dtype, shape, stride))

    def forward(self, *inputs):
        weights, buffers = list(self.parameters()), list(self.buffers())
{body}


def allocate(dtype, shape, stride):
    return torch.empty(shape, dtype=dtype) if stride is None else torch.empty_strided(shape, stride, dtype=dtype)
'''


class _Line(NamedTuple):
    template: str  # with "\0" for each index
    indices: tuple[int, ...] = ()
    autocast: torch.dtype | None = None


def call_places(pattern: Pattern) -> list[int]:
    """Of the inputs that `forward` is passed."""
    state = {*pattern.weights, *pattern.buffers}
    return [place for place in range(len(pattern.inputs)) if place not in state]


def given_sizes(pattern: Pattern) -> list[str]:
    """The ranges that no input's shape shows. `forward` is passed them after the tensors."""
    shown = {size for place in call_places(pattern) for size in pattern.inputs[place].shape}
    return [each.name for each in pattern.ranges if each.name not in shown]


def model_source(subgraph: Subgraph, pattern: Pattern) -> str:
    """The pattern is the subgraph's, and gives the numbers and the inputs' roles."""
    places = call_places(pattern)
    roles = {"weights": pattern.weights, "buffers": pattern.buffers, "inputs": places}
    sources = {subgraph.inputs[at]: (role, index) for role, each in roles.items() for index, at in enumerate(each)}
    opening = [f"device = {'{}[{}]'.format(*sources[subgraph.inputs[0]])}.device", "outputs = []"]
    trained = [at for at, place in enumerate(pattern.weights) if place in subgraph.trained]
    floats = [at for at, place in enumerate(places) if value_of(subgraph.inputs[place]).is_floating_point()]
    if subgraph.trained and (constant := [at for at in floats if places[at] not in subgraph.trained]):
        opening.append(f"inputs = [each.detach() if at in {constant} else each for at, each in enumerate(inputs)]")
    given = given_sizes(pattern)
    for name in (each.name for each in pattern.ranges):
        axes = ((index, pattern.inputs[at].shape) for index, at in enumerate(places))
        shown = next((f"inputs[{index}].shape[{shape.index(name)}]" for index, shape in axes if name in shape), None)
        opening.append(f"{name} = {shown or f'inputs[{len(places) + given.index(name)}]'}")
    lines = list(_statements(subgraph, sources, iter(pattern.numbers.split(";"))))
    body = [*opening, *_rolled(lines, subgraph.device.type), "return tuple(outputs)"]

    def declared(role: str, place: int) -> _Line:
        spec = pattern.inputs[place]
        return _Line(
            f"self.add_{role}(torch.{spec.dtype}, {spec.shape}{f', {spec.stride}' * (not spec.is_contiguous)})"
        )

    table = [*(declared("weight", at) for at in pattern.weights), *(declared("buffer", at) for at in pattern.buffers)]
    ending = ["self.eval()"]
    if trained:
        ending += [f"for at in {trained}:", '    self.get_parameter(f"weight_{at}").requires_grad_()']
    return _MODEL.format(table=_indented([*_rolled(table, ""), *ending], 2), body=_indented(body, 2))


def _indented(lines: Sequence[str], depth: int) -> str:
    return "\n".join("    " * depth + line for line in lines)


def _statements(
    subgraph: Subgraph, sources: Mapping[fx.Node, tuple[str, int]], numbers: Iterator[str]
) -> Iterator[_Line]:
    """A name is used again once its tensor is dead. That frees the memory, and makes layers read alike."""
    last_use = {part: step for step in subgraph.steps for part in step.parts if isinstance(part, fx.Node)}
    outputs = set(subgraph.outputs)
    names: dict[fx.Node, str] = {}

    def name_for(step: Step) -> str:
        stem = re.sub(r"\W", "", name_of(step.node)).strip("_").lower()
        taken = set(names.values())
        return next(name for number in itertools.count(1) if (name := f"{stem}_{number}") not in taken)

    for step in subgraph.steps:
        text, indices = "", []
        for part in step.parts:
            if isinstance(part, Number):
                number = next(numbers)
                text += number if re.fullmatch(r"-?[\w.]+(e-\d+)?", number) else f"({number})"
            elif isinstance(part, fx.Node) and part in sources:
                text += f"{sources[part][0]}[\0]"
                indices.append(sources[part][1])
            else:
                text += part if isinstance(part, str) else names[part]
        for part in step.parts:
            if isinstance(part, fx.Node) and last_use[part] is step:
                names.pop(part, None)
        if value_of(step.node) is None or (step.node not in last_use and step.node not in outputs):
            yield _Line(text, tuple(indices), step.autocast)
            continue
        name = name_for(step)
        if step.node in last_use:
            names[step.node] = name
        yield _Line(f"{name} = {text}", tuple(indices), step.autocast)
        if step.node in outputs:
            yield _Line(f"outputs.append({name})", (), step.autocast)


def _rolled(lines: Sequence[_Line], device_type: str) -> list[str]:
    """Layers that repeat become a loop, so that a deep model is no longer to read than a shallow one."""
    places = collections.defaultdict(list)
    for place, line in enumerate(lines):
        places[line.template].append(place)
    text: list[str] = []
    start = plain = 0
    while start < len(lines):
        periods = [place - start for place in places[lines[start].template] if place > start][:_MOST_PERIODS]
        runs = [(_repeats(lines, start, period), period) for period in periods]
        count, period = max(runs, key=lambda run: (run[0] - 1) * run[1] * (run[0] >= _LEAST_ROLLED), default=(1, 1))
        if count < _LEAST_ROLLED or (count * period < 12 and count < 8):
            start += 1
            continue
        text += _blocks(lines[plain:start], lines[plain:start], device_type)
        body = _blocks(lines[start : start + period], lines[start + period :], device_type)
        text += [f"for layer in range({count}):", *(f"    {line}" for line in body)]
        start = plain = start + count * period
    return text + _blocks(lines[plain:], lines[plain:], device_type)


def _repeats(lines: Sequence[_Line], start: int, period: int) -> int:
    """How often the lines from `start` come, with every index moving by a step of its own."""
    count = 1
    while start + (count + 1) * period <= len(lines):
        for place in range(start, start + period):
            first, second, line = lines[place], lines[place + period], lines[place + count * period]
            if (line.template, line.autocast) != (first.template, first.autocast):
                return count
            if any(
                c != a + count * (b - a) for a, b, c in zip(first.indices, second.indices, line.indices, strict=True)
            ):
                return count
        count += 1
    return count


def _blocks(lines: Sequence[_Line], in_next_layer: Sequence[_Line], device_type: str) -> list[str]:
    def filled(line: _Line, later: _Line) -> str:
        text = line.template
        for first, second in zip(line.indices, later.indices, strict=True):
            text = text.replace("\0", f"{first} + {second - first} * layer" if second != first else str(first), 1)
        return text

    text = []
    for dtype, pairs in itertools.groupby(zip(lines, in_next_layer, strict=False), lambda pair: pair[0].autocast):
        text += [f'with torch.autocast("{device_type}", {dtype}, cache_enabled=False):'] * bool(dtype)
        text += ["    " * bool(dtype) + filled(*pair) for pair in pairs]
    return text


def numbers_text(numbers: Sequence[Any]) -> str:
    return ";".join(map(functools.lru_cache(None, typed=True)(text_of), numbers))


def module_from(source: str, imports: Mapping[str, Any] = types.MappingProxyType({})) -> types.ModuleType:
    """Runs text as a module. Triton and tracebacks find its lines, though there is no file."""
    module = types.ModuleType(f"kopt_saved_{digest(source)}")
    file = f"<kopt>/{module.__name__}.py"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    sys.modules.update({module.__name__: module, **imports})
    try:
        exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    finally:
        for name in imports:
            sys.modules.pop(name, None)
    return module


def flat_function(source: str, pattern: Pattern) -> Callable[[Sequence[torch.Tensor], Sequence[int]], tuple]:
    """The model's `forward`, as a function of all the subgraph's inputs and the ranges' sizes."""
    forward, places = module_from(source).Model.forward, call_places(pattern)
    given = [index for index, each in enumerate(pattern.ranges) if each.name in given_sizes(pattern)]

    def run(tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> tuple:
        state = types.SimpleNamespace(
            parameters=lambda: [tensors[at] for at in pattern.weights],
            buffers=lambda: [tensors[at] for at in pattern.buffers],
        )
        outputs: tuple = forward(state, *(tensors[at] for at in places), *(sizes[index] for index in given))
        return outputs

    return run
