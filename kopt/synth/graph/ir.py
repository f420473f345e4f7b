"""A module's forward pass as a graph of ATen calls, and the edits that recipes make to it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from kopt.synth.graph.launcher import Launch, Launcher, Layout
from kopt.synth.graph.shapes import infer

aten = torch.ops.aten


def value(item: Any) -> Any:
    """A node's fake tensor (shape, strides, dtype). Lists are mapped, and anything else is returned as it is."""
    return fx.node.map_arg(item, lambda node: node.meta["val"])


def arguments(node: fx.Node) -> dict[str, Any]:
    """An ATen call's arguments by their names in its schema, with the defaults filled in."""
    named = {}
    for position, parameter in enumerate(node.target._schema.arguments):
        given = position < len(node.args)
        named[parameter.name] = (
            node.args[position] if given else node.kwargs.get(parameter.name, parameter.default_value)
        )
    return named


def is_call(item: Any, *targets: Any) -> bool:
    """Whether `item` is a call of one of these operators (`aten.add`) or overloads (`aten.add.Tensor`)."""
    if not isinstance(item, fx.Node) or item.op != "call_function":
        return False
    return item.target in targets or getattr(item.target, "overloadpacket", None) in targets


def only_user(node: fx.Node) -> fx.Node | None:
    """The one call that reads `node`; None if there are several, or if the module returns it."""
    users = list(node.users)
    return users[0] if len(users) == 1 and users[0].op == "call_function" else None


