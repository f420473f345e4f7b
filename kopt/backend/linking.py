"""Gives a live module's winner a pattern, so that it is also found inside a graph that another compiler traces."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import Tensor

from kopt.backend.calls import SYMBOLIC, value_of
from kopt.backend.compiler import SubgraphCall
from kopt.backend.flat_model import model_source
from kopt.backend.patterns import pattern_of, range_symbol
from kopt.backend.recording.recorder import Recorded, Recorder
from kopt.backend.recording.session import left_as_it_was, traced
from kopt.backend.sizes import text_of
from kopt.backend.subgraphs import Subgraph, shape_of
from kopt.export.runtime.flatten import arguments_by_path, leaves_by_path, map_tensors
from kopt.records import Bundle


class _Watched(Recorded):
    def __init__(self, subgraph: Subgraph, held: Container[int]) -> None:
        super().__init__(subgraph, held)
        self.shape_env = torch._guards.TracingContext.get().fake_mode.shape_env

    def __call__(self, tensors: Sequence[Tensor], symbols: tuple) -> Sequence[Tensor]:
        self.calls[symbols] += 1
        self.tensors, self.results = tensors, SubgraphCall.__call__(self, tensors, symbols)
        return self.results


def linked(bundle: Bundle, module: torch.nn.Module, call: tuple[tuple, dict[str, Any]]) -> Bundle:
    """Unchanged unless the call is one graph, whose inputs and results are all the call's or the module's own."""
    info = bundle.info
    if not bundle.winners or info.conditions.varying or any(spec.follows for spec in info.workload.inputs):
        return bundle
    copies: dict[int, Tensor] = {}
    args, kwargs = map_tensors(lambda tensor: copies.setdefault(id(tensor), tensor.clone()), call)
    recorder = Recorder(module, _Watched)
    with left_as_it_was(module), traced(module, [""], recorder), torch.no_grad():
        result = module.forward(*args, **kwargs)
    recorded: list[Any] = list(recorder.recorded)
    recorder.close()
    if len(recorded) != 1 or recorded[0].calls.total() != 1:
        return bundle
    (only,), workload = recorded, info.workload
    attributes = {
        f"{prefix}.{name}".lstrip("."): item
        for prefix, part in module.named_modules()
        for name, item in (*part._parameters.items(), *part._buffers.items(), *vars(part).items())
    }
    places = [arguments_by_path(args, kwargs) | attributes, leaves_by_path(result)]
    inputs, outputs = ({id(leaf): path for path, leaf in reversed(each.items())} for each in places)
    try:
        paths = [inputs[id(tensor)] for tensor in only.tensors], [outputs[id(tensor)] for tensor in only.results]
        specs = {spec.path: spec for spec in workload.inputs}
        symbols, conditions = _in_ranges(only.subgraph, [specs.get(path) for path in paths[0]], bundle, only.shape_env)
    except (KeyError, ValueError):
        return bundle
    # What the winner does besides the graph, such as an update by a call that is no part of it, would happen twice.
    if not {*info.conditions.written} <= {paths[0][place] for place in only.subgraph.written}:
        return bundle
    state = [place for place, path in enumerate(paths[0]) if path not in specs]
    pattern = pattern_of(only.subgraph, workload.ranges, symbols, buffers=state)
    original = model_source(only.subgraph, pattern)
    pattern = replace(
        pattern,
        inputs=tuple(
            specs.get(path, replace(spec, path=path)) for spec, path in zip(pattern.inputs, paths[0], strict=True)
        ),
        outputs=tuple(replace(spec, path=path) for spec, path in zip(pattern.outputs, paths[1], strict=True)),
        conditions=conditions,
    )
    return replace(bundle, binding=replace(bundle.binding, pattern=pattern), original=original)


def _in_ranges(subgraph: Subgraph, specs: Sequence[Any], bundle: Bundle, env: Any) -> tuple[dict, tuple[str, ...]]:
    """Each symbol in terms of the task's ranges, and where in those this graph is what the module does."""
    names = {each.name: range_symbol(each.name) for each in bundle.info.workload.ranges}
    symbols: dict[Any, Any] = {}
    equal = []
    for node, spec in zip(subgraph.inputs, specs, strict=True):
        for size, wanted in zip(shape_of(node), spec.shape if spec else map(_hint, value_of(node).shape), strict=True):
            equal.append((size, sympy.sympify(wanted, locals=names)))
            if isinstance(size, sympy.Symbol):
                symbols.setdefault(size, equal[-1][1])
    others = {symbol: sympy.Integer(value) for symbol, value in env.backed_var_to_val.items()} | symbols
    # Dynamo takes a free size to be at least 2, and notes each other thing that the module's Python asked of it.
    guards = [*(sympy.Ge(symbol, 2) for symbol in symbols), *(env.replace(guard.expr) for guard in env.guards)]
    guards += [sympy.Eq(size, wanted) for size, wanted in equal]
    conditions = {guard.xreplace(others) for guard in map(sympy.sympify, guards)} - {sympy.true}
    if sympy.false in conditions:
        raise ValueError("the graph is not the task's")
    return others, tuple(sorted(map(text_of, conditions)))


def _hint(size: Any) -> int:
    return size.node.hint if isinstance(size, SYMBOLIC) else size  # type: ignore[no-any-return]
