"""Finds how the newest key or value joins a cache: by a write in place, or by `cat`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import fx

from kopt.synth.codegen.opcodes import Op, Type
from kopt.synth.elements import indices
from kopt.synth.elements.indices import Count, Index, count_of, magnitude, quotient
from kopt.synth.elements.reader import Position, Reader, broadcast, root_of
from kopt.synth.elements.values import TRUE, Kind, Value, apply, integer, loads_in, make, where
from kopt.synth.graph.ir import Graph, arguments, is_call, is_view, storages, value, written_by
from kopt.synth.graph.ordering import can_move_readers
from kopt.synth.kernels.decode.inlining import serving
from kopt.synth.patterns.attention import Attention, Heads

aten = torch.ops.aten


@dataclass(frozen=True)
class Append:
    """Its positions vary with "batch", "own" (a head of the cache) and "column"."""

    call: fx.Node
    new: fx.Node
    position: Position  # in `new`
    place: Value  # in the cache
    old: Heads  # what the cache held before

    @property
    def is_in_place(self) -> bool:
        return not is_call(self.call, aten.cat)


def find_appends(graph: Graph, attention: Attention) -> list[Append]:
    """Of the key and of the value, if the attention's kernel can take over both."""
    key = _append_to(graph, attention, attention.key, attention.depth)
    values = _append_to(graph, attention, attention.values, attention.width)
    if not key or not values or key.call is values.call or key.place is not values.place:
        return []
    both, result = [key, values], attention.result
    if key.is_in_place != values.is_in_place or not all(value(each.new).is_floating_point() for each in both):
        return []
    own = {*attention.calls, key.call, values.call}
    own |= serving([x for each in attention.calls for x in each.all_input_nodes if x not in own], own)
    loads = loads_in([key.place, attention.scores, attention.mask])
    read = {attention.query.tensor, key.new, values.new, *(each.detail for each in loads)}
    # Until the kernel runs, the caches lack the newest position.
    memory = storages(attention.key.tensor) | storages(attention.values.tensor)
    early: set[fx.Node] = set()
    node = min(key.call, values.call)
    while (node := node.next) is not result:
        if any(storages(each) & storages(x) for each in written_by(node) for x in read):
            return []
        if any(each in early or storages(each) & memory for each in node.all_input_nodes) and not is_view(node):
            early.add(node)
    if any(root_of(each) in early or storages(each) & memory for each in read):
        return []
    if key.is_in_place:
        return both if early <= own else []
    is_kept = not (memory | storages(key.old.tensor) | storages(values.old.tensor)) & graph.written_storages()
    return both if is_kept and can_move_readers(graph, [key.call, values.call], result, own) else []


def _append_to(graph: Graph, attention: Attention, heads: Heads, width: Count) -> Append | None:
    """`heads` are the attention's keys or its values."""
    variables = [
        Index.counting("batch", attention.batch),
        Index.counting("own", quotient(attention.heads, heads.group)),
        Index.counting("column", width),
    ]
    slab = indices.address(variables, [heads.batch_stride, heads.head_stride, heads.feature_stride])
    if is_call(heads.tensor, aten.cat):
        return _grown(attention, heads, variables, slab)
    earlier = (each for each in graph.writers() if each < attention.result)
    writers = sorted(each for each in earlier if any(storages(x) & storages(heads.tensor) for x in written_by(each)))
    for writer in writers[:-3:-1]:  # keys and values may share their memory
        if found := _written(graph, writer, attention, heads, slab):
            return found
    return None


def _memory_of(node: fx.Node) -> fx.Node:
    """The tensor that it is a view of, before anything was written to that."""
    while written_by(node := root_of(node)):
        node = written_by(node)[0]
    return node


def _grown(attention: Attention, heads: Heads, variables: list[Index], slab: Index) -> Append | None:
    cat, tensor = heads.tensor, value(heads.tensor)
    dim, parts = arguments(cat)["dim"] % tensor.dim(), cat.args[0]
    if len(parts) != 2 or any(value(each).dtype != tensor.dtype for each in parts) or heads.offset != 0:
        return None
    old, new = parts
    is_read_whole = count_of(tensor.shape[dim]) == attention.keys and count_of(tensor.stride(dim)) == heads.stride
    position = _position_of(slab, tensor, [dim])
    if value(new).shape[dim] != 1 or not is_read_whole or position is None:
        return None
    address = indices.address(position, value(old).stride())
    batch, head, feature = map(address.step, variables)
    if indices.address(variables, [batch, head, feature]) != address:
        return None
    before = Heads(old, 0, batch, head, count_of(value(old).stride(dim)), feature, heads.group)
    return Append(cat, new, position, integer(Index((), count_of(attention.keys - 1))), before)


