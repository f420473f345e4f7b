"""Restates `out[:, t] = y`, done for each step, as one `stack`. A loop then writes nothing in place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import fx

from kopt.synth.graph.ir import Graph, is_call, is_view, storages, value, written_by
from kopt.synth.graph.shapes import layout_key
from kopt.synth.graph.sizes import Size
from kopt.synth.kernels.scan.loops import FILLS, LEAST_STEPS, Slice, slice_of

aten = torch.ops.aten

_IDLE = (aten.slice, aten.alias, aten.detach)
_SIZE_READERS = (*FILLS, aten.empty_like, aten.new_empty)


def stack_assignments(graph: Graph) -> bool:
    """Whether there were any."""
    by_memory: dict[int, list[fx.Node]] = defaultdict(list)
    for writer in graph.writers():
        for key in {key for each in written_by(writer) for key in storages(each)}:
            by_memory[key].append(writer)
    return sum(_stack(graph, writers) for writers in by_memory.values() if len(writers) >= LEAST_STEPS) > 0


def _stack(graph: Graph, writers: list[fx.Node]) -> bool:
    writers = sorted(writers)
    places = [_place(each.args[0]) if is_call(each, aten.copy_.default, aten.fill_) else None for each in writers]
    if None in places or len({(each.source, each.dim) for each in places if each}) > 1 or places[0] is None:
        return False
    whole, dim, last = places[0].source, places[0].dim, writers[-1]
    if whole.op != "call_function" or is_view(whole) or any(each.users for each in writers):
        return False
    aliases = [whole]
    for alias in aliases:
        views = (each for each in alias.users if each.op == "call_function" and is_view(each))
        aliases += [each for each in views if _same_tensor(each) is not each or (_place(each) and not _place(alias))]
    # A view of a slice counts as a read of it.
    reads = sorted((user, alias) for alias in aliases for user in alias.users if user not in aliases)
    writer_of = {place.index: writer for place, writer in zip(places, writers, strict=True) if place}
    for user, alias in reads:
        place = _place(alias)
        is_slice = place is not None and (place.source, place.dim) == (whole, dim)
        if not is_slice and min(user, user if _same_tensor(alias) is whole else alias) <= last:
            if not is_call(user, *_SIZE_READERS):
                return False
        elif place and is_slice and is_view(user) and user < writer_of.get(place.index, user):
            return False  # it would see the write that is to come
    given = [each.args[1] for each in writers if isinstance(each.args[1], fx.Node)]
    changing = graph.written_storages()
    if any(storages(each) & changing or value(each).device != value(whole).device for each in given):
        return False
    if len({each.index for each in places if each}) < len(writers):
        return False

    held: dict[int, fx.Node] = {}
    for user, alias in reads:
        place = _place(alias)
        if place is None or (place.source, place.dim) != (whole, dim) or is_call(user, *_SIZE_READERS):
            continue
        with graph.before(user):
            if user in writers and user.args[0] is alias:
                held[place.index] = _assigned(graph, user, place)
            elif place.index in held:
                user.replace_input_with(alias, _with_shape(graph, held[place.index], value(alias).shape))
    with graph.before(last.next):
        length = value(whole).shape[dim]
        parts = [held.get(index) or graph.call(aten.select.int, whole, dim, index) for index in range(length)]
        stacked = graph.call(aten.stack.default, parts, dim)
    for alias in aliases:
        if _same_tensor(alias) is whole:
            alias.replace_all_uses_with(stacked, lambda user: user > stacked)
    graph.remove(*writers)
    graph.refresh()
    return True


def _same_tensor(node: fx.Node) -> fx.Node:
    """Past views that change nothing, as `[:, :]` does."""
    while is_call(node, *_IDLE) and layout_key(value(node)) == layout_key(value(node.args[0])):
        node = node.args[0]
    return node


def _place(view: fx.Node) -> Slice | None:
    found = slice_of(_same_tensor(view))
    return found and Slice(_same_tensor(found.source), found.dim, found.index)


def _assigned(graph: Graph, writer: fx.Node, place: Slice) -> fx.Node:
    """What the writer leaves in its place, without the dimension of time."""
    given, target = writer.args[1], value(writer.args[0])
    if not isinstance(given, fx.Node):
        given = graph.call(aten.full.default, [], given, dtype=target.dtype, device=target.device)
    if value(given).dtype != target.dtype:
        given = graph.call(aten.to.dtype, given, target.dtype)
    if value(given).shape != target.shape:
        given = graph.call(aten.expand.default, given, list(target.shape))
    shape = value(place.source).shape
    return _with_shape(graph, given, (*shape[: place.dim], *shape[place.dim + 1 :]))


def _with_shape(graph: Graph, node: fx.Node, shape: Sequence[Size]) -> fx.Node:
    return node if tuple(value(node).shape) == tuple(shape) else graph.call(aten.reshape.default, node, list(shape))
