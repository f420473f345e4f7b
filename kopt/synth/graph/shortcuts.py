"""Code that looks at a mask only to spare work, as in `if mask.all(): mask = None`.

The graph takes the longer way for every mask. That is tried against the module on the one mask that takes the shortcut.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import fx, nn

from kopt.export.runtime.flatten import arguments_by_path, map_tensors
from kopt.records import Sizes
from kopt.synth.graph.effects import Effects, NotCapturable
from kopt.synth.graph.ir import Graph, is_call, value
from kopt.synth.graph.running import HOST, run, steps_to, values_of_constant

aten = torch.ops.aten

_KEEP_EVERY_ELEMENT = (aten.to, aten._to_copy, aten.reshape, aten.view, aten.unsqueeze, aten.flatten)


def answer_without_data(graph: Graph, condition: fx.Node) -> bool | None:
    """The value of a one-element condition, if it is constant, or differs only for one mask. That mask is noted."""
    graph.forget_writers()
    written = graph.written_storages()
    if constants := values_of_constant(graph, condition, written):
        answers = set(map(bool, constants))
        return answers.pop() if len(answers) == 1 else None
    mask, *steps = steps_to(condition)
    reductions = [step for step in steps if is_call(step, aten.all.default, aten.any.default)]
    others = [step for step in steps if step not in reductions]
    is_mask = mask.meta.get("kind") == "input" and not value(mask).is_floating_point() and not written
    if graph.shortcuts is None or not is_mask or len(reductions) != 1 or not all(map(_is_elementwise, others)):
        return None

    def at(fill: int, last: fx.Node) -> bool:
        like = value(mask)
        shape = [graph.sizes.value_at(size, graph.sizes.example) for size in like.shape]
        given = {mask: torch.full(shape, fill, dtype=like.dtype, device=HOST)}
        return bool(run(graph, steps_to(last), given, graph.sizes.example, HOST))

    # `all` is true, and `any` false, of just one of the two uniform masks. Every other mask gives the opposite.
    special = [fill for fill in (0, 1) if at(fill, reductions[0]) == is_call(reductions[0], aten.all)]
    if len(special) != 1:
        return None
    graph.shortcuts.add((mask.meta["source"], special[0]))
    return at(1 - special[0], condition)


def _is_elementwise(node: fx.Node) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return len(node.all_input_nodes) == 1 and (is_pointwise or is_call(node, *_KEEP_EVERY_ELEMENT))


def confirm_shortcuts(graph: Graph, build: Callable[[], nn.Module], inputs: Callable[[Sizes], Any]) -> None:
    """Raises unless the graph gives what the module does, where that takes a shortcut."""
    sizes = graph.sizes.example
    for path, fill in sorted(graph.shortcuts or ()):
        args, kwargs = inputs(sizes)
        mask = arguments_by_path(args, kwargs)[path]
        if not bool(((mask == 0) | (mask == 1)).all()):
            raise NotCapturable(f"what forward does depends on the values of {path}")
        mask.fill_(fill)
        if not agrees_with_module(graph, build, args, kwargs):
            raise NotCapturable(f"forward computes something else where {path} is all {fill}")


def agrees_with_module(
    graph: Graph,
    build: Callable[[], nn.Module],
    args: Any,
    kwargs: Any,
    watch: AbstractContextManager[Any] | None = None,
) -> bool:
    """In their results and their buffers, at the graph's example sizes. The module runs inside `watch`."""
    twins = map_tensors(torch.clone, (args, kwargs))
    effects = Effects(*twins)
    with torch.no_grad():
        module = build()
        with watch or nullcontext():
            result = module(*twins[0], **twins[1])
        effects.describe(result)
        effects.changes()
        wanted = [*effects.outputs, *module.buffers()]
        del module
        module = build()
        scope = {**getattr(module.forward, "__globals__", {}), "self": module, "args": args, "kwargs": kwargs}
        given = {node: eval(node.meta["source"], scope) for node in graph.nodes if node.op == "placeholder"}
        got = [*run(graph, graph.nodes, given, graph.sizes.example, graph.device), *module.buffers()]
    return len(got) == len(wanted) and all(map(_agree, got, wanted))


def _agree(got: Any, wanted: Any) -> bool:
    if not torch.is_tensor(got) or (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return False
    if not got.is_floating_point() or torch.equal(got, wanted):
        return torch.equal(got, wanted)
    tolerance = max(4 * torch.finfo(got.dtype).eps, 1e-3 if got.is_cuda else 1e-5)  # cuDNN may round to TF32
    return bool((got.double() - wanted.double()).norm() <= tolerance * wanted.double().norm())
