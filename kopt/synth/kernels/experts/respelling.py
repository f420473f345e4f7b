"""Other ways to write a mixture, brought into those that `networks` and `regions` know."""

from __future__ import annotations

import operator
from collections import defaultdict
from typing import Any

import torch
from torch import fx

from kopt.synth.codegen.formulas import CASTS, COMPARISONS
from kopt.synth.graph.ir import Graph, arguments, is_call, only_user, storages, value
from kopt.synth.graph.shapes import sizes_in
from kopt.synth.graph.sizes import depends_on_data, expression_of, is_fixed
from kopt.synth.kernels.experts.deep import works_on_rows

aten = torch.ops.aten


def respell(graph: Graph) -> list[fx.Node]:
    """It returns the calls whose sizes are only guessed. Probing must prove those, and so remove them."""
    _keep_rows_apart(graph)
    _split_glus(graph)
    _scale_results_not_activations(graph)
    _compare_with_zero(graph)
    _compare_all_columns_at_once(graph)
    guesses = _keep_widths(graph)
    graph.refresh()
    return guesses


def _keep_rows_apart(graph: Graph) -> None:
    """`f(cat(parts)).split(counts)`, between two layers of all experts, becomes `f` of each part."""
    for cat in graph.find(aten.cat.default):
        if value(cat).dim() != 2 or arguments(cat)["dim"] % 2 or not depends_on_data(value(cat).shape[0]):
            continue
        between: list[fx.Node] = []
        pending = set(cat.users)
        while pending and works_on_rows(graph, node := min(pending)):
            between.append(node)
            pending = pending - {node} | set(node.users)
        split = pending.pop() if len(pending) == 1 else cat
        if not is_call(split, aten.split_with_sizes) or arguments(split)["dim"] % 2:
            continue
        own, parts = {cat, *between}, cat.args[0]
        is_closed = all(each in own or graph.is_weight(each) for node in between for each in node.all_input_nodes)
        lengths = [[expression_of(each.shape[0]) for each in value(side)] for side in (parts, split)]
        is_alike = lengths[0] == lengths[1] and all(each.dtype == value(cat).dtype for each in value(parts))
        is_changed = any(storages(each) & graph.written_storages() for each in (*own, *parts))
        if is_closed and is_alike and not is_changed and all(is_call(each, operator.getitem) for each in split.users):
            for item in list(split.users):
                copies = {cat: parts[item.args[1]]}
                with graph.before(item):
                    for node in between:
                        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda x, new=copies: new.get(x, x))
                        copies[node] = graph.call(node.target, *args, **kwargs)
                graph.replace(item, copies[split.args[0]])


def _split_glus(graph: Graph) -> None:
    for glu in graph.find(aten.glu.default):
        with graph.before(glu):
            halves = graph.call(aten.chunk.default, glu.args[0], 2, arguments(glu)["dim"])
            kept, gate = graph.item(halves, 0), graph.item(halves, 1)
            graph.replace(glu, graph.call(aten.mul.Tensor, kept, graph.call(aten.sigmoid.default, gate)))


def _scale_results_not_activations(graph: Graph) -> None:
    """A token's weight may be applied before the last projection, where the rows are narrower."""
    for last in graph.find(aten.linear.default, aten.matmul.default, aten.mm.default, aten._grouped_mm.default):
        product = last.args[0].args[0] if is_call(last.args[0], *CASTS) else last.args[0]
        if not is_call(product, aten.mul.Tensor) or not only_user(product) or arguments(last).get("bias") is not None:
            continue
        for rows, scale in (product.args, product.args[::-1]):
            if not all(isinstance(each, fx.Node) and torch.is_tensor(value(each)) for each in (rows, scale)):
                continue
            is_column = value(scale).shape[-1:] == (1,) and value(rows).shape == value(product).shape
            is_matrix = value(last.args[1]).dim() == 2 or is_call(last, aten._grouped_mm)
            if is_column and is_matrix and graph.can_delay(product, last):
                with graph.before(last):
                    rows = graph.call(aten.to.dtype, rows, value(last).dtype) if product is not last.args[0] else rows
                    if value(rows).dtype == value(last).dtype:
                        result = graph.call(last.target, rows, *last.args[1:], **last.kwargs)
                        result = graph.call(aten.mul.Tensor, result, scale)
                        graph.replace(last, graph.call(aten.to.dtype, result, value(last).dtype))
                break


def _compare_with_zero(graph: Graph) -> None:
    """Gates may stand for their own mask, as in `gates[:, expert].nonzero()`."""
    for node in graph.find(aten.nonzero.default, aten.nonzero_numpy, aten.where.default, aten.to.dtype):
        is_test = not is_call(node, aten.to) or value(node).dtype == torch.bool
        if is_test and value(node.args[0]).is_floating_point():
            with graph.before(node):
                node.update_arg(0, graph.call(aten.ne.Scalar, node.args[0], 0))
            graph.edits += 1


def _compare_all_columns_at_once(graph: Graph) -> None:
    """`gates[:, expert] > 0`, for each expert, becomes one mask."""
    tests: dict[tuple[Any, ...], list[fx.Node]] = defaultdict(list)
    for test in graph.find(*(each.Scalar for each in COMPARISONS)):
        column, bound = test.args
        if is_call(column, aten.select.int) and type(bound) in (int, float):
            tests[test.target, column.args[0], bound].append(test)
    for (compare, gates, bound), alike in tests.items():
        if len(alike) > 1 and graph.can_delay(alike[0], alike[-1]):
            with graph.before(alike[0]):
                mask = graph.call(compare, gates, bound)
            for test in alike:
                with graph.before(test):
                    graph.replace(test, graph.call(aten.select.int, mask, *test.args[0].args[1:]))


def _keep_widths(graph: Graph) -> list[fx.Node]:
    """`results.view(tokens, slots, -1)` has no known width where the count of results depends on the data."""
    guesses = []
    for view in graph.find(aten.reshape.default, aten.view.default):
        source, shape = value(view.args[0]), view.args[1]
        is_open = shape[-1:] == [-1] and all(type(each) is int for each in shape) and source.dim() > 1
        if is_open and is_fixed(source.shape[-1]) and any(map(depends_on_data, sizes_in(value(view).shape[-1:]))):
            view.update_arg(1, [*shape[:-1], int(source.shape[-1])])
            graph.edits += 1
            guesses.append(view)
    return guesses
