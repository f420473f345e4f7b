"""Restates what a loop writes in place: `out[:, t] = y` as one `stack`, and `state += y` as a new tensor each time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import fx

from kopt.synth.elements.reader import root_of
from kopt.synth.graph.ir import Graph, arguments, is_call, is_view, storages, value, written_by
from kopt.synth.graph.normalise import pure_form
from kopt.synth.graph.shapes import layout_key
from kopt.synth.graph.sizes import Size
from kopt.synth.kernels.scan.loops import FILLS, LEAST_STEPS, Slice, slice_of

aten = torch.ops.aten

_IDLE = (aten.slice, aten.alias, aten.detach)
_SIZE_READERS = (*FILLS, aten.empty_like, aten.new_empty)
_WHOLE = -1  # in place of a dimension and of an index, where a call writes all of a tensor


def remove_writes(graph: Graph) -> None:
    while any(_Memory(graph, key).remove_writes() for key in _often_written(graph)):
        graph.refresh()
    for writer in sorted(graph.writers(), reverse=True):
        if is_call(writer, aten.copy_.default) and root_of(writer.args[0]).op == "placeholder":
            _delay(writer)


def join_growing_results(graph: Graph) -> None:
    """`out = cat([out, y])` in each step becomes one `cat`."""
    for cat in graph.find(aten.cat.default):
        rank, dim = value(cat).dim(), arguments(cat)["dim"]
        parts: list[fx.Node] = []
        for part in cat.args[0]:
            is_inner = is_call(part, aten.cat.default) and len(part.users) == 1 and value(part).dim() == rank
            is_inner = is_inner and (arguments(part)["dim"] - dim) % rank == 0 and value(part).dtype == value(cat).dtype
            parts += part.args[0] if is_inner and graph.can_delay(part, cat) else [part]
        cat.update_arg(0, parts)
    graph.prune()


def _delay(copy: fx.Node) -> None:
    """A final state is often stored before the results are stacked, which is where the kernel will run."""
    target, source = map(storages, copy.args[:2])

    def is_in_the_way(node: fx.Node) -> bool:
        writes_source = any(storages(each) & source for each in written_by(node))
        return node.op == "output" or writes_source or any(storages(each) & target for each in node.all_input_nodes)

    end = copy.next
    while not is_in_the_way(end):
        end = end.next
    end.prepend(copy)


def _often_written(graph: Graph) -> list[int]:
    keys = [key for writer in graph.writers() for each in written_by(writer) for key in storages(each)]
    return [key for key in dict.fromkeys(keys) if keys.count(key) >= LEAST_STEPS]


class _Memory:
    """One tensor, of which each write replaces either all, or one index along the same dimension."""

    def __init__(self, graph: Graph, key: int) -> None:
        self.graph = graph
        self.aliases = {node: _place(node) for node in graph.nodes if key in storages(node)}
        self.writers = [node for node in graph.nodes if not self.aliases.keys().isdisjoint(written_by(node))]
        self.whole = next(iter(self.aliases))
        self.dim = self.aliases[written_by(self.writers[0])[0]].dim
        self.held: dict[int, fx.Node] = {}

    def remove_writes(self) -> bool:
        if not self._is_removable():
            return False
        graph, whole, last = self.graph, self.whole, self.writers[-1]
        is_given = whole.op == "placeholder"
        users = sorted({user for alias in self.aliases for user in alias.users})
        with graph.before(users[0]):
            start = graph.call(aten.clone.default, whole) if is_given else whole
        for user in users:
            if is_call(user, aten.view.default) and not is_given:
                user.target = aten.reshape.default  # the strides may change
            if user <= last and not self._only_names(user):
                with graph.before(user):
                    self._restate(user, start)
        with graph.before(last.next):
            if self.dim == _WHOLE:
                result = self.held[_WHOLE]
                result = result if is_given else graph.call(aten.copy.default, whole, result)  # for its layout
            else:
                parts = [self._current(index, start) for index in range(value(whole).shape[self.dim])]
                result = graph.call(aten.stack.default, parts, self.dim)
            result = graph.call(aten.copy_.default, whole, result) if is_given else result
            for alias in (each for each in self.aliases if each <= last and self._index(each) is not None):
                if self.dim != _WHOLE and any(user > result for user in alias.users):
                    final = _with_shape(graph, self._slice(result, self._index(alias)), value(alias).shape)
                    alias.replace_all_uses_with(final, lambda user, final=final: user > final)
        for alias in (each for each, place in self.aliases.items() if place == Slice(whole, _WHOLE, _WHOLE)):
            alias.replace_all_uses_with(result, lambda user: user > result)
        graph.remove(*self.writers)
        return True

    def _index(self, alias: fx.Node) -> int | None:
        """If it is one of the parts that are written."""
        place = self.aliases.get(alias)
        return place.index if place and (place.source, place.dim) == (self.whole, self.dim) else None

    def _only_names(self, user: fx.Node) -> bool:
        """Whether it reads no values, and is no view but the whole or a part."""
        if user in self.writers:
            return False
        is_cut = user in self.aliases and not torch.is_tensor(value(user))
        is_cut = is_cut and all(self._index(each) is not None for each in user.users)
        is_named = user in self.aliases and (self._index(user) is not None or _same_tensor(user) is self.whole)
        return is_cut or is_named or is_call(user, *_SIZE_READERS)

    def _is_removable(self) -> bool:
        changing = self.graph.written_storages() - storages(self.whole)
        if not torch.is_tensor(value(self.whole)):
            return False
        writers_of: dict[int | None, list[fx.Node]] = defaultdict(list)
        for writer in self.writers:
            is_known = is_call(writer, aten.copy_.default, aten.fill_) or pure_form(writer.target) is not None
            given = [each for each in writer.all_input_nodes if torch.is_tensor(value(each))]
            if not is_known or written_by(writer) != [writer.args[0]] or self._index(writer.args[0]) is None:
                return False
            if any(value(each).device != value(self.whole).device for each in given):
                return False
            if is_call(writer, aten.copy_, aten.fill_) and any(storages(each) & changing for each in given):
                return False
            writers_of[self._index(writer.args[0])].append(writer)
        for alias in self.aliases:
            for user in (each for each in alias.users if each <= self.writers[-1] and not self._only_names(each)):
                if self._index(alias) is None:
                    if _same_tensor(alias) is self.whole or not torch.is_tensor(value(alias)):
                        return False
                elif user in self.aliases and user not in self.writers:  # a view would see the writes that are to come
                    later = next((each for each in writers_of[self._index(alias)] if each > user), None)
                    if later and self._last_reader(user) > later:
                        return False
        return True

    def _last_reader(self, view: fx.Node) -> fx.Node:
        return max([view, *(self._last_reader(each) if is_view(each) else each for each in view.users)])

    def _restate(self, user: fx.Node, start: fx.Node) -> None:
        target = user.args[0] if user in self.writers else None
        for alias in user.all_input_nodes:
            if (index := self._index(alias)) is not None and alias is not target:
                user.replace_input_with(alias, self._read(alias, index, start))
        if target is None or (index := self._index(target)) is None:
            return
        args = fx.node.map_arg(user.args, lambda each: self._read(each, index, start) if each is target else each)
        if is_call(user, aten.copy_.default, aten.fill_):
            given = args[1]
        else:
            given = self.graph.call(pure_form(user.target), *args, **user.kwargs)
        shape = list(value(self.whole).shape)
        if self.dim != _WHOLE:
            del shape[self.dim]
        self.held[index] = _with_shape(self.graph, _as_stored(self.graph, given, value(target)), shape)

    def _read(self, alias: fx.Node, index: int, start: fx.Node) -> fx.Node:
        return _with_shape(self.graph, self._current(index, start), value(alias).shape)

    def _current(self, index: int, start: fx.Node) -> fx.Node:
        return self.held.get(index) or self._slice(start, index)

    def _slice(self, tensor: fx.Node, index: int | None) -> fx.Node:
        return tensor if self.dim == _WHOLE else self.graph.call(aten.select.int, tensor, self.dim, index)


def _same_tensor(node: fx.Node) -> fx.Node:
    """Past writes, and past views that change nothing, as `[:, :]` does."""
    while written_by(node) == list(node.args[:1]) != [] or (
        is_call(node, *_IDLE) and layout_key(value(node)) == layout_key(value(node.args[0]))
    ):
        node = node.args[0]
    return node


def _place(view: fx.Node) -> Slice:
    found = slice_of(_same_tensor(view)) or Slice(view, _WHOLE, _WHOLE)
    return Slice(_same_tensor(found.source), found.dim, found.index)


def _as_stored(graph: Graph, given: fx.Node | float, target: torch.Tensor) -> fx.Node:
    if not isinstance(given, fx.Node):
        given = graph.call(aten.full.default, [], given, dtype=target.dtype, device=target.device)
    if value(given).dtype != target.dtype:
        given = graph.call(aten.to.dtype, given, target.dtype)
    return given if value(given).shape == target.shape else graph.call(aten.expand.default, given, list(target.shape))


def _with_shape(graph: Graph, node: fx.Node, shape: Sequence[Size]) -> fx.Node:
    return node if tuple(value(node).shape) == tuple(shape) else graph.call(aten.reshape.default, node, list(shape))
