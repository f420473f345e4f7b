"""A step may use its own number, as in `decay**t` or `t < lengths`. Such values become slices of one table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from kopt.synth.codegen.formulas import CASTS, COMPARISONS
from kopt.synth.graph.ir import Graph, is_call, value
from kopt.synth.graph.ordering import can_move_readers, restore_order
from kopt.synth.kernels.scan.expressions import RESHAPES
from kopt.synth.kernels.scan.loops import WITH_TENSOR, Loop

aten = torch.ops.aten


def tabulate(graph: Graph, loop: Loop) -> bool:
    """For a loop whose steps are only alike. Whether they have become equal."""
    instances = [each for step in loop.steps for each in step.values()]
    if not graph.can_delay_all(instances, max(instances)) or not can_move_readers(graph, instances, max(instances), ()):
        return False
    own = {*loop.body, *loop.slices, *loop.carried}
    first = loop.direction * max(loop.direction * each.index for each in loop.slices.values())
    edits = graph.edits
    for node in loop.body:
        calls = {first + loop.direction * at: step[node] for at, step in enumerate(loop.steps) if node in step}
        for position, given in enumerate(node.args):
            items = {index: call.args[position] for index, call in calls.items()}
            if not isinstance(given, fx.Node | int | float) or given in own or len(set(items.values())) == 1:
                continue
            with graph.before(max(calls.values())):
                table = _gathered(graph, [items.get(index, given) for index in range(max(items) + 1)], node)
            for index, call in calls.items():
                with graph.before(call):
                    call.update_arg(position, graph.call(aten.select.int, table, 0, index))
                call.target = call.target if isinstance(given, fx.Node) else WITH_TENSOR[call.target]
            graph.edits += 1
    restore_order(graph)
    graph.prune()
    graph.refresh()
    return graph.edits > edits


def _gathered(graph: Graph, items: Sequence[Any], reader: fx.Node) -> fx.Node:
    """Along a new first dimension. Where one kind of call makes them all, it runs once."""
    first = items[0]
    if not isinstance(first, fx.Node):
        dtype = torch.result_type(value(reader.args[0]), sum(items))
        is_computed = dtype.is_floating_point and not is_call(reader, *COMPARISONS)
        dtype = torch.promote_types(dtype, torch.float32) if is_computed else dtype
        return graph.call(torch.tensor, list(items), dtype=dtype, device=value(reader).device)
    tensor = value(first)
    is_alike = first.op == "call_function" and not graph.is_weight(first) and not graph.written_storages()
    is_alike = is_alike and all((each.target, each.kwargs) == (first.target, first.kwargs) for each in items)
    columns = list(zip(*(each.args for each in items), strict=False)) if is_alike else []
    varying = [at for at, column in enumerate(columns) if any(each != column[0] for each in column)]
    if varying == [0] and is_call(first, *RESHAPES) and _are_like_tensors(columns[0]):
        return graph.call(aten.reshape.default, _gathered(graph, columns[0], first), [len(items), *tensor.shape])
    has_numbers = varying == [1] and first.target in WITH_TENSOR and all(type(x) in (int, float) for x in columns[1])
    is_pointwise = torch.Tag.pointwise in getattr(first.target, "tags", ()) or is_call(first, *CASTS)
    if not has_numbers and not (varying and is_pointwise and all(_are_like_tensors(columns[at]) for at in varying)):
        return graph.call(aten.stack.default, list(items))
    args = list(first.args)
    for at in varying:
        table = _gathered(graph, columns[at], first)
        count, *shape = value(table).shape
        args[at] = graph.call(aten.reshape.default, table, [count, *[1] * (tensor.dim() - len(shape)), *shape])
    result = graph.call(WITH_TENSOR[first.target] if has_numbers else first.target, *args, **first.kwargs)
    return result if value(result).dtype == tensor.dtype else graph.call(aten.to.dtype, result, tensor.dtype)


def _are_like_tensors(items: Sequence[Any]) -> bool:
    tensors = value(list(items))
    is_each = all(map(torch.is_tensor, tensors))
    return is_each and all((each.shape, each.dtype) == (tensors[0].shape, tensors[0].dtype) for each in tensors)