def _written(graph: Graph, writer: fx.Node, attention: Attention, heads: Heads, slab: Index) -> Append | None:
    target, memory = value(writer.args[0]), _memory_of(heads.tensor)
    start = count_of(value(heads.tensor).storage_offset()) + heads.offset
    gap = count_of(count_of(target.storage_offset()) - start)
    old = replace(heads, tensor=memory, offset=count_of(start - count_of(value(memory).storage_offset())))
    if heads.stride == 0:
        return None
    if is_call(writer, aten.copy_.default):
        position, place = _position_of(slab, target, []), quotient(gap, heads.stride)
        if position is None or place is None or not Index((), place).is_below(attention.keys):
            return None
        return Append(writer, writer.args[1], broadcast(position, writer.args[1]), integer(Index((), place)), old)

    dims = [
        dim for dim in range(target.dim()) if count_of(target.stride(dim)) == heads.stride and target.shape[dim] != 1
    ]
    position = _position_of(slab, target, dims) if len(dims) == 1 and gap == 0 else None
    if position is None:
        return None
    [dim] = dims
    reader = Reader(graph, lambda node: not value(node).is_floating_point(), attention.result)
    named, limit = arguments(writer), count_of(target.shape[dim])
    if is_call(writer, aten.index_put_.default):
        found = _put(reader, writer, position, dim)
    elif is_call(writer, aten.index_copy_.default) and named["dim"] % target.dim() == dim:
        is_one = value(named["index"]).numel() == 1
        found = (named["source"], position, reader.at(named["index"], Index())) if is_one else None
    elif is_call(writer, aten.scatter_.src) and named["dim"] % target.dim() == dim:
        shape = [1 if at == dim else size for at, size in enumerate(target.shape)]
        is_slab = list(value(named["index"]).shape) == shape
        found = (named["src"], position, reader.element(named["index"], position)) if is_slab else None
    else:
        return None
    if found is None or not found[2].variables <= {"batch"}:
        return None
    new, there, place = found
    return Append(writer, new, there, make(Kind.CHECKED, Type.INT, [place, TRUE], limit), old)


def _put(reader: Reader, writer: fx.Node, position: Position, dim: int) -> tuple[fx.Node, Position, Value] | None:
    """`cache[:, :, place] = new`, or `cache[rows, :, places] = new` with a place for each sequence."""
    named, shape = arguments(writer), value(writer.args[0]).shape
    given = {at: each for at, each in enumerate(named["indices"]) if each is not None}
    if named["accumulate"] or dim not in given or any(value(each).dtype != torch.int64 for each in given.values()):
        return None
    together = torch.broadcast_shapes(*(value(each).shape for each in given.values()))
    others = [at for at in given if at != dim]
    if indices.product(together) != indices.product(shape[at] for at in others):
        return None
    chosen = [Index()] * len(together)
    for at in others:  # each must count through its dimension, along axes of its own
        own = [*[1] * len(together), *value(given[at]).shape][-len(together) :] if together else []
        if indices.product(own) != count_of(shape[at]):
            return None
        chosen = [sum(pair, Index()) for pair in zip(chosen, indices.unflatten(position[at], own), strict=True)]
    if any(reader.element(given[at], chosen) is not integer(position[at]) for at in others):
        return None
    # The indexed dimensions stay where they are if they are neighbours, and otherwise come first.
    kept = [each for at, each in enumerate(position) if at not in given]
    first = min(given) if max(given) - min(given) < len(given) else 0
    place = reader.element(given[dim], chosen)
    place = where(apply(Op.LT, place, 0), place + integer(Index((), count_of(shape[dim]))), place)
    there = [*kept[:first], *chosen, *kept[first:]]
    return (
        (named["values"], broadcast(there, named["values"]), place)
        if value(named["values"]).dim() <= len(there)
        else None
    )


def _position_of(slab: Index, tensor: torch.Tensor, fixed: Sequence[int]) -> list[Index] | None:
    """The index of the element at each address of `slab`, if those are all that the other dimensions hold."""
    dims = [dim for dim in range(tensor.dim()) if dim not in fixed and tensor.shape[dim] != 1]
    position = [Index()] * tensor.dim()
    for digit, step in slab.steps:
        fitting = [dim for dim in dims if tensor.stride(dim) != 0 and quotient(step, count_of(tensor.stride(dim)))]
        if not fitting:
            return None
        dim = max(fitting, key=lambda dim: magnitude(count_of(tensor.stride(dim))))
        position[dim] += Index(((digit, quotient(step, count_of(tensor.stride(dim)))),))
    is_inside = all(position[dim].is_below(count_of(tensor.shape[dim])) for dim in dims)
    is_all = indices.product(digit.size for digit, _ in slab.steps) == indices.product(tensor.shape[x] for x in dims)
    return position if is_inside and is_all else None
