"""From a loaded task to its graphs, with neither real weights nor the device where the task's code allows."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from kopt.judge.task.tasks import LoadedTask
from kopt.synth.context import DeviceTurn
from kopt.synth.graph.capture import capture, new_fake_mode
from kopt.synth.graph.cases import capture_cases, with_free_sizes
from kopt.synth.graph.ir import Graph
from kopt.synth.graph.precision import LOWER_PRECISIONS, adopt_dtypes
from kopt.synth.graph.shapes import leaves_of
from kopt.synth.graph.shortcuts import confirm_shortcuts
from kopt.synth.graph.skips import confirm_skips


def trace_task(loaded: LoadedTask, shared_turn: DeviceTurn, **options: Any) -> list[Graph]:
    """A graph for each case. It raises whatever the task's own code does on fake tensors."""
    graphs = _trace_cases(loaded, shared_turn, **options)
    for graph in graphs:
        if graph.shortcuts:
            with shared_turn():
                confirm_shortcuts(graph, loaded.reference, lambda sizes: loaded.inputs(0, sizes))
        if graph.visits_idle_experts:
            with shared_turn():
                confirm_skips(graph, loaded.reference, lambda sizes: loaded.inputs(0, sizes))
    return graphs


def _trace_cases(
    loaded: LoadedTask, shared_turn: DeviceTurn, with_dropout: bool = False, **options: Any
) -> list[Graph]:
    reference = partial(loaded.reference, with_dropout=with_dropout)
    examples = loaded.fake_inputs(new_fake_mode())

    def traced(module: nn.Module, fake_mode: FakeTensorMode) -> Graph:
        args, kwargs = with_free_sizes(*examples, loaded.workload, fake_mode, loaded.device)
        return trace_module(loaded, module, args, kwargs, fake_mode, past_shortcuts=True, **options)

    def with_weights(fake_mode: FakeTensorMode) -> Graph:
        with shared_turn():
            module = reference()
        try:
            return traced(module, fake_mode)
        finally:
            torch.cuda.empty_cache()  # the weights are fake now

    with suppress(Exception):  # a constructor may read its tensors' values, or hide one in a closure
        graphs = capture_cases(loaded.workload, lambda mode: traced(reference(without_values=True), mode))
        if not any(torch.is_tensor(each) and each.device.type == "meta" for each in _values(graphs)):
            return graphs
    return capture_cases(loaded.workload, with_weights)


def trace_module(
    loaded: LoadedTask, module: nn.Module, args: Any, kwargs: Any, fake_mode: FakeTensorMode, **options: Any
) -> Graph:
    """At the precision that the task allows."""
    graph = capture(module, args, kwargs, fake_mode, loaded.device, **options)
    if dtype := LOWER_PRECISIONS.get(loaded.task.precision):
        with torch.autocast(loaded.device.type, dtype, cache_enabled=False):
            return adopt_dtypes(capture(module, args, kwargs, fake_mode, loaded.device, **options), graph)
    return graph


def _values(graphs: list[Graph]) -> list[Any]:
    return leaves_of([node.meta.get("val") for graph in graphs for node in graph.nodes])