def nodes_in(item: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.node.map_arg(item, found.append)
    return found


def storages(node: fx.Node) -> set[int]:
    """Identifies the memory behind a node, which its views share."""
    leaves = pytree.tree_leaves(node.meta.get("val"))
    return {leaf.untyped_storage()._cdata for leaf in leaves if isinstance(leaf, torch.Tensor)}


def written_by(node: fx.Node) -> list[fx.Node]:
    """The arguments that a call changes in place."""
    if isinstance(node.target, Launch):
        return nodes_in([node.args[position] for position in node.target.mutates])
    if not isinstance(node.target, torch._ops.OpOverload) or not _may_write(node.target):
        return []
    named = arguments(node)
    # The schemas of these norms do not admit that they update their running statistics.
    if "running_mean" in named and (named.get("training") or named.get("use_input_stats")):
        return nodes_in([named["running_mean"], named["running_var"]])
    parameters = node.target._schema.arguments
    return nodes_in([named[each.name] for each in parameters if each.alias_info and each.alias_info.is_write])


@cache
def _may_write(target: Any) -> bool:
    return target._schema.is_mutable or any(each.name == "running_mean" for each in target._schema.arguments)


@dataclass
class Graph:
    """Nodes in the order in which they run. Each holds a fake tensor, or several, that `value` reads.

    A placeholder's `meta["source"]` is the Python expression that yields it, and `meta["kind"]` is "input" or "state".
    The output node lists the leaves of the module's result, then the new values of the attributes in `rebinds`.
    """

    fx: fx.Graph
    fake_mode: Any
    device: torch.device
    result: Any = None  # the tree that the result's leaves form
    rebinds: list[str] = field(default_factory=list)
    unsettled: list[str] = field(default_factory=list)  # attributes that the first call creates or reshapes
    signature: str = "self"  # of `forward`
    forwarded: str = ""  # the same arguments, as a call passes them on
    conditions: list[str] = field(default_factory=list)  # on the mode, and on arguments that are not tensors
    norm_modes: list[bool] = field(default_factory=list)  # `training` of each submodule with running statistics
    counters: list[str] = field(default_factory=list)  # buffers that each call increments, and nothing reads
    edits: int = 0

    @property
    def nodes(self) -> list[fx.Node]:
        return list(self.fx.nodes)

    @property
    def output(self) -> fx.Node:
        return next(iter(reversed(self.fx.nodes)))

    def find(self, *targets: Any) -> Iterator[fx.Node]:
        """The calls of these operators, in order. It is safe to edit meanwhile: removed calls are skipped."""
        for node in self.nodes:
            if not node._erased and is_call(node, *targets):
                yield node

    def launches(self) -> list[fx.Node]:
        return [node for node in self.fx.nodes if isinstance(node.target, Launch)]

    @contextmanager
    def before(self, node: fx.Node) -> Iterator[None]:
        """New calls go just before `node`, which is usually the last of the calls that they replace."""
        with self.fx.inserting_before(node):
            yield

    def call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        """Add a call of an ATen overload, such as `aten.sum.dim_IntList`."""
        with self.fake_mode:
            result = infer(target, value(args), value(kwargs))
        node = self.fx.call_function(target, args, kwargs)
        node.meta["val"] = result
        return node

    def item(self, node: fx.Node, index: int) -> fx.Node:
        """One of a call's several results."""
        return self.call(operator.getitem, node, index)

    def launch(
        self, launcher: Launcher, *args: Any, returns: Layout | Sequence[Layout] | None, mutates: Sequence[int] = ()
    ) -> fx.Node:
        """Add a call of a launcher. Arguments are nodes, lists of nodes, or literals.

        Each tensor arrives with exactly the shape and strides that `value` shows now. The launcher must return new
        tensors laid out as `returns` says, and may change only the arguments at the positions in `mutates`.
        """
        expects = tuple(Layout.of(value(node)) for node in nodes_in(args))
        results = tuple(returns) if isinstance(returns, Sequence) else returns
        return self.call(Launch(launcher, expects, results, tuple(mutates), self.device), *args)

    def replace(self, old: fx.Node, new: fx.Node, *, absorbed: Iterable[fx.Node] = ()) -> None:
        """Make the readers of `old` read `new`, and remove what is then unused.

        A call with a side effect (batch norm in training) stays unless it is `old` or is listed in `absorbed`.
        """
        old.replace_all_uses_with(new, delete_user_cb=lambda user: user is not new)
        self.remove(old, *absorbed)

    def remove(self, *nodes: fx.Node) -> None:
        """Drop these calls, side effects and all, once nothing reads them; then whatever fed only them."""
        self.edits += 1
        doomed = set(nodes)
        pending = list(nodes)
        while pending:
            node = pending.pop()
            if node._erased or node.users or node.op != "call_function":
                continue
            if node in doomed or not written_by(node):
                pending.extend(node.all_input_nodes)
                self.fx.erase_node(node)

    def prune(self) -> None:
        for node in reversed(self.nodes):
            if node.op != "output" and node.meta.get("kind") != "input" and not node.users and not written_by(node):
                self.fx.erase_node(node)

    def refresh(self) -> None:
        """Work out every value again, after an edit that changed strides."""
        with self.fake_mode:
            for node in self.fx.nodes:
                if node.op == "call_function":
                    node.meta["val"] = infer(node.target, value(node.args), value(node.kwargs))

    def written_storages(self) -> set[int]:
        return {key for node in self.fx.nodes for written in written_by(node) for key in storages(written)}

    def can_delay(self, node: fx.Node, until: fx.Node) -> bool:
        """Whether `node` would read the same values if it ran at `until`: nothing between writes its arguments."""
        read = {key for argument in node.all_input_nodes for key in storages(argument)}
        between = node.next
        while between is not until and between.op != "output":
            if any(storages(written) & read for written in written_by(between)):
                return False
            between = between.next
        return True

    def can_delay_all(self, nodes: Iterable[fx.Node], until: fx.Node) -> bool:
        return all(self.can_delay(node, until) for node in nodes)

    def is_weight(self, node: fx.Node) -> bool:
        """Whether `node` depends on nothing but parameters and buffers that the forward pass leaves alone."""
        written = self.written_storages()
        seen, pending = {node}, [node]
        while pending:
            each = pending.pop()
            changes = each.meta.get("kind") == "input" or each.meta.get("source") in self.rebinds
            if changes or storages(each) & written:
                return False
            pending.extend(argument for argument in each.all_input_nodes if argument not in seen)
            seen.update(each.all_input_nodes)
        return True

    def once(self, node: fx.Node) -> fx.Node:
        """Compute `node` ahead of the call, and again only when a weight changes, if `is_weight` allows."""
        if self.is_weight(node):
            node.meta["once"] = True
        return node

    def fingerprint(self) -> str:
        """Equal for graphs that make the same calls."""
        position = {node: index for index, node in enumerate(self.nodes)}
        calls = [(getattr(node.target, "launcher", node.target), node.args, node.kwargs) for node in position]
        return repr(fx.node.map_arg(calls, lambda node: f"%{position[node]}"))

    def copy(self) -> Graph:
        twin = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        twin.output(twin.graph_copy(self.fx, copies))
        return Graph(**{**vars(self), "fx": twin})
